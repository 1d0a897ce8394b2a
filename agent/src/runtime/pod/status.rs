//! Reads from a Pod's status why it doesn't start, or why it has ended.

use crate::failure::Failure;
use berth_model::Explanation;
use berth_model::Outcome;
use k8s_openapi::api::core::v1::{ContainerState, Pod};

/// The reasons for waiting that pass by themselves.
const ON_ITS_WAY: [&str; 2] = ["ContainerCreating", "PodInitializing"];
/// Those that the kubelet's further tries can't change.
const HOPELESS: [&str; 2] = ["InvalidImageName", "ErrImageNeverPull"];
const DISRUPTED: &str = "DisruptionTarget";

fn state(pod: &Pod) -> Option<&ContainerState> {
    let name = &pod.spec.as_ref()?.containers.first()?.name;
    pod.status.as_ref()?.container_statuses.as_ref()?.iter().find(|status| status.name == *name)?.state.as_ref()
}

fn words(reason: &Option<String>, message: &Option<String>) -> String {
    berth_model::text::joined([reason, message].into_iter().flatten().map(|text| text.trim()), ": ")
}

pub(super) enum Unstarted {
    /// For now, in Kubernetes's words.
    NoRoom(String),
    Failed(Failure),
}

impl From<Failure> for Unstarted {
    fn from(failure: Failure) -> Self {
        Unstarted::Failed(failure)
    }
}

/// Whether the kubelet's refusal will pass. It says, for example, `cpu, requested: 500, used: 1800, capacity: 2000`.
fn is_full_for_now(reason: &str, message: &str) -> bool {
    let amount = |label| message.split_once(label)?.1.split(',').next()?.trim().parse::<u64>().ok();
    reason == "Evicted" || (reason.starts_with("OutOf") && amount("requested:") <= amount("capacity:"))
}

/// What has gone wrong at the kubelet's last try to make the container.
pub(super) struct Setback {
    pub reason: String,
    is_final: bool,
}

/// Whether the registry has answered that it has no such image, in the words of containerd or CRI-O.
fn is_no_such_image(said: &str) -> bool {
    (said.contains("failed to resolve") && said.ends_with(": not found")) || said.contains("manifest unknown")
}

pub(super) fn setback(pod: &Pod) -> Option<Setback> {
    let waiting = state(pod)?.waiting.as_ref()?;
    let image = pod.spec.as_ref()?.containers.first()?.image.as_ref()?;
    let code = waiting.reason.as_deref().filter(|code| !ON_ITS_WAY.contains(code))?;
    let said = words(&waiting.reason, &waiting.message);
    Some(if code.contains("Image") || code == "RegistryUnavailable" {
        let is_final = HOPELESS.contains(&code) || is_no_such_image(&said);
        Setback { reason: format!("its Pod can't pull the image {image}: {said}"), is_final }
    } else {
        Setback { reason: format!("its Pod can't start: {said}"), is_final: false }
    })
}

/// For a Pod whose supervisor hasn't been heard from. Another node may do better, so its failures are refusals.
pub(super) fn failure_to_start(pod: &Pod) -> Option<Unstarted> {
    let status = pod.status.as_ref()?;
    let state = state(pod).cloned().unwrap_or_default();
    let reason = match (state.waiting, state.terminated) {
        _ if status
            .reason
            .as_ref()
            .zip(status.message.as_ref())
            .is_some_and(|(why, said)| is_full_for_now(why, said)) =>
        {
            return Some(Unstarted::NoRoom(words(&None, &status.message)));
        }
        _ if status.reason.is_some() => format!("the node refused its Pod: {}", words(&status.reason, &status.message)),
        (Some(_), _) => setback(pod).filter(|setback| setback.is_final)?.reason,
        (_, Some(ended)) if ended.reason.as_deref() == Some("OOMKilled") => {
            "its Pod ran out of memory as it started".to_owned()
        }
        (_, Some(ended)) => format!("its Pod can't start: {}", words(&ended.reason, &ended.message)),
        _ if status.phase.as_deref() == Some("Failed") => "its Pod failed before it began".to_owned(),
        _ => return None,
    };
    Some(Failure::new(Outcome::Refused, reason).into())
}

/// Through no fault of the point, as when a node restarts.
pub(super) fn taken_away(how: &str) -> Failure {
    Failure::new(Outcome::NodeLost, format!("its Pod was {how}"))
}

/// If the Pod has been told to go, by whom.
pub(super) fn disruption(pod: &Pod) -> Option<Failure> {
    let status = pod.status.as_ref()?;
    let mut conditions = status.conditions.iter().flatten();
    match conditions.find(|condition| condition.type_ == DISRUPTED && condition.status == "True") {
        // The kubelet's own evictions are mostly for what the point itself used, and would only come again.
        _ if status.reason.as_deref() == Some("Evicted") => {
            Some(Failure::new(Outcome::Lost, format!("its Pod was evicted: {}", words(&None, &status.message))))
        }
        Some(disruption) => Some(taken_away(&format!("evicted: {}", words(&None, &disruption.message)))),
        None => pod.metadata.deletion_timestamp.as_ref().map(|_| taken_away("deleted")),
    }
}

/// For a Pod whose supervisor was stopped or killed. `None` while the status doesn't show that yet.
pub(super) fn cause_of_end(pod: &Pod) -> Option<Failure> {
    let status = pod.status.as_ref()?;
    let ended = state(pod).and_then(|state| state.terminated.as_ref());
    Some(match (disruption(pod), ended) {
        (Some(disruption), _) => disruption,
        (_, Some(ended)) if ended.reason.as_deref() == Some("OOMKilled") => {
            let reason = Explanation { is_out_of_memory: true, ..Explanation::new("its Pod ran out of memory") };
            Failure { exit_code: Some(137), ..Failure::new(Outcome::Failed, reason) }
        }
        _ if status.phase.as_deref() == Some("Running") => return None,
        (_, ended) => Failure::new(Outcome::Lost, format!("its Pod was killed (exit status {})", ended?.exit_code)),
    })
}

#[test]
fn a_pod_that_is_killed_as_a_whole_for_its_memory_says_so() {
    let pod = |state| {
        let status = serde_json::json!({"phase": "Running", "containerStatuses": [{"name": "job", "state": state}]});
        serde_json::from_value(serde_json::json!({"spec": {"containers": [{"name": "job"}]}, "status": status}))
            .unwrap()
    };
    assert!(cause_of_end(&pod(serde_json::json!({"running": {}}))).is_none());
    let failure =
        cause_of_end(&pod(serde_json::json!({"terminated": {"exitCode": 137, "reason": "OOMKilled"}}))).unwrap();
    assert_eq!(
        (failure.outcome, failure.reason.unwrap().summary.as_str()),
        (Outcome::Failed, "its Pod ran out of memory")
    );
}
