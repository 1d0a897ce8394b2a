//! The commands that change a job: `cancel`, `retry`, `rm`, `hold`, `release` and `update`.

use crate::cluster;
use crate::commands::jobs::Filter;
use crate::output::{failure, note};
use anyhow::Result;
use berth_client::Client;
use berth_client::Id;
use berth_model::text::{plural, short_list};
use berth_proto::v1::{ListJobsRequest, RemoveJobsRequest, RetryRequest, State, Target, UpdateJobRequest};
use berth_spec::units::{self};
use clap::Args;

#[derive(Args)]
pub struct CancelFlags {
    #[arg(value_name = "ID", required_unless_present = "Filter", conflicts_with = "Filter")]
    ids: Vec<Id>,
    #[command(flatten)]
    filter: Filter,
}

#[derive(Args)]
pub struct UpdateFlags {
    #[arg(value_parser = Id::parse_job)]
    id: Id,
    #[command(flatten)]
    changes: Changes,
}

#[derive(Args)]
#[group(required = true, multiple = true)]
struct Changes {
    /// Higher goes first. Above 0, a user's orders only their own jobs
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    priority: Option<i32>,
    /// For each point, counted from its start, also for those that run; or `none`
    #[arg(long, value_name = "DURATION", value_parser = timeout_ms)]
    timeout: Option<u64>,
    /// Points at once, or `none`. Those that run go on
    #[arg(long, value_name = "N", value_parser = count)]
    max_parallel: Option<u32>,
}

fn timeout_ms(text: &str) -> Result<u64, String> {
    match units::duration(text).map(|timeout| timeout.as_millis() as u64) {
        _ if text == "none" => Ok(0),
        Ok(0) => Err("use a duration above zero, or `none`".to_owned()),
        parsed => parsed.map_err(|wanted| format!("use {wanted}")),
    }
}

fn count(text: &str) -> Result<u32, &'static str> {
    text.parse()
        .ok()
        .filter(|count| *count > 0)
        .or((text == "none").then_some(0))
        .ok_or("use a number from 1, or `none`")
}

/// One wrong id doesn't spare the others. Gives the exit status.
async fn for_each(ids: Vec<Id>, act: impl AsyncFn(&Client, &Id) -> Result<()>) -> Result<u8> {
    let client = cluster::connect().await?;
    let mut status = 0;
    for id in ids {
        if let Err(error) = act(&client, &id).await {
            status = failure::report(&error);
        }
    }
    Ok(status)
}

/// Gives those that the caller may cancel, the latest first, so that none starts on the GPUs that an earlier one leaves.
async fn matching(filter: Filter) -> Result<Vec<Id>> {
    let request = ListJobsRequest { newest_first: true, ..filter.into() };
    if request.states().any(State::has_ended) {
        return Err(failure::misuse("only jobs that are `pending` or `running` can be cancelled"));
    }
    let names_a_user = !request.user.is_empty();
    let mut jobs = cluster::connect().await?.jobs(request).await?;
    jobs.retain(|job| job.may_use || names_a_user);
    note(match &jobs[..] {
        [] => "no job that you may cancel matches".to_owned(),
        _ => format!("cancelling {}: {}", plural(jobs.len(), "job"), short_list(jobs.iter().map(|job| job.id))),
    });
    Ok(jobs.iter().map(|job| Id::Number(Target { job: job.id, point: None })).collect())
}

pub async fn cancel(CancelFlags { ids, filter }: CancelFlags) -> Result<u8> {
    let ids = if ids.is_empty() { matching(filter).await? } else { ids };
    let cancel = async |client: &Client, id: &Id| {
        let target = id.target(client).await?;
        if client.call(async |mut api| Ok(api.cancel(target).await?.into_inner().had_ended)).await? {
            note(format!("job {target} had already ended"));
        }
        Ok(())
    };
    for_each(ids, cancel).await
}

pub async fn retry(id: Id) -> Result<()> {
    let (client, target) = cluster::find(&id).await?;
    let request = RetryRequest { target: Some(target), key: berth_host::random_id()? };
    let response = client.call(async |mut api| Ok(api.retry(request.clone()).await?.into_inner())).await?;
    note(match response.points {
        0 => format!("job {target} has nothing to run again"),
        count => format!("queued {} of job {} again", plural(count, "point"), target.job),
    });
    Ok(())
}

pub async fn remove(ids: Vec<Id>) -> Result<()> {
    let client = cluster::connect().await?;
    let mut jobs = Vec::new();
    for id in ids {
        jobs.push(id.job(&client).await?);
    }
    let request = RemoveJobsRequest { jobs, key: berth_host::random_id()? };
    let response = client.call(async |mut api| Ok(api.remove_jobs(request.clone()).await?.into_inner())).await?;
    if !response.note.is_empty() {
        note(format!("note: the jobs are removed, and {}", response.note));
    }
    Ok(())
}

async fn change(client: &Client, request: UpdateJobRequest) -> Result<()> {
    client.call(async |mut api| Ok(api.update_job(request).await.map(drop)?)).await
}

pub async fn hold(ids: Vec<Id>, held: bool) -> Result<u8> {
    let hold = async |client: &Client, id: &Id| {
        change(client, UpdateJobRequest { job: id.job(client).await?, held: Some(held), ..Default::default() }).await
    };
    for_each(ids, hold).await
}

pub async fn update(
    UpdateFlags { id, changes: Changes { priority, timeout, max_parallel } }: UpdateFlags,
) -> Result<()> {
    let client = cluster::connect().await?;
    let job = id.job(&client).await?;
    change(&client, UpdateJobRequest { job, held: None, priority, timeout_ms: timeout, max_parallel }).await
}
