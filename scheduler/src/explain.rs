//! Words for why work waits, or could never run. They are worked out only when someone asks.

use crate::Scheduler;
use crate::fit::{Misfit, Need, When};
use crate::gpu_set::{GpuSet, members};
use crate::job::Job;
use crate::node::{Condition, GpuInfo, Node};
use crate::types::*;
use berth_spec::units::{plural, show_duration, show_mebibytes};
use berth_spec::{Plan, Request};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

/// Beyond this many, nodes are only counted.
const NODES_NAMED: usize = 3;
const SHUNNED: &str = "passed over, since its points fail at once there";

/// Why no known node could ever run some of a job's points.
#[derive(Debug)]
pub struct Refusal {
    /// The job file's field that is at fault.
    pub field: &'static str,
    pub message: String,
    pub hint: String,
}

/// What has been worked out since the state last changed. It spares a listing a look at every node for every job.
#[derive(Default)]
pub struct Reasons(BTreeMap<(Need, Vec<bool>), String>);

fn all_of_a_node(request: &Request) -> &'static str {
    if request.exclusive { ", as `exclusive` counts all of a node's" } else { "" }
}

impl Scheduler {
    fn refusal_by_cap(&self, plan: &Plan, owner: &Owner) -> Option<Refusal> {
        let most = self.accounts.get(owner)?.max_gpus?;
        let charges = plan.lanes().iter().map(|lane| Arc::new(Request::clone(&lane.request)));
        let (gpus, request) =
            charges.map(|request| (self.least_charge(&request), request)).find(|(gpus, _)| *gpus > most)?;
        let (field, way_out) =
            if request.gpus > most { ("gpus", "ask for fewer") } else { ("exclusive", "remove `exclusive`") };
        Some(Refusal {
            field,
            message: format!(
                "this job needs {} at once{}, but {owner} may hold only {most}",
                plural(gpus, "GPU"),
                all_of_a_node(&request)
            ),
            hint: format!("{way_out}, or ask the admin to raise `--max-gpus`"),
        })
    }

    pub fn refusal(&self, plan: &Arc<Plan>, settings: &JobSettings) -> Option<Refusal> {
        if let Some(refusal) = self.refusal_by_cap(plan, &settings.owner) {
            return Some(refusal);
        }
        if self.nodes.is_empty() {
            let hint = "start `ctl agent` on a node, or queue the job anyway with `--allow-unplaceable`".to_owned();
            return Some(Refusal { field: "", message: "no node has joined this cluster yet".to_owned(), hint });
        }
        let job = Job::new(JobId::default(), plan.clone(), settings.clone(), JobProgress::default());
        let needs = |lane: usize| {
            let first = plan.lane_point(lane, 0).filter(|_| plan.warms_servers());
            let of_its_server = first.and_then(|first| plan.server_warmup(first).ok());
            let requests =
                [job.lanes[lane].request.clone()].into_iter().chain(of_its_server.map(|it| it.request.into()));
            requests.map(|request| job.need(request)).chain(job.warmup_need(lane))
        };
        let obstacle = |node: &Node, lane: usize| {
            let misses = needs(lane).filter_map(|need| Some((node.fit(&need, When::Ever).err()?, need)));
            misses.into_iter().find(|(misfit, _)| node.info.problem.is_none() || *misfit < Misfit::GpuCount)
        };
        let runs_nowhere = |lane: &usize| self.nodes.values().all(|node| obstacle(node, *lane).is_some());
        let lanes: Vec<usize> = (0..job.lanes.len()).filter(runs_nowhere).collect();
        let Some(&lane) = lanes.first() else {
            let runs_all = |node: &Node| (0..job.lanes.len()).all(|lane| obstacle(node, lane).is_none());
            return (plan.spec.pin && !self.nodes.values().any(runs_all)).then(|| Refusal {
                field: "pin",
                message: "no single node could run all of this sweep's points".to_owned(),
                hint: "remove `pin`".to_owned(),
            });
        };
        let misses = self.nodes.values().filter_map(|node| Some((obstacle(node, lane)?, node)));
        let ((misfit, need), node) = misses.max_by_key(|((misfit, _), node)| (*misfit, node.info.gpus.len()))?;
        let (field, way_out) = advice(misfit);
        let field =
            if misfit == Misfit::NoControl && need.request.power_limit_mw.is_none() { "gpu_clock" } else { field };
        let subject = match lanes.iter().map(|lane| plan.lane_len(*lane)).sum::<u32>() {
            count if count == plan.total() => "this job: it".to_owned(),
            count => {
                let first = plan.params(plan.lane_point(lane, 0).unwrap_or(1));
                format!("{count} of this sweep's {} points: the first ({first})", plan.total())
            }
        };
        let subject =
            if *need.request == *job.lanes[lane].request { subject } else { "this job: its warm-up".to_owned() };
        let cause = match misfit {
            Misfit::OtherNode => format!("the nodes are {}", list(self.nodes.keys().map(|name| name.to_string()))),
            _ if self.nodes.len() == 1 => format!("node {} {}", node.name, describe(node, &need, misfit, job.id)),
            _ => format!("the nearest match, node {}, {}", node.name, describe(node, &need, misfit, job.id)),
        };
        Some(Refusal {
            field,
            message: format!("no node could ever run {subject} {}, but {cause}", wants(&need)),
            hint: format!("{way_out}, or queue it anyway with `--allow-unplaceable`"),
        })
    }

