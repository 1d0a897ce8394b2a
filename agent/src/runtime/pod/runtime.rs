//! Pods as a [`Runtime`].

use super::{Blocker, Pods, Request};
use crate::failure::Failure;
use crate::gpu::Gpus;
use crate::host::directory::Directory;
use crate::runtime::{Prepared, Runtime, SHELL_IN_AN_IMAGE, Supervisor, TaskSpec};
use crate::supervisor::{End, Exit, Launch, StopCause, Task};
use berth_model::Enforced;
use berth_proto::v1::NodeStatus;
use berth_proto::v1::node_status::{Condition, condition::Kind};
use std::path::Path;

#[tonic::async_trait]
impl Runtime for Pods {
    async fn admit(&self, needs_gpus: bool) -> Result<(), Failure> {
        self.find_blocker(needs_gpus, false).await.map_or(Ok(()), |blocker| Err(self.decline(blocker)))
    }

    async fn prepare(&self, task: TaskSpec<'_>) -> Result<Prepared, Failure> {
        let arguments = task.arguments(&SHELL_IN_AN_IMAGE, &self.entry.own_binary);
        let (waiting, mut of_pod) = if let Some(beside) = &task.beside {
            self.join(beside, task.account.as_ref()).await?
        } else {
            let request = Request {
                job: task.job,
                point: task.point,
                task: task.name,
                image: task.image.map(str::to_owned),
                account: task.account.clone(),
                nvidia_gpus: task.nvidia_gpus,
                directories: task.own_directories,
                mounts: task.mounts,
                millicpus: task.limits.millicpus,
                memory_mib: task.limits.memory_mib,
                reserves: task.reserves,
                stop_grace: task.launch.stop_grace,
            };
            self.start(&request, task.say).await?
        };
        // The container runtime says `/` for an account that the image doesn't know.
        of_pod.retain(|(name, value)| name != "HOME" || value != "/");
        let launch = Launch {
            arguments,
            environment: (task.variables)(Some(of_pod.clone()))?,
            workdir: task.workdir.path.into(),
            is_workdir_optional: task.workdir.is_incidental,
            account: task.account,
            ..task.launch
        };
        Ok(Prepared { launch, of_pod: Some(of_pod), supervisor: Supervisor::InPod(waiting) })
    }

    async fn explain(&self, server: Option<&Path>, run: &Path) -> Option<Failure> {
        let came_from_outside =
            |exit: Exit| exit.stopped == Some(StopCause::Evicted) || exit.end == End::SupervisorDied;
        match server.into_iter().chain([run]).find(|task| Task::recorded_exit(task).is_some_and(came_from_outside)) {
            Some(task) => self.cause_of_end(task).await,
            // A client notices that its server is being stopped long before that has ended.
            None => self.disruption(server?).await,
        }
    }

    fn ran_out_of_memory(&self, task: &Path, _: bool) -> bool {
        Task::recorded_exit(task).is_some_and(|exit| exit.ran_out_of_memory)
    }

    fn enforced(&self) -> &[Enforced] {
        &[Enforced::Cpus, Enforced::Memory]
    }

    fn add_to(&self, status: &mut NodeStatus) {
        match self.blocker.lock().clone() {
            Some(Blocker::Node(why)) => status.obstacle = why,
            Some(Blocker::Gpus(reason)) => {
                for condition in &mut status.conditions {
                    condition.taken_mib = None;
                }
                for condition in status.conditions.iter_mut().filter(|condition| condition.kind() == Kind::Free) {
                    *condition = Condition { kind: Kind::Busy.into(), reason: reason.clone(), taken_mib: None };
                }
            }
            None => {}
        }
    }

    async fn keep_up(&self, directory: &Directory, gpus: &Gpus) {
        self.tend_forever(directory, gpus).await
    }
}
