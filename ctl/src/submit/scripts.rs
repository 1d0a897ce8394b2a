//! Warnings about the script that a job runs, where this machine has it.

use berth_spec::Command;
use std::io::Read;
use std::path::Path;

const HEAD_BYTES: u64 = 8 << 10;

fn head(path: &Path) -> Option<String> {
    let mut bytes = Vec::new();
    path.is_file().then(|| std::fs::File::open(path).ok())??.take(HEAD_BYTES).read_to_end(&mut bytes).ok()?;
    Some(String::from_utf8_lossy(&bytes).into_owned())
}

pub fn warning(command: &Command, workdir: &Path) -> Option<String> {
    let (script, is_for_a_shell) =
        match Vec::from_iter(command.words().iter().flat_map(|text| text.split_whitespace()).take(2))[..] {
            ["bash" | "sh", script] => (script, true),
            [script, ..] if script.contains('/') => (script, false),
            _ => return None,
        };
    let text = head(&workdir.join(script)).filter(|text| is_for_a_shell || text.starts_with("#!"))?;
    if text.split_inclusive('\n').next().is_some_and(|line| line.ends_with("\r\n")) {
        Some(format!("warning: `{script}` has Windows line endings, with which it won't run: save it with LF"))
    } else {
        let has_options = text.lines().any(|line| line.starts_with("#SBATCH"));
        has_options.then(|| {
            format!("warning: the #SBATCH lines in `{script}` have no effect: give --gpus, --timeout and the like")
        })
    }
}