    /// Why a point waits or, without one, why the job's first waiting point does.
    pub fn why_waiting(&self, id: JobId, point: Option<u32>, known: &mut Reasons) -> Option<String> {
        let job = self.jobs.get(&id).filter(|job| job.count(State::Pending) > 0)?;
        let is_pending = |point: &u32| self.point_state(PointId { job: id, point: *point }) == Some(State::Pending);
        let queued = job.lanes.iter().filter_map(|lane| Some(lane.queued.as_ref()?.1.point.point)).min();
        let point = point.or(queued).or_else(|| job.points().find(is_pending)).filter(is_pending)?;
        let lane = job.plan.lane_of(point);
        let warming = self.warming_nodes(job).map(|node| node.to_string());
        let (owner, request) = (&job.settings.owner, &job.lanes[lane].request);
        let on_reserved =
            self.reserved_nodes.iter().flat_map(|name| &self.nodes[name].allocations).map(|id| &self.allocations[id]);
        let mut victims = on_reserved.filter(|held| held.preempted_by == Some(id)).map(|held| held.point.job);
        Some(if job.settings.is_held {
            format!("held until `ctl release {id}`")
        } else if !job.waits_for.is_empty() {
            format!("waits for job {} to end", list(job.waits_for.iter().map(JobId::to_string)))
        } else if warming.clone().next().is_some() && job.count(State::Running) == 0 {
            format!("waits for its warm-up on node {}", list(warming))
        } else if let Some(earlier) = job.waits_in_series(point) {
            format!("waits for point {id}.{earlier}, which comes first in its `cutoff` series")
        } else if job.waits_for_a_round(point) {
            "waits for the points of an earlier round to start".to_owned()
        } else if self.is_a_server_warming(job, point) {
            "waits for the warm-up of its server".to_owned()
        } else if let Some(pause) = job.pause_left(point, self.now) {
            format!("it couldn't be started, and is tried again in {}", show_duration(pause))
        } else if job.is_full() {
            format!("`max_parallel` is {}, and that many are running", job.allocations.len())
        } else if let Some(most) = self.cap_in_the_way(job, lane) {
            format!(
                "needs {}{}, but {owner} has {} of the {most} allowed",
                plural(self.least_charge(request), "GPU"),
                all_of_a_node(request),
                self.accounts[owner].held
            )
        } else if let Some(victim) = victims.next() {
            format!("waits for job {victim}, which it has preempted, to stop")
        } else if !self.gpus_to_keep_off(job, point).is_empty() {
            "its retry waits for other GPUs than those it failed on".to_owned()
        } else if self.server_copies(job, lane) > 0 {
            "waits its turn on a shared server".to_owned()
        } else {
            let warmup = job.warmup_need(lane).filter(|_| job.warm.is_empty());
            let allowed = |node: &Node| !job.was_refused_by(point, &node.name);
            let need = || self.shunning_suspects(job, job.point_need(point, false), allowed);
            let need = warmup.unwrap_or_else(need);
            // Beside its request, all that matters of a job is which reservations let it in.
            let is_let_in = |name: &NodeName| self.nodes[name].reserved_against(id, &need).is_none();
            let key = (Need { lasts: None, ..need.clone() }, self.reserved_nodes.iter().map(is_let_in).collect());
            known.0.entry(key).or_insert_with(|| self.why_no_room(job, &need)).clone()
        })
    }

