//! Format 2 had synced directories in the clear. They may be large, so they are encrypted while the cluster runs.

use crate::storage::Storage;
use crate::storage::logs::{Logs, SNAPSHOTS, snapshot_name, snapshot_of};
use crate::storage::sealing::Sealer;
use anyhow::Result;

pub fn plain_snapshot_name(name: &str) -> String {
    format!("{SNAPSHOTS}{name}.tar")
}

pub async fn encrypt_snapshots(storage: &Storage, logs: &Logs) -> Result<()> {
    for object in storage.db.objects.names(SNAPSHOTS).await? {
        let Some(name) = snapshot_of(&object).filter(|name| plain_snapshot_name(name) == object) else { continue };
        let plain = logs.view_archive(object.clone()).await?;
        if plain.is_complete {
            let mut upload = logs.upload_archive()?;
            let mut sealer = Sealer::new(&storage.keys)?;
            let mut offset = 0;
            while let Some(data) = plain.next(&mut offset).await? {
                upload.append(sealer.push(&data, false)?).await?;
            }
            upload.append(sealer.push(&[], true)?).await?;
            logs.complete_archive(&snapshot_name(name), upload).await?;
        }
        storage.db.objects.delete(&object).await?;
    }
    Ok(())
}
