//! Spells out a point for the agent, which never sees a job file.

use super::{LiveJob, slurm};
use crate::storage::keys::Keys;
use berth_model::{Attempt, Metric, WARMUP_POINT};
use berth_proto::v1::{self, metric_source, server};
use berth_spec::claim::{Claim, OwnFile};
use berth_spec::{Command, MetricSource, Metrics, Mount, Params, Plan, Point, Ready, STEPS_KEY, Spec, Template, load};

/// With more, a user could keep GPUs through a timeout, a preemption and the admin's cancel.
const LONGEST_USERS_GRACE_MS: u64 = 15 * 60 * 1000;

pub fn pairs(params: &Params) -> Vec<v1::Pair> {
    params.iter().map(|(name, value)| v1::Pair { name: name.to_owned(), value: value.to_owned() }).collect()
}

pub fn metrics_by_name(metrics: impl Iterator<Item = Metric>) -> Metrics {
    metrics.map(|metric| (metric.name, metric.value)).collect()
}

pub fn metrics_as_list(metrics: Metrics) -> Vec<Metric> {
    metrics.into_iter().map(|(name, value)| Metric { name, value }).collect()
}

/// Gives a variable as a job gets it from its submitter. Berth's own are never passed on.
pub fn inherited(environment: &v1::Environment, name: &str) -> Option<String> {
    let variable = environment.variables.iter().find(|variable| variable.name == name.as_bytes())?;
    (!berth_spec::is_set_by_berth(name)).then(|| String::from_utf8_lossy(&variable.value).into_owned())
}

fn load_command(spec: &Spec, settings: &load::Settings) -> v1::Command {
    let settings = load::Settings { url: settings.url.clone().or_else(|| spec.server_url()), ..settings.clone() };
    v1::Command { words: vec![load::COMMAND.to_owned(), settings.to_json()], is_load: true, ..Default::default() }
}

fn measure(spec: &Spec) -> Option<v1::Measure> {
    if spec.load.is_some() {
        let [from, to] = [load::WINDOW_BEGINS, load::WINDOW_ENDS].map(|line| Some(format!("^{line}$")));
        return Some(v1::Measure { from, to, begins_anew: true });
    }
    let measure = spec.measure.as_ref()?;
    Some(v1::Measure { from: measure.from.clone(), to: measure.to.clone(), begins_anew: false })
}

fn templates<'a>(entries: impl Iterator<Item = (&'a str, &'a Template)>) -> Vec<v1::Pair> {
    entries.map(|(name, value)| v1::Pair { name: name.to_owned(), value: value.to_string() }).collect()
}

/// Gives the position among the job's servers of the one that the member at that position runs.
fn server_of(point: &Point, position: usize) -> usize {
    point.request.copies.get(position).map_or(0, |copy| copy.server)
}

