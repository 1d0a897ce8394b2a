//! The steps before an attempt's first task: its GPUs, its account, its directories, its limits and its settings.

use super::{Attempt, Tried, present};
use crate::attempt::environment::{Roster, TaskEnv};
use crate::attempt::machine::Seen;
use crate::attempt::resources::NodeResources;
use crate::failure::Failure;
use crate::files::file_op::FileOp;
use crate::host::account::{Account, is_root};
use crate::host::limits;
use berth_model::Outcome;
use berth_proto::v1;
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::sync::Arc;

async fn account(start: &v1::Start) -> Tried<Option<Account>> {
    let Some(owner) = start.owner.clone() else { return Ok(None) };
    let found = tokio::task::spawn_blocking(move || Account::for_job(Some(&owner))).await;
    found.map_err(|error| error.to_string()).flatten().map_err(|reason| Failure::new(Outcome::Refused, reason))
}

impl Attempt<'_> {
    pub(super) async fn acquire(&mut self) -> Tried {
        let gpus = self.unless_cancelled(NodeResources::await_free(&self.node, self.start)).await?;
        self.allocation.resources = Some(NodeResources::acquire(&self.node, self.start, &gpus).await?);
        Ok(())
    }

    pub(super) async fn enter(&mut self, has_run: bool) -> Tried<Seen> {
        let resources = present(self.allocation.resources.as_mut())?;
        resources.recover_gpus(&self.node, self.start);
        match account(self.start).await {
            // What runs already must be seen to its end, with no more rights than it has.
            Err(_) if has_run && resources.record.account.is_some() => {}
            account => resources.record.account = account?,
        }
        let account = resources.record.account.clone();
        let roster = Roster::of(self.start, self.start.membership.as_ref().and_then(|it| it.cue.as_ref())).await;
        let env = TaskEnv::new(&self.node, self.start, resources, account, roster)?;
        self.report.output_dir = env.output_dir.to_string_lossy().into_owned();
        if self.start.snapshot.is_some() && resources.record.scratch.is_absolute() {
            resources.record.output_dir = Some(env.output_dir.clone());
        }
        let is_same_boot = resources.record.boot_id == self.node.directory.boot_id;
        let can_start = env.gpus().len() == self.start.gpu_ids.len() && self.node.directory.obstacle().is_none();
        self.env = Some(Arc::new(env));
        Ok(Seen::Entered { is_same_boot, can_start })
    }

    pub(super) fn record(&mut self) -> Tried {
        let env = self.env()?;
        present(self.allocation.resources.as_mut())?.note_attempt(&self.node, self.start, env.cgroups())
    }

    pub(super) async fn apply_settings(&mut self) -> Tried {
        // An earlier agent may have got part of the way.
        if !self.allocation.restore_settings().await.is_empty() {
            return Err(Failure::declined());
        }
        let env = self.env()?;
        // Putting back what a share has found could undo a neighbour's or a stranger's doing.
        if self.start.gpu_share_mib.is_some() {
            return Ok(());
        }
        let file = self.node.directory.settings(self.allocation.id);
        let applied =
            self.node.gpus.apply_settings(env.gpus(), &file, self.work.power_limit_mw, self.work.gpu_clock_mhz).await;
        applied.map_err(|reason| Failure::new(Outcome::Refused, reason))
    }

    /// A cancel may break off the fetching, and not the unpacking.
    async fn unpack(&self, snapshot: &str, env: &TaskEnv) -> Tried {
        let directory = self.node.directory.snapshots();
        let archive =
            self.unless_cancelled(self.node.snapshots.fetch(snapshot, &self.node.shipping, &directory)).await?;
        let account = env.account.clone();
        let unpack = FileOp::Unpack(env.scratch.clone());
        let unpacked =
            tokio::task::spawn_blocking(move || unpack.run(account.as_ref(), Some(archive), io::sink())).await;
        unpacked.map_err(io::Error::from).flatten().map_err(|error| Failure::io("unpack its synced directory", error))
    }

    pub(super) async fn prepare(&mut self, is_new: bool) -> Tried {
        let env = self.env()?;
        let node = &self.node;
        let output_dir = &env.output_dir;
        let mode = if is_root() { 0o700 } else { 0o777 };
        let make = || std::fs::DirBuilder::new().recursive(true).mode(mode).create(output_dir);
        // A purge may have just removed the empty folder above it.
        make().or_else(|_| make()).map_err(|error| Failure::io("make its output directory", error))?;
        if let Some(account) = &env.account {
            let given = account.take_over(output_dir).and_then(|()| node.directory.open_the_way_to(output_dir));
            // Once it is the user's, the user could put a link in its place.
            let is_still_roots = env.scratch.symlink_metadata().is_ok_and(|scratch| scratch.uid() == 0);
            let given = given.and_then(|()| if is_still_roots { account.take_over(&env.scratch) } else { Ok(()) });
            given.map_err(|error| Failure::io("give it its directories", error))?;
            if let Some(closed) = output_dir.ancestors().skip(1).find(|path| !account.may_pass(path)) {
                let reason = format!(
                    "{} can't pass through {} to its output directory: move the agent's --data-dir",
                    account.name,
                    closed.display()
                );
                return Err(Failure::new(Outcome::Refused, reason));
            }
        }
        let denied = (is_new && env.is_filtered).then(|| node.gpus.devices_other_than(env.gpus()));
        let applied = node.runtimes.enforcer.apply(&env.marker, &self.limits, denied.as_deref());
        applied.map_err(|error| {
            Failure::new(Outcome::Refused, format!("the agent can't keep it to its CPUs, memory or GPUs: {error}"))
        })?;
        self.earlier_oom_kills = limits::out_of_memory_kills(env.cgroups());
        if is_new && let Some(snapshot) = &self.start.snapshot {
            self.unpack(snapshot, &env).await?;
        }
        self.prepare_checkpoint(&env, mode, is_new).await?;
        // What is opened beside a member must know the others.
        if self.start.membership.is_none() {
            self.users = Some(self.allocation.sessions.open(env, self.allocation.lease.clone()));
        }
        Ok(())
    }
}
