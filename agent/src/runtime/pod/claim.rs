//! Keeps Kubernetes from giving out the GPUs that Berth uses.
//!
//! The device plugin can be asked only for a count, never for given GPUs. So while Berth has work on a node, one idle
//! Pod claims all of them, and until Kubernetes has placed that Pod they are busy.

use super::placement::{is_placed, why_unplaced};
use super::quantity::amount;
use super::{Blocker, Pods};
use k8s_openapi::api::core::v1::{Container, Node, Pod};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

const TIMEOUT: Duration = Duration::from_secs(5);
const POLL: Duration = Duration::from_millis(50);
/// For each resource. It keeps the Pod within the size that Kubernetes stores.
const MAX_CONTAINERS: u64 = 512;
const MORE_DEVICES: &str =
    "the device plugin offers more GPUs than were claimed, which waits for the node's jobs to end";
const NO_DEVICES: &str = "the device plugin is down; if it is gone for good, set `agent.claimGpus` to false";

/// How many units there are of each resource.
type Devices = BTreeMap<String, u64>;

/// The plugin's names for whole GPUs and MIG slices, shared or not. NVIDIA's network cards have the same prefix.
fn is_gpu(resource: &str) -> bool {
    matches!(resource, "nvidia.com/gpu" | "nvidia.com/gpu.shared") || resource.starts_with("nvidia.com/mig-")
}

fn offered(node: Node) -> Devices {
    let all = node.status.and_then(|status| status.allocatable).unwrap_or_default();
    all.into_iter().filter(|(name, _)| is_gpu(name)).map(|(name, units)| (name, amount(&units) as u64)).collect()
}

/// Under MPS or time-slicing the plugin may refuse a container more than one unit, so each unit gets its own.
fn containers(model: &Container, devices: &Devices) -> Vec<Container> {
    let mut all = Vec::new();
    for (resource, &units) in devices {
        let count = units.min(MAX_CONTAINERS);
        for index in 0..count {
            let share = if index == 0 { units - count + 1 } else { 1 };
            let mut container = Container { name: format!("{}-{}", model.name, all.len()), ..model.clone() };
            let limits = container.resources.get_or_insert_default().limits.get_or_insert_default();
            limits.insert(resource.clone(), Quantity(share.to_string()));
            all.push(container);
        }
    }
    all
}

fn is_alive(claim: &Pod) -> bool {
    let phase = claim.status.as_ref().and_then(|status| status.phase.as_deref());
    !matches!(phase, Some("Failed" | "Succeeded")) && claim.metadata.deletion_timestamp.is_none()
}

/// The kubelet asks the plugin only after the scheduler has placed the Pod, and may still turn it away.
fn is_admitted(claim: &Pod) -> bool {
    claim.status.as_ref().is_some_and(|status| status.start_time.is_some())
}

fn why_rejected(claim: &Pod) -> Option<String> {
    let status = claim.status.as_ref().filter(|status| status.phase.as_deref() == Some("Failed"))?;
    Some(format!("the kubelet refused the Pod that claims the GPUs: {}", status.message.as_ref()?))
}

fn covers(claim: &Pod, devices: &Devices) -> bool {
    let containers = || claim.spec.iter().flat_map(|spec| &spec.containers);
    devices.iter().all(|(name, units)| {
        let held = containers().filter_map(|container| container.resources.as_ref()?.limits.as_ref()?.get(name));
        held.map(amount).sum::<f64>() >= *units as f64
    })
}

impl Pods {
    fn claim_name(&self) -> Option<String> {
        Some(format!("{}-{}", self.config.claim_template.as_ref()?, self.instance))
    }

    async fn make_claim(&self, template: &str, name: &str, devices: &Devices) -> kube::Result<Pod> {
        let mut claim = self.new_pod(template, name).await?;
        let spec = claim.spec.get_or_insert_default();
        spec.containers = spec.containers.first().map(|model| containers(model, devices)).unwrap_or_default();
        self.pods.create(&Default::default(), &claim).await
    }

    /// `None` once the node's GPUs are Berth's alone. Only if it `is_idle` is a claim that holds some of them replaced.
    pub(super) async fn claim(&self, node: Node, is_idle: bool) -> kube::Result<Option<Blocker>> {
        let devices = offered(node);
        let began = Instant::now();
        let claim = self.config.claim_template.as_ref().zip(self.claim_name());
        let Some((template, name)) = claim else { return Ok(None) };
        if devices.is_empty() {
            return Ok(None);
        }
        let busy = |why: &str| Ok(Some(Blocker::Gpus(why.to_owned())));
        loop {
            let claim = match self.pods.get_opt(&name).await? {
                Some(claim) if is_alive(&claim) && covers(&claim, &devices) => claim,
                Some(claim) if is_alive(&claim) && is_placed(&claim) && !is_idle => return busy(MORE_DEVICES),
                None if devices.values().all(|units| *units == 0) => return busy(NO_DEVICES),
                Some(claim) => {
                    self.release_claim().await?;
                    match why_rejected(&claim) {
                        Some(why) => return busy(&why),
                        None => Pod::default(),
                    }
                }
                None => self.make_claim(template, &name, &devices).await?,
            };
            let why = match why_unplaced(&claim) {
                _ if is_admitted(&claim) => return Ok(None),
                Some(why) if devices.keys().any(|resource| why.contains(resource)) => {
                    "Kubernetes has given GPUs of this node to other Pods".to_owned()
                }
                None if began.elapsed() < TIMEOUT => {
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