/// It is for the member at that position. Where there is a server, only the first has a run.
pub fn work(spec: &Spec, point: &Point, position: usize) -> v1::Work {
    let command = |command: &Command| v1::Command {
        words: command.for_point(&point.params).words().to_vec(),
        shell: matches!(command, Command::Shell(_)),
        ..Default::default()
    };
    let index = server_of(point, position);
    let server = |server: &berth_spec::Server| v1::Server {
        run: Some(command(&server.run)),
        reset: server.reset.as_ref().map(command),
        ready: spec.readiness(server).map(|ready| match ready {
            Ready::Url(url) => server::Ready::ReadyUrl(url.to_string()),
            Ready::Regex(regex) => server::Ready::ReadyRegex(regex),
            Ready::Port(port) => server::Ready::ReadyPort(port.to_string()),
        }),
        shared: spec.shares_servers(),
        image: point.servers[index].image.clone(),
        env: templates(server.env()),
    };
    let mut server = spec.servers.get(index).map(server);
    // Of one server on several nodes, only the first answers.
    if let Some(worker) = server.as_mut().filter(|_| position > 0 && !spec.has_named_servers()) {
        worker.ready = None;
        worker.reset = None;
    }
    let run = spec.run.as_ref().map(command).or_else(|| Some(load_command(spec, point.load.as_deref()?)));
    let mount = |Mount { host, container, read_only }| v1::Mount { host, container, read_only };
    v1::Work {
        run: run.filter(|_| position == 0 || server.is_none()),
        server,
        params: pairs(&point.params),
        env: templates(spec.env()),
        workdir: if spec.sync && !spec.workdir_varies() {
            String::new()
        } else {
            point.workdir.clone().unwrap_or_default()
        },
        inherit_env: spec.inherit_env,
        ports: point.request.copies.get(position).map_or(point.request.ports, |copy| copy.ports),
        power_limit_mw: point.request.power_limit_mw,
        gpu_clock_mhz: point.request.gpu_clock_mhz,
        image: point.image.clone(),
        mounts: point.mounts.iter().cloned().map(mount).collect(),
        containers_inherit_env: spec.containers_inherit_env && spec.has_image(),
        measure: measure(spec).filter(|_| position == 0),
        // A Slurm script says for itself which of its commands span the nodes.
        sets_torch_variables: spec.has_nodes() && spec.slurm.is_none(),
    }
}

pub fn metric_sources(spec: &Spec, claims: &[Claim]) -> Vec<v1::MetricSource> {
    let source = |metric: &berth_spec::Metric| {
        let kind = match &metric.source {
            MetricSource::Regex(regex) => metric_source::Kind::Regex(regex.clone()),
            MetricSource::File { glob, key } => {
                let own =
                    claims.iter().filter(|claim| claim.metrics.contains(&metric.name)).flat_map(|claim| &claim.own);
                let own =
                    own.cloned().map(|OwnFile { glob, of_any_point }| metric_source::OwnFile { glob, of_any_point });
                let file = metric_source::File { glob: glob.to_string(), key: key.to_string(), own: own.collect() };
                metric_source::Kind::File(file)
            }
            MetricSource::Expr(_) => return None,
        };
        Some(v1::MetricSource { name: metric.name.clone(), kind: Some(kind) })
    };
    spec.metrics.iter().filter_map(source).collect()
}

/// Gives what an attempt of that point runs.
pub fn point_of(plan: &Plan, number: u32, attempt: &Attempt) -> anyhow::Result<Point> {
    Ok(attempt.warms_for.map_or_else(|| plan.point(number), |waiting| plan.server_warmup(waiting))?)
}

impl LiveJob {
    fn limits(&self, number: u32, point: &Point, position: usize) -> v1::Limits {
        let timeout = self.timeout_of(number, point.limits.timeout);
        let ready_timeout =
            point.servers.get(server_of(point, position)).map_or(slurm::STEPS_TIMEOUT, |it| it.ready_timeout);
        let ready_timeout = ready_timeout.min(self.record.max_timeout.unwrap_or(ready_timeout));
        let mut stop_grace_ms = point.limits.stop_grace.as_millis() as u64;
        if self.record.owner.user().is_some() {
            stop_grace_ms = stop_grace_ms.min(LONGEST_USERS_GRACE_MS);
        }
        v1::Limits {
            timeout_ms: timeout.map(|timeout| timeout.as_millis() as u64),
            stop_signal: point.limits.stop_signal,
            stop_grace_ms,
            ready_timeout_ms: ready_timeout.as_millis() as u64,
            millicpus: point.request.millicpus,
            memory_mib: point.request.memory_mib,
            requeue_after_ms: self.plan.spec.requeue_after.map(|period| period.as_millis() as u64),
        }
    }

