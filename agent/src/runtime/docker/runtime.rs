//! Describes a task's container, and launches the proxy that stands for it.

use super::{Container, engine};
use crate::failure::Failure;
use crate::runtime::{Mount, Prepared, Runtime, SHELL_IN_AN_IMAGE, Supervisor, TaskSpec};
use crate::supervisor::{Launch, Launcher, container};
use berth_model::Outcome;
use std::path::Path;

pub struct Containers(pub Launcher);

fn mounts(task: &TaskSpec<'_>) -> Vec<Mount> {
    let same_path =
        |path: &Path, is_optional| Mount { host: path.into(), container: path.into(), read_only: false, is_optional };
    let mut mounts = task.mounts.clone();
    mounts.extend(task.own_directories.iter().map(|path| same_path(path, false)));
    let is_provided =
        task.workdir.is_absolute || mounts.iter().any(|mount| task.directory.starts_with(&mount.container));
    if !is_provided && task.directory != Path::new("/") {
        mounts.push(same_path(task.directory, true));
    }
    mounts
}

#[tonic::async_trait]
impl Runtime for Containers {
    async fn prepare(&self, task: TaskSpec<'_>) -> Result<Prepared, Failure> {
        let image = task.image.unwrap_or_default();
        let of_image = engine::image_variables(image).await.map_err(|reason| Failure::new(Outcome::Refused, reason))?;
        let variables =
            (task.variables)(Some(of_image.into_iter().map(|(name, value)| (name.into(), value.into())).collect()))?;
        let container = Container {
            is_running: task.beside.is_some(),
            has_user: task.has_user,
            name: container::name_for(task.beside.as_ref().unwrap_or(&task.launch.directory)),
            image: image.to_owned(),
            command: task.arguments(&SHELL_IN_AN_IMAGE, &[]),
            task_directory: task.launch.directory.clone(),
            workdir: task.workdir.path.into(),
            mounts: mounts(&task),
            account: task.account,
            nvidia_gpus: task.nvidia_gpus,
            device_files: task.device_files,
            millicpus: task.limits.millicpus,
            memory_mib: task.limits.memory_mib,
            cpus: task.cpus,
            stop_signal: task.limits.stop_signal,
        };
        let (arguments, environment) = container
            .proxy(variables.into_iter())
            .map_err(|error| Failure::io("describe its container", error.into()))?;
        let launch = Launch { arguments, environment, workdir: "/".into(), has_container: true, ..task.launch };
        Ok(Prepared { launch, of_pod: None, supervisor: Supervisor::OnNode(self.0.clone()) })
    }

    fn ran_out_of_memory(&self, task: &Path, has_limit: bool) -> bool {
        has_limit && container::ending(task).is_some_and(|ending| ending.ran_out_of_memory)
    }
}
