//! What the pages of jobs read and do. Each answer takes the same time however much there is of it.

use super::problem::{bad_request, problem};
use crate::commands::jobs::{Subject, elapsed, parse_state, progress};
use crate::commands::time_limits;
use crate::output::{json_metrics, timestamp};
use anyhow::Result;
use berth_client::{Api, Client};
use berth_model::text::plural;
use berth_proto::v1::{self, State, Target};
use serde::Deserialize;
use serde_json::{Map, Value, json};

const PAGE: u32 = 50;
const LOG_BYTES: u64 = 64 << 10;
/// A log may grow faster than it is read.
const MOST_LOG_BYTES: usize = 256 << 10;

#[derive(Deserialize, Default)]
#[serde(default)]
pub struct ListQuery {
    user: String,
    /// It may also be `live`.
    state: String,
    node: String,
    name: String,
    before: Option<u64>,
}

#[derive(Deserialize, Default)]
#[serde(default)]
pub struct PointsQuery {
    page: u32,
}

/// Which of a point's logs or output directories is meant.
#[derive(Deserialize, Default, Clone, Copy)]
#[serde(default)]
pub struct Part {
    member: usize,
    pub server: bool,
    pub outputs: bool,
}

pub fn row(job: v1::Job) -> Value {
    let counts = job.points.unwrap_or_default();
    json!({
        "id": job.id.to_string(),
        "name": job.name,
        "user": job.user,
        "state": job.state().word(),
        "done": counts.ended(),
        "total": counts.total(),
        "submitted_at": timestamp(job.submitted_at_ms),
        "elapsed": elapsed(&job),
        "limits": time_limits::summary(&job),
        "where_or_why": Subject::of_job(job).where_or_why(),
    })
}

pub async fn list(client: &Client, ListQuery { user, state, node, name, before }: ListQuery) -> Result<Value> {
    let states = state.split(',').filter(|word| !matches!(*word, "" | "live")).map(parse_state);
    let request = v1::ListJobsRequest {
        states: states.map(|state| state.map(Into::into).map_err(bad_request)).collect::<Result<_>>()?,
        with_ended: state != "live",
        user: user.trim().to_owned(),
        node: node.trim().to_owned(),
        name: name.trim().to_owned(),
        newest_first: true,
        before,
        limit: Some(PAGE + 1),
        after: 0,
    };
    let jobs = client.jobs(request).await?;
    Ok(
        json!({"has_older": jobs.len() > PAGE as usize, "jobs": jobs.into_iter().take(PAGE as usize).map(row).collect::<Value>()}),
    )
}

/// Gives the logs that a page can choose among.
fn logs_of(job: &v1::Job, attempt: &v1::Attempt) -> Vec<Value> {
    let mut logs = Vec::new();
    for (position, member) in attempt.each_member().iter().enumerate() {
        let name = (!attempt.members.is_empty()).then(|| attempt.member_name(position));
        if !member.is_support && !job.is_service {
            logs.push(json!({"name": name.as_deref().filter(|_| !job.has_server).unwrap_or("run"), "member": position, "server": false}));
        }
        if job.has_server {
            logs.push(json!({"name": name.as_deref().unwrap_or("server"), "member": position, "server": true}));
        }
    }
    logs
}

pub async fn one(client: &Client, target: Target) -> Result<Value> {
    let job = client.job(target.job, false).await?;
    let point = if target.point.is_some() { Some(client.point(target).await?) } else { None };
    let attempt = point.as_ref().map_or(&job.attempts, |point| &point.attempts).last().filter(|_| job.may_use);
    let members =
        attempt.into_iter().flat_map(|attempt| attempt.each_member().iter().enumerate().map(move |it| (attempt, it)));
    let outputs = members.filter(|(_, (_, member))| member.has_outputs).map(|(attempt, (position, _))| {
        json!({"member": position, "name": (!attempt.members.is_empty()).then(|| attempt.member_name(position))})
    });
    let counts = job.points.unwrap_or_default();
    let mut json = json!({
        "name": job.name,
        "state": point.as_ref().map_or(job.state(), v1::Point::state).word(),
        "may_use": job.may_use,
        "is_sweep": job.is_sweep && point.is_none(),
        "is_held": job.is_held,
        "done": counts.ended(),
        "total": counts.total(),
        "progress": progress(&job),
        "can_retry": point.as_ref().map_or(job.state().has_ended() && job.state() != State::Succeeded || counts.failed > 0, |it| it.state().has_ended() && it.state() != State::Succeeded),
        "logs": attempt.map(|attempt| logs_of(&job, attempt)).unwrap_or_default(),
        "outputs": outputs.collect::<Value>(),
    });
    let subject = match point {
        Some(point) => Subject::of_point(job, point),
        None => Subject::of_job(job),
    };
    json["facts"] = subject.facts().into_iter().filter(|(_, value)| !value.is_empty()).map(|it| json!(it)).collect();
    Ok(json)
}

pub async fn points(client: &Client, job: u64, PointsQuery { page }: PointsQuery) -> Result<Value> {
    let request = v1::GetPointsRequest { job, first: page.saturating_mul(PAGE).saturating_add(1), count: PAGE };
    let describe = |point: v1::Point| {
        let last = point.attempts.last();
        json!({
            "id": Target { job, point: Some(point.number) }.to_string(),
            "state": point.state().word(),
            "params": Map::from_iter(point.params.iter().map(|param| (param.name.clone(), param.value.clone().into()))),
            "metrics": json_metrics(last.map_or(&[], |attempt| &attempt.metrics)),
            "node": last.map(|attempt| &attempt.node),
            "reason": point.reason.lines().next(),
        })
    };
    let read = async |mut api: Api| {
        let mut pages = api.get_points(request).await?.into_inner();
        let mut points = Vec::new();
        while let Some(page) = pages.message().await? {
            points.extend(page.points.into_iter().map(describe));
        }
        Ok(json!({"points": points, "page_size": PAGE}))
    };
    client.call(read).await
}

