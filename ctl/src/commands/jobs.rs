//! `ctl jobs` and `ctl show`.

use crate::cluster;
use crate::commands::answer;
use crate::commands::time_limits;
use crate::output::{
    self, joined, json_metrics, json_number, json_text, note, or_dash, plain, readable, stdout, timestamp,
};
use anyhow::Result;
use berth_client::Id;
use berth_model::text::{short_list, show_duration, show_mebibytes};
use berth_proto::v1::{self, State, Target};
use berth_results::json_members;
use clap::builder::NonEmptyStringValueParser;
use serde_json::{Map, Value, json};
use std::io::Write;
use std::time::Duration;

#[derive(clap::Args)]
pub struct ListFlags {
    /// Include those that have ended
    #[arg(short, long)]
    all: bool,
    /// At most this many, the oldest first
    #[arg(short = 'n', long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    limit: Option<u32>,
    /// Only those with a higher id
    #[arg(long, value_name = "ID", default_value = "0", hide_default_value = true)]
    after: u64,
    #[command(flatten)]
    filter: Filter,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub struct Filter {
    /// Only this user's jobs
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    user: Option<String>,
    /// Only jobs in one of these states
    #[arg(long, value_name = "STATE,…", value_delimiter = ',', value_parser = parse_state)]
    state: Vec<State>,
    /// Only jobs that run on this node, or that have ended and ran there
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    node: Option<String>,
}

pub fn parse_state(text: &str) -> Result<State, String> {
    let word = text.trim().to_lowercase().replace(['-', ' '], "_");
    let known = berth_model::State::ALL;
    let found = known.into_iter().find(|state| state.word() == word);
    found.map(State::from).ok_or_else(|| format!("the states are {}", joined(known.map(|state| state.word()), ", ")))
}

impl From<Filter> for v1::ListJobsRequest {
    fn from(Filter { user, state, node }: Filter) -> v1::ListJobsRequest {
        v1::ListJobsRequest {
            user: user.unwrap_or_default(),
            states: state.into_iter().map(Into::into).collect(),
            node: node.unwrap_or_default(),
            ..Default::default()
        }
    }
}

#[derive(clap::Args)]
pub struct ShowFlags {
    id: Id,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Print a job file that submits the job again, with its flags and the values that it read from files
    #[arg(long, conflicts_with = "json")]
    spec: bool,
}

/// A job or a point, which are shown alike.
pub struct Subject {
    id: Target,
    job: v1::Job,
    params: Vec<v1::Pair>,
}

impl Subject {
    pub fn of_job(job: v1::Job) -> Subject {
        Subject { id: Target { job: job.id, point: None }, job, params: Vec::new() }
    }

    pub fn of_point(job: v1::Job, point: v1::Point) -> Subject {
        let one = |state| u32::from(point.state() == state);
        let points = v1::PointCounts {
            pending: one(State::Pending),
            running: one(State::Running),
            succeeded: one(State::Succeeded),
            failed: one(State::Failed),
            timed_out: one(State::TimedOut),
            cancelled: one(State::Cancelled),
            skipped: one(State::Skipped),
            lost: one(State::Lost),
        };
        let last = point.attempts.last().filter(|_| point.state().has_ended());
        let is_pending = point.state() == State::Pending;
        let job = v1::Job {
            state: point.state,
            started_at_ms: point.attempts.first().map_or(0, |attempt| attempt.started_at_ms),
            finished_at_ms: last.map_or(0, |attempt| attempt.finished_at_ms),
            reason: point.reason,
            points: Some(points),
            is_sweep: false,
            answer: None,
            warnings: Vec::new(),
            queue_position: job.queue_position.filter(|_| is_pending),
            estimated_finish_at_ms: 0,
            time_limits: point.time_limits,
            attempts: point.attempts,
            ..job
        };
        Subject { id: Target { job: job.id, point: Some(point.number) }, job, params: point.params }
    }

