//! Where outside its own directories a point may write the files of its metrics.
//!
//! Points that run side by side see each other's files. A file is one point's only if no other could have written it,
//! and all that is known of that is each point's pattern, and the paths that its command writes to.

use crate::job::command::Command;
use crate::job::point::{Mount, Point};
use crate::job::spec::Spec;
use crate::metrics::metric::MetricSource;
use crate::syntax::globs::{Glob, MAX_PATH_BYTES};
use crate::syntax::template::{MAX_POINT_BYTES, MAX_VALUE_BYTES, Template};
use glob::Pattern;
use regex::Regex;
use std::collections::{HashMap, HashSet};
use std::path::{Component, Path, PathBuf};
use std::sync::LazyLock;

/// Stands in a path for text that isn't known until the job runs.
const UNKNOWN: &str = "\u{1}";
/// Stands for a directory that no other attempt writes to.
const PRIVATE: &str = "\u{2}";
const MAX_WRITTEN_PATHS: usize = 32;
/// Bounds the sum of pattern × path, in bytes, which is what matching them can cost. Past it no file is known as a
/// point's own by its name, which errs on the safe side.
const MAX_MATCHING_WORK: usize = 100_000_000;

/// The word after `>`, `tee`, `-o`, an option such as `--output-json`, or an assignment such as `out=`; and the last
/// word of a `cp` or an `mv`.
static WRITTEN_PATH: LazyLock<Regex> = LazyLock::new(|| {
    let word = r#"[^\s<>|;&()]+"#;
    let name = r"(?i:out|result|save|dump|export|report)[\w-]*";
    let pattern = format!(
        r"(?:>\|?\s*|\btee\s+(?:-a\s+)?|\s-o\s+|\s--[\w-]*?{name}\s+|{name}=|\b(?:cp|mv)\s+(?:{word}[ \t]+)+)({word})"
    );
    Regex::new(&pattern).expect("the pattern is constant")
});

/// Comments, and what only the shell can work out.
static OPAQUE: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(?m)^\s*#.*|\$\(\([^()]*\)\)|\$\([^()]*\)|`[^`]*`|\$\$|\$\{[^}]*[^\w}][^}]*\}")
        .expect("the pattern is constant")
});

static ASSIGNED: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(?m)(?:^|[\s;(])(\w+)\+?=|\b(?:for|read(?:\s+-\w+)*)\s+(\w+)").expect("the pattern is constant")
});

/// One of a point's `file` patterns, as an absolute one on its node.
#[derive(Clone, Debug, PartialEq)]
pub struct Claim {
    pub metrics: Vec<String>,
    pub glob: String,
    pub own: Vec<OwnFile>,
    /// Whether the command names its match in the attempt's own directory, and none outside.
    pub is_an_output: bool,
}

/// A match of a claim that the command writes to by name, as in `> result-$rate.json`.
#[derive(Clone, Debug, PartialEq)]
pub struct OwnFile {
    pub glob: String,
    /// What the same word comes to for any point.
    pub of_any_point: String,
}

/// Without `.` and `..`.
pub fn normal_path(path: &Path) -> String {
    let mut normal = PathBuf::new();
    for step in path.components() {
        match step {
            Component::CurDir => {}
            Component::ParentDir => _ = normal.pop(),
            step => normal.push(step),
        }
    }
    normal.to_string_lossy().into_owned()
}

/// The pattern on the node for one that a job sees from `workdir`. `directory` is where its mounts count from.
pub fn pattern_on_the_node(glob: &str, workdir: &Path, directory: &Path, mounts: &[Mount]) -> PathBuf {
    let escaped = |path: &Path| PathBuf::from(Pattern::escape(&path.to_string_lossy()));
    let seen = escaped(workdir).join(glob);
    let through = |mount: &Mount| {
        let rest = seen.strip_prefix(escaped(mount.container.as_ref())).ok()?;
        Some((mount.container.len(), escaped(&directory.join(&mount.host)).join(rest)))
    };
    mounts.iter().filter_map(through).max().map_or(seen, |(_, on_the_node)| on_the_node)
}

/// The pattern that matches only this path.
pub fn literal_pattern(path: &str) -> String {
    Pattern::escape(path)
}

/// The part of a pattern that is a plain directory.
pub fn literal_directory(glob: &str) -> &str {
    let head = glob.split(['*', '?', '[']).next().unwrap_or_default();
    head.rsplit_once('/').map_or("", |(directory, _)| directory)
}

/// Here `*` takes in `/` too, since it may stand for a variable. A broken pattern may match anything.
pub fn may_match(glob: &str, path: &str) -> bool {
    Pattern::new(glob).map_or(true, |pattern| pattern.matches(path))
}

