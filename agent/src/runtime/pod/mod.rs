//! Tasks as Kubernetes Pods on the agent's node. Each has its supervisor as its first process, so it outlives the agent.

mod claim;
mod entry;
mod manifest;
mod placement;
mod quantity;
mod runtime;
mod start;
mod status;
mod upkeep;

pub use manifest::Request;

use crate::failure::Failure;
use crate::host::account::Account;
use crate::host::directory::Directory;
use crate::supervisor::in_pod::{self, PodSocket, Waiting};
use anyhow::{Context, Result};

use berth_model::Outcome;
use k8s_openapi::api::core::v1::{Event, Node, Pod, PodTemplate};
use kube::Api;
use parking_lot::Mutex;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use tokio::sync::Notify;

const CALL_TIMEOUT: Duration = Duration::from_secs(15);
const POLL: Duration = Duration::from_millis(200);
/// For the kubelet to say why a Pod has ended, and for a Pod to be there for `ctl exec`.
const NEWS_TIMEOUT: Duration = Duration::from_secs(10);
/// On every Pod that an agent makes: whose it is, and which data directory has the record of it.
const AGENT_LABEL: &str = "berth/agent";
const INSTANCE_LABEL: &str = "berth/instance";

/// The names of PodTemplates in the agent's namespace.
#[derive(Clone)]
pub struct PodConfig {
    pub job_template: String,
    pub claim_template: Option<String>,
}

#[derive(Clone, PartialEq)]
enum Blocker {
    /// Completes "node a …".
    Node(String),
    Gpus(String),
}

/// With the variables that its container has.
type Started = (Waiting, Vec<(OsString, OsString)>);

pub struct Pods {
    config: PodConfig,
    node_name: String,
    instance: String,
    pods: Api<Pod>,
    templates: Api<PodTemplate>,
    events: Api<Event>,
    nodes: Api<Node>,
    entry: entry::Entry,
    /// Holds a directory for each Pod that may exist.
    socket_dirs: PathBuf,
    /// The names of those that have no task yet.
    starting: Mutex<Vec<Arc<str>>>,
    blocker: Mutex<Option<Blocker>>,
    /// Whether the node can ignore the groups that an image gives a user.
    has_strict_groups: AtomicBool,
    /// Since when the claim may be held, or was last needed. Locked while it is made or released.
    claimed: tokio::sync::Mutex<Option<Instant>>,
    /// Two `exec`s in one Pod would take each other's socket.
    invitation: tokio::sync::Mutex<()>,
    news: Arc<Notify>,
}

fn explain(error: &kube::Error) -> String {
    if let kube::Error::Api(status) = error { status.message.clone() } else { error.to_string() }
}

fn out_of_reach(error: kube::Error) -> Blocker {
    Blocker::Node(format!("can't use Kubernetes ({})", explain(&error)))
}

pub async fn connect_to_kubernetes() -> Result<kube::Client> {
    berth_client::choose_tls_provider();
    let mut config =
        kube::Config::infer().await.context("can't find Kubernetes: this must run in a Pod with a service account")?;
    config.connect_timeout = Some(CALL_TIMEOUT);
    config.read_timeout = Some(CALL_TIMEOUT);
    Ok(config.try_into()?)
}

impl Pods {
    pub(crate) async fn open(
        config: PodConfig,
        node_name: &str,
        directory: &Directory,
        news: Arc<Notify>,
    ) -> Result<Pods> {
        let client = connect_to_kubernetes().await?;
        let socket_dirs = directory.pods();
        Ok(Pods {
            config,
            node_name: node_name.to_owned(),
            instance: directory.instance[..8].to_owned(),
            pods: Api::default_namespaced(client.clone()),
            templates: Api::default_namespaced(client.clone()),
            events: Api::default_namespaced(client.clone()),
            nodes: Api::all(client),
            entry: entry::Entry::install(&directory.entries())
                .context("can't copy the binary to the data directory")?,
            socket_dirs,
            starting: Mutex::default(),
            blocker: Mutex::default(),
            has_strict_groups: AtomicBool::default(),
            // An earlier agent may have left one.
            claimed: Some(Instant::now()).into(),
            invitation: Default::default(),
            news,
        })
    }

    /// It stands for the release and the node, whose names may be too long for a label.
    fn agent_id(&self) -> String {
        let names = format!("{}/{}", self.config.job_template, self.node_name);
        hex::encode(&berth_client::fingerprint(names.as_bytes())[..16])
    }

