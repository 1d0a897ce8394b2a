//! Between protobuf types and the scheduler's.

use berth_proto::store::v1::{JobRecord, PointRecord, job_record};
use berth_proto::v1::{self, node_status::condition::Kind};
use berth_scheduler::{Condition, GpuInfo, Halt, JobProgress, JobSettings, Link, NodeInfo, Place, PointStatus, State};
use berth_spec::{Metrics, Params, Plan};
use std::time::Duration;

/// A new leader finds out again about any others.
const MAX_SUSPECTS: usize = 1000;
const STATES: [(State, v1::State); 8] = [
    (State::Pending, v1::State::Pending),
    (State::Running, v1::State::Running),
    (State::Succeeded, v1::State::Succeeded),
    (State::Failed, v1::State::Failed),
    (State::TimedOut, v1::State::TimedOut),
    (State::Cancelled, v1::State::Cancelled),
    (State::Skipped, v1::State::Skipped),
    (State::Lost, v1::State::Lost),
];

pub fn wire_state(state: State) -> i32 {
    STATES[state as usize].1.into()
}

fn state(wire: v1::State) -> State {
    STATES.iter().find(|(_, known)| *known == wire).map_or(State::Pending, |(state, _)| *state)
}

pub fn point_status(record: &PointRecord) -> PointStatus {
    PointStatus { state: state(record.state()), failures: record.failures, ends_series: record.ends_series }
}

pub fn progress(record: &JobRecord) -> JobProgress {
    JobProgress {
        counts: Default::default(),
        halt: record.halt.as_ref().map(|halt| Halt { state: state(halt.state()), reason: halt.reason.clone() }),
        model: record.gpu_model.clone(),
        pin: record.pin.as_ref().map(|pin| (pin.node.as_str().into(), pin.gpu_ids.clone())),
        suspects: record
            .suspects
            .iter()
            .map(|place| Place { node: place.node.as_str().into(), gpu: place.gpu })
            .collect(),
    }
}

/// A user's priority above 0 orders only their own jobs.
pub fn settings(record: &JobRecord, plan: &Plan) -> JobSettings {
    let planned = JobSettings::of(plan);
    let priority = record.priority.unwrap_or(planned.priority);
    let highest_rank = if record.owner.is_empty() { priority } else { record.priority_from_admin.unwrap_or(0).max(0) };
    JobSettings {
        owner: record.owner.as_str().into(),
        rank: priority.min(highest_rank),
        priority,
        is_held: record.is_held,
        max_parallel: record.max_parallel.map_or(planned.max_parallel, |most| Some(most).filter(|most| *most > 0)),
        timeout: record.timeout_ms.map(|ms| Some(Duration::from_millis(ms)).filter(|timeout| !timeout.is_zero())),
    }
}

pub fn record_progress(record: &mut JobRecord, progress: JobProgress) {
    let [pending, running, succeeded, failed, timed_out, cancelled, skipped, lost] = progress.counts;
    record.points = Some(v1::PointCounts { pending, running, succeeded, failed, timed_out, cancelled, skipped, lost });
    record.halt = progress.halt.map(|halt| job_record::Halt { state: wire_state(halt.state), reason: halt.reason });
    record.gpu_model = progress.model;
    record.pin = progress.pin.map(|(node, gpu_ids)| job_record::Pin { node: node.to_string(), gpu_ids });
    let stored = |Place { node, gpu }| job_record::Place { node: node.to_string(), gpu };
    record.suspects = progress.suspects.into_iter().take(MAX_SUSPECTS).map(stored).collect();
}

pub fn node_info(inventory: &v1::Inventory) -> NodeInfo {
    let range = |range: Option<v1::Range>| range.map(|range| (range.least, range.most));
    let gpu = |gpu: &v1::GpuInfo| GpuInfo {
        index: gpu.index,
        model: gpu.model.clone(),
        memory_mib: gpu.memory_total_mib,
        power_range_mw: range(gpu.power_range_mw),
        clock_range_mhz: range(gpu.clock_range_mhz),
        controllable: gpu.controllable,
    };
    let link = |link| match link {
        v1::Link::Fast => Link::Fast,
        v1::Link::Switch => Link::Switch,
        v1::Link::Numa => Link::Numa,
        v1::Link::System => Link::System,
    };
    NodeInfo {
        labels: inventory.labels.clone(),
        millicpus: inventory.millicpus,
        memory_mib: inventory.memory_mib,
        slots: inventory.max_jobs,
        gpus: inventory.gpus.iter().map(gpu).collect(),
        links: inventory.gpus.iter().map(|gpu| gpu.links().map(link).collect()).collect(),
        problem: Some(inventory.problem.clone()).filter(|problem| !problem.is_empty()),
    }
}

pub fn condition(condition: &v1::node_status::Condition) -> Condition {
    match condition.kind() {
        Kind::Free => Condition::Free,
        Kind::Busy => Condition::Busy(condition.reason.clone()),
        Kind::Unhealthy => Condition::Unhealthy(condition.reason.clone()),
        Kind::Unknown => Condition::Unknown(condition.reason.clone()),
    }
}

pub fn pairs(params: &Params) -> Vec<v1::Pair> {
    params.iter().map(|(name, value)| v1::Pair { name: name.to_owned(), value: value.to_owned() }).collect()
}

pub fn metrics(wire: &[v1::Metric]) -> Metrics {
    wire.iter().map(|metric| (metric.name.clone(), metric.value)).collect()
}

pub fn wire_metrics(metrics: Metrics) -> Vec<v1::Metric> {
    metrics.into_iter().map(|(name, value)| v1::Metric { name, value }).collect()
}

/// A variable as a job gets it from its submitter. Berth's own are never passed on.
pub fn inherited(environment: &v1::Environment, name: &str) -> Option<String> {
    let variable = environment.variables.iter().find(|variable| variable.name == name.as_bytes())?;
    (!berth_spec::is_set_by_berth(name)).then(|| String::from_utf8_lossy(&variable.value).into_owned())
}
