//! etcd keeps every old value until someone compacts, and that drops the history of all its users.

use super::members::{Members, Refused};
use anyhow::{Result, bail};
use etcd_client::GetOptions;
use std::time::{Duration, Instant};
use tonic::Code;

/// History that is this old shows that nothing compacts any more.
const LONGEST_HISTORY: Duration = Duration::from_secs(24 * 3600);
const WAY_OUT: &str = "so its database will fill up: start etcd with --auto-compaction-retention=10m";

pub(super) struct History {
    /// `None` leaves it to whether Berth is etcd's only user.
    is_wanted: Option<bool>,
    /// Why it was found not to be. A user whose keys come and go is still a user.
    shared_because: Option<&'static str>,
    /// The revision at the last call, and the one that has been compacted up to.
    last: i64,
    compacted: i64,
    /// A revision that should be gone by then.
    due: (i64, Instant),
}

fn refusal<T>(result: &Result<T>) -> Option<Code> {
    Some(result.as_ref().err()?.downcast_ref::<Refused>()?.code)
}

/// `None` if Berth can see that all keys are its own.
async fn why_shared(members: &Members, prefix: &str) -> Result<Option<&'static str>> {
    // A range that ends at a single zero has no end.
    let ranges = [(vec![0], prefix.as_bytes().to_vec()), ([prefix.as_bytes(), &[0xff]].concat(), vec![0])];
    for (from, end) in &ranges {
        let options = || GetOptions::new().with_range(end.clone()).with_keys_only().with_limit(1);
        let found = members.ask(|mut etcd| async move { etcd.get(from.clone(), Some(options())).await }).await;
        if refusal(&found) == Some(Code::PermissionDenied) {
            return Ok(Some("Berth's user can't see whether others use it"));
        } else if !found?.kvs().is_empty() {
            return Ok(Some("it holds keys that aren't Berth's"));
        }
    }
    Ok(None)
}

impl History {
    pub fn new(is_wanted: Option<bool>) -> History {
        History { is_wanted, shared_because: None, last: 0, compacted: 0, due: (1, Instant::now()) }
    }

    /// Compacts up to the revision of the last call, if it may. Otherwise it fails if nothing else does.
    pub async fn trim(&mut self, members: &Members, prefix: &str, present: i64) -> Result<()> {
        let earlier = std::mem::replace(&mut self.last, present);
        if self.is_wanted.is_none() && self.shared_because.is_none() {
            self.shared_because = why_shared(members, prefix).await?;
        }
        let why_not = match self.shared_because {
            Some(why) => why,
            None if self.is_wanted == Some(false) => "--etcd-compact is false",
            None if earlier <= self.compacted => return Ok(()),
            None => {
                let result = members.ask(|mut etcd| async move { etcd.compact(earlier, None).await }).await;
                match refusal(&result) {
                    Some(Code::PermissionDenied) => "it lets only a user with the root role compact",
                    // That much has been compacted already.
                    Some(Code::OutOfRange) => {
                        self.compacted = earlier;
                        return Ok(());
                    }
                    _ => return result.map(|_| self.compacted = earlier),
                }
            }
        };
        let (revision, due) = self.due;
        if Instant::now() < due || revision >= present {
            return Ok(());
        }
        let options = || GetOptions::new().with_revision(revision);
        let found = members.ask(|mut etcd| async move { etcd.get(prefix, Some(options())).await }).await;
        if refusal(&found) != Some(Code::OutOfRange) {
            found?;
            bail!("nothing has compacted etcd's history, {WAY_OUT}. Berth doesn't, since {why_not}");
        }
        self.due = (present, Instant::now() + LONGEST_HISTORY);
        Ok(())
    }
}
