//! Ties a running task to what is seen on the GPUs.

use crate::gpu::Notices;
use crate::host::directory::{read_json, write_json};
use crate::node::Node;
use crate::supervisor::Task;
use berth_model::AllocationId;
use std::path::Path;
use tokio::sync::watch;

/// It is in the directory of a task that was stopped for its allocation's share, so that a later agent knows why.
const OVERRUN_FILE: &str = "overrun.json";

/// Gives the GPU memory for which that task was stopped, if it was.
pub fn overrun_mib(task: &Path) -> Option<u64> {
    read_json(&task.join(OVERRUN_FILE))
}

/// Until the task has ended, its processes count as the allocation's, and its GPUs say if those can't be killed.
pub fn oversee(node: &Node, allocation: AllocationId, task: &Task, notices: Option<watch::Receiver<Notices>>) {
    let gpus = node.gpus.clone();
    let supervision = (!task.has_ended()).then(|| gpus.tenants.supervise(task.supervisor, allocation));
    let task = task.clone();
    tokio::spawn(async move {
        let stop_at_an_overrun = async {
            let mib = notices?.wait_for(|notices| notices.overrun_mib.is_some()).await.ok()?.overrun_mib;
            let _ = write_json(&task.directory().join(OVERRUN_FILE), &mib);
            task.stop();
            None::<()>
        };
        let is_stuck = tokio::select! {
            biased;
            is_stuck = task.gets_stuck() => is_stuck,
            Some(()) = stop_at_an_overrun => false,
        };
        if is_stuck {
            gpus.set_stuck(allocation, true);
            task.exit().await;
            gpus.set_stuck(allocation, false);
        }
        drop(supervision);
    });
}
