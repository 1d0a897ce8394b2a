//! What a job takes from the machine and the shell that it is submitted from.

use anyhow::{Context, Result};
use berth_metric_files::{Links, Walker};
use berth_proto::v1::{Environment, environment::Limit, environment::Variable};
use berth_spec::load::KEY_VARIABLE;
use berth_spec::{Diagnostic, Spec, Submitter};
use std::ffi::OsString;
use std::io::{self, Read};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

const MAX_VALUES_FILE_BYTES: usize = 32 << 20;
const MAX_SCRIPT_BYTES: usize = 1 << 20;
/// A shorter secret could stand in a job by chance.
const RECOGNISABLE_SECRET_BYTES: usize = 8;

pub struct ThisMachine;

/// UTF-8, or UTF-16 with its byte-order mark. An endless file is refused, and not swallowed.
pub fn read_text(file: impl Read, limit: usize) -> io::Result<String> {
    let mut bytes = Vec::new();
    if file.take(limit as u64 + 1).read_to_end(&mut bytes)? > limit {
        return Err(io::Error::other(format!("it is larger than the limit of {} MiB", limit >> 20)));
    }
    match encoding_rs::UTF_8.decode(&bytes) {
        (text, _, false) if !text.contains('\0') => Ok(text.into_owned()),
        (text, ..) => {
            let line = text.lines().take_while(|line| !line.contains(['\0', char::REPLACEMENT_CHARACTER])).count() + 1;
            Err(io::Error::other(format!(
                "line {line} isn't text in UTF-8, or in UTF-16 with a byte-order mark: save it as UTF-8"
            )))
        }
    }
}

impl Submitter for ThisMachine {
    fn variable(&self, name: &str) -> Option<String> {
        std::env::var(name).ok()
    }

    fn glob(&self, pattern: &str) -> Result<Vec<String>, String> {
        let paths = Walker::like_a_shell().find(pattern, Links::EveryPath)?;
        let mut paths = Vec::from_iter(paths.into_iter().map(|path| path.to_string_lossy().into_owned()));
        paths.sort_by(|a, b| natord::compare(a, b));
        Ok(paths)
    }

    fn read(&self, path: &str) -> std::io::Result<String> {
        std::fs::File::open(path).and_then(|file| read_text(file, MAX_VALUES_FILE_BYTES))
    }

    fn script(&self, path: &str) -> Option<String> {
        // Opening a FIFO would wait for ever.
        let file = Path::new(path).is_file().then(|| std::fs::File::open(path))?;
        read_text(file.ok()?, MAX_SCRIPT_BYTES).ok()
    }
}

/// As the shell spells it: a path through a link is often the one that exists on the other nodes too.
pub fn directory() -> Result<PathBuf> {
    let physical = std::env::current_dir().context("can't tell the current directory")?;
    let identity = |path: &PathBuf| path.metadata().ok().map(|directory| (directory.dev(), directory.ino()));
    let logical = std::env::var_os("PWD")
        .map(PathBuf::from)
        .filter(|path| path.is_absolute() && identity(path) == identity(&physical));
    Ok(logical.unwrap_or(physical))
}

fn variable(name: OsString, value: OsString) -> Variable {
    Variable { name: name.into_vec().into(), value: value.into_vec().into() }
}

/// `shown` is the job as listings and reports will show it.
pub fn secrets(spec: &Spec, shown: &[&str]) -> Result<Vec<Variable>, Diagnostic> {
    let secret = |name: &String| {
        let error = |message: String| Diagnostic::new(spec.span_of("secrets"), message);
        let value = std::env::var_os(name)
            .ok_or_else(|| error(format!("the secret `{name}` isn't set")).hint(format!("`export {name}=…` first")))?;
        if value.to_str().is_some_and(|value| {
            value.len() >= RECOGNISABLE_SECRET_BYTES && shown.iter().any(|text| text.contains(value))
        }) {
            let message =
                format!("the value of the secret `{name}` stands in the job itself, where reports would show it");
            return Err(Diagnostic::new(Default::default(), message)
                .hint(format!("write `${name}` in single quotes, so that your shell leaves it alone")));
        }
        Ok(variable(name.into(), value))
    };
    spec.secrets.iter().map(secret).collect()
}

pub fn capture(spec: &Spec, secrets: Vec<Variable>) -> Result<Environment> {
    let mut environment =
        Environment { secrets, directory: directory()?.into_os_string().into_vec().into(), ..Default::default() };
    if spec.inherit_env {
        // Those of an allocation that the submitter is in would pass for the script's own.
        let is_slurms = |name: &OsString| spec.slurm.is_some() && name.as_encoded_bytes().starts_with(b"SLURM_");
        let inherited = std::env::vars_os().filter(|(name, _)| name != "BERTH_TOKEN" && !is_slurms(name));
        environment.variables = inherited.map(|(name, value)| variable(name, value)).collect();
        let umask = rustix::process::umask(rustix::fs::Mode::from_bits_truncate(0o077));
        rustix::process::umask(umask);
        environment.umask = Some(umask.bits());
        let limit = |(name, resource): (&str, _)| Limit {
            resource: name.to_owned(),
            soft: rustix::process::getrlimit(resource).current,
        };
        environment.limits = berth_host::sys::RESOURCES.map(limit).to_vec();
    } else if spec.load.is_some() {
        environment.variables.extend(std::env::var_os(KEY_VARIABLE).map(|key| variable(KEY_VARIABLE.into(), key)));
    }
    Ok(environment)
}
