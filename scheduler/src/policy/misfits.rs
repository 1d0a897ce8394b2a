//! Words for what a point needs, and for what a node lacks.

use crate::cluster::{Cluster, GpuSet, Misfit, Need, Node, When, members};
use crate::types::Closure;
use berth_model::text::{plural, short_list, show_mebibytes};
use berth_model::{Condition, GpuInfo, JobId, Site};
use berth_spec::Request;
use std::collections::BTreeSet;

const SHUNNED: &str = "passed over, since its points fail at once there";

pub(super) fn wants(need: &Need) -> String {
    let request: &Request = &need.request;
    let details = [
        request.gpu_model.as_ref().map(|model| format!("model `{model}`")),
        need.model.as_ref().map(|model| format!("{model}, like its other points")),
        (request.gpu_memory_mib > 0).then(|| format!("{} each", show_mebibytes(request.gpu_memory_mib))),
        (!request.gpu_ids.is_empty()).then(|| format!("among {:?}", Vec::from_iter(&request.gpu_ids))),
        request.fast_links.then(|| "fast links".to_owned()),
        request.power_limit_mw.map(|limit| format!("at {} W", watts(limit))),
        request.gpu_clock_mhz.map(|clock| format!("at {clock} MHz")),
        (request.millicpus > 0).then(|| format!("{} CPUs", f64::from(request.millicpus) / 1000.0)),
        (request.memory_mib > 0).then(|| format!("{} of memory", show_mebibytes(request.memory_mib))),
        request.exclusive.then(|| "a node to itself".to_owned()),
        request.node.as_ref().map(|node| format!("on node {node}")),
        need.pin.as_ref().map(|pin| format!("pinned to GPUs {:?} of node {}", pin.gpus, pin.node)),
    ];
    let labels = request.labels.iter().map(|(key, value)| format!("label {key}={value}"));
    let details: Vec<String> = details.into_iter().flatten().chain(labels).collect();
    let details = if details.is_empty() { String::new() } else { format!(" ({})", details.join(", ")) };
    match request.gpu_share_mib {
        Some(mib) => format!("needs {} of a GPU{details}", show_mebibytes(mib)),
        None if request.nodes > 1 => {
            format!("needs {} nodes with {} each{details}", request.nodes, plural(request.gpus, "GPU"))
        }
        None if request.is_wide() => {
            let sizes = request.copies.iter().map(|copy| copy.gpus).filter(|gpus| *gpus > 0);
            format!("needs {} GPUs of one model, in servers of {}{details}", request.gpus, short_list(sizes))
        }
        None => format!("needs {}{details}", plural(request.gpus, "GPU")),
    }
}

fn watts(milliwatts: u32) -> f64 {
    f64::from(milliwatts) / 1000.0
}

