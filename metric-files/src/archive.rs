//! Metrics from an output directory that was stored as a tar archive.

use crate::{Contents, Finding, Source, without_value};
use berth_spec::claim::WITHIN_A_DIRECTORY;
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Seek};
use std::path::{Path, PathBuf};

#[derive(Clone)]
struct Member<'a> {
    path: PathBuf,
    modified: u64,
    contents: Contents<'a>,
}

/// The files that any of the patterns matches. A link stands for the file in the archive that it leads to.
fn members<'a>(mut archive: &'a File, patterns: &[glob::Pattern]) -> io::Result<Vec<Member<'a>>> {
    let is_wanted = |path: &Path| patterns.iter().any(|pattern| pattern.matches_path_with(path, WITHIN_A_DIRECTORY));
    let mut files = BTreeMap::new();
    let mut links = Vec::new();
    archive.rewind()?;
    for entry in tar::Archive::new(archive).entries_with_seek()? {
        let entry = entry?;
        let path = entry.path()?.into_owned();
        if entry.header().entry_type().is_file() {
            let start = entry.raw_file_position();
            let contents = Contents { file: archive, start, end: start + entry.size() };
            files.insert(path.clone(), Member { path, modified: entry.header().mtime()?, contents });
        } else if let Some(target) = entry.link_name()? {
            links.push((path.with_file_name(&*target), path));
        }
    }
    let mut wanted = Vec::from_iter(files.values().filter(|file| is_wanted(&file.path)).cloned());
    for (target, path) in links.into_iter().filter(|(_, path)| is_wanted(path)) {
        wanted.extend(files.get(&target).map(|file| Member { path, ..file.clone() }));
    }
    Ok(wanted)
}

fn newest<'a>(members: &'a [Member<'_>], pattern: &glob::Pattern) -> Result<&'a Path, String> {
    let matches = || members.iter().filter(|file| pattern.matches_path_with(&file.path, WITHIN_A_DIRECTORY));
    let newest = matches().max_by_key(|file| file.modified);
    let newest = newest.ok_or_else(|| format!("no file matches `{pattern}` in the stored output directory"))?;
    // An archive has whole seconds.
    match matches().find(|file| file.modified == newest.modified && file.contents.start != newest.contents.start) {
        Some(other) => Err(format!("{} and {} are equally new: name one", other.path.display(), newest.path.display())),
        None => Ok(&newest.path),
    }
}

/// Each glob counts from the output directory. It blocks.
pub fn read_archive(archive: &File, sources: &[Source]) -> io::Result<Vec<Finding>> {
    let compile = |source: &Source| {
        let steps = source.glob.split('/').filter(|step| !matches!(*step, "" | "."));
        let root = if source.glob.starts_with('/') { "/" } else { "" };
        glob::Pattern::new(&format!("{root}{}", Vec::from_iter(steps).join("/")))
            .map_err(|error| format!("`{}` isn't a pattern: {}", source.glob, error.msg))
    };
    let members = members(archive, &Vec::from_iter(sources.iter().flat_map(compile)))?;
    let mut findings = Vec::new();
    let mut by_file = BTreeMap::<&Path, Vec<&Source>>::new();
    for source in sources {
        match compile(source).and_then(|pattern| newest(&members, &pattern)) {
            Ok(path) => by_file.entry(path).or_default().push(source),
            Err(cause) => findings.push(without_value(&source.name, &cause)),
        }
    }
    for member in &members {
        if let Some(sources) = by_file.remove(member.path.as_path()) {
            findings.extend(member.contents.read_metrics(&member.path.to_string_lossy(), &sources));
        }
    }
    Ok(findings)
}
