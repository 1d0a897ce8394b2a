//! The commit that a working directory is at. Read from `.git`, since a node may have no git to run.

use std::fs;
use std::path::Path;

fn read(path: impl AsRef<Path>) -> Option<String> {
    path.as_ref().is_file().then(|| fs::read_to_string(path).ok())?.map(|text| text.trim().to_owned())
}

pub fn head_commit(workdir: &Path) -> Option<String> {
    let root = workdir.ancestors().find(|directory| directory.join(".git").exists())?;
    // In a worktree or a submodule, `.git` is a file that names the directory.
    let git =
        root.join(read(root.join(".git")).as_deref().and_then(|link| link.strip_prefix("gitdir: ")).unwrap_or(".git"));
    let common = git.join(read(git.join("commondir")).unwrap_or_default());
    let head = read(git.join("HEAD"))?;
    let commit = match head.strip_prefix("ref: ") {
        None => head,
        Some(branch) => read(common.join(branch)).or_else(|| {
            read(common.join("packed-refs"))?
                .lines()
                .find_map(|line| Some(line.strip_suffix(branch)?.strip_suffix(' ')?.to_owned()))
        })?,
    };
    Some(commit).filter(|commit| matches!(commit.len(), 40 | 64) && commit.bytes().all(|byte| byte.is_ascii_hexdigit()))
}