/// The result completes "node a …".
pub(super) fn describe(cluster: &Cluster, node: &Node, need: &Need, misfit: Misfit, job: JobId) -> String {
    let info = &node.info;
    if let Some(problem) = &info.problem
        && node.may_hide_a_fit(misfit)
    {
        return format!("can't read its GPUs ({problem})");
    }
    let distinct = |show: &dyn Fn(&GpuInfo) -> Option<String>| {
        let shown: BTreeSet<String> = node.gpus().iter().filter_map(show).collect();
        if shown.is_empty() { "none".to_owned() } else { short_list(shown) }
    };
    let claimed = node.claimed(need, When::Now(job));
    let kept = match node.reserved_against(job, need) {
        Some(reserved) => format!(", counting what is kept for job {}", reserved.job),
        None => String::new(),
    };
    match misfit {
        Misfit::OtherNode => "is another node".to_owned(),
        Misfit::Labels if info.labels.is_empty() => "has no labels".to_owned(),
        Misfit::Labels => {
            format!("has {}", short_list(info.labels.iter().map(|(key, value)| format!("{key}={value}"))))
        }
        Misfit::Cpus => format!("has {}", plural(info.millicpus / 1000, "CPU")),
        Misfit::Memory => format!("has {} of memory", show_mebibytes(info.memory_mib)),
        Misfit::GpuCount => format!("has {}", plural(node.gpus().len(), "GPU")),
        Misfit::GpuIds => format!("has the GPUs {:?}", node.indexes(node.select(|_| true))),
        Misfit::GpuModel | Misfit::SweepModel => {
            let count = |model: &str| node.select(|gpu| gpu.model == model).count_ones();
            format!("has {}", distinct(&|gpu| Some(format!("{} × {}", count(&gpu.model), gpu.model))))
        }
        Misfit::GpuMemory => format!("has GPUs with {}", distinct(&|gpu| gpu.memory_mib.map(show_mebibytes))),
        Misfit::GpuShare => match node.gpus().iter().filter_map(|gpu| gpu.shareable_mib).max() {
            Some(most) => format!("can share out at most {most} MiB of one"),
            None => "has no GPU that can be shared, as `ctl doctor` there explains".to_owned(),
        },
        Misfit::NoControl => "has no right to set power limits or clocks".to_owned(),
        Misfit::PowerRange => {
            let range = |gpu: &GpuInfo| {
                gpu.power_range_mw
                    .as_ref()
                    .map(|range| format!("{} to {} W", watts(*range.start()), watts(*range.end())))
            };
            format!("allows {}", distinct(&range))
        }
        Misfit::ClockRange => {
            let range = |gpu: &GpuInfo| {
                gpu.clock_range_mhz.as_ref().map(|range| format!("{} to {} MHz", range.start(), range.end()))
            };
            format!("allows {}", distinct(&range))
        }
        Misfit::SlowLinks => format!("has no {} GPUs that are all joined by fast links", need.request.gpus),
        Misfit::Unreachable => "is unreachable".to_owned(),
        Misfit::Closed => match &node.closed {
            Some(Closure::Obstacle(obstacle)) => obstacle.clone(),
            _ => "is draining".to_owned(),
        },
        Misfit::Shunned => format!("is {SHUNNED}"),
        Misfit::Exclusive => format!("is taken by an exclusive job{kept}"),
        Misfit::NotEmpty => format!("has {}{kept}", plural(claimed.slots, "other job")),
        Misfit::CpusInUse => {
            format!("has {} CPUs left{kept}", info.millicpus.saturating_sub(claimed.millicpus) as f64 / 1e3)
        }
        Misfit::MemoryInUse => {
            format!("has {} of memory left{kept}", show_mebibytes(info.memory_mib.saturating_sub(claimed.memory_mib)))
        }
        Misfit::SlotsInUse => format!("is at its `--max-jobs` of {}", info.max_jobs),
        Misfit::GpusInUse => tally_gpus(cluster, node, need, job),
    }
}

/// Counts the jobs that hold any of these GPUs.
fn holders(cluster: &Cluster, node: &Node, gpus: GpuSet) -> usize {
    let indexes = node.indexes(gpus);
    let is_there = |site: &Site| site.node == node.name && site.gpus.iter().any(|gpu| indexes.contains(gpu));
    let holding = cluster.allocations(&node.allocations).filter(|it| it.held().any(|(_, site)| is_there(site)));
    BTreeSet::from_iter(holding.map(|it| it.point.job)).len()
}

fn tally_gpus(cluster: &Cluster, node: &Node, need: &Need, job: JobId) -> String {
    let suitable: GpuSet = node.pools(need).unwrap_or_default().iter().fold(0, |all, pool| all | pool);
    let gpus = suitable & !node.shunned_gpus(need);
    let reserved = node.reserved_against(job, need).unwrap_or_default();
    let idle = gpus & !node.used.gpus;
    let mut parts = vec![format!("has {} free", (idle & node.usable & !reserved.usage.gpus).count_ones())];
    let mut add = |count: u32, what: &str| {
        if count > 0 {
            parts.push(format!("{count} {what}"));
        }
    };
    add((idle & node.usable & reserved.usage.gpus).count_ones(), &format!("kept for job {}", reserved.job));
    let held = gpus & node.used.gpus;
    add(held.count_ones(), &format!("held by {}", plural(holders(cluster, node, held).max(1), "Berth job")));
    add((suitable & !gpus).count_ones(), SHUNNED);
    let mut busy = Vec::new();
    let mut unknown = Vec::new();
    let mut unhealthy = Vec::new();
    let mut drained = 0;
    for position in members(idle) {
        match &node.conditions[position] {
            Condition::Free => {}
            Condition::Busy(why) => busy.push(why.as_str()),
            Condition::Unknown(why) => unknown.push(why.as_str()),
            Condition::Unhealthy(why) => unhealthy.push(why.as_str()),
            Condition::Drained => drained += 1,
        }
    }
    add(drained, "drained");
    for (whys, what) in [(busy, "in use outside Berth"), (unknown, "unreadable"), (unhealthy, "unhealthy")] {
        let distinct: Vec<&str> = BTreeSet::from_iter(whys.iter().copied()).into_iter().take(4).collect();
        add(whys.len() as u32, &format!("{what} ({})", distinct.join("; ")));
    }
    if need.request.gpu_share_mib.is_some() {
        let claimed = node.claimed(need, When::Now(job));
        let most = members(gpus).map(|position| node.room_left(position, &claimed)).max().unwrap_or(0);
        parts.push(format!("and at most {} to share on any", show_mebibytes(most)));
    }
    parts.join(", ")
}
