//! Metrics from the JSON files that a run leaves. Whatever is wrong with a file costs only the metrics in it.

use berth_spec::{BUILT_IN_METRICS, MAX_METRICS, parse_number};
use rustix::fs::{Mode, OFlags};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::{Duration, SystemTime};

pub const AUTOMATIC: &str = "metrics.json";
const MAX_FILE_BYTES: u64 = 16 << 20;
const MAX_NAME_BYTES: usize = 128;
/// File times are coarse, and a file server's clock is its own.
const CLOCK_SLACK: Duration = Duration::from_secs(2);

/// A string, which stays, or one of the words that Python writes for numbers which JSON lacks.
static NOT_A_NUMBER: LazyLock<regex::bytes::Regex> = LazyLock::new(|| {
    regex::bytes::Regex::new(r#"(?s-u)("(?:[^"\\]|\\.)*")|NaN|-?Infinity"#).expect("the pattern is constant")
});

#[derive(Serialize, Deserialize)]
pub struct Source {
    pub name: String,
    pub glob: String,
    pub key: String,
}

#[derive(Serialize, Deserialize)]
pub struct Place {
    pub output_dir: PathBuf,
    pub workdir: std::ffi::OsString,
    pub run_began: SystemTime,
}

/// Each value, or the warning that says why there is none. It is empty for a null that the job itself wrote.
pub type Values = Vec<(String, Result<f64, String>)>;

fn parse(text: &[u8]) -> serde_json::Result<Value> {
    serde_json::from_slice(text).or_else(|_| {
        let null =
            |found: &regex::bytes::Captures<'_>| found.get(1).map_or(&b"null"[..], |string| string.as_bytes()).to_vec();
        serde_json::from_slice(&NOT_A_NUMBER.replace_all(text, null))
    })
}

impl Place {
    pub fn read(&self, sources: &[Source]) -> (Values, Vec<String>) {
        let mut warnings = Vec::new();
        let mut values: Values = Vec::new();
        for source in sources {
            let value =
                self.read_source(source, &mut warnings).map_err(|cause| format!("metric `{}`: {cause}", source.name));
            values.push((source.name.clone(), value));
        }
        let automatic = self.output_dir.join(AUTOMATIC);
        match automatic.symlink_metadata().map(|_| self.load(&automatic)) {
            Err(_) => {}
            Ok(Ok(json @ Value::Object(_))) => {
                let mut numbers = Vec::new();
                collect(&json, String::new(), &mut numbers);
                for (name, _) in numbers.extract_if(.., |(name, _)| BUILT_IN_METRICS.contains(&name.as_str())) {
                    warnings.push(format!("{AUTOMATIC}: `{name}` is left out, since Berth has a metric of that name"));
                }
                if numbers.len() > MAX_METRICS {
                    warnings.push(format!(
                        "{AUTOMATIC} has more than the limit of {MAX_METRICS} metrics; the rest are left out"
                    ));
                }
                values.extend(
                    numbers.into_iter().take(MAX_METRICS).map(|(name, number)| (name, number.ok_or_else(String::new))),
                );
            }
            Ok(Ok(_)) => warnings.push(format!("{AUTOMATIC} isn't a JSON object")),
            Ok(Err(cause)) => warnings.push(format!("{AUTOMATIC} {cause}")),
        }
        (values, warnings)
    }

    fn read_source(&self, source: &Source, warnings: &mut Vec<String>) -> Result<f64, String> {
        let newest_in = |directory: &Path| {
            let pattern = Path::new(&glob::Pattern::escape(&directory.to_string_lossy())).join(&source.glob);
            let paths = glob::glob(&pattern.to_string_lossy()).into_iter().flatten().flatten();
            paths.filter_map(|path| Some((path.metadata().ok()?.modified().ok()?, path))).max()
        };
        let missing = || format!("no file matches `{}` in the output directory or in `workdir`", source.glob);
        let (modified, path) =
            newest_in(&self.output_dir).or_else(|| newest_in(Path::new(&self.workdir))).ok_or_else(missing)?;
        let shown = path.file_name().unwrap_or_default().display();
        if modified + CLOCK_SLACK < self.run_began {
            warnings.push(format!("metric `{}`: {shown} is older than this run", source.name));
        }
        let json = self.load(&path).map_err(|cause| format!("{shown} {cause}"))?;
        match lookup(&json, &source.key).ok_or_else(|| format!("{shown} has no key `{}`", source.key))? {
            Value::String(text) => parse_number(text),
            Value::Bool(holds) => Some(f64::from(u8::from(*holds))),
            other => other.as_f64(),
        }
        .ok_or_else(|| format!("`{}` in {shown} isn't a number", source.key))
    }

    /// The whole file as JSON, or else its last line. The error completes a sentence about the file.
    fn load(&self, path: &Path) -> Result<Value, String> {
        let unreadable = |error: std::io::Error| format!("can't be read: {error}");
        let target = path.canonicalize().map_err(unreadable)?;
        if path.starts_with(&self.output_dir) && !target.starts_with(&self.output_dir) {
            return Err("is a link out of the output directory".to_owned());
        }
        // Without NONBLOCK, opening a FIFO would wait for ever.
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let mut file =
            File::from(rustix::fs::open(&target, flags, Mode::empty()).map_err(|error| unreadable(error.into()))?);
        let metadata = file.metadata().map_err(unreadable)?;
        if !metadata.is_file() {
            return Err("isn't a regular file".to_owned());
        }
        let (mut text, skipped) = (Vec::new(), metadata.len().saturating_sub(MAX_FILE_BYTES));
        file.seek(SeekFrom::Start(skipped))
            .and_then(|_| file.take(MAX_FILE_BYTES).read_to_end(&mut text))
            .map_err(unreadable)?;
        let text = text.trim_ascii_end();
        let last_line = text
            .iter()
            .rposition(|byte| *byte == b'\n')
            .map(|end| &text[end + 1..])
            .filter(|line| line.starts_with(b"{") || line.starts_with(b"["));
        let whole = match skipped {
            0 => parse(text).map_err(|error| format!("isn't valid JSON: {error}")),
            _ => Err("is larger than the limit of 16 MiB".to_owned()),
        };
        whole.or_else(|cause| last_line.and_then(|line| parse(line).ok()).ok_or(cause))
    }
}

/// Follows `a.b.0`. A key that has dots of its own, such as `p99.9`, is found too.
fn lookup<'a>(json: &'a Value, key: &str) -> Option<&'a Value> {
    let child = |name: &str| json.get(name).or_else(|| json.get(name.parse::<usize>().ok()?));
    child(key).or_else(|| key.match_indices('.').find_map(|(dot, _)| lookup(child(&key[..dot])?, &key[dot + 1..])))
}

/// Every number and null under its dotted path, until there is one too many.
fn collect(json: &Value, path: String, numbers: &mut Vec<(String, Option<f64>)>) {
    let below = |name: &str| if path.is_empty() { name.to_owned() } else { format!("{path}.{name}") };
    match json {
        _ if numbers.len() > MAX_METRICS + BUILT_IN_METRICS.len() || path.len() > MAX_NAME_BYTES => {}
        // Plain numbers go first, so that a long array can't crowd them out.
        Value::Object(entries) => {
            let (lists, rest): (Vec<_>, Vec<_>) = entries.iter().partition(|(_, value)| value.is_array());
            rest.into_iter().chain(lists).for_each(|(name, value)| collect(value, below(name), numbers));
        }
        Value::Array(items) => {
            items.iter().zip(0..).for_each(|(item, index): (_, u64)| collect(item, below(&index.to_string()), numbers))
        }
        Value::Number(_) | Value::Null => numbers.push((path, json.as_f64())),
        Value::Bool(_) | Value::String(_) => {}
    }
}
