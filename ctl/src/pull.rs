//! `ctl pull`.

use crate::client::Client;
use crate::id::Id;
use crate::output::{self, Bar, note, plain};
use anyhow::{Context, Result};
use berth_proto::v1::{self, ReadOutputsRequest, Target};
use clap::Args;
use std::fs::{self, File};
use std::io::{Seek, Write};
use std::path::{Path, PathBuf};

#[derive(Args)]
pub struct Flags {
    id: Id,
    /// Where to put them. A sweep's points get a numbered directory each [default: outputs-ID]
    #[arg(short, long, value_name = "DIR")]
    output: Option<PathBuf>,
}

/// Prints each directory that it has filled. Fails, after the rest, if some outputs couldn't be had.
pub async fn pull(Flags { id, output }: Flags) -> Result<u8> {
    let (client, id) = id.connect().await?;
    let has_folders = client.job(id.job, false).await?.is_sweep && id.point.is_none();
    let root = output.unwrap_or_else(|| format!("outputs-{id}").into());
    let (mut last_attempts, mut status, mut pulled) = (Vec::new(), 0, 0);
    client
        .points(id, |mut point| last_attempts.extend(point.attempts.pop().map(|attempt| (point.number, attempt))))
        .await?;
    // A sweep's bar counts its points, and that of one directory its bytes.
    let bar = match has_folders {
        true => Bar::new("pulling [{bar:20}] {pos}/{len} points, about {eta} left"),
        false => Bar::of_bytes("pulling", 0),
    };
    let show_bytes = |done, total| {
        if !has_folders {
            bar.set_length(total);
            bar.set_position(done);
        }
    };
    bar.set_length(last_attempts.len() as u64);
    for (point, attempt) in bar.wrap_iter(last_attempts.into_iter()) {
        let target = Target { point: Some(point), ..id };
        let (name, directory) = if has_folders { (target, root.join(point.to_string())) } else { (id, root.clone()) };
        let problem = if !attempt.state().has_ended() {
            Some(format!("it is still running, and writes to {} on node {}", attempt.output_dir, attempt.node))
        } else if attempt.has_outputs {
            let problem = fetch(&client, target, &attempt, &directory, show_bytes).await?;
            if problem.is_none() {
                pulled += 1;
                bar.suspend(|| output::line(plain(&directory.to_string_lossy())))?;
            }
            problem
        } else {
            let is_only_there = attempt.warnings.iter().find(|warning| warning.contains("--output-cap"));
            is_only_there.map(|why| format!("{why}: {}:{}", attempt.node, attempt.output_dir))
        };
        if let Some(problem) = problem {
            note(format!("job {name}: {problem}"));
            status = 1;
        }
    }
    if pulled == 0 && status == 0 {
        note(format!("the controller has no outputs of job {id}; `ctl show` gives the directory on the node"));
    }
    Ok(status)
}

/// Gives the controller's note if it has no such outputs.
async fn fetch(
    client: &Client,
    target: Target,
    attempt: &v1::Attempt,
    directory: &Path,
    show_bytes: impl Fn(u64, u64),
) -> Result<Option<String>> {
    let unwritable = || format!("can't write to {}", directory.display());
    let mut archive: File =
        fs::create_dir_all(directory).and_then(|()| tempfile::tempfile_in(directory)).with_context(unwritable)?;
    let take = |data: &[u8]| archive.write_all(data).with_context(unwritable);
    if let Some(problem) = download(client, target, attempt, take, show_bytes).await? {
        let _ = fs::remove_dir(directory);
        return Ok(Some(problem));
    }
    archive.rewind()?;
    berth_agent::unpack(archive, directory).with_context(unwritable)?;
    Ok(None)
}

/// Hands on the archive of an attempt's outputs. Gives the controller's note if it has none.
pub async fn download(
    client: &Client,
    target: Target,
    attempt: &v1::Attempt,
    mut take: impl FnMut(&[u8]) -> Result<()>,
    show_bytes: impl Fn(u64, u64),
) -> Result<Option<String>> {
    let mut request = ReadOutputsRequest { target: Some(target), attempt: attempt.id, offset: 0 };
    let download = async |mut api: crate::client::Api| {
        let mut chunks = api.read_outputs(request).await?.into_inner();
        loop {
            let chunk = match chunks.message().await {
                Err(status) if status.code() == tonic::Code::DataLoss => return Ok(Some(status.message().to_owned())),
                Ok(None) => return Ok(None),
                chunk => chunk?.unwrap_or_default(),
            };
            if !chunk.note.is_empty() {
                return Ok(Some(chunk.note));
            }
            take(&chunk.data)?;
            request.offset += chunk.data.len() as u64;
            show_bytes(request.offset, chunk.length.max(request.offset));
        }
    };
    client.call(download).await
}
