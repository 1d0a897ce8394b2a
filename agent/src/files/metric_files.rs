//! Finds the files that a run has left for its metrics. Whatever is wrong with a file costs only the metrics in it.
//!
//! A file counts only if it has changed during the run. That is judged by comparing it with how it was before, since
//! a file server's clock is its own.

use berth_metric_files::{Contents, Finding, Links, Source, Walker, without_value};
use berth_spec::claim::{literal_pattern, may_match, normal_path};
use berth_spec::{Glob, MAX_METRICS, load};
use rustix::fs::{AtFlags, Mode, OFlags, StatxFlags};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::File;
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

pub const AUTOMATIC: &str = "metrics.json";
/// Room for those that are left out for their names, and for one that is too many.
const AUTOMATIC_NUMBERS: usize = MAX_METRICS + 8;

const MAX_SUMMARY_BYTES: u64 = 64 << 10;

#[derive(Serialize, Deserialize)]
pub struct Wanted {
    pub source: Source,
    /// Its pattern from the working directory, as an absolute one on this node.
    pub outside: String,
    /// For each match that the command writes by name: its pattern for this point, and for any.
    pub own: Vec<(String, String)>,
}

#[derive(Serialize, Deserialize)]
pub struct Search {
    pub output_dir: PathBuf,
    pub scratch: PathBuf,
    pub wanted: Vec<Wanted>,
    /// The names that `metrics.json` can't have.
    pub reserved: Vec<String>,
    pub is_load: bool,
}

/// One state of a file's contents. It stays the same if the file is only renamed, or its mode changed.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Version {
    modified: (i64, i64),
    inode: u64,
    bytes: u64,
}

pub type Versions = BTreeSet<Version>;

#[derive(Default, Serialize, Deserialize)]
pub struct Findings {
    pub declared: Vec<Finding>,
    pub automatic: Vec<(String, Option<f64>)>,
    pub warnings: Vec<String>,
    pub shared: Vec<SharedFile>,
    pub load: Option<load::Summary>,
}

/// See the message of this name in `agent.proto`.
#[derive(Serialize, Deserialize)]
pub struct SharedFile {
    pub path: String,
    pub metrics: Vec<String>,
    pub is_named: bool,
    /// Whether it is the reader's own, and only its owner may write it.
    pub is_private: bool,
}

/// Makes a client of NFS ask the server, and not answer from what it has cached of the path.
fn refresh(path: &Path) {
    let _ = rustix::fs::statx(rustix::fs::CWD, path, AtFlags::STATX_FORCE_SYNC, StatxFlags::BASIC_STATS);
}

fn unreadable(error: std::io::Error) -> String {
    format!("can't be read: {error}")
}

/// A pattern's matches, the oldest first.
type Listing = Result<Vec<(Version, PathBuf)>, String>;

/// Searches once for each pattern, and within one limit for them all.
struct Listings<'a> {
    output_dir: &'a Path,
    walker: Walker,
    known: HashMap<String, Listing>,
}

impl<'a> Listings<'a> {
    fn new(output_dir: &'a Path) -> Self {
        Listings { output_dir, walker: Walker::default(), known: HashMap::new() }
    }

    fn of(&mut self, pattern: &str) -> Result<&[(Version, PathBuf)], String> {
        if !self.known.contains_key(pattern) {
            let listing = self.search(pattern);
            self.known.insert(pattern.to_owned(), listing);
        }
        self.known[pattern].as_deref().map_err(String::clone)
    }

    fn search(&mut self, pattern: &str) -> Listing {
        let is_literal = |directory: &&Path| !directory.to_string_lossy().contains(['*', '?', '[']);
        if let Some(directory) = Path::new(pattern).ancestors().skip(1).find(is_literal) {
            refresh(directory);
        }
        // There a link leads either to what is found anyway, or to what doesn't count.
        let is_in_the_outputs = Path::new(pattern).starts_with(literal_pattern(&self.output_dir.to_string_lossy()));
        let links = if is_in_the_outputs { Links::NotAtAnyDepth } else { Links::Once };
        let mut found = Vec::new();
        for path in self.walker.find(pattern, links)? {
            refresh(&path);
            if let Ok(file) = path.metadata() {
                let modified = (file.mtime(), file.mtime_nsec());
                found.push((Version { modified, inode: file.ino(), bytes: file.len() }, path));
            }
        }
        found.sort();
        Ok(found)
    }
}

impl Wanted {
    fn names(&self, path: &Path) -> bool {
        self.own.iter().any(|(own, _)| may_match(own, &normal_path(path)))
    }

    fn is_another_points(&self, path: &Path) -> bool {
        !self.names(path) && self.own.iter().any(|(_, of_any_point)| may_match(of_any_point, &normal_path(path)))
    }
}

impl Search {
    /// `None` if the search meets a limit, since an old file that a partial list lacks would pass for new.
    pub fn list(&self) -> Option<Versions> {
        let mut listings = Listings::new(&self.output_dir);
        let mut versions = Versions::new();
        let patterns: BTreeSet<&str> = self.wanted.iter().map(|wanted| wanted.outside.as_str()).collect();
        for pattern in patterns.into_iter().filter(|pattern| Glob::new(pattern).is_ok()) {
            versions.extend(listings.search(pattern).ok()?.into_iter().map(|(version, _)| version));
        }
        Some(versions)
    }

