//! How things stood before a run: which files were there, and what its code was at. It is kept for a later agent.

use super::Attempt;
use crate::attempt::environment::TaskEnv;
use crate::files::file_op::FileOp;
use crate::files::git;
use crate::files::metric_files::Versions;
use crate::host::account::Account;
use crate::host::directory::{read_json, write_json};
use crate::node::Node;
use berth_model::AttemptId;
use berth_proto::v1;
use berth_spec::Command;
use serde::{Deserialize, Serialize};
use std::path::PathBuf;

#[derive(Default, Serialize, Deserialize)]
pub struct Baseline {
    attempt: AttemptId,
    /// Those that the patterns of its metrics matched. `None` until they have been listed.
    pub files: Option<Versions>,
    pub git_commit: Option<String>,
    pub warnings: Vec<String>,
}

impl Baseline {
    pub fn load(node: &Node, start: &v1::Start) -> Baseline {
        let attempt = start.attempt_id();
        let stored = read_json::<Baseline>(&node.directory.baseline(start.allocation_id()));
        stored.filter(|baseline| baseline.attempt == attempt).unwrap_or(Baseline { attempt, ..Baseline::default() })
    }
}

impl Attempt<'_> {
    fn baseline_file(&self) -> PathBuf {
        self.node.directory.baseline(self.allocation.id)
    }

    /// Before anything that may write this attempt's files has started. A second call changes nothing.
    pub(super) async fn list_metric_files(&mut self, env: &TaskEnv) {
        let (search, _) = self.file_search(env);
        if self.baseline.files.is_none() && !search.wanted.is_empty() {
            self.baseline.files = FileOp::ListMetricFiles.ask_about(&search, env.account.clone()).await.ok().flatten();
            let _ = write_json(&self.baseline_file(), &self.baseline);
        }
    }

    /// With `sync` the directory has no `.git`, and the controller has the submitter's commit.
    pub(super) async fn note_commit(&mut self, env: &TaskEnv) {
        if self.start.snapshot.is_some() {
            return;
        }
        let Some(repository) = git::repository_of(&env.workdir) else { return };
        let commands = self.work.run.iter().chain(self.work.server.iter().flat_map(|server| &server.run));
        let commands: Vec<Command> = commands.map(|command| Command::Exec(command.words.clone())).collect();
        // A repository can make git run programs, so root runs it as the repository's owner.
        let account = env.account.clone().or_else(|| Account::owner_of(&repository));
        let path = env.expand("$PATH").unwrap_or_default();
        match git::commit_as(&env.workdir, &commands, account.as_ref(), &path).await {
            Ok(commit) => self.baseline.git_commit = commit,
            Err(cause) => self.baseline.warnings.push(env.mask(format!("`git_commit` is unknown: {cause}"))),
        }
        let _ = write_json(&self.baseline_file(), &self.baseline);
    }
}