/// False only if no path matches both.
pub fn may_overlap(one: &str, other: &str) -> bool {
    const WILDCARDS: [char; 4] = ['*', '?', '[', ']'];
    let ends = |glob: &'_ str| Some((glob.find(WILDCARDS)?, glob.rfind(WILDCARDS)? + 1));
    let one_ends = ends(one);
    let other_ends = ends(other);
    let (head, tail) = one_ends.unwrap_or((one.len(), 0));
    let (other_head, other_tail) = other_ends.unwrap_or((other.len(), 0));
    let heads = one[..head].bytes().zip(other[..other_head].bytes());
    let tails = one[tail..].bytes().rev().zip(other[other_tail..].bytes().rev());
    // The ends settle most cases, and far sooner than a pattern is compiled.
    heads.chain(tails).all(|(a, b)| a == b)
        && match (one_ends, other_ends) {
            (None, None) => one == other,
            (None, _) => may_match(other, one),
            (_, None) => may_match(one, other),
            _ => true,
        }
}

fn with_wildcards(glob: &str) -> String {
    let mut pattern = String::new();
    for (position, part) in glob.split(UNKNOWN).enumerate() {
        if position > 0 && !pattern.ends_with('*') && !part.starts_with('*') {
            pattern.push('*');
        }
        pattern.push_str(part);
    }
    pattern
}

/// How a path that the command writes to narrows a pattern.
#[derive(Clone, Copy)]
enum Narrowing {
    /// It is a match, or the directory of one with this many steps still to come.
    Start(usize),
    /// It is the name of a match, in a directory that the command gives in another way.
    FileName,
}

impl Narrowing {
    fn find(glob: &Glob, written: &str) -> Option<Narrowing> {
        let is_named_alike = || glob.steps.last().is_some_and(|last| last.matches(file_name(written), false));
        glob.steps_left_after(written).map(Narrowing::Start).or_else(|| is_named_alike().then_some(Narrowing::FileName))
    }

    fn apply(self, glob: &str, written: &str) -> String {
        let steps: Vec<&str> = glob.split('/').collect();
        with_wildcards(&match self {
            Narrowing::Start(to_come) => [&[written], &steps[steps.len() - to_come..]].concat().join("/"),
            Narrowing::FileName => [&steps[..steps.len() - 1], &[file_name(written)]].concat().join("/"),
        })
    }
}

/// For the name of a Slurm script's output file, such as `r-%a.json`.
fn as_shell_word(pattern: &str) -> String {
    static FIELD: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"%[0-9]*.").expect("the pattern is constant"));
    let variable = |field: &regex::Captures<'_>| match &field[0] {
        "%a" => "${SLURM_ARRAY_TASK_ID}",
        "%A" => "${BERTH_JOB_ID}",
        "%j" => "${SLURM_JOB_ID}",
        "%x" => "${SLURM_JOB_NAME}",
        _ => UNKNOWN,
    };
    FIELD.replace_all(pattern, variable).into_owned()
}

fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// The variables of one attempt, as far as they are known away from its node.
pub struct Variables<'a> {
    spec: &'a Spec,
    point: &'a Point,
    /// Berth's own that are known, and the inherited ones.
    outer: &'a dyn Fn(&str) -> Option<String>,
}

impl<'a> Variables<'a> {
    pub fn new(spec: &'a Spec, point: &'a Point, outer: &'a dyn Fn(&str) -> Option<String>) -> Self {
        Variables { spec, point, outer }
    }

    /// With `is_for_any_point`, all that can differ between points is unknown.
    fn all(&self, is_for_any_point: bool) -> impl Fn(&str) -> Option<String> {
        let before_env = move |name: &str| {
            let param = self.point.params.get(name).map(str::to_owned);
            let value = match name {
                "BERTH_OUTPUT_DIR" | "BERTH_SCRATCH" => Some(format!("/{PRIVATE}")),
                _ if is_for_any_point && (param.is_some() || name.starts_with("BERTH_") || name == "SLURM_JOB_ID") => {
                    None
                }
                _ if self.spec.secrets.iter().any(|secret| secret == name) => None,
                _ => param.or_else(|| (self.outer)(name)),
            };
            value.unwrap_or_else(|| UNKNOWN.to_owned())
        };
        let find = move |env: &HashMap<&str, String>, name: &str| {
            Some(env.get(name).cloned().unwrap_or_else(|| before_env(name)))
        };
        let mut env = HashMap::new();
        let mut bytes = 0;
        for (name, template) in self.spec.env() {
            // Past the limit the attempt fails on its node, and writes no file.
            let value = (bytes <= MAX_POINT_BYTES).then(|| template.expand(&|name| find(&env, name)).ok()).flatten();
            bytes += value.as_ref().map_or(MAX_VALUE_BYTES, String::len);
            env.insert(name, value.unwrap_or_else(|| UNKNOWN.to_owned()));
        }
        move |name| find(&env, name)
    }

    /// A `file` metric's pattern from the output directory, and its key. `None` if they depend on the node.
    pub fn within_outputs(&self, glob: &Template, key: &Template) -> Option<(String, String)> {
        let value = self.all(false);
        let glob = glob.expand(&|name| Some(Pattern::escape(&value(name)?))).ok()?;
        let glob = glob.strip_prefix(&format!("/{PRIVATE}/")).unwrap_or(&glob).to_owned();
        Some((glob, key.expand(&value).ok()?)).filter(|(glob, key)| !glob.contains(UNKNOWN) && !key.contains(UNKNOWN))
    }