async fn last_attempt(client: &Client, target: Target) -> Result<Option<v1::Attempt>> {
    Ok(client.point(Target { point: target.point.or(Some(1)), ..target }).await?.attempts.pop())
}

impl Part {
    /// Gives that member of the point's last attempt.
    pub async fn find(self, client: &Client, target: Target) -> Result<v1::Attempt> {
        let member = last_attempt(client, target).await?.and_then(|it| it.each_member().get(self.member).cloned());
        member.ok_or_else(|| problem(http::StatusCode::NOT_FOUND, format!("that part of job {target} hasn't run")))
    }

    pub fn log_request(self, target: Target, member: &v1::Attempt) -> v1::ReadLogRequest {
        let log = if self.server { v1::LogId::server(member.allocation) } else { v1::LogId::run(member.id) };
        v1::ReadLogRequest { target: Some(target), log: Some(log), ..Default::default() }
    }
}

/// Of a line that a progress bar redraws, only the last state stays.
fn as_text(log: &[u8]) -> String {
    let text = String::from_utf8_lossy(log);
    let last_states = text.lines().map(|line| line.trim_end_matches('\r').rsplit('\r').next().unwrap_or_default());
    crate::output::joined(last_states.map(|line| crate::output::plain_lines(&console::strip_ansi_codes(line))), "\n")
}

/// Gives the end of the log.
pub async fn log(client: &Client, target: Target, part: Part) -> Result<Value> {
    let request = part.log_request(target, &part.find(client, target).await?);
    let read = async |mut api: Api| {
        let mut end = api.read_log(v1::ReadLogRequest { tail_lines: Some(0), ..request }).await?.into_inner();
        let offset = end.message().await?.map_or(0, |chunk| chunk.offset).saturating_sub(LOG_BYTES);
        let mut chunks = api.read_log(v1::ReadLogRequest { offset, ..request }).await?.into_inner();
        let (mut bytes, mut note) = (Vec::new(), String::new());
        while bytes.len() < MOST_LOG_BYTES
            && let Some(chunk) = chunks.message().await?
        {
            bytes.extend(chunk.data);
            note = chunk.note;
        }
        let first_break = bytes.iter().position(|byte| *byte == b'\n').filter(|at| offset > 0 && at + 1 < bytes.len());
        Ok(json!({"text": as_text(&bytes[first_break.map_or(0, |at| at + 1)..]), "is_cut": offset > 0, "note": note}))
    };
    client.call(read).await
}

fn sample(seconds: f64, gpus: &[v1::GpuReading]) -> Value {
    let sum = |value: fn(&v1::GpuReading) -> Option<f64>| {
        gpus.iter().map(value).sum::<Option<f64>>().filter(|_| !gpus.is_empty())
    };
    json!({
        "seconds": seconds,
        "use_pct": sum(|gpu| gpu.utilization_pct.map(f64::from)).map(|sum| sum / gpus.len() as f64),
        "memory_gib": sum(|gpu| Some(gpu.memory_used_mib? as f64 / 1024.0)),
        "power_w": sum(|gpu| gpu.power_w),
    })
}

/// Gives the present reading of a run that goes on, and otherwise all that were kept of its first member.
pub async fn readings(client: &Client, target: Target) -> Result<Value> {
    let attempt = last_attempt(client, target).await?.unwrap_or_default();
    let is_live = attempt.state() == State::Running;
    let mut samples = Vec::new();
    if is_live {
        let now =
            client.call(async |mut api| Ok(api.stream_readings(target).await?.into_inner().message().await?)).await?;
        let gpus = Vec::from_iter(now.into_iter().flat_map(|it| it.points).flat_map(|running| running.gpus));
        samples.push(sample((berth_host::unix_time_ms().saturating_sub(attempt.started_at_ms) / 1000) as f64, &gpus));
    } else if attempt.has_history
        && let Ok(history) = client.read_history(target, &attempt).await?
    {
        samples.extend(history.samples.iter().map(|it| sample(it.at_ms as f64 / 1e3, &it.gpus)));
    }
    Ok(
        json!({"attempt": attempt.id.to_string(), "is_live": is_live, "is_group": attempt.members.len() > 1, "samples": samples}),
    )
}

/// Gives what to tell the user, or `None` if there is no such action.
pub async fn act(client: &Client, target: Target, action: &str) -> Result<Option<String>> {
    let key = berth_host::random_id()?;
    let act = async |mut api: Api| {
        let said = match action {
            "cancel" if api.cancel(target).await?.into_inner().had_ended => "It had already ended.".to_owned(),
            "cancel" => "It is cancelled.".to_owned(),
            "retry" => {
                let queued = api.retry(v1::RetryRequest { target: Some(target), key: key.clone() }).await?;
                format!("{} queued again.", plural(queued.into_inner().points, "point"))
            }
            "hold" | "release" => {
                let held = action == "hold";
                api.update_job(v1::UpdateJobRequest { job: target.job, held: Some(held), ..Default::default() })
                    .await?;
                if held { "No more of it starts. What runs goes on." } else { "It is released." }.to_owned()
            }
            _ => return Ok(None),
        };
        Ok(Some(said))
    };
    client.call(act).await
}
