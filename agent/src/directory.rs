//! The agent's data directory: all that a restarted or newer agent needs in order to carry on.
//!
//! Nothing here is synced. What a power cut loses, the controller settles from the new boot id.

use anyhow::{Context, Result, bail};
use berth_proto::v1::{AttemptEnded, LogId};
use prost::Message;
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

/// Raised for any change that an older agent would misread. Each raise needs a migration.
const FORMAT: u32 = 1;

#[derive(Serialize, serde::Deserialize)]
struct Identity {
    format: u32,
    instance: String,
}

pub struct Directory {
    root: PathBuf,
    pub instance: String,
    pub boot_id: String,
    _lock: File,
}

/// Readers see the old contents or the new, never a part.
pub fn replace(path: &Path, contents: &[u8]) -> io::Result<()> {
    let staged = path.with_added_extension("new");
    fs::write(&staged, contents)?;
    fs::rename(staged, path)
}

pub fn write_json(path: &Path, value: &impl Serialize) -> io::Result<()> {
    replace(path, &serde_json::to_vec(value)?)
}

/// `None` if the file is missing, or was cut short by a power cut.
pub fn read_json<T: DeserializeOwned>(path: &Path) -> Option<T> {
    serde_json::from_slice(&fs::read(path).ok()?).ok()
}

impl Directory {
    pub fn open(root: &Path) -> Result<Directory> {
        let unusable = || format!("can't use {} as the data directory", root.display());
        for part in ["allocations", "reports", "tasks", "outputs"] {
            DirBuilder::new().recursive(true).mode(0o700).create(root.join(part)).with_context(unusable)?;
        }
        let root = root.canonicalize().with_context(unusable)?;
        let lock = File::create(root.join("agent.lock")).with_context(unusable)?;
        if lock.try_lock().is_err() {
            bail!("another agent is using {}: stop it, or give this one another --data-dir", root.display());
        }
        let path = root.join("agent.json");
        if !path.exists() {
            let mut file = tempfile::NamedTempFile::new_in(&root).with_context(unusable)?;
            file.write_all(&serde_json::to_vec(&Identity { format: FORMAT, instance: berth_proto::random_id()? })?)
                .with_context(unusable)?;
            file.as_file().sync_all()?;
            file.persist(&path)?;
            File::open(&root)?.sync_all()?;
        }
        let identity: Identity =
            read_json(&path).with_context(|| format!("{} is damaged: restore or remove it", path.display()))?;
        if identity.format > FORMAT {
            bail!(
                "{} has format {}, which is newer than this Berth's {FORMAT}: upgrade this agent",
                root.display(),
                identity.format
            );
        }
        Ok(Directory { root, instance: identity.instance, boot_id: berth_proto::boot_id()?, _lock: lock })
    }

    /// The entries of `part` that are named `NUMBER.extension`.
    fn numbered(&self, part: &str, extension: &str) -> Result<Vec<u64>> {
        let directory = self.root.join(part);
        let entries = fs::read_dir(&directory).with_context(|| format!("can't read {}", directory.display()))?;
        let number =
            |entry: fs::DirEntry| entry.file_name().to_str()?.strip_suffix(extension)?.strip_suffix('.')?.parse().ok();
        Ok(entries.flatten().filter_map(number).collect())
    }

    pub fn allocation(&self, id: u64) -> PathBuf {
        self.root.join(format!("allocations/{id}.json"))
    }

    pub fn allocations(&self) -> Result<Vec<u64>> {
        self.numbered("allocations", "json")
    }

    /// The GPU settings to put back, for as long as they may be changed.
    pub fn settings(&self, allocation: u64) -> PathBuf {
        self.root.join(format!("allocations/{allocation}.settings"))
    }

    pub fn report(&self, attempt: u64) -> PathBuf {
        self.root.join(format!("reports/{attempt}.pb"))
    }

    pub fn reports(&self) -> Result<Vec<AttemptEnded>> {
        let read =
            |id| AttemptEnded::decode(&*fs::read(self.report(id)).ok()?).ok().filter(|report| report.attempt == id);
        Ok(self.numbered("reports", "pb")?.into_iter().filter_map(read).collect())
    }

    pub fn task(&self, log: LogId) -> PathBuf {
        self.root.join("tasks").join(log.file_name())
    }

    pub fn tasks(&self) -> Result<Vec<LogId>> {
        let runs = self.numbered("tasks", "run")?.into_iter().map(LogId::run);
        Ok(runs.chain(self.numbered("tasks", "server")?.into_iter().map(LogId::server)).collect())
    }

    pub fn reset_task(&self, attempt: u64) -> PathBuf {
        self.root.join(format!("tasks/{attempt}.reset"))
    }

    pub fn output(&self, job: u64, point: u32, attempt: u64) -> PathBuf {
        self.root.join(format!("outputs/{job}/{point}-{attempt}"))
    }
}
