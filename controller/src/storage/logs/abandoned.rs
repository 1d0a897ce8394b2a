//! Keeps what has arrived of the logs whose nodes have gone silent, which may be for good. Any controller may have some.

use super::Logs;
use super::names::{object_name, partial_name};
use crate::storage::cold::Database;
use crate::storage::points;
use anyhow::Result;
use berth_model::JobId;
use std::collections::{BTreeSet, HashSet};
use std::fs;
use std::time::Duration;

/// How long an upload may be broken off before what has arrived is stored for every controller to read.
const ABANDONED_AFTER: Duration = Duration::from_secs(10);
/// Under this suffix a log is out of the way of an upload that resumes.
const SET_ASIDE: &str = ".left";

impl Logs {
    fn set_abandoned_aside(&self) -> Result<()> {
        for (log, entry) in self.staged("")? {
            let Ok(modified) = entry.metadata().and_then(|file| file.modified()) else { continue };
            let aside = self.staging.join(log.file_name() + SET_ASIDE);
            if !aside.exists() && !modified.elapsed().is_ok_and(|age| age < ABANDONED_AFTER) {
                self.uploads.while_absent(&log, || fs::rename(entry.path(), aside)).transpose()?;
            }
        }
        Ok(())
    }

    pub async fn store_abandoned(&self, db: &Database) -> Result<()> {
        self.set_abandoned_aside()?;
        let abandoned = self.staged(SET_ASIDE)?;
        for (log, entry) in &abandoned {
            let length = entry.metadata()?.len();
            // A node that lost power may have completed the log with less.
            let (name, stored) = match self.objects.describe(&object_name(*log)).await? {
                Some(complete) => (object_name(*log), Some(complete)),
                None => (partial_name(*log), self.objects.describe(&partial_name(*log)).await?),
            };
            if stored.is_none_or(|stored| stored.size < length) {
                let link = self.staging.join(log.file_name() + ".tar");
                let _ = fs::remove_file(&link);
                fs::hard_link(entry.path(), &link)?;
                let moved = self.objects.move_in(&name, &link).await;
                let _ = fs::remove_file(link);
                moved?;
            }
        }
        // This comes last, since a removal deletes a job's points before its logs. One of the two sees the other.
        let mut removed = HashSet::from_iter(abandoned.iter().map(|(log, _)| *log));
        points::drop_logs_in_use(db, &mut removed, JobId(0), &BTreeSet::new()).await?;
        self.objects.delete_all(removed.into_iter().flat_map(|log| [partial_name(log), object_name(log)])).await?;
        for (_, entry) in abandoned {
            fs::remove_file(entry.path())?;
        }
        Ok(())
    }
}
