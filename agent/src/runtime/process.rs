//! Tasks as plain processes on the node.

use super::{Prepared, Runtime, Supervisor, TaskSpec};
use crate::failure::Failure;
use crate::gpu::Gpus;
use crate::host::directory::Directory;
use crate::supervisor::{Launch, Launcher};
use berth_host::OWN_BINARY;
use std::path::Path;

pub(super) struct Processes(pub Launcher);

#[tonic::async_trait]
impl Runtime for Processes {
    async fn prepare(&self, task: TaskSpec<'_>) -> Result<Prepared, Failure> {
        let bash =
            ["/bin/bash", "/usr/bin/bash", "/usr/local/bin/bash"].into_iter().find(|path| Path::new(path).exists());
        let own_binary = [OWN_BINARY.to_owned()];
        let arguments = match bash {
            // Without --norc, bash reads ~/.bashrc when the environment says that it comes from ssh.
            Some(bash) => task.arguments(&[bash, "--norc", "-eo", "pipefail", "-c", "--"], &own_binary),
            None => task.arguments(&["/bin/sh", "-e", "-c", "--"], &own_binary),
        };
        let launch = Launch {
            arguments,
            environment: (task.variables)(None)?,
            workdir: task.workdir.path.into(),
            is_workdir_optional: task.command.is_load && task.workdir.is_incidental,
            umask: task.inherited.umask,
            limits: task.inherited.limits.iter().map(|limit| (limit.resource.clone(), limit.soft)).collect(),
            account: task.account,
            cgroups: task.cgroups.to_vec(),
            cpus: task.cpus,
            ..task.launch
        };
        Ok(Prepared { launch, of_pod: None, supervisor: Supervisor::OnNode(self.0.clone()) })
    }

    async fn keep_up(&self, _: &Directory, _: &Gpus) {
        self.0.tend();
    }
}
