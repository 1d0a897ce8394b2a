//! Backups: one file with the keys, the records of one moment, and the objects. It is the same for both stores.

mod restore;
mod selection;

pub use restore::{Restored, restore};

use crate::storage::logs::{LOGS, Logs, OUTPUTS, READINGS, SNAPSHOTS};
use crate::storage::records::{self, BLOBS, SEGMENTS, put};
use crate::storage::{Storage, StorageConfig};
use anyhow::{Context, Result};
use berth_proto::store::v1::{BackupPart, Entry, SegmentRecord, backup_part::Kind};
use bytes::Bytes;
use futures_util::TryStreamExt;
use prost::Message;
use ring::digest;
use selection::Selection;
use tokio::sync::mpsc;

const TITLE: &str = "berth backup ";
const VERSION: u32 = 1;
const UPLOAD_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(60);
const CHUNK_BYTES: usize = 256 << 10;
const BLOBS_PER_READ: usize = 64;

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

async fn write_records(storage: &Storage, writer: &mut Writer) -> Result<Selection> {
    let store = &storage.db.store;
    let mut selection = Selection::new(&storage.db).await?;
    let (sender, mut entries) = mpsc::channel::<(String, Bytes)>(64);
    let mut segments = Vec::new();
    let copy = async {
        while let Some((key, value)) = entries.recv().await {
            if key.starts_with(SEGMENTS) {
                segments.push((key.clone(), records::decode::<SegmentRecord>(&key, value)?));
            } else if !key.starts_with(BLOBS) {
                writer.write(Kind::Record(selection.take_in(Entry { key, value })?)).await?;
            }
        }
        Ok(())
    };
    tokio::try_join!(store.snapshot(sender), copy)?;
    for (key, mut pointer) in segments {
        let stored = storage.db.read_segment(&pointer).await?;
        let value = selection.take_in_segment(&pointer.object, stored.clone())?;
        // It may be restored into the same object store, where the original must stay as it is.
        if value != stored {
            pointer.object = format!("{}-{}", pointer.object, berth_host::random_id()?);
            pointer.sha256 = berth_client::fingerprint(&value).to_vec().into();
        }
        let (key, encoded) = put(key, &pointer);
        writer.write(Kind::Record(Entry { key, value: encoded.unwrap_or_default() })).await?;
        writer.write(Kind::Object(Entry { key: pointer.object, value })).await?;
    }
    // Blobs come last, when it is known which are used. They never change, and only housekeeping takes them away.
    let mut from = String::new();
    while let page = store.scan(BLOBS, &from, BLOBS_PER_READ).await?
        && let Some((last, _)) = page.last()
    {
        from = format!("{last}\0");
        for (part, value) in page {
            let key = format!("{BLOBS}{part}");
            if selection.wants(&key) {
                writer.write(Kind::Record(Entry { key, value })).await?;
            }
        }
    }
    Ok(selection)
}

/// No housekeeping may run meanwhile, since that removes objects which the records may name.
/// Says whether all outputs that were on their way have got in.
pub(crate) async fn write(storage: &Storage, logs: &Logs, chunks: mpsc::Sender<Bytes>) -> Result<bool> {
    storage.check_objects().await?;
    let mut writer = Writer { chunks, held: Vec::new(), hash: digest::Context::new(&digest::SHA256) };
    writer.add(format!("{TITLE}{VERSION}\n").as_bytes());
    writer.write(Kind::KeyFile(storage.keys.file_contents()?.into())).await?;
    let selection = write_records(storage, &mut writer).await?;
    let objects = &storage.db.objects;
    // A log or an archive that is on its way is either here now, or among the objects afterwards.
    let is_whole = logs.archives_settle(UPLOAD_TIMEOUT).await;
    let unfinished = logs.unfinished().await?;
    for folder in [BLOBS, SNAPSHOTS, LOGS, OUTPUTS, READINGS] {
        let is_wanted = |name: &str| selection.wants(name) && unfinished.iter().all(|(longer, _)| longer != name);
        let mut all = objects.list(folder).try_filter(|object| std::future::ready(is_wanted(object.location.as_ref())));
        while let Some(object) = all.try_next().await? {
            let name = object.location.to_string();
            let mut offset = 0;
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
    for (name, view) in unfinished.into_iter().filter(|(name, _)| selection.wants(name)) {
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
    let _lock =
        config.lock().context("--data-dir is for a stopped controller; leave it out to back up a running one")?;
    let storage = Storage::open_to_read(config).await?.with_context(none)?;
    write(&storage, &Logs::open(&config.data_dir, storage.db.objects.clone())?, chunks).await.map(drop)
}
