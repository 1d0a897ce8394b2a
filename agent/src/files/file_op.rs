//! All that the agent does with a job's files. For a user's job, a process with that account's rights does it.

use crate::files::interpreter;
use crate::files::metric_files::{Search, Versions};
use crate::files::{archive, checkpoint, workdir};
use crate::host::account::{Account, with_rights_of};
use crate::host::remove_tree::remove_tree;
use berth_host::OWN_BINARY;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

pub const FILE_OP_COMMAND: &str = "__file-op";
/// Not an argument, since a path may have a secret in it.
const REQUEST: &str = "BERTH_FILE_OP";
/// So that a file system which hangs doesn't keep the GPUs.
const TIMEOUT: Duration = Duration::from_secs(300);

#[derive(Serialize, Deserialize)]
pub enum FileOp {
    /// These answer in JSON. The first three read what they are asked about, which may be too long for a variable.
    ListMetricFiles,
    ReadMetrics,
    FindInterpreter,
    /// An output directory, and the most that may be sent of it.
    Survey(PathBuf, u64),
    /// Answers with the archive that such a survey describes, with these notes on what else is missing.
    Pack(PathBuf, u64, Vec<String>),
    /// Reads the archive of a synced directory into this scratch directory.
    Unpack(PathBuf),
    /// Reads the archive of an earlier attempt's outputs, and fills this checkpoint directory from it.
    RestoreCheckpoint(PathBuf),
    KeepChanges {
        scratch: PathBuf,
        output_dir: PathBuf,
        is_last: bool,
    },
    Remove(PathBuf),
}

fn question<T: DeserializeOwned>(input: impl Read) -> serde_json::Result<T> {
    serde_json::from_reader(io::BufReader::new(input))
}

impl FileOp {
    fn carry_out(self, input: impl Read, mut out: impl Write) -> io::Result<()> {
        match self {
            FileOp::ListMetricFiles => serde_json::to_writer(&mut out, &question::<Search>(input)?.list())?,
            FileOp::ReadMetrics => {
                let (search, before): (Search, Option<Versions>) = question(input)?;
                serde_json::to_writer(&mut out, &search.read(before.as_ref()))?
            }
            FileOp::FindInterpreter => {
                serde_json::to_writer(&mut out, &interpreter::of_first(&question::<Vec<PathBuf>>(input)?))?
            }
            FileOp::Survey(directory, cap) => serde_json::to_writer(&mut out, &archive::survey(&directory, cap)?)?,
            FileOp::Pack(directory, cap, notes) => archive::pack(&directory, cap, notes, &mut out)?,
            FileOp::Unpack(scratch) => {
                // Also after a failure, or what had been unpacked would count as the run's work.
                let unpacked = archive::unpack(input, &workdir::within(&scratch));
                unpacked.and(workdir::stamp(&scratch))?
            }
            FileOp::KeepChanges { scratch, output_dir, is_last } => {
                workdir::keep_changes(&scratch, &output_dir, is_last)?
            }
            FileOp::RestoreCheckpoint(directory) => checkpoint::restore(input, &directory)?,
            FileOp::Remove(directory) => remove_tree(&directory),
        }
        out.flush()
    }

    /// It blocks.
    pub fn run(self, account: Option<&Account>, input: Option<File>, mut out: impl Write) -> io::Result<()> {
        let Some(account) = account else {
            return self.carry_out(input.map_or(Box::new(io::empty()) as Box<dyn Read>, |file| Box::new(file)), out);
        };
        let mut command = Command::new(OWN_BINARY);
        command
            .arg(FILE_OP_COMMAND)
            .env_clear()
            .env(REQUEST, serde_json::to_string(&(account, self))?)
            .current_dir("/");
        command.stdin(input.map_or(Stdio::null(), Stdio::from)).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn()?;
        let copied = child.stdout.take().map_or(Ok(0), |mut answer| io::copy(&mut answer, &mut out));
        let ended = child.wait_with_output()?;
        copied.and_then(|_| out.flush())?;
        let said =
            || io::Error::other(String::from_utf8_lossy(&ended.stderr).trim().trim_start_matches("error: ").to_owned());
        ended.status.success().then_some(()).ok_or_else(said)
    }

    pub async fn ask<T: DeserializeOwned + Send + 'static>(self, account: Option<Account>) -> io::Result<T> {
        self.ask_with(None, account).await
    }

    pub async fn ask_about<T: DeserializeOwned + Send + 'static>(
        self,
        question: &impl Serialize,
        account: Option<Account>,
    ) -> io::Result<T> {
        // In memory, since a path may have a secret in it.
        let mut input = File::from(rustix::fs::memfd_create("file-op", rustix::fs::MemfdFlags::CLOEXEC)?);
        input.write_all(&serde_json::to_vec(question)?)?;
        input.rewind()?;
        self.ask_with(Some(input), account).await
    }

    async fn ask_with<T: DeserializeOwned + Send + 'static>(
        self,
        input: Option<File>,
        account: Option<Account>,
    ) -> io::Result<T> {
        let asked = tokio::task::spawn_blocking(move || {
            let mut answer = Vec::new();
            self.run(account.as_ref(), input, &mut answer)?;
            Ok(serde_json::from_slice(&answer)?)
        });
        tokio::time::timeout(TIMEOUT, asked).await??
    }
}

/// For a directory that a job was given. It blocks.
pub fn remove(directory: &Path, account: Option<&Account>) {
    let _ = FileOp::Remove(directory.to_owned()).run(account, None, io::sink());
    if let Err(error) = std::fs::remove_dir(directory)
        && error.kind() != io::ErrorKind::NotFound
    {
        tracing::warn!("can't remove {}: {error}", directory.display());
    }
}

pub fn run_file_op() -> io::Result<()> {
    let (account, op): (Account, FileOp) = serde_json::from_str(&std::env::var(REQUEST).map_err(io::Error::other)?)?;
    with_rights_of(Some(&account), || op.carry_out(io::stdin().lock(), io::BufWriter::new(io::stdout().lock())))?
}