    /// The attempt that the state comes from. One that waits for a retry has none.
    fn attempt(&self) -> Option<&v1::Attempt> {
        self.job.attempts.last().filter(|_| self.job.state() != State::Pending)
    }

    fn address(&self) -> &str {
        self.attempt().filter(|attempt| attempt.state() == State::Running).map_or("", |attempt| &attempt.address)
    }

    pub fn where_or_why(&self) -> String {
        self.job.reason.lines().next().map_or_else(|| self.attempt().map(place).unwrap_or_default(), str::to_owned)
    }

    fn estimate(&self) -> Option<String> {
        Some(format!("ends in about {}, at {}", time_left(&self.job)?, timestamp(self.job.estimated_finish_at_ms)?))
    }

    pub fn to_json(&self) -> Value {
        let job = &self.job;
        let attempt = self.attempt();
        let counts = self.job.points.unwrap_or_default();
        let by_state = counts.by_state().map(|(state, count)| (state.word(), count.into()));
        let limits = job.time_limits.unwrap_or_default();
        let seconds = |ms: Option<u64>| json_number(ms.map(|ms| ms as f64 / 1e3));
        json!({
            "id": self.id.to_string(),
            "name": job.name,
            "user": job.user,
            "state": job.state().word(),
            "reason": json_text(&job.reason),
            "exit_code": attempt.and_then(|attempt| attempt.exit_code),
            "node": attempt.map(|attempt| &attempt.node),
            "gpu_ids": attempt.map_or(&[][..], |attempt| &attempt.gpu_ids),
            "gpu_model": attempt.map(|attempt| json_text(&attempt.gpu_model)),
            "gpu_share_mib": attempt.and_then(|attempt| attempt.gpu_share_mib),
            "members": json_members(attempt),
        "servers": attempt.map_or(json!([]), servers_json),
        "address": json_text(self.address()),
            "submitted_at": timestamp(job.submitted_at_ms),
            "started_at": timestamp(job.started_at_ms),
            "finished_at": timestamp(job.finished_at_ms),
            "params": Map::from_iter(self.params.iter().map(|param| (param.name.clone(), param.value.clone().into()))),
            "priority": (!job.state().has_ended()).then_some(job.priority),
            "held": job.is_held,
            "timeout_s": seconds(limits.timeout_ms),
            "time_left_s": seconds(limits.left_ms),
            "idle_s": seconds(limits.idle_ms),
            "queue_position": job.queue_position,
            "estimated_finish_at": timestamp(job.estimated_finish_at_ms),
            "answer": job.answer.as_ref().map(|answer| answer::ids(job, answer)),
            "warnings": job.warnings,
            "attempts": job.attempts.iter().zip(1..).map(attempt_json).collect::<Value>(),
            "points": Map::from_iter(by_state.into_iter().chain([("total".to_owned(), counts.total().into())])),
        })
    }