    /// Gives what the member at that position left in the last attempt in which it had a checkpoint directory.
    fn checkpoint(&self, number: u32, position: usize, keys: &Keys) -> Option<v1::Checkpoint> {
        let earlier = self.point(number).filter(|_| number != WARMUP_POINT)?.attempts.iter().rev();
        let mut members = earlier
            .filter(|it| !it.is_running())
            .filter_map(|it| Some((it.id.of_member(position), it.members.get(position)?)));
        let (id, member) = members.find(|(_, member)| member.has_checkpoint.is_some())?;
        member.has_checkpoint?.then(|| v1::Checkpoint {
            attempt: id.0,
            node: member.node.to_string(),
            key: member.outputs.is_shipped_whole().then(|| keys.checkpoint_key(id)),
        })
    }

    /// Notes in a new attempt which server each member is a copy of, and which have no run.
    pub fn give_roles(&self, number: u32, attempt: &mut Attempt) -> anyhow::Result<()> {
        let spec = &self.plan.spec;
        let copies =
            if spec.has_named_servers() { point_of(&self.plan, number, attempt)?.request.copies } else { Vec::new() };
        for (position, member) in attempt.members.iter_mut().enumerate() {
            member.server = copies.get(position).and_then(|copy| spec.servers[copy.server].name.clone());
            member.is_support = position > 0 && (spec.has_server() || spec.slurm.is_some());
        }
        Ok(())
    }

    /// Gives the orders of the members at these positions.
    pub fn start_orders(
        &self,
        number: u32,
        attempt_number: u32,
        attempt: &Attempt,
        positions: impl Iterator<Item = usize>,
        keys: &Keys,
    ) -> anyhow::Result<Vec<(usize, v1::Start)>> {
        let record = &self.record;
        let spec = &self.plan.spec;
        let point = point_of(&self.plan, number, attempt)?;
        let group = self.group(attempt);
        let cues = attempt.members.is_group().then(|| (group.roster(), group.stages(), attempt.members.ranks()));
        let steps_key = (spec.slurm.is_some() && attempt.members.len() > 1).then(|| keys.steps_key(attempt.id));

        let order = |position: usize| {
            let member = &attempt.members[position];
            let mut work = work(spec, &point, position);
            if let Some(script) = &spec.slurm {
                let directory = (!spec.sync).then(|| self.directory());
                let run = slurm::Run { job: record, number, point: &point, node: &member.node };
                run.wrap(script, directory.as_deref(), position, &mut work);
            }
            let mut limits = self.limits(number, &point, position);
            // A support lasts for as long as the first member does.
            limits.timeout_ms.take_if(|_| member.is_support);
            let mut environment = (*self.environment).clone();
            environment.secrets.extend(
                steps_key.clone().map(|key| v1::environment::Variable { name: STEPS_KEY.into(), value: key.into() }),
            );
            let membership = cues.as_ref().map(|(roster, stages, ranks)| v1::Membership {
                position: position as u32,
                rank: ranks[position],
                is_across_nodes: point.request.nodes > 1 || point.request.spread,
                is_support: member.is_support,
                is_first_on_node: !ranks[..position].contains(&ranks[position]),
                sends_samples: group.follows_window(position),
                copy: point.request.copies.get(position).map(|copy| copy.number),
                cue: Some(group.cue(roster, position, stages[position])),
            });
            let claims = || self.claims(number, attempt_number, attempt);
            let start = v1::Start {
                attempt: attempt.id.of_member(position).0,
                allocation: attempt.allocation.of_member(position).0,
                job: record.id.0,
                point: number,
                attempt_number,
                round: self.plan.round(number),
                gpu_ids: member.gpus(),
                gpu_share_mib: member.share_mib(),
                work: Some(work),
                limits: Some(limits),
                metrics: if position == 0 { metric_sources(spec, &claims()) } else { Vec::new() },
                environment: Some(environment),
                owner: record
                    .owner
                    .user()
                    .map(|user| v1::Owner { user: user.to_string(), unix_account: record.unix_account.clone() }),
                snapshot: record.snapshot.clone(),
                interactive: record.is_interactive && position == 0,
                traceparent: record.traceparent.clone().unwrap_or_default(),
                membership,
                checkpoint: self.checkpoint(number, position, keys),
            };
            (position, start)
        };
        Ok(positions.map(order).collect())
    }
}
