//! The kernel says "no such file" of a script that is there, if the program in its `#!` line isn't.

use regex::Regex;
use std::fs::File;
use std::io::Read;
use std::path::PathBuf;
use std::sync::LazyLock;

/// As bash, dash and Docker's init word it.
static NOT_FOUND: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(
        r"([^\s:]+)(?:: cannot execute: required file not found|: not found| failed: No such file or directory)$",
    )
    .expect("the pattern is constant")
});

/// The program that a line of output says wasn't found.
pub fn program_in(line: &str) -> Option<&str> {
    Some(NOT_FOUND.captures(line)?.get(1)?.as_str())
}

/// What the `#!` line of the first of these files names, with any carriage return.
pub fn of_first(candidates: &[PathBuf]) -> Option<String> {
    let mut head = Vec::new();
    File::open(candidates.iter().find(|path| path.is_file())?).ok()?.take(256).read_to_end(&mut head).ok()?;
    let line = String::from_utf8_lossy(head.strip_prefix(b"#!")?).into_owned();
    line.trim_start_matches([' ', '\t']).split([' ', '\t', '\n']).next().map(str::to_owned)
}
