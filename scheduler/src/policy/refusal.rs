//! Refuses, at submit, a job that no known node could ever run.

use super::Policy;
use super::misfits::{describe, wants};
use crate::cluster::{Misfit, Need, Node, When};
use crate::job::Job;
use berth_model::text::{plural, short_list};
use berth_model::{Charge, Waiting};

#[derive(Debug)]
pub struct Refusal {
    /// The job file's field that is at fault, if one is.
    pub field: Option<&'static str>,
    pub message: String,
    pub hint: String,
    /// Whether the job needs GPUs, and even the nearest match has none.
    pub lacks_any_gpu: bool,
}

impl Refusal {
    pub fn new(field: Option<&'static str>, message: impl Into<String>, hint: impl Into<String>) -> Refusal {
        Refusal { field, message: message.into(), hint: hint.into(), lacks_any_gpu: false }
    }
}

/// Why one node could never run a lane.
struct Obstacle<'a> {
    node: &'a Node,
    misfit: Misfit,
    need: Need,
}

/// A lane needs room for its points, for the warm-up of its server, and for that of the node.
fn needs_of(job: &Job, lane: usize) -> Vec<Need> {
    let plan = job.plan();
    let mut needs = vec![job.need(job.lane_request(lane).clone())];
    if plan.warms_servers()
        && let Some(Ok(warmup)) = plan.lane_point(lane, 0).map(|first| plan.server_warmup(first))
    {
        needs.push(job.need(warmup.request.into()));
    }
    needs.extend(job.warmup_need(lane));
    needs
}

fn obstacle<'a>(job: &Job, lane: usize, node: &'a Node) -> Option<Obstacle<'a>> {
    needs_of(job, lane).into_iter().find_map(|need| {
        let misfit = node.fit(&need.of_one_node(), When::Ever).err().filter(|misfit| !node.may_hide_a_fit(*misfit))?;
        Some(Obstacle { node, misfit, need })
    })
}

