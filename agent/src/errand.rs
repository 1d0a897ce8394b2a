//! All that the agent does with a job's files. For a user's job, a process with that account's rights does it.

use crate::account::{Account, with_rights_of};
use crate::archive;
use crate::directory::remove_tree;
use crate::supervisor::OWN_BINARY;
use crate::work::{git, metric_files};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

pub const ERRAND_COMMAND: &str = "__errand";
/// Not an argument, since a path may have a secret in it.
const REQUEST: &str = "BERTH_ERRAND";
/// So that a file system which hangs doesn't keep the GPUs.
const PATIENCE: Duration = Duration::from_secs(300);

#[derive(Serialize, Deserialize)]
pub enum Errand {
    /// These answer in JSON.
    HeadCommit(OsString),
    ReadMetrics(metric_files::Place, Vec<metric_files::Source>),
    FitsWithin(PathBuf, u64),
    /// This answers with the archive, and that reads one.
    Pack(PathBuf),
    Unpack(PathBuf),
    Remove(PathBuf),
}

impl Errand {
    fn carry_out(self, input: impl Read, mut out: impl Write) -> io::Result<()> {
        match self {
            Errand::HeadCommit(workdir) => serde_json::to_writer(&mut out, &git::head_commit(Path::new(&workdir)))?,
            Errand::ReadMetrics(place, sources) => serde_json::to_writer(&mut out, &place.read(&sources))?,
            Errand::FitsWithin(directory, bytes) => {
                serde_json::to_writer(&mut out, &archive::fits_within(&directory, bytes))?
            }
            Errand::Pack(directory) => archive::pack(&directory, &mut out)?,
            Errand::Unpack(directory) => archive::unpack(input, &directory)?,
            Errand::Remove(directory) => remove_tree(&directory),
        }
        out.flush()
    }

    /// It blocks.
    pub fn run(self, account: Option<&Account>, input: Option<File>, mut out: impl Write) -> io::Result<()> {
        let Some(account) = account else {
            return self.carry_out(input.map_or(Box::new(io::empty()) as Box<dyn Read>, |file| Box::new(file)), out);
        };
        let mut command = Command::new(OWN_BINARY);
        command.arg(ERRAND_COMMAND).env_clear().env(REQUEST, serde_json::to_string(&(account, self))?).current_dir("/");
        command.stdin(input.map_or(Stdio::null(), Stdio::from)).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn()?;
        let copied = child.stdout.take().map_or(Ok(0), |mut answer| io::copy(&mut answer, &mut out));
        let ended = child.wait_with_output()?;
        copied.and_then(|_| out.flush())?;
        let said =
            || io::Error::other(String::from_utf8_lossy(&ended.stderr).trim().trim_start_matches("error: ").to_owned());
        ended.status.success().then_some(()).ok_or_else(said)
    }

    /// It begins at once.
    pub fn ask<T: DeserializeOwned + Send + 'static>(
        self,
        account: Option<Account>,
    ) -> impl Future<Output = io::Result<T>> {
        let asked = tokio::task::spawn_blocking(move || {
            let mut answer = Vec::new();
            self.run(account.as_ref(), None, &mut answer)?;
            Ok(serde_json::from_slice(&answer)?)
        });
        async { tokio::time::timeout(PATIENCE, asked).await?? }
    }
}

/// For a directory that a job was given. It blocks.
pub fn remove(directory: &Path, account: Option<&Account>) {
    let _ = Errand::Remove(directory.to_owned()).run(account, None, io::sink());
    if let Err(error) = std::fs::remove_dir(directory)
        && error.kind() != io::ErrorKind::NotFound
    {
        tracing::warn!("can't remove {}: {error}", directory.display());
    }
}

pub fn run_errand() -> io::Result<()> {
    let (account, errand): (Account, Errand) =
        serde_json::from_str(&std::env::var(REQUEST).map_err(io::Error::other)?)?;
    with_rights_of(Some(&account), || errand.carry_out(io::stdin().lock(), io::BufWriter::new(io::stdout().lock())))?
}