    fn choose(
        &self,
        wanted: &Wanted,
        before: Option<&Versions>,
        listings: &mut Listings<'_>,
    ) -> Result<PathBuf, String> {
        let glob = &wanted.source.glob;
        let unsearched = |cause: String| format!("can't look for `{glob}`: {cause}");
        let inside = Path::new(&literal_pattern(&self.output_dir.to_string_lossy())).join(glob);
        let inside = listings.of(&inside.to_string_lossy()).map_err(unsearched)?;
        let is_an_output = |path: &Path| Path::new(&normal_path(path)).starts_with(&self.output_dir);
        if let Some((_, newest)) = inside.iter().rfind(|(_, path)| is_an_output(path)) {
            return Ok(newest.clone());
        }
        let outside = listings.of(&wanted.outside).map_err(unsearched)?;
        let Some((_, newest)) = outside.last() else {
            return Err(format!("no file matches `{glob}` in the output directory or in `workdir`"));
        };
        let name = newest.file_name().unwrap_or_default().display();
        let before = before.ok_or_else(|| format!("the agent doesn't know whether {name} was there before the run"))?;
        let mut changed =
            Vec::from_iter(outside.iter().filter(|(version, _)| !before.contains(version)).map(|(_, path)| path));
        if changed.iter().any(|path| wanted.names(path)) {
            changed.retain(|path| !wanted.is_another_points(path));
        }
        changed.pop().cloned().ok_or_else(|| format!("{name} is older than this run, which didn't write it"))
    }

    /// `before` is what [`Search::list`] gave before the run.
    pub fn read(&self, before: Option<&Versions>) -> Findings {
        let mut findings = Findings::default();
        let mut listings = Listings::new(&self.output_dir);
        let mut by_file = BTreeMap::<PathBuf, Vec<&Wanted>>::new();
        for wanted in &self.wanted {
            match self.choose(wanted, before, &mut listings) {
                Ok(path) => by_file.entry(path).or_default().push(wanted),
                Err(cause) => findings.declared.push(without_value(&wanted.source.name, &cause)),
            }
        }
        for (path, wanted) in by_file {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            let sources: Vec<&Source> = wanted.iter().map(|wanted| &wanted.source).collect();
            let failed = |cause: String| {
                let warning = |source: &&Source| without_value(&source.name, &format!("{name} {cause}"));
                sources.iter().map(warning).collect()
            };
            findings.declared.extend(
                self.with_contents(&path, |file| Ok(file.read_metrics(&name, &sources))).unwrap_or_else(failed),
            );
            let is_own = |path: &Path| [&self.output_dir, &self.scratch].iter().any(|own| path.starts_with(own));
            let mut normal = normal_path(&path);
            // A synced copy may have a link to a directory that others have too.
            if Path::new(&normal).starts_with(&self.scratch)
                && let (Ok(target), Ok(scratch)) = (path.canonicalize(), self.scratch.canonicalize())
                && !target.starts_with(scratch)
            {
                normal = normal_path(&target);
            }
            if !is_own(normal.as_ref()) {
                findings.shared.push(SharedFile {
                    path: normal,
                    metrics: sources.iter().map(|source| source.name.clone()).collect(),
                    is_named: wanted.iter().all(|wanted| wanted.names(&path)),
                    is_private: path.metadata().is_ok_and(|file| {
                        file.uid() == rustix::process::geteuid().as_raw() && file.mode() & 0o022 == 0
                    }),
                });
            }
        }
        self.read_automatic(&mut findings);
        if self.is_load {
            let read = |file: File| serde_json::from_reader(std::io::BufReader::new(file.take(MAX_SUMMARY_BYTES))).ok();
            findings.load = self.open(&self.output_dir.join(load::SUMMARY_FILE)).ok().and_then(read);
        }
        findings
    }

    fn read_automatic(&self, findings: &mut Findings) {
        let path = self.output_dir.join(AUTOMATIC);
        if path.symlink_metadata().is_err() {
            return;
        }
        let mut numbers = match self.with_contents(&path, |file| file.read_numbers(AUTOMATIC_NUMBERS)) {
            Ok(numbers) => numbers,
            Err(cause) => return findings.warnings.push(format!("{AUTOMATIC} {cause}")),
        };
        for (name, _) in numbers.extract_if(.., |(name, _)| self.reserved.contains(name)) {
            findings.warnings.push(format!("{AUTOMATIC}: `{name}` is left out, since Berth has a metric of that name"));
        }
        if numbers.len() > MAX_METRICS {
            let warning =
                format!("{AUTOMATIC} has more than the limit of {MAX_METRICS} metrics; the rest are left out");
            findings.warnings.push(warning);
            numbers.truncate(MAX_METRICS);
        }
        findings.automatic = numbers;
    }

    /// The error completes a sentence about the file.
    fn with_contents<T>(&self, path: &Path, read: impl FnOnce(Contents<'_>) -> Result<T, String>) -> Result<T, String> {
        read(Contents::of(&self.open(path)?).map_err(unreadable)?)
    }

    fn open(&self, path: &Path) -> Result<File, String> {
        let target = path.canonicalize().map_err(unreadable)?;
        if path.starts_with(&self.output_dir) && !target.starts_with(&self.output_dir) {
            return Err("is a link out of the output directory".to_owned());
        }
        // Without NONBLOCK, opening a FIFO would wait for ever.
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let file =
            File::from(rustix::fs::open(&target, flags, Mode::empty()).map_err(|error| unreadable(error.into()))?);
        if !file.metadata().map_err(unreadable)?.is_file() {
            return Err("isn't a regular file".to_owned());
        }
        Ok(file)
    }
}