    pub fn facts(&self) -> Vec<(String, String)> {
        let job = &self.job;
        let attempt = self.attempt().cloned().unwrap_or_default();
        let metrics = attempt.metrics.iter().filter(|metric| metric.value.is_some());
        let [timeout, left, idle] = time_limits::in_words(job).map(Option::unwrap_or_default);
        let facts = [
            ("id", self.id.to_string()),
            ("name", job.name.clone()),
            ("user", job.user.clone()),
            ("state", job.state().word()),
            ("reason", job.reason.clone()),
            ("in queue", joined(job.queue_position.map(|place| format!("place {place}")), "")),
            ("priority", joined(Some(job.priority).filter(|priority| *priority != 0), "")),
            ("points", if job.is_sweep { progress(job) } else { String::new() }),
            ("params", joined(self.params.iter().map(|param| format!("{}={}", param.name, param.value)), " ")),
            ("exit code", joined(attempt.exit_code, "")),
            ("node", place(&attempt)),
            ("members", members(&attempt)),
            ("address", self.address().to_owned()),
            ("submitted", timestamp(job.submitted_at_ms).unwrap_or_default()),
            ("started", timestamp(job.started_at_ms).unwrap_or_default()),
            ("finished", timestamp(job.finished_at_ms).unwrap_or_default()),
            ("estimate", self.estimate().unwrap_or_default()),
            ("elapsed", elapsed(job).unwrap_or_default()),
            (time_limits::NAMES[0], timeout),
            (time_limits::NAMES[1], left),
            (time_limits::NAMES[2], idle),
            ("output", attempt.output_dir.clone()),
            ("metrics", joined(metrics.map(|metric| format!("{}={}", metric.name, readable(metric.value))), " ")),
            ("warnings", [&job.warnings[..], &attempt.warnings].concat().join("\n")),
        ];
        let earlier = job.attempts.iter().zip(1..).filter(|(earlier, _)| earlier.id != attempt.id);
        let earlier = earlier.map(|(earlier, number): (_, u32)| {
            (
                format!("attempt {number}"),
                format!("{} on {}: {}", earlier.state().word(), place(earlier), earlier.reason)
                    .trim_end_matches(": ")
                    .to_owned(),
            )
        });
        facts.into_iter().map(|(name, value)| (name.to_owned(), value)).chain(earlier).collect()
    }
}

fn attempt_json((attempt, number): (&v1::Attempt, u32)) -> Value {
    json!({
        "number": number,
        "state": attempt.state().word(),
        "reason": json_text(&attempt.reason),
        "exit_code": attempt.exit_code,
        "node": attempt.node,
        "gpu_ids": attempt.gpu_ids,
    "members": json_members(Some(attempt)),
    "servers": servers_json(attempt),
        "gpu_model": json_text(&attempt.gpu_model),
        "started_at": timestamp(attempt.started_at_ms),
        "finished_at": timestamp(attempt.finished_at_ms),
        "output_dir": json_text(&attempt.output_dir),
        "metrics": json_metrics(&attempt.metrics),
        "warnings": attempt.warnings,
    })
}

fn servers_json(attempt: &v1::Attempt) -> Value {
    let server = |(copy, it): (usize, &v1::Attempt)| json!({"name": it.server, "copy": copy, "rank": it.rank, "node": it.node, "gpu_ids": it.gpu_ids, "address": json_text(&it.address)});
    attempt.server_copies().map(server).collect()
}

/// Gives `2 nodes: a, b`.
pub fn nodes_of(attempt: &v1::Attempt) -> String {
    let nodes = attempt.gpus_by_node();
    format!("{} nodes: {}", nodes.len(), short_list(nodes.iter().map(|(node, _)| node)))
}

/// There is a line for each member of a group.
fn members(attempt: &v1::Attempt) -> String {
    let line =
        |(position, member): (usize, &v1::Attempt)| format!("{}: {}", attempt.member_name(position), place(member));
    joined(attempt.members.iter().enumerate().map(line), "\n")
}

fn place(attempt: &v1::Attempt) -> String {
    if attempt.members.iter().any(|member| member.rank > 0) {
        nodes_of(attempt)
    } else if attempt.gpu_ids.is_empty() {
        attempt.node.clone()
    } else {
        let share = attempt.gpu_share_mib.map(|mib| format!("{} of ", show_mebibytes(mib))).unwrap_or_default();
        format!("{}, {share}GPU {} ({})", attempt.node, joined(&attempt.gpu_ids, ","), attempt.gpu_model)
    }
}

pub fn elapsed(job: &v1::Job) -> Option<String> {
    let end = Some(job.finished_at_ms).filter(|end| *end > 0).unwrap_or_else(berth_host::unix_time_ms);
    (job.started_at_ms > 0).then(|| show_duration(Duration::from_millis(end.saturating_sub(job.started_at_ms))))
}

pub fn time_left(job: &v1::Job) -> Option<String> {
    let left_ms = job.estimated_finish_at_ms.saturating_sub(berth_host::unix_time_ms());
    (job.estimated_finish_at_ms > 0).then(|| show_duration(Duration::from_secs(left_ms.div_ceil(1000))))
}

/// `3/8 done: 4 pending, 1 running, 3 succeeded`.
pub fn progress(job: &v1::Job) -> String {
    let counts = job.points.unwrap_or_default();
    if job.is_search && counts.pending > 0 {
        return format!("searching among {}: {} done, {} running", counts.total(), counts.ended(), counts.running);
    }
    let present = counts
        .by_state()
        .into_iter()
        .filter(|(_, count)| *count > 0)
        .map(|(state, count)| format!("{count} {}", state.word()));
    format!("{}/{} done: {}", counts.ended(), counts.total(), joined(present, ", "))
}

pub async fn list(ListFlags { all, limit, after, filter, json: as_json }: ListFlags) -> Result<()> {
    let request = v1::ListJobsRequest::from(filter);
    let has_filter = request != v1::ListJobsRequest::default();
    let jobs = cluster::connect().await?.jobs(v1::ListJobsRequest { with_ended: all, after, limit, ..request }).await?;
    if !as_json && jobs.is_empty() {
        note(if has_filter {
            "no job matches"
        } else if all {
            "there are no jobs"
        } else {
            "no job waits or runs; --all lists those that have ended"
        });
        return Ok(());
    }
    // A column that no job has anything in is left out.
    let mut is_shown = [false; 3];
    for words in jobs.iter().map(time_limits::in_words) {
        is_shown = std::array::from_fn(|at| is_shown[at] || words[at].is_some());
    }
    let subjects = jobs.into_iter().map(Subject::of_job);
    if as_json {
        return Ok(output::json_array(&mut stdout(), subjects.map(|subject| subject.to_json()))?);
    }
    let rows = subjects.map(|subject| {
        let job = &subject.job;
        let counts = job.points.unwrap_or_default();
        let done = format!("{}/{}", counts.ended(), counts.total());
        let limits = time_limits::in_words(job).into_iter().zip(is_shown).filter(|it| it.1).map(|it| or_dash(it.0));
        let first = [
            subject.id.to_string(),
            job.name.clone(),
            job.user.clone(),
            job.state().word(),
            done,
            or_dash(elapsed(job)),
        ];
        first.into_iter().chain(limits).chain([subject.where_or_why()]).collect()
    });
    let limits = time_limits::NAMES.into_iter().zip(is_shown).filter(|it| it.1).map(|it| it.0);
    let header = ["id", "name", "user", "state", "done", "elapsed"].into_iter().chain(limits).chain(["where or why"]);
    Ok(output::table(&mut stdout(), &Vec::from_iter(header), rows)?)
}

pub async fn show(ShowFlags { id, json: as_json, spec }: ShowFlags) -> Result<()> {
    let (client, target) = cluster::find(&id).await?;
    let job = client.job(if spec { id.job(&client).await? } else { target.job }, spec).await?;
    if spec {
        let mut out = stdout();
        return Ok(out.write_all(berth_spec::job_file(&job.job_json)?.as_bytes()).and_then(|()| out.flush())?);
    }
    let subject = match target.point {
        Some(_) => Subject::of_point(job, client.point(target).await?),
        None => Subject::of_job(job),
    };
    let mut out = stdout();
    if as_json {
        writeln!(out, "{:#}", subject.to_json())?;
    } else {
        let answer =
            answer::fetch(&client, &subject.job).await.into_iter().map(|line| (line.label.to_owned(), line.text));
        for (name, value) in subject.facts().into_iter().chain(answer) {
            for (index, line) in value.lines().enumerate() {
                writeln!(out, "{:<11}{}", if index == 0 { &name } else { "" }, plain(line))?;
            }
        }
    }
    Ok(out.flush()?)
}
