//! What an allocation holds on the node: GPUs, ports and a scratch directory.

use crate::failure::Failure;
use crate::files::file_op::{self, FileOp};
use crate::gpu::{Gpu, GpuVerdict, Holder, Notices, Supervision};
use crate::host::account::Account;
use crate::host::directory::{write_json, write_json_durably};
use crate::host::locks::{Locks, gpu_offset};
use crate::node::Node;
use crate::supervisor::Task;
use berth_model::Outcome;
use berth_model::{AllocationId, AttemptId, JobId, LogId};
use berth_proto::v1::{self};
use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::watch;

/// It doubles, since each look disturbs the jobs on the other GPUs.
const DRAIN_POLL: std::ops::Range<Duration> = Duration::from_millis(25)..Duration::from_secs(1);

/// `allocations/ID.json`, written before any task is launched.
#[derive(Default, Serialize, Deserialize)]
pub struct Record {
    pub boot_id: String,
    pub job: JobId,
    /// The latest.
    pub attempt: AttemptId,
    pub gpu_uuids: Vec<String>,
    pub gpu_share_mib: Option<u64>,
    /// Whether a device filter keeps its processes to those GPUs.
    pub is_filtered: bool,
    /// `MASTER_PORT`, then the job's own.
    pub ports: Vec<u16>,
    /// One that its server has chosen for itself.
    pub fixed_port: Option<u16>,
    pub scratch: PathBuf,
    pub cgroups: Vec<PathBuf>,
    /// Of a user's job.
    pub account: Option<Account>,
    /// Of the latest attempt, if the job has `sync`.
    pub output_dir: Option<PathBuf>,
    /// The attempt of a group for which its server has been announced, if it has no run of its own.
    pub supports: Option<AttemptId>,
}

pub struct NodeResources {
    pub record: Record,
    /// The holder's processes that were seen on a GPU.
    pub pids: BTreeSet<u32>,
    pub notices: watch::Sender<Notices>,
    locks: Locks,
    /// Until its order comes, only these keep an adopted job's processes from passing for another job's.
    inherited: Vec<Arc<Supervision>>,
}

impl NodeResources {
    /// Looks at the GPUs again, and waits if the last job's memory is still draining.
    pub async fn await_free(node: &Node, start: &v1::Start) -> Result<Vec<Arc<Gpu>>, Failure> {
        let gpus = start.gpu_ids.iter().map(|index| node.gpus.by_index(*index).ok_or_else(Failure::declined));
        let gpus = gpus.collect::<Result<Vec<_>, _>>()?;
        let mut pause = DRAIN_POLL.start;
        // Each round looks at all, since a stranger may come to one while another drains.
        loop {
            let mut is_draining = false;
            for (gpu, verdict) in gpus.iter().zip(join_all(gpus.iter().map(|gpu| node.gpus.look(gpu))).await) {
                match verdict {
                    GpuVerdict::Free => {}
                    GpuVerdict::Busy(_) if start.gpu_share_mib.is_some() && node.gpus.takes_shares_while_busy(gpu) => {}
                    GpuVerdict::Draining => is_draining = true,
                    GpuVerdict::Busy(_) | GpuVerdict::Unknown(_) | GpuVerdict::Unhealthy(_) => {
                        return Err(Failure::declined());
                    }
                }
            }
            if !is_draining {
                return Ok(gpus);
            }
            tokio::time::sleep(pause).await;
            pause = (pause * 2).min(DRAIN_POLL.end);
        }
    }

    pub async fn acquire(node: &Node, start: &v1::Start, gpus: &[Arc<Gpu>]) -> Result<NodeResources, Failure> {
        let locks = Locks::open(&node.config.lock_dir).map_err(|error| Failure::io("lock its GPUs", error))?;
        let gpu_uuids = gpus.iter().map(|gpu| gpu.info.uuid.clone()).collect();
        let record = Record {
            boot_id: node.directory.boot_id.clone(),
            job: JobId(start.job),
            gpu_uuids,
            gpu_share_mib: start.gpu_share_mib,
            is_filtered: node.isolates(start.owner.is_some()),
            ..Default::default()
        };
        let mut resources = NodeResources::new(node, start.allocation_id(), record, locks);
        match resources.claim(node, start, gpus) {
            Ok(()) => Ok(resources),
            Err(failure) => {
                resources.release(node, start.allocation_id(), false).await;
                Err(failure)
            }
        }
    }

    fn new(node: &Node, allocation: AllocationId, record: Record, locks: Locks) -> NodeResources {
        let notices = node.gpus.tenants.add(allocation, record.job, node.directory.marker(allocation));
        NodeResources { record, pids: BTreeSet::new(), notices, locks, inherited: Vec::new() }
    }

    fn holder(&self, allocation: AllocationId) -> Holder {
        Holder { allocation, job: self.record.job, share_mib: self.record.gpu_share_mib, ..Holder::default() }
    }