    fn why_no_room(&self, job: &Job, need: &Need) -> String {
        let mut misses: Vec<(Option<Misfit>, &Node)> =
            self.nodes.values().map(|node| (node.fit(need, When::Now(job.id)).err(), node)).collect();
        let is_candidate = |misfit: &Option<Misfit>, node: &Node| match misfit {
            Some(misfit) => !misfit.is_permanent() || (node.info.problem.is_some() && *misfit >= Misfit::GpuCount),
            None => true,
        };
        if misses.iter().any(|(misfit, node)| is_candidate(misfit, node)) {
            misses.retain(|(misfit, node)| is_candidate(misfit, node));
        }
        misses.sort_by_key(|(misfit, node)| std::cmp::Reverse((*misfit, (node.usable & !node.used.gpus).count_ones())));
        let mut parts = vec![wants(need)];
        parts.extend(misses.iter().take(NODES_NAMED).map(|(misfit, node)| match misfit {
            Some(misfit) => format!("node {} {}", node.name, describe(node, need, *misfit, job.id)),
            None => {
                format!("node {} has room, but an earlier point goes first or needs another kind of GPU", node.name)
            }
        }));
        match misses.len() {
            0 => parts.push("no node has joined yet".to_owned()),
            count if count > NODES_NAMED => {
                parts.push(format!("no room on {} either", plural(count - NODES_NAMED, "more node")))
            }
            _ => {}
        }
        parts.join("; ")
    }
}

fn list(items: impl Iterator<Item = String>) -> String {
    let items: Vec<String> = items.collect();
    let more = if items.len() > 8 { ", …" } else { "" };
    format!("{}{more}", items[..items.len().min(8)].join(", "))
}

fn wants(need: &Need) -> String {
    let request: &Request = &need.request;
    let pinned = |(node, gpus): &(NodeName, Vec<u32>)| format!("pinned to GPUs {gpus:?} of node {node}");
    let details = [
        request.gpu_model.as_ref().map(|model| format!("model `{model}`")),
        need.model.as_ref().map(|model| format!("{model}, like its other points")),
        (request.gpu_memory_mib > 0).then(|| format!("{} each", show_mebibytes(request.gpu_memory_mib))),
        (!request.gpu_ids.is_empty()).then(|| format!("among {:?}", Vec::from_iter(&request.gpu_ids))),
        request.fast_links.then(|| "fast links".to_owned()),
        request.power_limit_mw.map(|limit| format!("at {} W", f64::from(limit) / 1000.0)),
        request.gpu_clock_mhz.map(|clock| format!("at {clock} MHz")),
        (request.millicpus > 0).then(|| format!("{} CPUs", f64::from(request.millicpus) / 1000.0)),
        (request.memory_mib > 0).then(|| format!("{} of memory", show_mebibytes(request.memory_mib))),
        request.exclusive.then(|| "a node to itself".to_owned()),
        request.node.as_ref().map(|node| format!("on node {node}")),
        need.pin.as_ref().map(pinned),
    ];
    let labels = request.labels.iter().map(|(key, value)| format!("label {key}={value}"));
    let details: Vec<String> = details.into_iter().flatten().chain(labels).collect();
    let details = if details.is_empty() { String::new() } else { format!(" ({})", details.join(", ")) };
    format!("needs {}{details}", plural(request.gpus, "GPU"))
}

fn advice(misfit: Misfit) -> (&'static str, &'static str) {
    match misfit {
        Misfit::OtherNode => ("node", "name one of those"),
        Misfit::Labels => ("labels", "see the labels with `ctl nodes`"),
        Misfit::Cpus => ("cpus", "ask for fewer"),
        Misfit::Memory => ("memory", "ask for less"),
        Misfit::GpuIds => ("gpu_ids", "see the indexes with `ctl nodes`"),
        Misfit::GpuModel => ("gpu_model", "see the models with `ctl nodes`"),
        Misfit::GpuMemory => ("gpu_memory", "ask for less"),
        Misfit::NoControl => {
            ("power_limit", "run the agent as root (with SYS_ADMIN in a container), remove the setting")
        }
        Misfit::PowerRange => ("power_limit", "choose a limit in that range"),
        Misfit::ClockRange => ("gpu_clock", "choose a clock in that range"),
        Misfit::SlowLinks => ("interconnect", "use `interconnect: any`"),
        _ => ("gpus", "ask for fewer, leave such points out with `--where`"),
    }
}

