//! What must be there before an attempt's first task: its account, its directories and its limits.

use super::{Attempt, Step};
use crate::attempt::environment::TaskEnv;
use crate::attempt::failure::Failure;
use crate::attempt::snapshot;
use crate::host::account::{Account, is_root};
use crate::host::limits;
use berth_proto::v1::{self, attempt_ended::Outcome};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};

pub(super) async fn account(start: &v1::Start) -> Step<Option<Account>> {
    let Some(owner) = start.owner.clone() else { return Ok(None) };
    let found = tokio::task::spawn_blocking(move || Account::for_job(Some(&owner))).await;
    found.map_err(|error| error.to_string()).flatten().map_err(|reason| Failure::new(Outcome::Refused, reason))
}

impl Attempt<'_> {
    /// `is_new` is whether the allocation has no server yet.
    pub(super) async fn prepare(&mut self, env: &TaskEnv, is_new: bool) -> Step {
        let (node, output_dir) = (&self.node, &env.output_dir);
        let make = || {
            std::fs::DirBuilder::new().recursive(true).mode(if is_root() { 0o700 } else { 0o777 }).create(output_dir)
        };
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
        let applied = node.enforcer.apply(&self.allocation.owner.marker, &self.limits);
        applied.map_err(|error| {
            Failure::new(Outcome::Refused, format!("the agent can't set its `cpus` or `memory`: {error}"))
        })?;
        self.earlier_oom_kills = limits::out_of_memory_kills(env.cgroups());
        if is_new && !self.start.snapshot.is_empty() {
            self.unless_cancelled(snapshot::prepare(node, env)).await?.await?;
        }
        Ok(())
    }
}