    fn claim(&mut self, node: &Node, start: &v1::Start, gpus: &[Arc<Gpu>]) -> Result<(), Failure> {
        if !gpus.iter().all(|gpu| node.gpus.hold(gpu, self.holder(start.allocation_id()), &self.locks)) {
            return Err(Failure::declined());
        }
        let ports = start.work.as_ref().map_or(0, |work| work.ports as usize) + 1;
        let none_left = || {
            Failure::new(
                Outcome::Failed,
                format!("the node has no {ports} free ports in a row between 20000 and 29000"),
            )
        };
        self.record.ports = self.locks.claim_ports(ports).ok_or_else(none_left)?;

        // A socket's path may have only 107 bytes, and jobs put sockets there.
        let parent =
            Some(std::env::temp_dir()).filter(|parent| parent.as_os_str().len() <= 24).unwrap_or("/tmp".into());
        let scratch =
            tempfile::Builder::new().prefix("berth-").permissions(Permissions::from_mode(0o700)).tempdir_in(parent);
        self.record.scratch = scratch.map_err(|error| Failure::io("make its scratch directory", error))?.keep();
        Ok(())
    }

    pub fn adopt(node: &Node, allocation: AllocationId, record: Record) -> io::Result<NodeResources> {
        let mut resources = NodeResources::new(node, allocation, record, Locks::open(&node.config.lock_dir)?);
        for log in [LogId::Server(allocation), LogId::Run(resources.record.attempt)] {
            let supervisor = Task::recorded_supervisor(&node.directory.task(log));
            resources.inherited.extend(supervisor.map(|pid| node.gpus.tenants.supervise(pid, allocation)));
        }
        for uuid in &resources.record.gpu_uuids {
            node.gpus.adopt(uuid, resources.holder(allocation));
        }
        resources.locks.share(&resources.lock_offsets(node))?;
        Ok(resources)
    }

    pub fn lock_offsets(&self, node: &Node) -> Vec<i64> {
        let uuids = if node.gpus.is_simulated() { &[] } else { &self.record.gpu_uuids[..] };
        let gpus = uuids.iter().map(|uuid| gpu_offset(uuid));
        gpus.chain(self.record.ports.iter().chain(&self.record.fixed_port).map(|port| i64::from(*port))).collect()
    }

    /// Says whether no other allocation on this machine has it.
    pub fn claim_fixed_port(&mut self, node: &Node, allocation: AllocationId, port: u16) -> bool {
        if self.record.fixed_port != Some(port) && self.locks.claim(port.into()) {
            self.record.fixed_port = Some(port);
            let _ = write_json(&node.directory.allocation(allocation), &self.record);
        }
        self.record.fixed_port == Some(port)
    }

    pub fn gpus(&self, node: &Node) -> Vec<Arc<Gpu>> {
        self.record.gpu_uuids.iter().filter_map(|uuid| node.gpus.find(uuid)).collect()
    }

    pub fn note_attempt(&mut self, node: &Node, start: &v1::Start, cgroups: &[PathBuf]) -> Result<(), Failure> {
        self.record.attempt = start.attempt_id();
        self.record.cgroups =
            BTreeSet::from_iter(self.record.cgroups.iter().chain(cgroups).cloned()).into_iter().collect();
        // The GPUs' earlier settings are found through this record.
        let changes_settings =
            start.work.as_ref().is_some_and(|work| work.power_limit_mw.or(work.gpu_clock_mhz).is_some());
        let write = if changes_settings { write_json_durably } else { write_json };
        write(&node.directory.allocation(start.allocation_id()), &self.record)
            .map_err(|error| Failure::io("write to the data directory", error))
    }

    /// For a record that a power cut has emptied. Its GPUs may still have the job's settings.
    pub fn recover_gpus(&mut self, node: &Node, start: &v1::Start) {
        if self.record.boot_id.is_empty() {
            let gpus = start.gpu_ids.iter().filter_map(|index| node.gpus.by_index(*index));
            self.record.gpu_uuids = gpus.map(|gpu| gpu.info.uuid.clone()).collect();
        }
    }

    /// Puts what has changed in a synced directory into the output directory. If that fails, the scratch directory stays
    /// until the job is removed, and this says so.
    pub async fn keep_changes(&self, node: &Node, is_last: bool) -> Option<String> {
        let Record { scratch, account, attempt, .. } = &self.record;
        let op = FileOp::KeepChanges { scratch: scratch.clone(), output_dir: self.record.output_dir.clone()?, is_last };
        let account = account.clone();
        let kept = tokio::task::spawn_blocking(move || op.run(account.as_ref(), None, io::sink())).await;
        let error = kept.map_err(io::Error::from).flatten().err()?;
        let _ = std::os::unix::fs::symlink(scratch, node.directory.kept_scratch(*attempt));
        Some(format!("{} ({error})", crate::files::workdir::left_behind(scratch)))
    }

    /// All its processes must be gone. The record stays, for the caller to remove once its report is safe.
    pub async fn release(self, node: &Node, allocation: AllocationId, keeps_scratch: bool) {
        let NodeResources { record: Record { gpu_uuids, scratch, cgroups, account, .. }, pids, locks, .. } = self;
        for cgroup in cgroups {
            crate::host::limits::remove(&cgroup).await;
        }
        if !keeps_scratch && fs::remove_dir(&scratch).is_err_and(|error| error.kind() != io::ErrorKind::NotFound) {
            let _ = tokio::task::spawn_blocking(move || file_op::remove(&scratch, account.as_ref())).await;
        }
        node.gpus.release(&gpu_uuids, allocation, &pids, locks).await;
    }
}
