//! `ctl cancel`, `ctl retry` and `ctl rm`.

use crate::client::Client;
use crate::failure;
use crate::output::note;
use anyhow::Result;
use berth_proto::v1::{RemoveJobsRequest, RetryRequest, Target};
use berth_spec::units::plural;

/// One wrong id doesn't spare the others.
pub async fn cancel(targets: Vec<Target>) -> Result<u8> {
    let (client, mut status) = (Client::connect().await?, 0);
    for target in targets {
        match client.call(async |mut api| Ok(api.cancel(target).await?.into_inner())).await {
            Ok(response) if response.had_ended => note(format!("job {target} had already ended")),
            Ok(_) => {}
            Err(error) => status = failure::report(&error),
        }
    }
    Ok(status)
}

pub async fn retry(target: Target) -> Result<()> {
    let request = RetryRequest { target: Some(target), key: berth_proto::random_id()? };
    let response =
        Client::connect().await?.call(async |mut api| Ok(api.retry(request.clone()).await?.into_inner())).await?;
    note(match response.points {
        0 => format!("job {target} has nothing to run again"),
        count => format!("queued {} of job {} again", plural(count, "point"), target.job),
    });
    Ok(())
}

pub async fn remove(jobs: Vec<u64>) -> Result<()> {
    let request = RemoveJobsRequest { jobs, key: berth_proto::random_id()? };
    Client::connect().await?.call(async |mut api| Ok(api.remove_jobs(request.clone()).await.map(drop)?)).await
}
