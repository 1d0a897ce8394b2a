//! The agent's own binary, copied to the node with its loader and libraries, so that it runs in any image.

use crate::supervisor::in_pod::POD_COMMAND;
use berth_host::OWN_BINARY;
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

/// Where a Pod has [`Entry::directory`].
pub(super) const PLACE: &str = "/.berth/bin";

pub(super) struct Entry {
    pub directory: PathBuf,
    /// These words start the binary inside a Pod.
    pub own_binary: Vec<String>,
}

/// The loader, unless the binary is static, and the libraries. This is how `ldd` asks.
fn needed_files() -> io::Result<(Option<PathBuf>, Vec<PathBuf>)> {
    let listed = Command::new(OWN_BINARY).arg("--version").env("LD_TRACE_LOADED_OBJECTS", "1").output()?.stdout;
    let mut loader = None;
    let mut libraries = Vec::new();
    for line in String::from_utf8_lossy(&listed).lines().filter_map(|line| Some(line.trim().rsplit_once(" (")?.0)) {
        match line.split_once(" => ") {
            Some((_, path)) => libraries.push(path.into()),
            None if line.starts_with('/') => loader = Some(line.into()),
            None => {}
        }
    }
    Ok((loader, libraries))
}

impl Entry {
    /// Each release gets a directory of its own, since the Pods of an earlier one may still run.
    pub fn install(parent: &Path) -> io::Result<Entry> {
        let (loader, libraries) = needed_files()?;
        let mut files = vec![("ctl".as_ref(), fs::read(OWN_BINARY)?)];
        for path in loader.iter().chain(&libraries) {
            files.push((path.file_name().unwrap_or_default(), fs::read(path)?));
        }
        let hashes: Vec<u8> = files.iter().flat_map(|(_, contents)| berth_client::fingerprint(contents)).collect();
        let directory = parent.join(hex::encode(&berth_client::fingerprint(&hashes)[..8]));
        fs::create_dir_all(&directory)?;
        fs::set_permissions(&directory, Permissions::from_mode(0o755))?;
        for (path, contents) in files.iter().map(|(name, contents)| (directory.join(name), contents)) {
            if fs::read(&path).ok().as_ref() != Some(contents) {
                crate::host::directory::replace(&path, contents)?;
            }
            fs::set_permissions(path, Permissions::from_mode(0o755))?;
        }
        let through_loader = loader
            .iter()
            .filter_map(|loader| loader.file_name())
            .flat_map(|name| [format!("{PLACE}/{}", name.display()), "--library-path".to_owned(), PLACE.to_owned()]);
        Ok(Entry { directory, own_binary: through_loader.chain([format!("{PLACE}/ctl")]).collect() })
    }

    pub fn command(&self) -> Vec<String> {
        [&self.own_binary[..], &[POD_COMMAND.to_owned()]].concat()
    }

    /// For when the node has no Pod.
    pub fn remove_others(&self) {
        let all = self.directory.parent().and_then(|parent| fs::read_dir(parent).ok()).into_iter().flatten().flatten();
        for other in all.filter(|other| other.path() != self.directory) {
            let _ = fs::remove_dir_all(other.path());
        }
    }
}