    /// The words that `run` writes to, and the variables that it sets itself.
    fn written_paths(&self) -> (Vec<Template>, HashSet<String>) {
        let as_variables = self.point.params.iter().map(|(name, _)| (name, format!("${{{name}}}"))).collect();
        let run = self.spec.run.as_ref().map(|run: &Command| run.for_point(&as_variables).words().join(" "));
        let script = self.spec.slurm.as_ref().and_then(|slurm| slurm.script.as_deref());
        let logs = self.spec.slurm.iter().flat_map(|slurm| slurm.output.iter().chain(&slurm.error));
        let logs: String = logs.map(|pattern| format!("\n> {}", as_shell_word(pattern))).collect();
        let text = format!("{}\n{}{logs}", run.unwrap_or_default(), script.unwrap_or_default()).replace("\\\n", " ");
        let text = OPAQUE.replace_all(&text, UNKNOWN);
        let words = WRITTEN_PATH.captures_iter(&text).map(|found| found[1].replace(['"', '\''], "\0"));
        // A quote ends a variable's name, as in `"$rate"x`.
        let parse = |word: String| {
            let pieces = word.split('\0').map(Template::parse).collect::<Result<Vec<_>, _>>().ok()?;
            Some(Template(pieces.into_iter().flat_map(|piece| piece.0).collect()))
        };
        let paths = words.filter_map(parse).filter(|path| !path.names().is_empty()).take(MAX_WRITTEN_PATHS).collect();
        let assigned =
            ASSIGNED.captures_iter(&text).filter_map(|found| Some(found.get(1).or(found.get(2))?.as_str().to_owned()));
        (paths, assigned.collect())
    }

    /// `directory` is the submitter's. `leaves_a_copy` tells whether a path in it leads out of a synced copy.
    pub fn claims(&self, directory: &Path, leaves_a_copy: &dyn Fn(&str) -> bool) -> Vec<Claim> {
        let Variables { spec, point, .. } = self;
        let files = Vec::from_iter(spec.metrics.iter().filter_map(|metric| match &metric.source {
            MetricSource::File { glob, .. } => Some((&metric.name, glob)),
            _ => None,
        }));
        if files.is_empty() {
            return Vec::new();
        }
        let workdir = directory.join(point.workdir.as_deref().unwrap_or_default());
        let copy = PathBuf::from(format!("/{PRIVATE}"));
        let locate = |template: &Template, value: &dyn Fn(&str) -> Option<String>| {
            let glob = template.expand(&|name| Some(Pattern::escape(&value(name)?))).ok()?;
            if glob.len() > MAX_PATH_BYTES {
                return None;
            } else if glob.starts_with(UNKNOWN) {
                return Some(glob);
            }
            let mut path = pattern_on_the_node(&glob, &workdir, directory, &point.mounts);
            if spec.sync && !leaves_a_copy(&normal_path(&path)) {
                path = pattern_on_the_node(&glob, &copy, &copy, &point.mounts);
            }
            let normal = normal_path(&path);
            let climbs_out = path.to_string_lossy().contains(PRIVATE) && !normal.contains(PRIVATE);
            Some(if climbs_out { format!("{UNKNOWN}{normal}") } else { normal })
        };
        let of_this_point = self.all(false);
        let of_any_point = self.all(true);
        let (paths, assigned) = self.written_paths();
        let mut written = Vec::new();
        for path in &paths {
            let unless_assigned = |value: &dyn Fn(&str) -> Option<String>| {
                locate(path, &|name| {
                    if assigned.contains(name) { Some(UNKNOWN.into()) } else { value(name) }
                })
            };
            written.extend(unless_assigned(&of_this_point).zip(unless_assigned(&of_any_point)));
        }
        let (private, written): (Vec<_>, Vec<_>) = written.into_iter().partition(|(path, _)| path.contains(PRIVATE));

        let written_bytes: usize = written.iter().chain(&private).map(|(path, _)| path.len()).sum();
        let mut claims = Vec::<Claim>::new();
        let mut work = 0;
        for (name, glob) in files {
            let glob = with_wildcards(&locate(glob, &of_this_point).unwrap_or_else(|| UNKNOWN.to_owned()));
            if let Some(same) = claims.iter_mut().find(|claim| claim.glob == glob) {
                same.metrics.push(name.clone());
            } else if !glob.contains(PRIVATE) {
                work += glob.len() * written_bytes;
                let pattern = (work <= MAX_MATCHING_WORK).then(|| Glob::new(&glob).ok()).flatten();
                let find = |path: &str| Narrowing::find(pattern.as_ref()?, path);
                let narrow = |(path, general): &(String, String)| {
                    let how = find(path)?;
                    Some(OwnFile { glob: how.apply(&glob, path), of_any_point: how.apply(&glob, general) })
                };
                let own: Vec<OwnFile> = written.iter().filter_map(narrow).collect();
                let is_an_output = own.is_empty() && private.iter().any(|(path, _)| find(path).is_some());
                claims.push(Claim { metrics: vec![name.clone()], glob, own, is_an_output });
            }
        }
        claims
    }
}
