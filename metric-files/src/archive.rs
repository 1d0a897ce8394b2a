//! Metrics from an output directory that was stored as a tar archive.

use crate::{Contents, Finding, Source, without_value};
use berth_spec::Glob;
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Seek};
use std::path::{Path, PathBuf};

/// The links that match a pattern are held until the files that they lead to have been found.
const MAX_LINK_BYTES: usize = 16 << 20;

#[derive(Clone)]
struct Member<'a> {
    path: String,
    modified: u64,
    contents: Contents<'a>,
}

/// One pattern's search. Only its newest match is kept, however many files the archive has.
struct Search<'a> {
    glob: Glob,
    newest: Option<Member<'a>>,
    /// Another file that is as new, since an archive has whole seconds.
    rival: Option<String>,
}

impl<'a> Search<'a> {
    fn new(pattern: &str) -> Result<Self, String> {
        let steps = pattern.split('/').filter(|step| !matches!(*step, "" | "."));
        let root = if pattern.starts_with('/') { "/" } else { "" };
        let glob = Glob::new(&format!("{root}{}", Vec::from_iter(steps).join("/")));
        let glob = glob.map_err(|cause| format!("`{pattern}` isn't a pattern: {cause}"))?;
        Ok(Search { glob, newest: None, rival: None })
    }

    fn offer(&mut self, file: &Member<'a>) {
        match &self.newest {
            Some(newest) if newest.modified > file.modified => {}
            _ if !self.glob.matches(&file.path) => {}
            Some(newest) if newest.modified == file.modified => {
                if newest.contents.start != file.contents.start {
                    self.rival = Some(file.path.clone());
                }
            }
            _ => (self.newest, self.rival) = (Some(file.clone()), None),
        }
    }

    fn found(&self, pattern: &str) -> Result<&Member<'a>, String> {
        match (&self.newest, &self.rival) {
            (None, _) => Err(format!("no file matches `{pattern}` in the stored output directory")),
            (Some(newest), Some(rival)) => Err(format!("{} and {rival} are equally new: name one", newest.path)),
            (Some(newest), None) => Ok(newest),
        }
    }
}

fn for_each_entry(mut archive: &File, mut take: impl FnMut(tar::Entry<'_, &File>) -> io::Result<()>) -> io::Result<()> {
    archive.rewind()?;
    tar::Archive::new(archive).entries_with_seek()?.try_for_each(|entry| take(entry?))
}

/// A link stands for the file in the archive that it leads to.
fn search<'a>(archive: &'a File, searches: &mut [&mut Search<'a>]) -> io::Result<()> {
    let mut links = BTreeMap::<PathBuf, Vec<String>>::new();
    let mut link_bytes = 0;
    for_each_entry(archive, |entry| {
        let Some(target) = entry.link_name()? else { return Ok(()) };
        let path = entry.path()?.to_string_lossy().into_owned();
        if searches.iter().any(|search| search.glob.matches(&path)) {
            link_bytes += 2 * path.len() + target.as_os_str().len();
            if link_bytes > MAX_LINK_BYTES {
                return Err(io::Error::other("the matching links take more than the limit of 16 MiB: narrow `file`"));
            }
            links.entry(Path::new(&path).with_file_name(&*target)).or_default().push(path);
        }
        Ok(())
    })?;
    for_each_entry(archive, |entry| {
        if !entry.header().entry_type().is_file() {
            return Ok(());
        }
        let own = entry.path()?;
        let start = entry.raw_file_position();
        let modified = entry.header().mtime()?;
        let contents = Contents { file: archive, start, end: start + entry.size() };
        for path in links.remove(&*own).into_iter().flatten().chain([own.to_string_lossy().into_owned()]) {
            let file = Member { path, modified, contents };
            for search in searches.iter_mut() {
                search.offer(&file);
            }
        }
        Ok(())
    })
}

/// Each glob counts from the output directory, or else from what is kept of a synced directory. It blocks.
pub fn read_archive(archive: &File, sources: &[Source]) -> io::Result<Vec<Finding>> {
    let synced = |source: &Source| format!("workdir/{}", source.glob);
    let patterns = sources.iter().flat_map(|source| [source.glob.clone(), synced(source)]);
    let mut searches = BTreeMap::from_iter(patterns.map(|pattern| (pattern.clone(), Search::new(&pattern))));
    search(archive, &mut Vec::from_iter(searches.values_mut().flatten()))?;
    let mut findings = Vec::new();
    let mut by_file = BTreeMap::<&str, (Contents<'_>, Vec<&Source>)>::new();
    for source in sources {
        let has_match =
            |search: &&Result<Search<'_>, String>| search.as_ref().is_ok_and(|search| search.newest.is_some());
        let places = [&searches[&source.glob], &searches[&synced(source)]];
        let is_relative = !source.glob.starts_with('/');
        let place = places.into_iter().find(has_match).filter(|_| is_relative).unwrap_or(places[0]);
        match place.as_ref().map_err(String::clone).and_then(|search| search.found(&source.glob)) {
            Ok(file) => by_file.entry(&file.path).or_insert((file.contents, Vec::new())).1.push(source),
            Err(cause) => findings.push(without_value(&source.name, &cause)),
        }
    }
    for (path, (contents, sources)) in by_file {
        findings.extend(contents.read_metrics(path, &sources));
    }
    Ok(findings)
}
