//! What `ctl` writes about itself: examples in `--help`, completions, man pages, the schema and a first job file.

use crate::commands::cli::Cli;
use crate::output::failure::misuse;
use crate::output::{self, joined, note, stdout};
use anyhow::{Context, Result};
use clap::{Command, CommandFactory};
use std::io::{ErrorKind, Write};
use std::path::Path;

const EXAMPLES: &str = include_str!("examples.txt");
const FIRST_STEPS: &str = "Examples:
  ctl submit --gpus 2 -- python infer.py
  ctl init && ctl submit -f job.yaml --simulate-gpus 4 --wait
  ctl top";

fn with_examples(parent: Command, path: &str) -> Command {
    parent.mut_subcommands(|command| {
        let path = format!("{path} {}", command.get_name());
        let is_own =
            |line: &&str| line.strip_prefix(&path).is_some_and(|rest| rest.is_empty() || rest.starts_with(' '));
        let examples = joined(EXAMPLES.lines().filter(is_own), "\n  ");
        with_examples(command.after_help(format!("Examples:\n  {examples}")), &path)
    })
}

pub fn command() -> Command {
    with_examples(Cli::command().after_help(FIRST_STEPS), "ctl")
}

pub fn completions(shell: clap_complete::Shell) -> Result<()> {
    // Not straight to standard output, where clap would panic on a closed pipe.
    let mut script = Vec::new();
    let mut out = stdout();
    clap_complete::generate(shell, &mut command(), "ctl", &mut script);
    Ok(out.write_all(&script).and_then(|()| out.flush())?)
}

pub fn man_pages(directory: &Path) -> Result<()> {
    let written = std::fs::create_dir_all(directory).and_then(|()| clap_mangen::generate_to(command(), directory));
    written.with_context(|| format!("can't write to {}", directory.display()))
}

pub fn schema() -> Result<()> {
    Ok(output::line(format!("{:#}", berth_spec::json_schema()))?)
}

pub fn init(path: &Path) -> Result<()> {
    let text = berth_spec::starter_file();
    if path == Path::new("-") {
        return Ok(output::line(text.trim_end())?);
    }
    match std::fs::File::create_new(path).and_then(|mut file| file.write_all(text.as_bytes())) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            return Err(misuse(format!("{} is already there: give another name", path.display())));
        }
        written => written.with_context(|| format!("can't write {}", path.display()))?,
    }
    note(format!("wrote {0}; to run it: ctl submit -f {0} --wait", path.display()));
    Ok(())
}

#[test]
fn every_command_has_an_example_and_every_example_parses() {
    fn check(parent: &Command) {
        for command in parent.get_subcommands().filter(|command| !command.is_hide_set()) {
            assert!(command.get_after_help().unwrap().to_string().contains("ctl "), "{}", command.get_name());
            check(command);
        }
    }
    check(&command());
    for example in EXAMPLES.lines() {
        let words = shlex::split(example).unwrap().into_iter().take_while(|word| word != ">" && word != "<");
        command().try_get_matches_from(words).unwrap_or_else(|error| panic!("{example}: {error}"));
    }
}

#[test]
fn no_comment_on_flags_takes_the_place_of_a_commands_description() {
    let descriptions = |parent: &Command| {
        let own = parent.get_subcommands().filter(|command| command.get_name() != "help" && !command.is_hide_set());
        Vec::from_iter(own.map(|it| [it.get_about(), it.get_long_about()].map(|text| text.map(ToString::to_string))))
    };
    let mut built = command();
    built.build();
    assert_eq!(descriptions(&built), descriptions(&command()));
}
