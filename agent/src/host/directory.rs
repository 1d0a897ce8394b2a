//! The agent's data directory: all that a restarted or newer agent needs in order to carry on.
//!
//! Only what must be undone on a GPU is synced. What else a power cut loses, the controller settles from the new boot id.

use anyhow::{Context, Result, bail};
use berth_model::LogId;
use berth_model::{AllocationId, AttemptId, JobId};
use berth_proto::v1::AttemptEnded;
use parking_lot::Mutex;
use prost::Message;
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

/// Raised for any change that an older agent would misread. Each raise needs a migration.
const FORMAT: u32 = 2;
/// With less room, a start would fail half-way.
const LEAST_FREE_BYTES: u64 = 1 << 20;
/// How long a write that found no room keeps new work away.
const FULL_FOR: Duration = Duration::from_secs(5);

#[derive(Serialize, serde::Deserialize)]
struct Identity {
    format: u32,
    instance: String,
}

pub struct Directory {
    root: PathBuf,
    pub instance: String,
    pub boot_id: String,
    found_full: Mutex<Option<(Instant, String)>>,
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

/// Once it returns, the file outlasts a power cut.
pub fn write_json_durably(path: &Path, value: &impl Serialize) -> io::Result<()> {
    let staged = path.with_added_extension("new");
    let mut file = File::create(&staged)?;
    file.write_all(&serde_json::to_vec(value)?)?;
    file.sync_data()?;
    fs::rename(staged, path)?;
    File::open(path.parent().unwrap_or(path))?.sync_all()
}

/// `None` if the file is missing, or was cut short by a power cut.
pub fn read_json<T: DeserializeOwned>(path: &Path) -> Option<T> {
    serde_json::from_slice(&fs::read(path).ok()?).ok()
}

impl Directory {
    pub fn open(root: &Path) -> Result<Directory> {
        let unusable = || format!("can't use {} as the data directory", root.display());
        let format =
            read_json::<serde_json::Value>(&root.join("agent.json")).and_then(|identity| identity["format"].as_u64());
        if let Some(format) = format.filter(|format| *format > FORMAT.into()) {
            bail!(
                "{} has format {format}, which is newer than this Berth's {FORMAT}: upgrade this agent",
                root.display()
            );
        }
        for part in ["allocations", "reports", "tasks", "outputs", "shipments", "snapshots", "pods"] {
            DirBuilder::new().recursive(true).mode(0o700).create(root.join(part)).with_context(unusable)?;
        }
        let root = root.canonicalize().with_context(unusable)?;
        let lock = File::create(root.join("agent.lock")).with_context(unusable)?;
        if lock.try_lock().is_err() {
            bail!("another agent is using {}: stop it, or give this one another --data-dir", root.display());
        }
        // Synced directories are held only as open files, so whatever has a name there is left over.
        for entry in fs::read_dir(root.join("snapshots")).with_context(unusable)?.flatten() {
            let _ = fs::remove_file(entry.path());
        }
        let path = root.join("agent.json");
        if !path.exists() {
            let identity = Identity { format: FORMAT, instance: berth_host::random_id()? };
            write_json_durably(&path, &identity).with_context(unusable)?;
        }
        let identity: Identity = read_json::<Identity>(&path)
            .filter(|identity| identity.instance.get(..8).is_some())
            .with_context(|| format!("{} is damaged: restore or remove it", path.display()))?;
        if identity.format < FORMAT {
            super::migrations::from_format_1(&root).with_context(unusable)?;
            write_json_durably(&path, &Identity { format: FORMAT, instance: identity.instance.clone() })
                .with_context(unusable)?;
        }
        let boot_id = berth_host::boot_id()?;
        Ok(Directory { root, instance: identity.instance, boot_id, found_full: Mutex::default(), _lock: lock })
    }

    /// It stands for this directory in names on the machine.
    pub fn short_name(&self) -> &str {
        &self.instance[..8]
    }

    /// The value of `BERTH_ALLOCATION`.
    pub fn marker(&self, allocation: AllocationId) -> String {
        format!("{}-{allocation}", self.short_name())
    }

    /// For the disks and quotas that [`Directory::obstacle`] can't see.
    pub fn note_full(&self, what_failed: &str) {
        *self.found_full.lock() = Some((Instant::now(), format!("has a full disk ({what_failed})")));
    }

    /// Why nothing can start, completing "node a …".
    pub fn obstacle(&self) -> Option<String> {
        if rustix::fs::statvfs(&self.root)
            .is_ok_and(|disk| disk.f_blocks > 0 && disk.f_bavail * disk.f_frsize < LEAST_FREE_BYTES)
        {
            return Some(format!("has a full disk, under {}", self.root.display()));
        }
        self.found_full.lock().clone().filter(|(at, _)| at.elapsed() < FULL_FOR).map(|(_, why)| why)
    }

