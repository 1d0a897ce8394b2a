//! Finds the paths that a pattern matches, with bounded work however directories are linked.

use berth_spec::{Glob, Step};
use std::collections::HashSet;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

const MAX_NAMES: usize = 10_000_000;
const MAX_FOUND_BYTES: usize = 64 << 20;
/// Each match takes this much memory beside its path.
const BYTES_OF_A_MATCH: usize = 32;

/// What becomes of links to directories. One that leads back up is never followed round.
#[derive(Clone, Copy, PartialEq)]
pub enum Links {
    /// A file is found by each of its paths.
    EveryPath,
    /// A directory is searched once for each step of the pattern, however many paths lead to it.
    Once,
    /// The same, and `**` follows none.
    NotAtAnyDepth,
}

/// Its limits hold for all its searches together.
#[derive(Default)]
pub struct Walker {
    /// As in a shell, wildcards pass over names that start with a dot.
    hides_dots: bool,
    /// Whether a directory that can't be read is an error, and not passed over.
    is_strict: bool,
    names: usize,
    found_bytes: usize,
}

struct Walk<'a> {
    walker: &'a mut Walker,
    steps: &'a [Step],
    links: Links,
    wants_directories: bool,
    /// Each directory's device and inode, with the step for which it is or was searched.
    entered: HashSet<(u64, u64, usize)>,
    found: Vec<PathBuf>,
}

impl Walker {
    /// For the values of a sweep, where none may be missing.
    pub fn like_a_shell() -> Walker {
        Walker { hides_dots: true, is_strict: true, ..Walker::default() }
    }

    /// In no particular order. It blocks.
    pub fn find(&mut self, pattern: &str, links: Links) -> Result<Vec<PathBuf>, String> {
        let mut steps = Glob::new(pattern)?.steps;
        steps.retain(|step| !matches!(step, Step::Name(name) if name.is_empty()));
        steps.dedup_by(|one, other| matches!((one, other), (Step::AnyDepth, Step::AnyDepth)));
        let wants_directories = pattern.ends_with('/');
        let mut walk =
            Walk { walker: self, steps: &steps, links, wants_directories, entered: HashSet::new(), found: Vec::new() };
        if !pattern.is_empty() {
            walk.go_on(Path::new(if pattern.starts_with('/') { "/" } else { "." }), 0)?;
        }
        Ok(walk.found)
    }

    fn count_name(&mut self) -> Result<(), String> {
        self.names += 1;
        if self.names > MAX_NAMES {
            Err("the search looks at more than the limit of 10,000,000 names: narrow the pattern".to_owned())
        } else {
            Ok(())
        }
    }
}

fn below(directory: &Path, name: &str) -> PathBuf {
    if directory == Path::new(".") { name.into() } else { directory.join(name) }
}

impl Walk<'_> {
    /// `path` has matched the steps before `at`.
    fn go_on(&mut self, path: &Path, at: usize) -> Result<(), String> {
        self.walker.count_name()?;
        match self.steps.get(at) {
            None => self.keep(path),
            Some(Step::Name(name)) => {
                let next = below(path, name);
                if next.symlink_metadata().is_ok() { self.go_on(&next, at + 1) } else { Ok(()) }
            }
            Some(_) => {
                let Some(directory) = path.metadata().ok().filter(|it| it.is_dir()) else { return Ok(()) };
                let visit = (directory.dev(), directory.ino(), at);
                if self.entered.insert(visit) {
                    self.search(path, at)?;
                    if self.links == Links::EveryPath {
                        self.entered.remove(&visit);
                    }
                }
                Ok(())
            }
        }
    }

    fn keep(&mut self, path: &Path) -> Result<(), String> {
        if self.wants_directories && !path.is_dir() {
            return Ok(());
        }
        self.charge(path.as_os_str().len())?;
        self.found.push(path.to_owned());
        Ok(())
    }

    fn charge(&mut self, bytes: usize) -> Result<(), String> {
        self.walker.found_bytes += bytes + BYTES_OF_A_MATCH;
        if self.walker.found_bytes > MAX_FOUND_BYTES {
            Err("the matching paths take more than the limit of 64 MiB: narrow the pattern".to_owned())
        } else {
            Ok(())
        }
    }

    fn search(&mut self, directory: &Path, at: usize) -> Result<(), String> {
        let is_any_depth = matches!(self.steps[at], Step::AnyDepth);
        let is_last = at + 1 == self.steps.len();
        if is_any_depth && !is_last {
            self.go_on(directory, at + 1)?;
        }
        for (_, name) in self.matching_names(directory, at)? {
            self.walker.found_bytes -= name.len() + BYTES_OF_A_MATCH;
            let path = below(directory, &name);
            if !is_any_depth {
                self.go_on(&path, at + 1)?;
                continue;
            }
            // At the end of a pattern, `**` matches the directories.
            if is_last && path.is_dir() {
                self.keep(&path)?;
            }
            self.go_on(&path, at)?;
        }
        Ok(())
    }

    /// Links come last, so that a directory is found by its own name if it can be. The names are charged as matches.
    fn matching_names(&mut self, directory: &Path, at: usize) -> Result<Vec<(bool, String)>, String> {
        let step = &self.steps[at];
        let is_strict = self.walker.is_strict;
        let unreadable = |error: io::Error| {
            if is_strict { Err(format!("can't read {}: {error}", directory.display())) } else { Ok(Vec::new()) }
        };
        let entries = match directory.read_dir() {
            Ok(entries) => entries,
            Err(error) => return unreadable(error),
        };
        let mut names = Vec::new();
        for entry in entries {
            self.walker.count_name()?;
            let entry = match entry {
                Ok(entry) => entry,
                Err(error) => return unreadable(error),
            };
            let (Ok(kind), Ok(name)) = (entry.file_type(), entry.file_name().into_string()) else { continue };
            let may_be_it = match step {
                Step::AnyDepth => kind.is_dir() || (kind.is_symlink() && self.links != Links::NotAtAnyDepth),
                _ => kind.is_dir() || kind.is_symlink() || at + 1 == self.steps.len(),
            };
            if may_be_it && step.matches(&name, self.walker.hides_dots) {
                self.charge(name.len())?;
                names.push((kind.is_symlink(), name));
            }
        }
        names.sort();
        Ok(names)
    }
}
