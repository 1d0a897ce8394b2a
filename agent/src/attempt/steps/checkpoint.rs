//! Gives an attempt what the one before it left in its checkpoint directory, from this node or through the controller.

use super::{Attempt, Tried};
use crate::attempt::environment::TaskEnv;
use crate::failure::Failure;
use crate::files::checkpoint;
use crate::files::file_op::{self, FileOp};
use crate::host::account::Account;
use berth_client::Connection;
use berth_model::{AttemptId, JobId, Outcome};
use berth_proto::v1::{self, agents_client::AgentsClient};
use std::fs::File;
use std::io::{self, Seek, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

/// The earlier attempt's node sends its outputs only after its report.
const ARRIVAL_TIMEOUT: Duration = Duration::from_secs(600);

/// The outer error is worth another try. It gives `None` once the archive is overdue.
async fn download(
    connection: Connection,
    from: &v1::Checkpoint,
    directory: &Path,
    deadline: Instant,
) -> anyhow::Result<io::Result<Option<File>>> {
    let mut chunks = AgentsClient::new(connection).read_checkpoint(from.clone()).await?.into_inner();
    let mut archive = tempfile::tempfile_in(directory);
    while let Ok(file) = &mut archive {
        match chunks.message().await {
            Err(status) if status.code() == tonic::Code::NotFound && Instant::now() > deadline => return Ok(Ok(None)),
            Ok(None) => break,
            chunk => {
                if let Err(error) = file.write_all(&chunk?.unwrap_or_default().data) {
                    return Ok(Err(error));
                }
            }
        }
    }
    Ok(archive.and_then(|mut archive| archive.rewind().map(|()| Some(archive))))
}

/// It copies, since the earlier outputs may still be on their way to the controller. It blocks.
fn copy(outputs: PathBuf, directory: PathBuf, account: Option<&Account>) -> io::Result<()> {
    let (reader, writer) = io::pipe()?;
    let owner = Account::owner_of(&outputs);
    std::thread::scope(|scope| {
        let packing = scope.spawn(|| FileOp::Pack(outputs, u64::MAX, Vec::new()).run(owner.as_ref(), None, writer));
        let input = File::from(std::os::fd::OwnedFd::from(reader));
        let restored = FileOp::RestoreCheckpoint(directory).run(account, Some(input), io::sink());
        // The reader needn't wait for the archive's last bytes.
        let packed = packing
            .join()
            .unwrap_or(Ok(()))
            .or_else(|it| if it.kind() == io::ErrorKind::BrokenPipe { Ok(()) } else { Err(it) });
        restored.and(packed)
    })
}

impl Attempt<'_> {
    async fn restore_checkpoint(&mut self, from: &v1::Checkpoint, env: &TaskEnv) -> Tried {
        let (directory, account) = (env.checkpoint_dir(), env.account.clone());
        let unrestored = |error| Failure::io("restore its checkpoint", error);
        let earlier = self.node.directory.output(JobId(self.start.job), self.start.point, AttemptId(from.attempt));
        let restored = if checkpoint::among(&earlier).is_dir() {
            tokio::task::spawn_blocking(move || copy(earlier, directory, account.as_ref())).await
        } else if from.key.is_none() {
            let reason =
                format!("its checkpoint is only on node {}, since not all outputs could be sent from there", from.node);
            return Err(Failure::new(Outcome::Refused, reason));
        } else {
            let say = |delay| self.node.state.note(self.start.attempt_id(), |progress| progress.delay = delay);
            say(format!("it waits for its checkpoint from node {}", from.node));
            let (staging, deadline) = (self.node.directory.snapshots(), Instant::now() + ARRIVAL_TIMEOUT);
            let fetch = self.node.shipping.deliver(|connection| download(connection, from, &staging, deadline));
            let archive = self.unless_cancelled(async { fetch.await.map_err(unrestored) }).await?;
            say(String::new());
            if archive.is_none() {
                self.warn([format!("its checkpoint never came from node {}, so it began without", from.node)]);
                return Ok(());
            }
            let restore = move || FileOp::RestoreCheckpoint(directory).run(account.as_ref(), archive, io::sink());
            tokio::task::spawn_blocking(restore).await
        };
        restored.map_err(io::Error::from).flatten().map_err(unrestored)
    }

    pub(super) async fn prepare_checkpoint(&mut self, env: &TaskEnv, mode: u32, is_new: bool) -> Tried {
        let directory = env.checkpoint_dir();
        // A server that an earlier agent started for this attempt may be using it.
        if !is_new && self.start.attempt == self.start.allocation && directory.exists() {
            return Ok(());
        }
        let made = std::fs::DirBuilder::new().recursive(true).mode(mode).create(&directory);
        made.and_then(|()| env.account.as_ref().map_or(Ok(()), |account| account.take_over(&directory)))
            .map_err(|error| Failure::io("make its checkpoint directory", error))?;
        let Some(from) = &self.start.checkpoint else { return Ok(()) };
        let restored = self.restore_checkpoint(from, env).await;
        // What is left of a failure mustn't pass for this attempt's checkpoint.
        if restored.is_err() {
            let account = env.account.clone();
            let _ = tokio::task::spawn_blocking(move || file_op::remove(&directory, account.as_ref())).await;
        }
        restored
    }

    /// An attempt that was declined leaves no record, and so nothing for the next.
    pub(super) async fn put_checkpoint_away(&mut self, is_declined: bool) {
        let Some(env) = self.env.clone() else { return };
        if is_declined && env.checkpoint_dir().exists() {
            let _ =
                tokio::task::spawn_blocking(move || file_op::remove(&env.checkpoint_dir(), env.account.as_ref())).await;
            return;
        }
        match checkpoint::put_away(&env.output_dir) {
            Ok(has_checkpoint) => self.report.has_checkpoint = has_checkpoint,
            Err(error) => self.warn([format!("its checkpoint stays in {}: {error}", env.checkpoint_dir().display())]),
        }
    }
}
