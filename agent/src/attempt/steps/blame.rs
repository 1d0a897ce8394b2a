//! Finds the causes that an exit status doesn't show: the memory limit, the runtime, and a missing interpreter.

use super::{Attempt, Tried};
use crate::attempt::environment::TaskEnv;
use crate::attempt::oversight::overrun_mib;
use crate::failure::Failure;
use crate::files::file_op::FileOp;
use crate::files::interpreter;
use crate::host::limits;
use crate::supervisor::{End, Task};
use berth_model::text::show_mebibytes;
use berth_model::{Explanation, Outcome};
use std::path::PathBuf;

impl Attempt<'_> {
    pub(super) async fn blame_runtime(&self, failure: &mut Failure) {
        let server = self.allocation.server.as_ref().map(Task::directory);
        if matches!(failure.outcome, Outcome::Failed | Outcome::Lost | Outcome::ServerExitedEarly)
            && let Some(cause) = self.node.runtimes.default.explain(server, &self.run_directory()).await
        {
            *failure = cause;
        }
    }

    /// The generator says why it has exited with a failure. Any other cause, such as its server's death, stands.
    pub(super) fn blame_load(&self, failure: &mut Failure, env: &TaskEnv) {
        if let Some(cause) = self.load.as_ref().and_then(|load| load.failure.clone())
            && failure.outcome == Outcome::Failed
            && matches!(failure.exit_code, Some(1 | 2))
            && self.allocation.server.as_ref().is_none_or(|server| !server.has_exited())
        {
            failure.reason = Some(env.mask(cause).into());
        }
    }

    pub(super) async fn blame_interpreter(&self, failure: &mut Failure, env: &TaskEnv) {
        if failure.exit_code != Some(127) {
            return;
        }
        let run = self.run_directory();
        let last_line = Task::attach(&run, None).map(|task| task.last_lines(1)).unwrap_or_default();
        let program = match Task::recorded_exit(&run).map(|exit| exit.end) {
            Some(End::NotStarted { .. }) => {
                self.work.run.as_ref().and_then(|run| run.words.first()).map(String::as_str)
            }
            _ => interpreter::program_in(&last_line),
        };
        let Some(program) = program else { return };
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
            None => return,
        };
        failure.reason = Some(env.mask(reason).into());
    }

    /// A job that ends well on its stop signal hasn't succeeded either, and the machine has judged it cancelled.
    pub(super) fn blame_share(&self, result: &mut Tried) {
        let overrun = [self.server_directory(), self.run_directory()].iter().find_map(|task| overrun_mib(task));
        if let Some((held, share)) = overrun.zip(self.start.gpu_share_mib)
            && let Err(failure) = result
            && failure.outcome != Outcome::Declined
        {
            let summary = format!("out of memory on the GPU: it held {held} MiB, and its `gpu_share` is {share} MiB");
            let detail = Some("ask for more, or pass $BERTH_GPU_SHARE on to the program".to_owned());
            failure.outcome = Outcome::Failed;
            failure.reason = Some(Explanation { summary, detail, is_out_of_memory: true });
        }
    }

    fn ran_out_of_memory(&self) -> bool {
        let has_limit = self.limits.memory_mib > 0;
        let cgroups = self.allocation.resources.as_ref().map_or(&[][..], |resources| &resources.record.cgroups);
        let runtimes = &self.node.runtimes;
        let server_image = self.work.server.as_ref().and_then(|server| server.image.as_deref());
        (has_limit && limits::out_of_memory_kills(cgroups) > self.earlier_oom_kills)
            || runtimes.for_task(server_image).ran_out_of_memory(&self.server_directory(), has_limit)
            || runtimes.for_task(self.work.image.as_deref()).ran_out_of_memory(&self.run_directory(), has_limit)
    }

    /// The kernel's SIGKILL looks like any other, and the process that gets it may not be the one that fails.
    pub(super) fn blame_memory(&mut self, outcome: Outcome, reason: &mut Option<Explanation>) {
        if !self.ran_out_of_memory() {
            return;
        }
        let summary = match self.limits.memory_mib {
            0 => "out of memory".to_owned(),
            limit => format!("out of memory: it needed more than its `memory` of {}", show_mebibytes(limit)),
        };
        if matches!(outcome, Outcome::Failed | Outcome::ServerExitedEarly) {
            let detail = reason.take().map(|reason| reason.to_string());
            *reason = Some(Explanation { summary, detail, is_out_of_memory: true });
        } else {
            self.warn([format!("a process was killed, {summary}")]);
        }
    }
}
