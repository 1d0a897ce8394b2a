//! Describes each of an attempt's tasks to its runtime.

use super::{TaskEnv, Variables};
use crate::failure::Failure;
use crate::gpu::Vendor;
use crate::host::account::Account;
use crate::runtime::{self, Mount, Prepared, TaskSpec, Workdir};
use crate::supervisor::{Launch, Task};
use berth_model::{JobId, TaskName};
use berth_proto::{trace, v1};
use berth_spec::load::KEY_VARIABLE;
use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::time::Duration;

/// Variables that begin so name places on the submitter's machine.
const OF_ANOTHER_MACHINE: [&str; 5] = ["LD_", "PATH", "SHELL", "TMPDIR", "XDG_"];

pub struct Runnable<'a> {
    pub name: TaskName,
    pub command: &'a v1::Command,
    pub image: Option<&'a str>,
    /// This is the task in whose container or Pod it runs, in place of a new one.
    pub beside: Option<PathBuf>,
    /// It is there if a user is on the other end of its streams.
    pub user: Option<&'a v1::Opening>,
}

impl<'a> Runnable<'a> {
    pub fn new(name: TaskName, command: &'a v1::Command, image: Option<&'a str>) -> Self {
        Runnable { name, command, image, beside: None, user: None }
    }
}

impl TaskEnv {
    fn variables_in_image(&self, is_named_by_job: bool, of_image: runtime::Variables) -> Result<Variables, Failure> {
        let mut base = Variables::new();
        // A job that names no image is in one only because its node is on Kubernetes, and counts on its submitter's.
        if !is_named_by_job && self.work.inherit_env {
            let travels = |name: &OsString| {
                !OF_ANOTHER_MACHINE.iter().any(|start| name.as_encoded_bytes().starts_with(start.as_bytes()))
            };
            base.extend(self.inherited_variables().filter(|(name, _)| travels(name)));
        }
        // The image may not know the account, and libraries want a name and a home that they can write to.
        base.insert("HOME".into(), self.own_scratch().into());
        base.insert("USER".into(), self.account.clone().unwrap_or_else(Account::own).name.into());
        base.extend(of_image);
        if self.work.containers_inherit_env {
            base.extend(self.inherited_variables().filter(|(name, _)| name != "PATH"));
        }
        let mut variables = self.complete(base, true)?;
        variables.remove(OsStr::new("PWD"));
        Ok(variables)
    }

    fn variables_of(
        &self,
        runnable: &Runnable<'_>,
        directory: &Path,
        of_image: Option<runtime::Variables>,
    ) -> Result<runtime::Variables, Failure> {
        let mut own = vec![Task::marker(directory)];
        if let Some(user) = runnable.user.filter(|user| !user.term.is_empty()) {
            own.push(("TERM".into(), user.term.clone().into()));
        }
        own.extend(trace::current_or(&self.start.traceparent).map(|span| (trace::VARIABLE.into(), span.into())));
        if runnable.command.is_load && self.work.env.iter().all(|entry| entry.name != KEY_VARIABLE) {
            own.extend(self.inherited_variables().filter(|(name, _)| name == KEY_VARIABLE));
        }
        let base = match of_image {
            Some(of_image) => self.variables_in_image(runnable.image.is_some(), of_image)?,
            None => self.variables.clone(),
        };
        Ok(base.into_iter().chain(own).collect())
    }

    /// `earlier` was prepared before the group had met. Only a Pod is worth keeping, and gets the variables of now.
    pub async fn prepare_anew(
        &self,
        earlier: Option<Prepared>,
        runnable: Runnable<'_>,
        directory: PathBuf,
    ) -> Result<Prepared, Failure> {
        let Some(mut pod) = earlier.filter(|earlier| earlier.of_pod.is_some()) else {
            return self.prepare(runnable, directory).await;
        };
        pod.launch.environment = self.variables_of(&runnable, &directory, pod.of_pod.clone())?;
        Ok(pod)
    }

    /// With an image, it may have to pull that first.
    pub async fn prepare(&self, runnable: Runnable<'_>, directory: PathBuf) -> Result<Prepared, Failure> {
        let variables = |of_image| self.variables_of(&runnable, &directory, of_image);
        let say = |delay: String| self.node.state.note(self.start.attempt_id(), |progress| progress.delay = delay);
        let mount = |mount: &v1::Mount| Mount {
            host: self.directory.join(&mount.host),
            container: mount.container.clone().into(),
            read_only: mount.read_only,
            is_optional: false,
        };
        let device_files = BTreeSet::from_iter(self.gpus.iter().flat_map(|gpu| gpu.device_files.clone()));
        let task = TaskSpec {
            name: runnable.name,
            job: JobId(self.start.job),
            point: self.start.point,
            command: runnable.command,
            image: runnable.image,
            beside: runnable.beside.clone(),
            has_user: runnable.user.is_some(),
            launch: Launch {
                directory: directory.clone(),
                secrets: self.inherited.secrets.iter().map(|secret| secret.value.to_vec()).collect(),
                stop_signal: self.limits.stop_signal,
                stop_grace: Duration::from_millis(self.limits.stop_grace_ms),
                log_cap_bytes: self.node.config.log_cap_bytes,
                lock_dir: self.node.config.lock_dir.clone(),
                locks: self.locks.clone(),
                ..Default::default()
            },
            variables: &variables,
            say: &say,
            account: self.account.clone(),
            directory: &self.directory,
            workdir: Workdir {
                path: &self.workdir,
                is_absolute: self.work.workdir.starts_with('/'),
                is_incidental: self.work.workdir.is_empty() && self.start.snapshot.is_none(),
            },
            own_directories: vec![self.output_dir.clone(), self.checkpoint_dir(), self.scratch.clone()],
            mounts: self.work.mounts.iter().map(mount).collect(),
            nvidia_gpus: if self.node.gpus.vendor() == Vendor::Nvidia { self.gpu_uuids.clone() } else { Vec::new() },
            device_files: device_files.into_iter().collect(),
            limits: self.limits,
            reserves: self.start.membership.as_ref().is_none_or(|it| it.is_first_on_node)
                && (runnable.name == TaskName::Server || self.work.server.is_none()),
            cpus: self.cpus(),
            cgroups: &self.cgroups,
            inherited: &self.inherited,
        };
        // A container shares the node's network, so the load needs none of its own.
        let runtime = self.node.runtimes.for_task(runnable.image.filter(|_| !runnable.command.is_load));
        let prepared = runtime.prepare(task).await?;
        if runnable.name != TaskName::Exec {
            say(String::new());
        }
        Ok(prepared)
    }
}
