//! How things stood before a run: which files were there, and what its code was at. It is kept for a later agent.

use super::Attempt;
use crate::attempt::environment::Setting;
use crate::attempt::file_op::Errand;
use crate::attempt::git;
use crate::attempt::metric_files::Versions;
use crate::host::account::Account;
use crate::host::directory::{read_json, write_json};
use berth_spec::Command;
use serde::{Deserialize, Serialize};
use std::path::PathBuf;

#[derive(Default, Serialize, Deserialize)]
pub struct Outset {
    attempt: u64,
    /// Those that the patterns of its metrics matched. `None` until they have been listed.
    pub files: Option<Versions>,
    pub git_commit: Option<String>,
    pub warnings: Vec<String>,
}

impl Attempt<'_> {
    fn outset_file(&self) -> PathBuf {
        self.node.directory.outset(self.allocation.id)
    }

    pub(super) fn recall_outset(&mut self) {
        let stored = read_json::<Outset>(&self.outset_file()).filter(|outset| outset.attempt == self.start.attempt);
        self.outset = stored.unwrap_or(Outset { attempt: self.start.attempt, ..Outset::default() });
    }

    /// Before anything that may write this attempt's files has started. A second call changes nothing.
    pub(super) async fn list_metric_files(&mut self, setting: &Setting) {
        let (search, _) = self.file_search(setting);
        if self.outset.files.is_none() && !search.wanted.is_empty() {
            self.outset.files =
                Errand::ListMetricFiles.ask_about(&search, setting.account.clone()).await.ok().flatten();
            let _ = write_json(&self.outset_file(), &self.outset);
        }
    }

    /// With `sync` the directory has no `.git`, and the controller has the submitter's commit.
    pub(super) async fn note_commit(&mut self, setting: &Setting) {
        let Some(repository) = git::repository_of(&setting.workdir).filter(|_| self.start.snapshot.is_empty()) else {
            return;
        };
        let commands = self.work.run.iter().chain(self.work.server.iter().flat_map(|server| &server.run));
        let commands: Vec<Command> = commands.map(|command| Command::Exec(command.words.clone())).collect();
        // A repository can make git run programs, so root runs it as the repository's owner.
        let account = setting.account.clone().or_else(|| Account::owner_of(&repository));
        let path = setting.expand("$PATH").unwrap_or_default();
        match git::commit_as(&setting.workdir, &commands, account.as_ref(), &path).await {
            Ok(commit) => self.outset.git_commit = commit,
            Err(cause) => self.outset.warnings.push(setting.mask(format!("`git_commit` is unknown: {cause}"))),
        }
        let _ = write_json(&self.outset_file(), &self.outset);
    }
}
