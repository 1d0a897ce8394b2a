//! Slurm scripts: a copy is kept with the job, and its `#SBATCH` lines become the job's fields.

mod directives;
mod options;

use crate::job::command::Command;
use crate::job::slurm::ARRAY_TASK;
use crate::submit::draft::{Axis, Draft, Submitter, read_script};
use crate::syntax::diagnostic::{Diagnostic, Result, Span};
use crate::syntax::node::{Kind, YamlNode};
use crate::syntax::template::Template;
use options::Options;

/// Stands in `run` for the copy of the script.
const COPY: &str = "$BERTH_SCRIPT";

fn is_for_slurm(path: &str, text: &str) -> bool {
    path.ends_with(".sbatch") || path.ends_with(".slurm") || directives::has_any(text)
}

fn with_unix_line_ends(text: &str) -> String {
    if text.contains('\n') { text.replace("\r\n", "\n") } else { text.replace('\r', "\n") }
}

/// What the `#!` line says, as the kernel splits it.
fn interpreter(script: &str) -> Vec<String> {
    let line = script.lines().next().and_then(|line| line.strip_prefix("#!")).unwrap_or("bash");
    let parts = line.trim().splitn(2, char::is_whitespace);
    parts.map(|part| part.trim().to_owned()).collect()
}

/// Where a command that starts with a script has it: `./x`, or `bash -l x`.
fn script_position(words: &[&str]) -> Option<usize> {
    let program = words.first()?;
    if !matches!(program.rsplit('/').next()?, "bash" | "sh" | "dash" | "zsh") {
        return program.contains('/').then_some(0);
    }
    let mut position = 1;
    loop {
        match *words.get(position)? {
            flag if flag.starts_with("--") => position += 1,
            flag if flag.starts_with('-') && flag.contains('c') => return None,
            // As in `-eo pipefail`.
            flag if flag.starts_with(['-', '+']) => position += if flag.ends_with(['o', 'O']) { 2 } else { 1 },
            _ => return Some(position),
        }
    }
}

impl Draft {
    /// `ctl submit SCRIPT ARG…`. Says whether that is a script at all.
    pub fn set_script(&mut self, words: &[String], submitter: &impl Submitter) -> Result<Option<Vec<Diagnostic>>> {
        let Some((path, arguments)) = words.split_first() else { return Ok(None) };
        let text = submitter.script(path).filter(|text| text.starts_with("#!") || is_for_slurm(path, text));
        let Some(text) = text else { return Ok(None) };
        let text = with_unix_line_ends(&text);
        let command = [&interpreter(&text)[..], &[COPY.to_owned()], arguments].concat();
        self.set_command(Command::Exec(command));
        self.take_script(path, &text, true).map(Some)
    }

    /// If `run` is or starts a Slurm script, takes that in. Gives the notes on what is passed over.
    pub fn find_slurm_script(&mut self, submitter: &impl Submitter) -> Result<Vec<Diagnostic>> {
        let command = self.root.get("run").and_then(|run| Command::parse("", run).ok());
        let Some(command) = command.filter(|_| self.root.get("slurm").is_none()) else { return Ok(Vec::new()) };
        let words: Vec<&str> = match &command {
            Command::Shell(text) if directives::has_any(text) => return self.take_script("run", text, false),
            Command::Shell(text) => text.split_whitespace().take(8).collect(),
            Command::Exec(words) => words.iter().map(String::as_str).collect(),
        };
        let Some(position) = script_position(&words) else { return Ok(Vec::new()) };
        let is_an_operator = |c: char| matches!(command, Command::Shell(_)) && ";<>|&".contains(c);
        let word = words[position].split(is_an_operator).next().unwrap_or_default();
        let path = word.trim_matches(['"', '\'']);
        let text = read_script(&self.root, path, submitter).filter(|text| is_for_slurm(path, text));
        let Some(text) = text.map(|text| with_unix_line_ends(&text)) else { return Ok(Vec::new()) };
        let interpreter = if position == 0 { interpreter(&text) } else { Vec::new() };
        self.set_command(match &command {
            Command::Exec(words) => {
                Command::Exec([&words[..position], &interpreter, &[COPY.to_owned()], &words[position + 1..]].concat())
            }
            Command::Shell(run) => {
                let start = word.as_ptr().addr() - run.as_ptr().addr();
                let interpreter = shlex::try_join(interpreter.iter().map(String::as_str)).unwrap_or_default();
                Command::Shell(format!("{}{interpreter} \"{COPY}\"{}", &run[..start], &run[start + word.len()..]))
            }
        });
        self.take_script(path, &text, true)
    }

    fn set_command(&mut self, command: Command) {
        let span = self.root.get("run").map(|run| run.span).unwrap_or_default();
        let kind = match command {
            Command::Shell(text) => Kind::Text(text),
            Command::Exec(words) => Kind::List(words.into_iter().map(|word| YamlNode::text_at(span, word)).collect()),
        };
        self.root.set("run", span, YamlNode { span, kind });
    }

    /// Flags and the job file win over the script's lines.
    fn take_script(&mut self, path: &str, text: &str, is_a_file: bool) -> Result<Vec<Diagnostic>> {
        let whole = self.sources.add(path, text);
        if text.trim().is_empty() {
            return Err(Diagnostic::new(Span::default(), format!("the script {path} is empty")).hint("was it saved?"));
        }
        let (directives, mut notes) = directives::read(text, whole)?;
        let given = |field: &str| self.root.get(field)?.text("").ok().map(str::to_owned);
        let mut options = Options::read(&directives, [given("gpus"), given("cpus"), given("nodes")])?;
        notes.extend(options.note());
        let literal = |span: Span, value: &str| YamlNode::text_at(span, Template::literal(value).to_string());
        for (field, (span, value)) in options.fields {
            if self.root.get(field).is_none() {
                self.root.set(field, span, literal(span, &value));
            }
        }
        self.root.set("slurm", whole, crate::submit::draft::empty_map(whole));
        if is_a_file {
            self.set_within("slurm", "script", whole, YamlNode::text_at(whole, text));
            self.default_name(path.rsplit('/').next().unwrap_or(path));
        }
        for (key, (span, value)) in options.logs {
            self.set_within("slurm", key, span, YamlNode::text_at(span, value));
        }
        if let Some(array) = options.array.take() {
            for (name, value) in array.variables() {
                self.set_within("env", name, array.span, YamlNode::text_at(array.span, value.to_string()));
            }
            self.axes.insert(0, Axis { name: ARRAY_TASK.to_owned(), name_span: array.span, values: array.values() });
        }
        Ok(notes)
    }
}
