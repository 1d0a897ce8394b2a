//! The Unix accounts under which a root agent runs users' jobs.

use berth_proto::v1::Owner;
use nix::unistd::{self, Gid, Uid, User};
use serde::{Deserialize, Serialize};
use std::ffi::CString;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Account {
    pub name: String,
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    pub home: PathBuf,
    pub shell: PathBuf,
}

pub fn is_root() -> bool {
    Uid::effective().is_root()
}

impl Account {
    fn of(user: User) -> io::Result<Account> {
        let groups = unistd::getgrouplist(&CString::new(user.name.as_str())?, user.gid)?;
        let uid = user.uid.as_raw();
        let gid = user.gid.as_raw();
        let groups = groups.into_iter().map(Gid::as_raw).collect();
        Ok(Account { name: user.name, uid, gid, groups, home: user.dir, shell: user.shell })
    }

    /// `None` if the job runs under the agent's own. It may wait for a directory server.
    pub fn for_job(owner: Option<&Owner>) -> Result<Option<Account>, String> {
        let Some(Owner { user, unix_account }) = owner else { return Ok(None) };
        if !is_root() {
            return Ok(None);
        }
        let way_out = format!(
            "the admin sets it with `ctl users update {user} --unix ACCOUNT`, which on Kubernetes is a numeric user id"
        );
        let Some(unix_account) = unix_account else {
            return Err(format!("{user} has no Unix account, and the node's agent runs as root: {way_out}"));
        };
        let found =
            User::from_name(unix_account).map_err(io::Error::from).and_then(|user| user.map(Account::of).transpose());
        match found.map_err(|error| format!("can't look up the Unix account `{unix_account}`: {error}"))? {
            // Where the agent runs in a container, it knows none of the node's names.
            None if let Some(uid) = unix_account.parse().ok().filter(|uid| *uid <= i32::MAX as u32) => {
                let known = User::from_uid(Uid::from_raw(uid)).ok().flatten().and_then(|user| Account::of(user).ok());
                let name = user.clone();
                let home = "/".into();
                let shell = "/bin/sh".into();
                Ok(known.or(Some(Account { name, uid, gid: uid, groups: vec![uid], home, shell })))
            }
            None => Err(format!("the node has no Unix account `{unix_account}`: create it there, or {way_out}")),
            account => Ok(account),
        }
    }

    /// For a directory that a job was given.
    pub fn owner_of(directory: &Path) -> Option<Account> {
        let owned = directory.symlink_metadata().ok().filter(|directory| is_root() && directory.uid() != 0)?;
        let known = User::from_uid(owned.uid().into()).ok().flatten().and_then(|user| Account::of(user).ok());
        Some(known.unwrap_or(Account { uid: owned.uid(), gid: owned.gid(), ..Default::default() }))
    }

    pub fn own() -> Account {
        let groups = unistd::getgroups().unwrap_or_default().into_iter().map(Gid::as_raw).collect();
        let name = User::from_uid(Uid::effective()).ok().flatten().map(|user| user.name).unwrap_or_default();
        Account { name, uid: Uid::effective().as_raw(), gid: Gid::effective().as_raw(), groups, ..Default::default() }
    }

    pub fn group_ids(&self) -> Vec<Gid> {
        self.groups.iter().copied().map(Gid::from_raw).collect()
    }

    /// By the mode alone, to explain a refusal that would otherwise puzzle.
    pub fn may_pass(&self, directory: &Path) -> bool {
        let Ok(found) = directory.metadata() else { return false };
        let bit = if found.uid() == self.uid {
            0o100
        } else if self.groups.contains(&found.gid()) {
            0o010
        } else {
            0o001
        };
        self.uid == 0
            || found.mode() & bit != 0
            || rustix::fs::getxattr(directory, "system.posix_acl_access", &mut [0u8; 0]).is_ok()
    }

    pub fn take_over(&self, directory: &Path) -> io::Result<()> {
        use std::os::unix::fs::PermissionsExt;
        std::fs::set_permissions(directory, std::fs::Permissions::from_mode(0o700))?;
        std::os::unix::fs::lchown(directory, Some(self.uid), Some(self.gid))
    }
}

/// Runs `work` with the account's rights to files, and no others. This changes the whole process, so it is only for
/// Berth's small ones. The real user stays root, so the account can neither signal nor trace it.
pub fn with_rights_of<T>(account: Option<&Account>, work: impl FnOnce() -> T) -> io::Result<T> {
    let Some(account) = account else { return Ok(work()) };
    let groups = unistd::getgroups()?;
    let gid = Gid::effective();
    unistd::setgroups(&account.group_ids())?;
    unistd::setegid(account.gid.into())?;
    unistd::seteuid(account.uid.into())?;
    let result = work();
    unistd::seteuid(Uid::from_raw(0))?;
    unistd::setegid(gid)?;
    unistd::setgroups(&groups)?;
    Ok(result)
}
