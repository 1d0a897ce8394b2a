//! What a directory's code is at: `COMMIT`, or `COMMIT-dirty` if it has changes that aren't committed.

use crate::host::account::Account;
use berth_host::sys::{self, PreExec};
use berth_spec::Command;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

const TIMEOUT: Duration = Duration::from_secs(60);
const MAX_SCRIPTS: usize = 16;

/// The directory that has the `.git`, or the one that can't be looked into.
pub fn repository_of(workdir: &Path) -> Option<PathBuf> {
    let may_have_one = |directory: &&Path| match directory.join(".git").symlink_metadata() {
        Ok(_) => true,
        Err(error) => error.kind() == ErrorKind::PermissionDenied,
    };
    workdir.ancestors().find(may_have_one).map(Path::to_owned)
}

async fn git(workdir: &Path, arguments: &[&str], account: Option<&Account>, path: &str) -> Result<String, String> {
    let mut command = std::process::Command::new("git");
    command.arg("-C").arg(workdir).args(["--no-optional-locks", "--literal-pathspecs"]).args(arguments);
    command.env_clear().env("PATH", format!("{path}:/usr/bin:/bin")).stdin(Stdio::null());
    command.envs(account.map(|account| account.home.clone()).or_else(std::env::home_dir).map(|home| ("HOME", home)));
    let account = account.map(|account| (account.uid.into(), account.gid.into(), account.group_ids()));
    if account.is_some() {
        sys::start_clean(&mut command, PreExec { account, ..PreExec::default() });
    }
    let mut command = tokio::process::Command::from(command);
    match tokio::time::timeout(TIMEOUT, command.kill_on_drop(true).output()).await {
        Err(_) => Err(format!("git took over {} s", TIMEOUT.as_secs())),
        Ok(Err(error)) => Err(format!("can't run git, which tells whether the code was edited: {error}")),
        Ok(Ok(output)) if output.status.success() => Ok(String::from_utf8_lossy(&output.stdout).into_owned()),
        Ok(Ok(output)) => Err(String::from_utf8_lossy(&output.stderr).lines().next().unwrap_or_default().to_owned()),
    }
}

/// A file that git doesn't track counts only if it is a script that one of the `commands` names, since jobs leave their
/// results beside their code. `None` before the first commit.
pub async fn commit_as(
    workdir: &Path,
    commands: &[Command],
    account: Option<&Account>,
    path: &str,
) -> Result<Option<String>, String> {
    let status = ["status", "--porcelain=v2", "--branch", "--no-ahead-behind", "--no-renames", "--untracked-files=no"];
    let status = git(workdir, &status, account, path).await?;
    let commit = status.lines().find_map(|line| line.strip_prefix("# branch.oid "));
    let Some(commit) = commit.filter(|commit| commit.bytes().all(|byte| byte.is_ascii_hexdigit())) else {
        return Ok(None);
    };
    let mut is_dirty = status.lines().any(|line| !line.starts_with('#'));
    let is_source = |script: &String| {
        let is_within = Path::new(script).is_relative() && !script.contains("..");
        is_within && Path::new(script).extension().is_some() && workdir.join(script).is_file()
    };
    let scripts: Vec<String> =
        commands.iter().flat_map(Command::script_paths).filter(is_source).take(MAX_SCRIPTS).collect();
    if !is_dirty && !scripts.is_empty() {
        let mut untracked = vec!["ls-files", "--others", "--exclude-standard", "--"];
        untracked.extend(scripts.iter().map(String::as_str));
        is_dirty = !git(workdir, &untracked, account, path).await?.is_empty();
    }
    Ok(Some(format!("{commit}{}", if is_dirty { "-dirty" } else { "" })))
}

/// As this process's own account sees it. `None` outside a repository.
pub async fn commit_of(workdir: &Path, commands: &[Command]) -> Result<Option<String>, String> {
    if repository_of(workdir).is_none() {
        return Ok(None);
    }
    commit_as(workdir, commands, None, &std::env::var("PATH").unwrap_or_default()).await
}