/// Completes "node a …".
fn describe(node: &Node, need: &Need, misfit: Misfit, job: JobId) -> String {
    let distinct = |show: &dyn Fn(&GpuInfo) -> Option<String>| {
        let shown: BTreeSet<String> = node.info.gpus.iter().filter_map(show).collect();
        if shown.is_empty() { "none".to_owned() } else { list(shown.into_iter()) }
    };
    let claimed = node.claimed(need, When::Now(job));
    let kept = node
        .reserved_against(job, need)
        .map(|(holder, _)| format!(", counting what is kept for job {holder}"))
        .unwrap_or_default();
    match misfit {
        _ if misfit.is_permanent() && misfit >= Misfit::GpuCount && node.info.problem.is_some() => {
            format!("can't read its GPUs ({})", node.info.problem.as_deref().unwrap_or_default())
        }
        Misfit::OtherNode => "is another node".to_owned(),
        Misfit::Labels if node.info.labels.is_empty() => "has no labels".to_owned(),
        Misfit::Labels => format!("has {}", list(node.info.labels.iter().map(|(key, value)| format!("{key}={value}")))),
        Misfit::Cpus => format!("has {}", plural(node.info.millicpus / 1000, "CPU")),
        Misfit::Memory => format!("has {} of memory", show_mebibytes(node.info.memory_mib)),
        Misfit::GpuCount => format!("has {}", plural(node.info.gpus.len(), "GPU")),
        Misfit::GpuIds => format!("has the GPUs {:?}", node.indexes(node.select(|_| true))),
        Misfit::GpuModel | Misfit::SweepModel => {
            let count = |model: &str| node.select(|gpu| gpu.model == model).count_ones();
            format!("has {}", distinct(&|gpu| Some(format!("{} × {}", count(&gpu.model), gpu.model))))
        }
        Misfit::GpuMemory => format!("has GPUs with {}", distinct(&|gpu| gpu.memory_mib.map(show_mebibytes))),
        Misfit::NoControl => "has no right to set power limits or clocks".to_owned(),
        Misfit::PowerRange => {
            let watts =
                |(least, most): (u32, u32)| format!("{} to {} W", f64::from(least) / 1e3, f64::from(most) / 1e3);
            format!("allows {}", distinct(&|gpu| gpu.power_range_mw.map(watts)))
        }
        Misfit::ClockRange => {
            format!(
                "allows {}",
                distinct(&|gpu| gpu.clock_range_mhz.map(|(least, most)| format!("{least} to {most} MHz")))
            )
        }
        Misfit::SlowLinks => format!("has no {} GPUs that are all joined by fast links", need.request.gpus),
        Misfit::Unreachable => "is unreachable".to_owned(),
        Misfit::Closed => node.closed.clone().unwrap_or_default(),
        Misfit::Shunned => format!("is {SHUNNED}"),
        Misfit::Exclusive => format!("is taken by an exclusive job{kept}"),
        Misfit::NotEmpty => format!("has {}{kept}", plural(claimed.slots, "other job")),
        Misfit::CpusInUse => {
            format!("has {} CPUs left{kept}", node.info.millicpus.saturating_sub(claimed.millicpus) as f64 / 1e3)
        }
        Misfit::MemoryInUse => {
            format!(
                "has {} of memory left{kept}",
                show_mebibytes(node.info.memory_mib.saturating_sub(claimed.memory_mib))
            )
        }
        Misfit::SlotsInUse => format!("is at its `--max-jobs` of {}", node.info.slots),
        Misfit::GpusInUse => tally_gpus(node, need, job),
    }
}

fn tally_gpus(node: &Node, need: &Need, job: JobId) -> String {
    let suitable: GpuSet = node.pools(need).unwrap_or_default().iter().fold(0, |all, pool| all | pool);
    let gpus = suitable & !node.shunned_gpus(need);
    let (holder, reserved) = node.reserved_against(job, need).unwrap_or_default();
    let idle = gpus & !node.used.gpus;
    let mut parts = vec![format!("has {} free", (idle & node.usable & !reserved.gpus).count_ones())];
    let mut add = |count: usize, what: String| parts.extend((count > 0).then(|| format!("{count} {what}")));
    add((idle & node.usable & reserved.gpus).count_ones() as usize, format!("kept for job {holder}"));
    add((gpus & node.used.gpus).count_ones() as usize, "running Berth jobs".to_owned());
    add((suitable & !gpus).count_ones() as usize, SHUNNED.to_owned());
    let (mut busy, mut unknown, mut unhealthy, mut drained) = (Vec::new(), Vec::new(), Vec::new(), 0);
    for position in members(idle) {
        match &node.conditions[position] {
            Condition::Free => {}
            Condition::Busy(why) => busy.push(why.as_str()),
            Condition::Unknown(why) => unknown.push(why.as_str()),
            Condition::Unhealthy(why) => unhealthy.push(why.as_str()),
            Condition::Drained => drained += 1,
        }
    }
    add(drained, "drained".to_owned());
    for (whys, what) in [(busy, "in use outside Berth"), (unknown, "unreadable"), (unhealthy, "unhealthy")] {
        let distinct: Vec<&str> = BTreeSet::from_iter(whys.iter().copied()).into_iter().take(4).collect();
        add(whys.len(), format!("{what} ({})", distinct.join("; ")));
    }
    parts.join(", ")
}
