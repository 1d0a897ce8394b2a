//! Mounts that give a user no more than the user has.
//!
//! The engine resolves a path as root, and later than any check, so the user could swap a link in between. Instead the
//! path is opened with the user's rights, and what was opened is bound to a place of root's until the engine has it.

use super::{Container, Mount};
use crate::host::account::with_rights_of;
use bollard::models::{self, MountBindOptions, MountType};
use rustix::fs::{Access, AtFlags, CWD, Mode, OFlags};
use rustix::mount::{MountPropagationFlags, UnmountFlags};
use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

/// Outside every directory that Berth removes with all that is in it.
const PINS: &str = "/run/berth-mounts";

#[derive(Default)]
pub(super) struct Prepared {
    pub mounts: Vec<models::Mount>,
    /// `None` for the image's own.
    pub workdir: Option<PathBuf>,
}

fn own_path(file: &File) -> String {
    format!("/proc/self/fd/{}", file.as_raw_fd())
}

/// Gives whether it may be written to.
fn open(path: &Path) -> io::Result<(File, bool)> {
    let file = File::from(rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?);
    let may = |access| rustix::fs::accessat(CWD, own_path(&file), access, AtFlags::EACCESS);
    may(Access::READ_OK)?;
    let is_writable = may(Access::WRITE_OK).is_ok();
    Ok((file, is_writable))
}

/// Whether it is within reach, or would be if the caller made it.
fn could_make(path: &Path) -> bool {
    let is_there = |above: &&Path| above.symlink_metadata().is_ok();
    let may_write =
        |above: &Path| rustix::fs::accessat(CWD, above, Access::WRITE_OK | Access::EXEC_OK, AtFlags::EACCESS).is_ok();
    path.ancestors().find(is_there).is_some_and(|nearest| nearest == path || may_write(nearest))
}

fn pin(file: &File, place: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(place.parent().unwrap_or(place))?;
    if file.metadata()?.is_dir() { fs::create_dir(place) } else { File::create(place).map(drop) }?;
    rustix::mount::mount_bind_recursive(own_path(file), place)?;
    Ok(rustix::mount::mount_change(place, MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?)
}

pub(super) fn unpin(container_name: &str) {
    let directory = Path::new(PINS).join(container_name);
    for place in fs::read_dir(&directory).into_iter().flatten().flatten().map(|entry| entry.path()) {
        // Otherwise the mounts below it would be taken from the original too.
        let _ = rustix::mount::mount_change(&place, MountPropagationFlags::PRIVATE | MountPropagationFlags::REC);
        let _ = rustix::mount::unmount(&place, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW);
        let _ = fs::remove_dir(&place).or_else(|_| fs::remove_file(&place));
    }
    let _ = fs::remove_dir(directory);
}

pub(super) fn prepare(container: &Container) -> Result<Prepared, String> {
    let account = container.account.as_ref();
    let mut prepared = Prepared { mounts: Vec::new(), workdir: Some(container.workdir.clone()) };
    for (number, Mount { host, container: target, read_only, is_optional }) in container.mounts.iter().enumerate() {
        let who = account.map(|account| format!(" as {}", account.name)).unwrap_or_default();
        let (file, is_writable) = match with_rights_of(account, || open(host)).flatten() {
            Ok(opened) => opened,
            Err(_) if *is_optional => {
                prepared.workdir = None;
                continue;
            }
            Err(error) => {
                return Err(format!(
                    "can't mount {}, since it can't be read{who} on this node: {error}",
                    host.display()
                ));
            }
        };
        let users_mounts = if account.is_some() { &container.mounts[..] } else { &[] };
        for outer in users_mounts {
            let Ok(below) = target.strip_prefix(&outer.container).map(|below| outer.host.join(below)) else { continue };
            if !with_rights_of(account, || could_make(&below)).unwrap_or(false) {
                return Err(format!(
                    "can't mount at {}, since {} can't be made{who}",
                    target.display(),
                    below.display()
                ));
            }
        }
        let source = account.map_or(host.clone(), |_| Path::new(PINS).join(&container.name).join(number.to_string()));
        if account.is_some() {
            pin(&file, &source).map_err(|error| format!("the agent can't mount {}: {error}", host.display()))?;
        }
        // The engine makes mount points as root, also within another mount, and `ro` doesn't reach those below it.
        let is_guarded = account.is_some() && !is_writable && file.metadata().is_ok_and(|found| found.is_dir());
        prepared.mounts.push(models::Mount {
            typ: Some(MountType::BIND),
            source: Some(source.display().to_string()),
            target: Some(target.display().to_string()),
            read_only: Some(*read_only || is_guarded),
            bind_options: Some(MountBindOptions { non_recursive: Some(is_guarded), ..Default::default() }),
            ..Default::default()
        });
    }
    Ok(prepared)
}
