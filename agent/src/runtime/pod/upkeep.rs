//! Removes the Pods that no task needs, and keeps the claim for as long as there is work. An idle node calls nobody.

use super::{AGENT_LABEL, Blocker, INSTANCE_LABEL, Pods};
use crate::gpu::Gpus;
use crate::host::directory::Directory;
use crate::supervisor::in_pod;
use kube::api::ListParams;
use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

const INTERVAL: Duration = Duration::from_secs(2);
/// So that the GPUs aren't lost between one point and the next.
const CLAIM_LINGERS: Duration = Duration::from_secs(10);

impl Pods {
    pub(super) async fn tend_forever(&self, directory: &Directory, gpus: &Gpus) {
        let mut may_have_orphans = true;
        loop {
            if may_have_orphans {
                let removed = self.remove_orphans().await;
                may_have_orphans =
                    removed.inspect_err(|error| tracing::debug!("can't remove old Pods: {error}")).is_err();
            }
            if let Err(error) = self.remove_unneeded(directory).await.and(self.tend_claim(gpus).await) {
                tracing::debug!("can't remove a Pod: {error}");
            }
            tokio::time::sleep(INTERVAL).await;
        }
    }

    /// Those of an earlier data directory, as before a wipe. Nobody has a record of them, and they would keep the GPUs.
    async fn remove_orphans(&self) -> kube::Result<()> {
        let labels = format!("{AGENT_LABEL}={},{INSTANCE_LABEL}!={}", self.agent_id(), self.instance);
        self.pods.delete_collection(&Default::default(), &ListParams::default().labels(&labels)).await.map(drop)
    }

    /// A Pod stays for as long as its task's directory, so that it can be asked why it ended.
    async fn remove_unneeded(&self, directory: &Directory) -> kube::Result<()> {
        let Ok(places) = std::fs::read_dir(&self.socket_dirs).map(|places| Vec::from_iter(places.flatten())) else {
            return Ok(());
        };
        if places.is_empty() {
            self.entry.remove_others();
            return Ok(());
        }
        // In this order, since a Pod gets its task before it stops being one that starts.
        let mut needed: HashSet<String> = {
            let mut starting = self.starting.lock();
            starting.retain(|name| Arc::strong_count(name) > 1);
            starting.iter().map(|name| name.to_string()).collect()
        };
        let Ok(tasks) = directory.task_directories() else { return Ok(()) };
        for task in tasks {
            match in_pod::pod_of(&task) {
                Some(name) => _ = needed.insert(name),
                // A record that can't be read just now may be that of a Pod which runs.
                None if task.join("socket").exists() && crate::supervisor::Task::recorded_exit(&task).is_none() => {
                    return Ok(());
                }
                None => {}
            }
        }
        for place in places {
            let name = place.file_name().to_string_lossy().into_owned();
            if !needed.contains(&name) {
                self.delete(&name).await?;
                crate::host::remove_tree::remove_tree(&place.path());
            }
        }
        Ok(())
    }

    async fn tend_claim(&self, gpus: &Gpus) -> kube::Result<()> {
        let blocker = self.blocker.lock().clone();
        let needs_gpus = gpus.is_any_held() || matches!(blocker, Some(Blocker::Gpus(_)));
        if needs_gpus || blocker.is_some() {
            self.set_blocker(self.find_blocker(needs_gpus, !gpus.is_any_held()).await);
        }
        let mut claimed = self.claimed.lock().await;
        if claimed.is_some_and(|at| at.elapsed() > CLAIM_LINGERS) && !needs_gpus && !gpus.is_any_held() {
            self.release_claim().await?;
            *claimed = None;
        }
        Ok(())
    }
}
