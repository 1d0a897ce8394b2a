//! Launches for the tasks that run in an image: in a Docker container, or in a Pod.

use super::{Runnable, TaskEnv, Variables};
use crate::attempt::failure::Failure;
use crate::gpu::Vendor;
use crate::host::account::Account;
use crate::runtime::docker::{self, Container, Mount};
use crate::runtime::pod::{self, Pods};
use crate::supervisor::Launch;
use berth_proto::v1::{self, attempt_ended::Outcome};
use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

/// The beginnings of the variables that name places on the submitter's machine.
const OF_ANOTHER_MACHINE: [&str; 5] = ["LD_", "PATH", "SHELL", "TMPDIR", "XDG_"];

impl TaskEnv {
    fn declared_mounts(&self) -> Vec<Mount> {
        let declared = |mount: &v1::Mount| Mount {
            host: self.directory.join(&mount.host),
            container: mount.container.clone().into(),
            read_only: mount.read_only,
            is_optional: false,
        };
        self.work.mounts.iter().map(declared).collect()
    }

    fn nvidia_gpus(&self) -> Vec<String> {
        if self.node.gpus.vendor() == Vendor::Nvidia { self.gpu_uuids.clone() } else { Vec::new() }
    }

    fn variables_in(&self, image: &str, of_image: Variables) -> Result<Variables, Failure> {
        // A job that names no image is in one only because its node is on Kubernetes, and counts on its submitter's.
        let travels = |name: &OsString| {
            !OF_ANOTHER_MACHINE.iter().any(|start| name.as_encoded_bytes().starts_with(start.as_bytes()))
        };
        let mut base: Variables = self
            .inherited_variables()
            .filter(|(name, _)| image.is_empty() && self.work.inherit_env && travels(name))
            .collect();
        // The image may not know the account, and libraries want a name and a home that they can write to.
        let name = self.account.clone().unwrap_or_else(Account::own).name;
        base.insert("HOME".into(), self.own_scratch().into());
        base.insert("USER".into(), name.into());
        base.extend(of_image);
        base.extend(self.inherited_variables().filter(|(name, _)| self.work.containers_inherit_env && name != "PATH"));
        let mut variables = self.complete(base, true)?;
        variables.remove(OsStr::new("PWD"));
        Ok(variables)
    }

    fn mounts(&self) -> Vec<Mount> {
        let same_path = |path: &PathBuf, is_optional| Mount {
            host: path.clone(),
            container: path.clone(),
            read_only: false,
            is_optional,
        };
        let mut mounts = self.declared_mounts();
        mounts.extend([&self.output_dir, &self.scratch].map(|path| same_path(path, false)));
        // An absolute `workdir` is a place in the container.
        let is_provided = self.work.workdir.starts_with('/')
            || mounts.iter().any(|mount| self.directory.starts_with(&mount.container));
        mounts.extend(
            (!is_provided).then(|| same_path(&self.directory, true)).filter(|mount| mount.host != Path::new("/")),
        );
        mounts
    }

    pub(super) async fn in_container(
        &self,
        launch: Launch,
        runnable: Runnable<'_>,
        own: impl Iterator<Item = (OsString, OsString)>,
    ) -> Result<Launch, Failure> {
        let of_image =
            docker::image_variables(runnable.image).await.map_err(|reason| Failure::new(Outcome::Refused, reason))?;
        let of_image = of_image.into_iter().map(|(name, value)| (name.into(), value.into())).collect();
        let variables = self.variables_in(runnable.image, of_image)?;
        let container = Container {
            is_running: runnable.beside.is_some(),
            has_user: runnable.has_user,
            name: docker::name_for(runnable.beside.as_ref().unwrap_or(&launch.directory)),
            image: runnable.image.to_owned(),
            command: launch.arguments.clone(),
            task_directory: launch.directory.clone(),
            workdir: self.workdir.clone(),
            mounts: self.mounts(),
            account: self.account.clone(),
            nvidia_gpus: self.nvidia_gpus(),
            device_files: BTreeSet::from_iter(self.gpus.iter().flat_map(|gpu| gpu.device_files.clone()))
                .into_iter()
                .collect(),
            millicpus: self.limits.millicpus,
            memory_mib: self.limits.memory_mib,
            cpus: self.cpus(),
            stop_signal: self.limits.stop_signal,
        };
        let (arguments, environment) = container
            .proxy(variables.into_iter().chain(own))
            .map_err(|error| Failure::io("describe its container", error.into()))?;
        Ok(Launch { arguments, environment, workdir: "/".into(), has_container: true, ..launch })
    }

    pub(super) async fn in_pod(
        &self,
        pods: &Pods,
        launch: Launch,
        runnable: Runnable<'_>,
        own: impl Iterator<Item = (OsString, OsString)>,
    ) -> Result<Launch, Failure> {
        let task = launch.directory.extension().unwrap_or_default().to_string_lossy().into_owned();
        let request = pod::Request {
            job: self.start.job,
            point: self.start.point,
            image: runnable.image.to_owned(),
            account: self.account.clone(),
            nvidia_gpus: self.nvidia_gpus(),
            directories: vec![self.output_dir.clone(), self.scratch.clone()],
            mounts: self.declared_mounts(),
            millicpus: self.limits.millicpus,
            memory_mib: self.limits.memory_mib,
            reserves: task == "server" || self.work.server.is_none(),
            stop_grace: launch.stop_grace,
            task,
        };
        let (waiting, mut of_pod) = match &runnable.beside {
            Some(task) => pods.join(task, self.account.as_ref()).await?,
            None => {
                let say = |delay: String| self.node.state.note(self.start.attempt, |progress| progress.delay = delay);
                pods.start(&request, &say).await.inspect(|_| say(String::new()))?
            }
        };
        // The runtime says `/` for an account that the image doesn't know.
        of_pod.retain(|(name, value)| name != "HOME" || value != "/");
        Ok(Launch {
            environment: self
                .variables_in(runnable.image, of_pod.into_iter().collect())?
                .into_iter()
                .chain(own)
                .collect(),
            workdir: self.workdir.clone().into(),
            is_workdir_optional: self.work.workdir.is_empty() && self.start.snapshot.is_empty(),
            account: self.account.clone(),
            pod: Some(waiting),
            ..launch
        })
    }
}