    /// The entries of `part` that are named `NUMBER.extension`.
    fn numbered<Id>(&self, part: &str, extension: &str, id: fn(u64) -> Id) -> Result<Vec<Id>> {
        let directory = self.root.join(part);
        let entries = fs::read_dir(&directory).with_context(|| format!("can't read {}", directory.display()))?;
        let number =
            |entry: fs::DirEntry| entry.file_name().to_str()?.strip_suffix(extension)?.strip_suffix('.')?.parse().ok();
        Ok(entries.flatten().filter_map(number).map(id).collect())
    }

    pub fn allocation(&self, id: AllocationId) -> PathBuf {
        self.root.join(format!("allocations/{id}.json"))
    }

    pub fn allocations(&self) -> Result<Vec<AllocationId>> {
        self.numbered("allocations", "json", AllocationId)
    }

    /// The GPU settings to put back, for as long as they may be changed.
    pub fn settings(&self, allocation: AllocationId) -> PathBuf {
        self.root.join(format!("allocations/{allocation}.settings"))
    }

    /// How things stood before the allocation's latest run.
    pub fn baseline(&self, allocation: AllocationId) -> PathBuf {
        self.root.join(format!("allocations/{allocation}.outset"))
    }

    pub fn report(&self, attempt: AttemptId) -> PathBuf {
        self.root.join(format!("reports/{attempt}.pb"))
    }

    pub fn reports(&self) -> Result<Vec<AttemptEnded>> {
        let read = |id: AttemptId| {
            AttemptEnded::decode(&*fs::read(self.report(id)).ok()?).ok().filter(|report| report.attempt == id.0)
        };
        Ok(self.numbered("reports", "pb", AttemptId)?.into_iter().filter_map(read).collect())
    }

    pub fn task(&self, log: LogId) -> PathBuf {
        self.root.join("tasks").join(log.file_name())
    }

    pub fn tasks(&self) -> Result<Vec<LogId>> {
        let runs = self.numbered("tasks", "run", AttemptId)?.into_iter().map(LogId::Run);
        Ok(runs.chain(self.numbered("tasks", "server", AllocationId)?.into_iter().map(LogId::Server)).collect())
    }

    /// Of every kind.
    pub fn task_directories(&self) -> io::Result<Vec<PathBuf>> {
        fs::read_dir(self.root.join("tasks"))?.map(|entry| Ok(entry?.path())).collect()
    }

    pub fn pods(&self) -> PathBuf {
        self.root.join("pods")
    }

    /// Copies of the binary, for Pods to run.
    pub fn entries(&self) -> PathBuf {
        self.root.join("bin")
    }

    pub fn reset_task(&self, attempt: AttemptId) -> PathBuf {
        self.root.join(format!("tasks/{attempt}.reset"))
    }

    /// Holds a task directory for each `ctl exec`.
    pub fn exec_tasks(&self, attempt: AttemptId) -> PathBuf {
        self.root.join(format!("tasks/{attempt}.exec"))
    }

    pub fn snapshots(&self) -> PathBuf {
        self.root.join("snapshots")
    }

    /// Lets other accounts pass through to an output directory, without seeing what else is there.
    pub fn open_the_way_to(&self, output_dir: &Path) -> io::Result<()> {
        // Output directories from a time when the agent wasn't root are closed only by this one above them.
        if self.outputs().metadata()?.permissions().mode() & 0o001 == 0 {
            for job in fs::read_dir(self.outputs())? {
                fs::set_permissions(job?.path(), Permissions::from_mode(0o700))?;
            }
        }
        let mut on_the_way = output_dir.ancestors().skip(1).take_while(|path| path.starts_with(&self.root));
        on_the_way.try_for_each(|path| {
            fs::set_permissions(path, Permissions::from_mode(path.metadata()?.permissions().mode() | 0o011))
        })
    }

    pub fn outputs(&self) -> PathBuf {
        self.root.join("outputs")
    }

    pub fn output(&self, job: JobId, point: u32, attempt: AttemptId) -> PathBuf {
        self.outputs().join(format!("{job}/{point}-{attempt}"))
    }

    /// A link to an output directory, until the controller has a copy of it.
    pub fn shipment(&self, attempt: AttemptId) -> PathBuf {
        self.root.join(format!("shipments/{attempt}.outputs"))
    }

    /// A link to a scratch directory that holds the only copy of what the attempt wrote.
    pub fn kept_scratch(&self, attempt: AttemptId) -> PathBuf {
        self.root.join(format!("shipments/{attempt}.scratch"))
    }

    /// A run's readings over time, until the controller has them.
    pub fn history(&self, attempt: AttemptId) -> PathBuf {
        self.root.join(format!("shipments/{attempt}.history"))
    }

    pub fn histories(&self) -> Result<Vec<AttemptId>> {
        self.numbered("shipments", "history", AttemptId)
    }

    pub fn shipments(&self) -> Result<Vec<AttemptId>> {
        self.numbered("shipments", "outputs", AttemptId)
    }
}