impl Policy<'_> {
    pub fn refusal(&self, job: &Job) -> Option<Refusal> {
        if let Some(refusal) = self.refusal_by_cap(job) {
            return Some(refusal);
        }
        let nodes = || self.cluster.nodes();
        if nodes().len() == 0 {
            let hint = "start `ctl agent` on a node, or queue the job anyway with `--allow-unplaceable`";
            return Some(Refusal::new(None, "no node has joined this cluster yet", hint));
        }
        let lanes = || 0..job.lane_count();
        let homeless = Vec::from_iter(lanes().filter(|lane| nodes().all(|node| obstacle(job, *lane, node).is_some())));
        let runs_all = |node: &Node| lanes().all(|lane| obstacle(job, lane, node).is_none());
        if !homeless.is_empty() {
            self.refusal_of_lanes(job, &homeless)
        } else if job.plan().spec.pin && !nodes().any(runs_all) {
            Some(Refusal::new(Some("pin"), "no single node could run all of this sweep's points", "remove `pin`"))
        } else {
            lanes().find_map(|lane| self.refusal_of_a_group(job, lane))
        }
    }

    /// It is for a lane of which some node could run a part.
    fn refusal_of_a_group(&self, job: &Job, lane: usize) -> Option<Refusal> {
        let is_too_wide = |need: &Need| need.request.is_wide() && !self.cluster.has_room(need, When::Ever, |_| true);
        let need = needs_of(job, lane).into_iter().find(is_too_wide)?;
        let of_one_node = need.of_one_node();
        let misfits = Vec::from_iter(self.cluster.nodes().map(|node| (node, node.fit(&of_one_node, When::Ever).err())));
        let able = misfits.iter().filter(|(_, misfit)| misfit.is_none()).count();
        let unread = misfits.iter().filter(|(node, misfit)| misfit.is_some_and(|it| node.may_hide_a_fit(it))).count();
        let wanted = need.request.node_count() as usize;
        if unread > 0 && able + unread >= wanted {
            return None;
        }
        let (field, cause) = match able {
            _ if need.request.spread => ("servers", "they don't fit the nodes even when those are empty".to_owned()),
            _ if able >= wanted => ("nodes", "too few nodes have one model of GPU".to_owned()),
            _ => ("nodes", format!("the cluster has only {} like that", plural(able, "node"))),
        };
        let plan = job.plan();
        let subject = match plan.lane_point(lane, 0) {
            Some(point) if job.lane_count() > 1 => format!("the point with {}", plan.params(point)),
            _ => "this job".to_owned(),
        };
        let hint = "ask for fewer, or queue it anyway with `--allow-unplaceable`";
        Some(Refusal::new(Some(field), format!("{subject} could never run: it {}, but {cause}", wants(&need)), hint))
    }

    fn refusal_by_cap(&self, job: &Job) -> Option<Refusal> {
        let owner = job.owner();
        let most = self.accounts.cap(owner)?;
        let mut requests = (0..job.lane_count()).map(|lane| job.lane_request(lane));
        let request = requests.find(|request| self.least_charge(request) > Charge::whole(most))?;
        let gpus = self.least_charge(request).with_noun();
        let note = if request.exclusive { Waiting::ALL_OF_A_NODE } else { "" };
        let (field, way_out) =
            if request.total_gpus() > most { ("gpus", "ask for fewer") } else { ("exclusive", "remove `exclusive`") };
        Some(Refusal::new(
            Some(field),
            format!("this job needs {gpus} at once{note}, but {owner} may hold only {most}"),
            format!("{way_out}, or ask the admin to raise `--max-gpus`"),
        ))
    }

    /// It speaks of the first of the lanes, and of the node that comes nearest to running that.
    fn refusal_of_lanes(&self, job: &Job, lanes: &[usize]) -> Option<Refusal> {
        let plan = job.plan();
        let lane = *lanes.first()?;
        let obstacles = self.cluster.nodes().filter_map(|node| obstacle(job, lane, node));
        let Obstacle { node, misfit, need } = obstacles.max_by_key(|it| (it.misfit, it.node.gpus().len()))?;
        let count: u32 = lanes.iter().map(|lane| plan.lane_len(*lane)).sum();
        let subject = if need.request != *job.lane_request(lane) {
            "this job: its warm-up".to_owned()
        } else if count == plan.total() {
            "this job: it".to_owned()
        } else {
            let first = plan.params(plan.lane_point(lane, 0)?);
            format!("{count} of this sweep's {} points: the first ({first})", plan.total())
        };
        let lack = describe(self.cluster, node, &need.of_one_node(), misfit, job.id());
        let cause = if misfit == Misfit::OtherNode {
            format!("the nodes are {}", short_list(self.cluster.nodes().map(|node| &node.name)))
        } else if self.cluster.nodes().len() == 1 {
            format!("node {} {lack}", node.name)
        } else {
            format!("the nearest match, node {}, {lack}", node.name)
        };
        let (field, way_out) = advice(misfit, &need);
        Some(Refusal {
            field: Some(field),
            message: format!("no node could ever run {subject} {}, but {cause}", wants(&need)),
            hint: format!("{way_out}, or queue it anyway with `--allow-unplaceable`"),
            lacks_any_gpu: misfit == Misfit::GpuCount && node.gpus().is_empty(),
        })
    }
}

/// Gives the field that is at fault, and the way out.
fn advice(misfit: Misfit, need: &Need) -> (&'static str, &'static str) {
    match misfit {
        Misfit::OtherNode => ("node", "name one of those"),
        Misfit::Labels => ("labels", "see the labels with `ctl nodes`"),
        Misfit::Cpus => ("cpus", "ask for fewer"),
        Misfit::Memory => ("memory", "ask for less"),
        Misfit::GpuIds => ("gpu_ids", "see the indexes with `ctl nodes`"),
        Misfit::GpuModel => ("gpu_model", "see the models with `ctl nodes`"),
        Misfit::GpuMemory => ("gpu_memory", "ask for less"),
        Misfit::GpuShare => ("gpu_share", "ask for less, or for a whole GPU"),
        Misfit::NoControl => {
            let field = if need.request.power_limit_mw.is_some() { "power_limit" } else { "gpu_clock" };
            (field, "run the agent as root (with SYS_ADMIN in a container), remove the setting")
        }
        Misfit::PowerRange => ("power_limit", "choose a limit in that range"),
        Misfit::ClockRange => ("gpu_clock", "choose a clock in that range"),
        Misfit::SlowLinks => ("interconnect", "use `interconnect: any`"),
        _ if !need.request.copies.is_empty() && !need.request.spread => {
            ("servers", "let them lie on several nodes with `spread: true`, ask for fewer")
        }
        _ => ("gpus", "ask for fewer, leave such points out with `--where`"),
    }
}
