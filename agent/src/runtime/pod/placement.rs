//! Gets a Pod onto the agent's node through Kubernetes's scheduler, and reads why it can't go there.
//!
//! A Pod that names its node would skip the scheduler, which alone binds volumes, obeys taints, and knows what it is
//! about to give to others.

use super::quantity::amount;
use k8s_openapi::api::core::v1::{
    Node, NodeSelector, NodeSelectorRequirement, NodeSelectorTerm, Pod, PodSpec, Taint, Toleration,
};

pub(super) fn pin(spec: &mut PodSpec, node: &str) {
    let values = Some(vec![node.to_owned()]);
    let here = NodeSelectorRequirement { key: "metadata.name".to_owned(), operator: "In".to_owned(), values };
    let node_selector_terms = vec![NodeSelectorTerm { match_fields: Some(vec![here]), match_expressions: None }];
    let affinity = spec.affinity.get_or_insert_default().node_affinity.get_or_insert_default();
    affinity.required_during_scheduling_ignored_during_execution = Some(NodeSelector { node_selector_terms });
}

pub(super) fn is_placed(pod: &Pod) -> bool {
    pod.spec.as_ref().is_some_and(|spec| spec.node_name.is_some())
}

/// In the scheduler's words, less what it says of preemption.
pub(super) fn why_unplaced(pod: &Pod) -> Option<&str> {
    let mut conditions = pod.status.as_ref()?.conditions.iter().flatten();
    let refusal = conditions.find(|condition| condition.type_ == "PodScheduled" && condition.status == "False")?;
    refusal.message.as_deref()?.split(" preemption:").next()
}

/// Whether those words are about the node as it is now, and not about the Pod.
pub(super) fn is_about_the_node(why: &str) -> bool {
    ["Insufficient ", "Too many pods", "untolerated taint", "were unschedulable"].iter().any(|part| why.contains(part))
}

/// What the Pod asks for that the node wouldn't have even if it were empty.
pub(super) fn excess(pod: &Pod, node: &Node) -> Option<String> {
    let allocatable = node.status.as_ref()?.allocatable.as_ref()?;
    let requests = pod.spec.as_ref()?.containers.first()?.resources.as_ref()?.requests.as_ref()?;
    requests.iter().find_map(|(name, wanted)| {
        let there = allocatable.get(name);
        (amount(wanted) > there.map_or(0.0, amount))
            .then(|| format!("it requests {} of {name}, and the node has {}", wanted.0, there.map_or("0", |it| &it.0)))
    })
}

/// Those that keep out a Pod which doesn't tolerate them.
pub(super) fn barring_taints(node: &Node) -> Vec<&Taint> {
    let taints = node.spec.iter().flat_map(|spec| spec.taints.iter().flatten());
    taints.filter(|taint| taint.effect != "PreferNoSchedule").collect()
}

pub(super) fn tolerates(toleration: &Toleration, taint: &Taint) -> bool {
    let text = |field: &Option<String>| field.clone().unwrap_or_default();
    let matches = |field, wanted: &str| text(field).is_empty() || text(field) == wanted;
    matches(&toleration.key, &taint.key)
        && matches(&toleration.effect, &taint.effect)
        && (text(&toleration.operator) == "Exists" || text(&toleration.value) == text(&taint.value))
}

#[test]
fn a_toleration_matches_by_key_effect_and_value() {
    use serde_json::{from_value, json};
    let taint = from_value(json!({"key": "team", "value": "a", "effect": "NoSchedule"})).unwrap();
    for (toleration, expected) in [
        (json!({"operator": "Exists"}), true),
        (json!({"key": "team", "operator": "Exists"}), true),
        (json!({"key": "team", "value": "a", "effect": "NoSchedule"}), true),
        (json!({"key": "team", "value": "b"}), false),
        (json!({"key": "team"}), false),
        (json!({"key": "other", "operator": "Exists"}), false),
        (json!({"key": "team", "operator": "Exists", "effect": "NoExecute"}), false),
    ] {
        assert_eq!(tolerates(&from_value(toleration.clone()).unwrap(), &taint), expected, "{toleration}");
    }
}