    /// One that can only go to this node. It isn't created yet.
    async fn new_pod(&self, template: &str, name: &str) -> kube::Result<Pod> {
        let mut pod = manifest::from_template(&self.templates.get(template).await?, name);
        let labels = [(AGENT_LABEL.to_owned(), self.agent_id()), (INSTANCE_LABEL.to_owned(), self.instance.clone())];
        pod.metadata.labels.get_or_insert_default().extend(labels);
        placement::pin(pod.spec.get_or_insert_default(), &self.node_name);
        Ok(pod)
    }

    /// Why the scheduler would place no job's Pod here, completing "node a …".
    async fn why_closed(&self, node: &Node) -> kube::Result<Option<String>> {
        let taints = placement::barring_taints(node);
        if node.spec.as_ref().is_some_and(|spec| spec.unschedulable == Some(true)) {
            return Ok(Some("is cordoned in Kubernetes".to_owned()));
        } else if taints.is_empty() {
            return Ok(None);
        }
        let template = self.templates.get(&self.config.job_template).await?.template;
        let tolerations = template.and_then(|template| template.spec?.tolerations).unwrap_or_default();
        let untolerated =
            taints.into_iter().find(|taint| !tolerations.iter().any(|one| placement::tolerates(one, taint)));
        Ok(untolerated.map(|taint| {
            format!("has the taint {}:{} in Kubernetes, which isn't in `agent.tolerations`", taint.key, taint.effect)
        }))
    }

    fn set_blocker(&self, blocker: Option<Blocker>) {
        if std::mem::replace(&mut *self.blocker.lock(), blocker.clone()) != blocker {
            self.news.notify_one();
        }
    }

    /// Not the point's fault, so it waits in the queue while the node says why.
    fn decline(&self, blocker: Blocker) -> Failure {
        self.set_blocker(Some(blocker));
        Failure::declined()
    }

    /// `is_idle` is whether no job has a GPU.
    async fn find_blocker(&self, needs_gpus: bool, is_idle: bool) -> Option<Blocker> {
        let ask = async {
            let node = self.nodes.get(&self.node_name).await?;
            let features = node.status.as_ref().and_then(|status| status.features.as_ref());
            self.has_strict_groups
                .store(features.is_some_and(|it| it.supplemental_groups_policy == Some(true)), Ordering::Relaxed);
            if let Some(why) = self.why_closed(&node).await? {
                return Ok(Some(Blocker::Node(why)));
            } else if !needs_gpus {
                return Ok(None);
            }
            let mut claimed = self.claimed.lock().await;
            *claimed = Some(Instant::now());
            self.claim(node, is_idle).await
        };
        ask.await.unwrap_or_else(|error| Some(out_of_reach(error)))
    }

    /// One more supervisor in the Pod of the task `beside`.
    pub async fn join(&self, beside: &Path, account: Option<&Account>) -> Result<Started, Failure> {
        let join = async {
            let name = loop {
                match in_pod::pod_of(beside) {
                    Some(name) => break name,
                    None => tokio::time::sleep(POLL).await,
                }
            };
            let _turn = self.invitation.lock().await;
            let socket = PodSocket::open(&self.socket_dirs.join(&name), name.into(), account)?;
            in_pod::invite_guest(beside).then_some(()).ok_or_else(|| std::io::Error::other("it has ended"))?;
            socket.accept(false).await
        };
        let too_early = |_| Failure::new(Outcome::Failed, "the job's Pod isn't running yet: try again");
        tokio::time::timeout(NEWS_TIMEOUT, join)
            .await
            .map_err(too_early)?
            .map_err(|error| Failure::io("enter its Pod", error))
    }

    /// For a task whose supervisor was stopped or killed from outside.
    pub async fn cause_of_end(&self, task_directory: &Path) -> Option<Failure> {
        let name = in_pod::pod_of(task_directory)?;
        let ask = async {
            loop {
                match self.pods.get_opt(&name).await {
                    Ok(None) => return status::taken_away("deleted or evicted"),
                    Ok(Some(pod)) if let Some(cause) = status::cause_of_end(&pod) => return cause,
                    _ => tokio::time::sleep(POLL).await,
                }
            }
        };
        tokio::time::timeout(NEWS_TIMEOUT, ask).await.ok()
    }

    /// For a task that may not have noticed yet.
    pub async fn disruption(&self, task_directory: &Path) -> Option<Failure> {
        status::disruption(&self.pods.get_opt(&in_pod::pod_of(task_directory)?).await.ok()??)
    }

    async fn delete(&self, name: &str) -> kube::Result<()> {
        match self.pods.delete(name, &Default::default()).await {
            Err(kube::Error::Api(status)) if status.code == 404 => Ok(()),
            result => result.map(drop),
        }
    }
}
