//! Backups: one file with the keys, the records of one moment, and the objects. It is the same for both stores.

mod restore;

pub use restore::{Restored, restore};

use crate::logs::{LOGS, Logs, OUTPUTS, SNAPSHOTS, is_berths};
use crate::records::{self, BLOBS, SEGMENTS};
use crate::storage::{Storage, StorageConfig};
use anyhow::{Context, Result};
use berth_proto::store::v1::{BackupPart, Entry, SegmentRecord, backup_part::Kind};
use bytes::Bytes;
use futures_util::TryStreamExt;
use prost::Message;
use ring::digest;
use tokio::sync::mpsc;

const TITLE: &str = "berth backup ";
const VERSION: u32 = 1;
const UPLOAD_PATIENCE: std::time::Duration = std::time::Duration::from_secs(60);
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
/// Says whether all outputs that were on their way have got in.
pub(crate) async fn write(storage: &Storage, logs: &Logs, chunks: mpsc::Sender<Bytes>) -> Result<bool> {
    storage.check_objects().await?;
    let mut writer = Writer { chunks, held: Vec::new(), hash: digest::Context::new(&digest::SHA256) };
    writer.add(format!("{TITLE}{VERSION}\n").as_bytes());
    writer.write(Kind::KeyFile(storage.keys.file_contents()?.into())).await?;
    let (sender, mut entries) = mpsc::channel::<(String, Bytes)>(64);
    let mut segments = Vec::new();
    let copy = async {
        while let Some((key, value)) = entries.recv().await {
            if key.starts_with(SEGMENTS) {
                segments.push(records::decode::<SegmentRecord>(&key, Bytes::clone(&value))?);
            }
            writer.write(Kind::Record(Entry { key, value })).await?;
        }
        Ok(())
    };
    tokio::try_join!(storage.archive.store.snapshot(sender), copy)?;
    let objects = &storage.archive.objects;
    for pointer in segments {
        let value = storage.archive.read_segment(&pointer).await?;
        writer.write(Kind::Object(Entry { key: pointer.object, value })).await?;
    }
    // A log or an archive that is on its way is either here now, or among the objects afterwards.
    let (is_whole, unfinished) = (logs.archives_settle(UPLOAD_PATIENCE).await, logs.unfinished().await?);
    for folder in [BLOBS, SNAPSHOTS, LOGS, OUTPUTS] {
        let is_wanted = |name: &str| is_berths(name) && unfinished.iter().all(|(longer, _)| longer != name);
        let mut all = objects.list(folder).try_filter(|object| std::future::ready(is_wanted(object.location.as_ref())));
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
    for (name, view) in unfinished {
        let mut offset = 0;
        while let Some(value) = view.next(&mut offset).await? {
            writer.write(Kind::Object(Entry { key: name.clone(), value })).await?;
        }
    }
    let sum = writer.hash.clone().finish();
    writer.write(Kind::Sha256(Bytes::copy_from_slice(sum.as_ref()))).await.map(|()| is_whole)
}

/// For a controller that is stopped.
pub async fn back_up(config: &StorageConfig, chunks: mpsc::Sender<Bytes>) -> Result<()> {
    let none = || format!("{} holds no cluster: pass the flags that its controller had", config.data_dir.display());
    (config.etcd.is_some() || config.embedded_file().exists()).then_some(()).with_context(none)?;
    let _lock = config.lock()?;
    let storage = Storage::open_to_read(config).await?.with_context(none)?;
    write(&storage, &Logs::open(&config.data_dir, storage.archive.objects.clone())?, chunks).await.map(drop)
}
