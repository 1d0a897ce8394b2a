//! What the submitter's code is at. A synced copy has no repository to ask, and a reused row is compared with it.

use crate::output::note;
use anyhow::Result;
use berth_spec::{Command, Plan};
use std::collections::BTreeMap;

/// Each costs a `git status`.
const MAX_DIRECTORIES: usize = 256;

/// By each `workdir` of the job, of which the empty one is the current directory.
pub async fn by_workdir(plan: &Plan) -> Result<BTreeMap<String, String>> {
    let spec = &plan.spec;
    let mut first_points = BTreeMap::new();
    for number in 1..=if spec.workdir_varies() { plan.total() } else { 1 } {
        let point = plan.point(number)?;
        first_points.entry(point.workdir.unwrap_or_default()).or_insert(point.params);
        if first_points.len() == MAX_DIRECTORIES {
            break;
        }
    }
    let mut commits = BTreeMap::new();
    for (workdir, params) in first_points {
        let commands = spec.run.iter().chain(spec.servers.iter().map(|server| &server.run));
        let script = spec.slurm.iter().filter_map(|slurm| slurm.script.clone()).map(Command::Shell);
        let commands: Vec<Command> = commands.map(|command| command.for_point(&params)).chain(script).collect();
        let directory = std::env::current_dir()?.join(&workdir);
        // It may exist only on the nodes.
        let commit = if directory.is_dir() { berth_agent::commit_of(&directory, &commands).await } else { Ok(None) };
        match commit {
            Ok(commit) => commits.extend(commit.map(|commit| (workdir, commit))),
            Err(cause) => note(format!("warning: the commit of {} is unknown: {cause}", directory.display())),
        }
    }
    Ok(commits)
}
