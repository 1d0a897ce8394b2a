//! Keeps Kubernetes from giving out the GPUs that Berth uses.
//!
//! The device plugin can be asked only for a count, never for given GPUs. So while Berth has work on a node, one idle
//! Pod claims all of them, and until Kubernetes has placed that Pod they are busy.

use super::{Hindrance, Pods, manifest};
use k8s_openapi::api::core::v1::{Node, NodeSelector, NodeSelectorRequirement, NodeSelectorTerm, Pod};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

const RESOURCE_PREFIX: &str = "nvidia.com/";
const PATIENCE: Duration = Duration::from_secs(5);
const POLL: Duration = Duration::from_millis(50);
const MORE_DEVICES: &str =
    "the device plugin offers more GPUs than were claimed, which waits for the node's jobs to end";
const NO_DEVICES: &str = "the device plugin is down; if it is gone for good, set `agent.claimGpus` to false";

type Devices = BTreeMap<String, Quantity>;

fn count(quantity: &Quantity) -> u64 {
    quantity.0.parse().unwrap_or(u64::MAX)
}

fn offered(node: Node) -> Devices {
    let mut all = node.status.and_then(|status| status.allocatable).unwrap_or_default();
    all.retain(|name, _| name.starts_with(RESOURCE_PREFIX));
    all
}

fn is_alive(claim: &Pod) -> bool {
    let phase = claim.status.as_ref().and_then(|status| status.phase.as_deref());
    !matches!(phase, Some("Failed" | "Succeeded")) && claim.metadata.deletion_timestamp.is_none()
}

fn is_placed(claim: &Pod) -> bool {
    claim.spec.as_ref().is_some_and(|spec| spec.node_name.is_some())
}

fn covers(claim: &Pod, devices: &Devices) -> bool {
    let held = claim.spec.as_ref().and_then(|spec| spec.containers.first()?.resources.as_ref()?.limits.as_ref());
    devices.iter().all(|(name, quantity)| held.and_then(|held| held.get(name)).map_or(0, count) >= count(quantity))
}

fn why_unplaced(claim: &Pod) -> Option<&str> {
    let mut conditions = claim.status.as_ref()?.conditions.iter().flatten();
    conditions.find(|condition| condition.type_ == "PodScheduled" && condition.status == "False")?.message.as_deref()
}

impl Pods {
    fn claim_name(&self) -> Option<String> {
        Some(format!("{}-{}", self.config.claim_template.as_ref()?, self.instance))
    }

    /// It goes through Kubernetes's scheduler, which alone knows what it is about to give to others.
    async fn make_claim(&self, template: &str, name: &str, devices: &Devices) -> kube::Result<Pod> {
        let mut claim = manifest::from_template(&self.templates.get(template).await?, name);
        let spec = claim.spec.get_or_insert_default();
        let values = Some(vec![self.node_name.clone()]);
        let here = NodeSelectorRequirement { key: "metadata.name".to_owned(), operator: "In".to_owned(), values };
        let node_selector_terms = vec![NodeSelectorTerm { match_fields: Some(vec![here]), match_expressions: None }];
        let affinity = spec.affinity.get_or_insert_default().node_affinity.get_or_insert_default();
        affinity.required_during_scheduling_ignored_during_execution = Some(NodeSelector { node_selector_terms });
        for container in spec.containers.iter_mut().take(1) {
            container.resources.get_or_insert_default().limits.get_or_insert_default().extend(devices.clone());
        }
        self.pods.create(&Default::default(), &claim).await
    }

    /// `None` once the node's GPUs are Berth's alone. Only if it `is_idle` is a claim that holds some of them replaced.
    pub(super) async fn claim(&self, node: Node, is_idle: bool) -> kube::Result<Option<Hindrance>> {
        let (devices, began) = (offered(node), Instant::now());
        let claim = self.config.claim_template.as_ref().zip(self.claim_name());
        let Some((template, name)) = claim.filter(|_| !devices.is_empty()) else { return Ok(None) };
        let busy = |why: &str| Ok(Some(Hindrance::Gpus(why.to_owned())));
        loop {
            let claim = match self.pods.get_opt(&name).await? {
                Some(claim) if is_alive(&claim) && covers(&claim, &devices) => claim,
                Some(claim) if is_alive(&claim) && is_placed(&claim) && !is_idle => return busy(MORE_DEVICES),
                None if devices.values().all(|quantity| count(quantity) == 0) => return busy(NO_DEVICES),
                Some(_) => self.release_claim().await.map(|()| Pod::default())?,
                None => self.make_claim(template, &name, &devices).await?,
            };
            let why = match why_unplaced(&claim) {
                _ if is_placed(&claim) => return Ok(None),
                Some(why) if why.contains(RESOURCE_PREFIX) => {
                    "Kubernetes has given GPUs of this node to other Pods".to_owned()
                }
                None if began.elapsed() < PATIENCE => {
                    tokio::time::sleep(POLL).await;
                    continue;
                }
                _ => format!("Kubernetes hasn't placed the Pod {name}, which claims the GPUs"),
            };
            return busy(&why);
        }
    }

    pub(super) async fn release_claim(&self) -> kube::Result<()> {
        let Some(name) = self.claim_name() else { return Ok(()) };
        self.delete(&name).await
    }
}
