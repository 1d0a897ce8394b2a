//! Backups: one file with the keys, the records of one moment, and the objects. It is the same for both stores.

mod restore;

pub use restore::{Restored, restore};

use crate::logs::{LOGS, OUTPUTS};
use crate::records::{BLOBS, SEGMENTS};
use crate::storage::{Storage, StorageConfig};
use anyhow::{Context, Result};
use berth_proto::store::v1::{BackupPart, Entry, backup_part::Kind};
use bytes::Bytes;
use futures_util::TryStreamExt;
use prost::Message;
use ring::digest;
use tokio::sync::mpsc;

const TITLE: &str = "berth backup ";
const VERSION: u32 = 1;
const CHUNK_BYTES: usize = 256 << 10;

struct Writer {
    chunks: mpsc::Sender<Bytes>,
    held: Vec<u8>,
    hash: digest::Context,
}

impl Writer {
    fn add(&mut self, bytes: &[u8]) {
        self.hash.update(bytes);
        self.held.extend_from_slice(bytes);
    }

    async fn write(&mut self, kind: Kind) -> Result<()> {
        let is_last = matches!(kind, Kind::Sha256(_));
        let part = BackupPart { kind: Some(kind) }.encode_to_vec();
        self.add(&(part.len() as u32).to_be_bytes());
        self.add(&part);
        if is_last || self.held.len() >= CHUNK_BYTES {
            self.chunks.send(std::mem::take(&mut self.held).into()).await?;
        }
        Ok(())
    }
}

/// No housekeeping may run meanwhile, since that removes objects which the records may name.
pub(crate) async fn write(storage: &Storage, chunks: mpsc::Sender<Bytes>) -> Result<()> {
    let mut writer = Writer { chunks, held: Vec::new(), hash: digest::Context::new(&digest::SHA256) };
    writer.add(format!("{TITLE}{VERSION}\n").as_bytes());
    writer.write(Kind::KeyFile(storage.keys.file_contents()?.into())).await?;
    let (sender, mut entries) = mpsc::channel(64);
    let copy = async {
        while let Some((key, value)) = entries.recv().await {
            writer.write(Kind::Record(Entry { key, value })).await?;
        }
        Ok(())
    };
    tokio::try_join!(storage.archive.store.snapshot(sender), copy)?;
    let objects = &storage.archive.objects;
    for folder in [SEGMENTS, BLOBS, LOGS, OUTPUTS] {
        let mut all = objects.list(folder);
        while let Some(object) = all.try_next().await? {
            let (name, mut offset) = (object.location.to_string(), 0);
            loop {
                let value = match objects.read(&name, offset, object.size).await {
                    // `ctl rm` has just taken it.
                    Err(_) if objects.describe(&name).await?.is_none() => break,
                    value => value?,
                };
                offset += value.len() as u64;
                writer.write(Kind::Object(Entry { key: name.clone(), value })).await?;
                if offset >= object.size {
                    break;
                }
            }
        }
    }
    let sum = writer.hash.clone().finish();
    writer.write(Kind::Sha256(Bytes::copy_from_slice(sum.as_ref()))).await
}

/// For a controller that is stopped.
pub async fn back_up(config: &StorageConfig, chunks: mpsc::Sender<Bytes>) -> Result<()> {
    let none = || format!("{} holds no cluster: pass the flags that its controller had", config.data_dir.display());
    (config.etcd.is_some() || config.embedded_file().exists()).then_some(()).with_context(none)?;
    let _lock = config.lock()?;
    write(&Storage::open_to_read(config).await?.with_context(none)?, chunks).await
}
