//! Output directories: sending a copy of each to the controller, and deleting them.

mod deletion;
mod history;

pub use deletion::{prune_forever, purge};
pub use history::ship_history;

use crate::control::shipping::Parcel;
use crate::files::archive::Survey;
use crate::files::file_op::FileOp;
use crate::host::account::Account;
use crate::node::Node;
use anyhow::Result;
use berth_client::Connection;
use berth_model::AttemptId;
use berth_model::LogId;
use berth_proto::v1::{AttemptEnded, OutputsUpload, agents_client::AgentsClient};
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;

const CHUNK_BYTES: usize = 256 << 10;

fn is_empty(directory: &Path) -> bool {
    fs::read_dir(directory).is_ok_and(|mut entries| entries.next().is_none())
}

async fn survey(directory: PathBuf, cap: u64) -> io::Result<Survey> {
    let owned = directory.clone();
    let account = tokio::task::spawn_blocking(move || Account::owner_of(&owned)).await?;
    FileOp::Survey(directory, cap).ask(account).await
}

/// Notes in the report which of the attempt's outputs follow, and sends them.
pub async fn submit(node: &Arc<Node>, report: &mut AttemptEnded) {
    let directory = PathBuf::from(&report.output_dir);
    // No directory is pruned sooner than `--retain` after this.
    let _ = File::open(&directory).and_then(|directory| directory.set_modified(SystemTime::now()));
    if directory.exists() && !is_empty(&directory) {
        let survey = survey(directory.clone(), node.config.output_cap_bytes).await;
        let survey = survey
            .unwrap_or_else(|error| Survey { bytes: 0, left_out: vec![format!("none of it can be read: {error}")] });
        report.has_outputs = survey.bytes > 0;
        report.outputs_left_out.extend(survey.left_out);
        if report.has_outputs {
            ship(node, AttemptId(report.attempt), directory, Some(survey.bytes));
        }
    }
    if !report.outputs_left_out.is_empty() {
        report
            .warnings
            .push(format!("some of its outputs are only on its node: {}", report.outputs_left_out.join("; ")).into());
    }
}

pub fn resume(node: &Arc<Node>) -> Result<()> {
    for attempt in node.directory.histories()? {
        if let Ok(history) = fs::read(node.directory.history(attempt)) {
            ship_history(node, attempt, history);
        }
    }
    for attempt in node.directory.shipments()? {
        if let Ok(directory) = fs::read_link(node.directory.shipment(attempt)) {
            ship(node, attempt, directory, None);
        }
    }
    Ok(())
}

pub fn ship(node: &Arc<Node>, attempt: AttemptId, directory: PathBuf, bytes: Option<u64>) {
    // Without the link, on a full disk, they are still sent unless the agent restarts first.
    let _ = std::os::unix::fs::symlink(&directory, node.directory.shipment(attempt));
    let parcel = node.shipping.parcel(LogId::Run(attempt));
    let node = node.clone();
    tokio::spawn(async move {
        let cap = node.config.output_cap_bytes;
        let expected_bytes = match bytes {
            Some(bytes) => bytes,
            None => {
                let _turn = node.shipping.outputs_at_once.acquire().await;
                survey(directory.clone(), cap).await.map_or(0, |survey| survey.bytes)
            }
        };
        let kept_scratch = fs::read_link(node.directory.kept_scratch(attempt)).ok();
        let notes = Vec::from_iter(kept_scratch.as_deref().map(crate::files::workdir::left_behind));
        let shipment = Shipment { attempt, directory, cap, notes, expected_bytes, parcel };
        // A turn lasts for one try, so that outputs which the controller can't take let the others pass.
        let try_once = async |connection| {
            let _turn = node.shipping.outputs_at_once.acquire().await;
            shipment.clone().upload(connection).await
        };
        node.shipping.deliver(&try_once).await;
        let _ = fs::remove_file(node.directory.shipment(attempt));
    });
}

#[derive(Clone)]
struct Shipment {
    attempt: AttemptId,
    directory: PathBuf,
    cap: u64,
    notes: Vec<String>,
    expected_bytes: u64,
    parcel: Parcel,
}

struct Parts(Shipment, mpsc::Sender<OutputsUpload>);

impl Parts {
    fn send(&self, data: &[u8], last: bool) -> io::Result<()> {
        let Parts(Shipment { attempt, expected_bytes, parcel, .. }, sender) = self;
        let part = OutputsUpload {
            attempt: attempt.0,
            data: data.to_vec().into(),
            last,
            expected_bytes: *expected_bytes,
            is_history: false,
        };
        if parcel.is_withdrawn() || sender.blocking_send(part).is_err() {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        Ok(())
    }
}

impl Write for &Parts {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        self.send(data, false).map(|()| data.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Shipment {
    async fn upload(self, connection: Connection) -> Result<()> {
        if self.parcel.is_withdrawn() {
            return Ok(());
        }
        let (sender, to_send) = mpsc::channel(1);
        tokio::task::spawn_blocking(move || {
            let account = Account::owner_of(&self.directory);
            let pack = FileOp::Pack(self.directory.clone(), self.cap, self.notes.clone());
            let parts = Parts(self, sender);
            pack.run(account.as_ref(), None, BufWriter::with_capacity(CHUNK_BYTES, &parts))?;
            parts.send(&[], true)
        });
        Ok(AgentsClient::new(connection).upload_outputs(ReceiverStream::new(to_send)).await.map(drop)?)
    }
}
