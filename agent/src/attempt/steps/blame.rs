//! Finds the causes that an exit status doesn't show: the memory limit, Kubernetes, and a missing interpreter.

use super::Attempt;
use crate::attempt::environment::TaskEnv;
use crate::attempt::failure::Failure;
use crate::attempt::file_op::FileOp;
use crate::attempt::interpreter;
use crate::host::limits;
use crate::runtime::docker;
use crate::supervisor::{End, Exit, StopCause, Task};
use berth_proto::v1::{LogId, attempt_ended::Outcome};
use berth_spec::units::show_mebibytes;
use std::path::PathBuf;

impl Attempt<'_> {
    fn task_directories(&self) -> [PathBuf; 2] {
        [LogId::server(self.allocation.id), LogId::run(self.start.attempt)].map(|log| self.node.directory.task(log))
    }

    pub(super) async fn blame_kubernetes(&self, failure: Failure) -> Failure {
        let is_unexplained = matches!(failure.outcome, Outcome::Failed | Outcome::Lost | Outcome::ServerExitedEarly);
        let Some(pods) = self.node.pods.as_ref().filter(|_| is_unexplained) else { return failure };
        let came_from_outside =
            |exit: Exit| exit.stopped == Some(StopCause::Evicted) || exit.end == End::SupervisorDied;
        match self.task_directories().iter().find(|task| Task::recorded_exit(task).is_some_and(came_from_outside)) {
            Some(task) => pods.cause_of_end(task).await.unwrap_or(failure),
            // A client notices that its server is being stopped long before that has ended.
            None if self.allocation.server.is_some() => {
                pods.disruption(&self.task_directories()[0]).await.unwrap_or(failure)
            }
            None => failure,
        }
    }

    pub(super) async fn blame_interpreter(&self, failure: Failure, env: &TaskEnv) -> Failure {
        if failure.exit_code != Some(127) {
            return failure;
        }
        let [_, run] = self.task_directories();
        let last_line = Task::attach(&run, None).map(|task| task.last_lines(1)).unwrap_or_default();
        let program = match Task::recorded_exit(&run).map(|exit| exit.end) {
            Some(End::NotStarted { .. }) => {
                self.work.run.as_ref().and_then(|run| run.words.first()).map(String::as_str)
            }
            _ => interpreter::program_in(&last_line),
        };
        let Some(program) = program else { return failure };
        let path = if program.contains('/') { String::new() } else { env.expand("$PATH").unwrap_or_default() };
        let candidates: Vec<PathBuf> =
            path.split(':').map(|directory| env.workdir.join(directory).join(program)).collect();
        let found = FileOp::FindInterpreter.ask_about::<Option<String>>(&candidates, env.account.clone()).await;
        let reason = match found.ok().flatten() {
            Some(named) if named.ends_with('\r') => {
                format!("can't run `{program}`: it has Windows line endings; save it with LF")
            }
            Some(named) => {
                format!("can't run `{program}`: its `#!` line names the interpreter {named}, which isn't there")
            }
            None => return failure,
        };
        Failure { reason: env.mask(reason), ..failure }
    }

    /// The kernel's SIGKILL looks like any other, and the process that gets it may not be the one that fails.
    pub(super) fn blame_memory(&mut self, outcome: Outcome, reason: String) -> String {
        let cgroups = self.allocation.resources.as_ref().map_or(&[][..], |resources| &resources.record.cgroups);
        let in_container = |task: &PathBuf| docker::ending(task).is_some_and(|ending| ending.ran_out_of_memory);
        let in_pod = |task: &PathBuf| Task::recorded_exit(task).is_some_and(|exit| exit.ran_out_of_memory);
        let ran_out = match self.node.pods {
            Some(_) => self.task_directories().iter().any(in_pod),
            None if self.limits.memory_mib == 0 => false,
            None => {
                limits::out_of_memory_kills(cgroups) > self.earlier_oom_kills
                    || self.task_directories().iter().any(in_container)
            }
        };
        let blame = match self.limits.memory_mib {
            _ if !ran_out => return reason,
            0 => "out of memory".to_owned(),
            limit => format!("out of memory: it needed more than its `memory` of {}", show_mebibytes(limit)),
        };
        if matches!(outcome, Outcome::Failed | Outcome::ServerExitedEarly) {
            return format!("{blame}; {reason}");
        }
        self.report.warnings.push(format!("a process was killed, {blame}"));
        reason
    }
}
