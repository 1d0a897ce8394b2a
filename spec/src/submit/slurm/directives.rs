//! Splits a script's `#SBATCH` lines into options, as `sbatch` does.

use crate::syntax::diagnostic::{Diagnostic, Result, Span};

const PREFIX: &str = "#SBATCH";

const SHORT: [(char, &str); 18] = [
    ('A', "account"),
    ('C', "constraint"),
    ('D', "chdir"),
    ('G', "gpus"),
    ('J', "job-name"),
    ('L', "licenses"),
    ('M', "clusters"),
    ('N', "nodes"),
    ('a', "array"),
    ('c', "cpus-per-task"),
    ('d', "dependency"),
    ('e', "error"),
    ('n', "ntasks"),
    ('o', "output"),
    ('p', "partition"),
    ('q', "qos"),
    ('t', "time"),
    ('w', "nodelist"),
];

/// Besides those with a short form. These are what an abbreviation may stand for.
const LONG: [&str; 19] = [
    "comment",
    "cpus-per-gpu",
    "exclude",
    "exclusive",
    "export",
    "gpus-per-node",
    "gpus-per-task",
    "gres",
    "mail-type",
    "mail-user",
    "mem",
    "mem-per-cpu",
    "mem-per-gpu",
    "no-requeue",
    "ntasks-per-node",
    "open-mode",
    "requeue",
    "reservation",
    "wckey",
];

pub struct Directive {
    /// The long name, without its dashes.
    pub option: String,
    /// Empty if it has none.
    pub value: String,
    pub span: Span,
}

pub fn has_any(text: &str) -> bool {
    text.lines().any(|line| line.trim_start().starts_with(PREFIX))
}

fn long_name(typed: &str) -> String {
    let known = || SHORT.iter().map(|(_, name)| *name).chain(LONG);
    let completions: Vec<&str> = known().filter(|name| name.starts_with(typed)).collect();
    match completions[..] {
        [only] => only.to_owned(),
        _ => typed.to_owned(),
    }
}

fn read_line(arguments: &str, span: Span, directives: &mut Vec<Directive>) -> Result<()> {
    let unclosed = || Diagnostic::new(span, "a quote in this line is never closed").hint("close it");
    let mut words = shlex::split(arguments).ok_or_else(unclosed)?.into_iter().peekable();
    while let Some(word) = words.next() {
        let mut letters = word.chars();
        let (option, value) = match (word.strip_prefix("--"), letters.next(), letters.next()) {
            (Some(long), ..) => {
                let (name, value) = long.split_once('=').map_or((long, None), |(name, value)| (name, Some(value)));
                (long_name(name), value)
            }
            (None, Some('-'), Some(letter)) => {
                let name = match SHORT.iter().find(|(short, _)| *short == letter) {
                    Some((_, name)) => (*name).to_owned(),
                    None => letter.to_string(),
                };
                (name, Some(letters.as_str()).filter(|rest| !rest.is_empty()))
            }
            _ => {
                return Err(Diagnostic::new(span, format!("`{word}` is no option"))
                    .focus(word)
                    .hint("write `#SBATCH --option=value`, with no space around the `=`"));
            }
        };
        let value = value.map(str::to_owned).or_else(|| words.next_if(|next| !next.starts_with('-')));
        directives.push(Directive { option, value: value.unwrap_or_default(), span });
    }
    Ok(())
}

/// Also gives a note for the first line that Slurm would take for a mere comment.
pub fn read(text: &str, whole: Span) -> Result<(Vec<Directive>, Vec<Diagnostic>)> {
    let mut directives = Vec::new();
    let mut notes = Vec::new();
    let mut start = 0;
    let mut is_past_the_head = false;
    for line in text.split_inclusive('\n') {
        let span = whole.part(start, start + line.len());
        start += line.len();
        let content = line.trim();
        match line.strip_prefix(PREFIX) {
            Some(arguments) if !is_past_the_head => read_line(arguments, span, &mut directives)?,
            _ if content.starts_with(PREFIX) && notes.is_empty() => notes.push(
                Diagnostic::new(span, "this line has no effect, as under Slurm")
                    .hint("put it before the first command, with nothing in front of the `#`"),
            ),
            _ => is_past_the_head |= !content.is_empty() && !content.starts_with('#'),
        }
    }
    Ok((directives, notes))
}
