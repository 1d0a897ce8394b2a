//! A command: a script for bash, or a list of arguments.

use crate::syntax::diagnostic::{Diagnostic, Result};
use crate::syntax::node::{Kind, YamlNode};
use crate::syntax::params::Params;
use crate::syntax::template::name_length;

#[derive(Clone, Debug, PartialEq)]
pub enum Command {
    Shell(String),
    Exec(Vec<String>),
}

impl Command {
    pub(crate) fn parse(what: &str, node: &YamlNode) -> Result<Command> {
        let command = match &node.kind {
            Kind::List(items) => {
                Command::Exec(items.iter().map(|item| argument(what, item)).collect::<Result<Vec<_>>>()?)
            }
            _ => Command::Shell(node.text(what)?.to_owned()),
        };
        match command.words().first() {
            Some(first) if !first.trim().is_empty() => Ok(command),
            _ => Err(Diagnostic::new(node.span, format!("{what} is empty")).hint("give it a command")),
        }
    }

    pub fn words(&self) -> &[String] {
        match self {
            Command::Shell(script) => std::slice::from_ref(script),
            Command::Exec(arguments) => arguments,
        }
    }

    /// The words that look like the path of a script or a program, and the file of a `python -m`.
    pub fn script_paths(&self) -> Vec<String> {
        const ENDINGS: [&str; 9] = [".py", ".sh", ".bash", ".sbatch", ".slurm", ".R", ".jl", ".js", ".pl"];
        let words =
            self.words().iter().flat_map(|text| text.split(|c: char| c.is_whitespace() || "\"';&|()".contains(c)));
        let is_script = |(position, word): &(usize, &str)| {
            let is_program = word.starts_with("./") || (*position == 0 && word.contains('/'));
            is_program || ENDINGS.iter().any(|ending| word.ends_with(ending))
        };
        let words: Vec<&str> = words.filter(|word| !word.is_empty()).collect();
        let modules =
            words.windows(2).filter(|pair| pair[0] == "-m").map(|pair| format!("{}.py", pair[1].replace('.', "/")));
        words.iter().copied().enumerate().filter(is_script).map(|(_, word)| word.to_owned()).chain(modules).collect()
    }

    /// Whether it is a script that ends with `&`, and so exits at once.
    pub(crate) fn ends_in_the_background(&self) -> bool {
        let Command::Shell(script) = self else { return false };
        let last = script.lines().map(str::trim).rfind(|line| !line.is_empty() && !line.starts_with('#'));
        last.is_some_and(|line| line.ends_with('&') && !line.ends_with("\\&") && !line.contains(" #"))
    }

    pub(crate) fn name(&self) -> String {
        let lines =
            self.words().iter().flat_map(|text| text.lines()).filter(|line| !line.trim_start().starts_with('#'));
        let words = lines.flat_map(str::split_whitespace).filter(|word| !word.contains('='));
        let mut programs = words.map(|word| word.rsplit('/').next().unwrap_or(word));
        // With no letter, it would be taken for an id.
        let program = programs.find(|name| name.contains(char::is_alphabetic) && !name.starts_with(['-', '$', '(']));
        program.unwrap_or("job").chars().take(64).collect()
    }

    /// The most bytes that each word can have for a point, given the most that each parameter has.
    pub(crate) fn longest_words(&self, of_param: impl Fn(&str) -> Option<usize>) -> impl Iterator<Item = usize> {
        self.words().iter().map(move |word| {
            let mut bytes = word.len();
            for piece in word.split('{').skip(1).filter(|_| matches!(self, Command::Exec(_))) {
                let (name, rest) = piece.split_at(name_length(piece));
                let value = of_param(name).filter(|_| rest.starts_with('}'));
                bytes += value.map_or(0, |value| value.saturating_sub(name.len() + "{}".len()));
            }
            bytes
        })
    }

    /// Puts parameters in the place of `{name}`, in a list only. A value is never searched for further names.
    pub fn for_point(&self, params: &Params) -> Command {
        let Command::Exec(arguments) = self else { return self.clone() };
        let fill = |argument: &String| {
            let mut pieces = argument.split('{');
            let mut filled = pieces.next().unwrap_or_default().to_owned();
            for piece in pieces {
                let (name, rest) = piece.split_at(name_length(piece));
                // `${name}` is for a shell that the list starts, and must reach it as a variable.
                let value = params.get(name).filter(|_| !filled.ends_with('$'));
                match value.zip(rest.strip_prefix('}')) {
                    Some((value, rest)) => filled.extend([value, rest]),
                    None => filled.extend(["{", piece]),
                }
            }
            filled
        };
        Command::Exec(arguments.iter().map(fill).collect())
    }
}

/// YAML reads an unquoted `{rate}` as a mapping with one empty entry.
fn argument(what: &str, item: &YamlNode) -> Result<String> {
    match &item.kind {
        Kind::Map(entries) if entries.len() == 1 && matches!(entries[0].value.kind, Kind::Empty) => {
            Ok(format!("{{{}}}", entries[0].key))
        }
        _ => Ok(item.text(&format!("an argument of {what}"))?.to_owned()),
    }
}
