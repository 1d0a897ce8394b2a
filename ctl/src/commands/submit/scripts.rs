//! What can be told of the scripts that a job runs, where this machine has them.

use crate::commands::submit::environment::ThisMachine;
use berth_spec::{Command, Submitter};
use std::path::Path;

pub fn warning(command: &Command, workdir: &Path) -> Option<String> {
    let read = |script: &str| ThisMachine.script(workdir.join(script).to_str()?);
    let words = Vec::from_iter(command.words().iter().flat_map(|text| text.split_whitespace()).take(2));
    let first = match words[..] {
        ["bash" | "sh", script] => read(script).map(|text| (script, text)),
        [script, ..] if script.contains('/') => {
            read(script).filter(|text| text.starts_with("#!")).map(|text| (script, text))
        }
        _ => None,
    };
    if let Some((script, text)) = first
        && text.split_inclusive('\n').next().is_some_and(|line| line.ends_with("\r\n"))
    {
        return Some(format!("warning: `{script}` has Windows line endings, with which it won't run: save it with LF"));
    }
    let has_options =
        |script: &String| read(script).is_some_and(|text| text.lines().any(|line| line.starts_with("#SBATCH")));
    let script = command.script_paths().into_iter().find(has_options)?;
    Some(format!(
        "warning: the #SBATCH lines in `{script}` count, as under sbatch, only if it is the job's own script: `ctl submit {script}`"
    ))
}
