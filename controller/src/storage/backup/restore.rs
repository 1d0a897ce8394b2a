//! Fills an empty store from a backup. Until it has finished, controllers refuse that store.

use super::{TITLE, VERSION};
use crate::storage::keys::Keys;
use crate::storage::kv::{Store, Term};
use crate::storage::records::{self, CLUSTER, FORMAT, LIVE, USERS, put};
use crate::storage::{self, StorageConfig, WrongStore};
use anyhow::{Context, Result, bail, ensure};
use berth_model::{JobRecord, State};
use berth_proto::store::v1::{BackupPart, ClusterRecord, Entry, backup_part::Kind};
use prost::Message;
use ring::digest;
use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;
use std::time::Duration;
use tokio::io::AsyncWriteExt;

const MAX_PART_BYTES: u32 = 16 << 20;
const COMMIT_RECORDS: usize = 500;
/// More attempts than the old cluster can have started since its backup, whatever the clocks say.
const ATTEMPT_GAP: u64 = 1 << 32;
/// So that no id which the old cluster gave out after its backup comes to mean another job.
const JOB_GAP: u64 = 1_000_000;
/// Longer than the lease of a controller that has just been killed.
const ELECTION_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Restored {
    pub last_job: u64,
    pub next_job: u64,
    pub running_points: u64,
    /// Those whose tokens work.
    pub users: Vec<String>,
}

struct Reader {
    file: BufReader<File>,
    hash: digest::Context,
}

impl Reader {
    fn open(path: &Path) -> Result<Reader> {
        let mut file = BufReader::new(File::open(path)?);
        let mut title = Vec::new();
        file.by_ref().take(64).read_until(b'\n', &mut title)?;
        let version =
            str::from_utf8(&title).ok().and_then(|title| title.strip_prefix(TITLE)?.trim().parse::<u32>().ok());
        ensure!(version.context("it isn't a Berth backup")? <= VERSION, "it is from a newer Berth: upgrade this one");
        let mut hash = digest::Context::new(&digest::SHA256);
        hash.update(&title);
        Ok(Reader { file, hash })
    }

    /// `None` after the last part, if the whole file is sound.
    fn next(&mut self) -> Result<Option<Kind>> {
        let damaged = "it is damaged, or cut short";
        let mut length = [0; 4];
        self.file
            .read_exact(&mut length)
            .ok()
            .filter(|()| u32::from_be_bytes(length) <= MAX_PART_BYTES)
            .context(damaged)?;
        let mut part = vec![0; u32::from_be_bytes(length) as usize];
        self.file.read_exact(&mut part).ok().context(damaged)?;
        match BackupPart::decode(&*part).ok().and_then(|part| part.kind).context(damaged)? {
            Kind::Sha256(sum) => (sum == self.hash.clone().finish().as_ref()).then_some(None).context(damaged),
            kind => {
                for bytes in [&length[..], &part].iter() {
                    self.hash.update(bytes);
                }
                Ok(Some(kind))
            }
        }
    }
}

/// Reads the whole file, so that a bad one changes nothing.
fn survey(path: &Path) -> Result<(Keys, ClusterRecord, Restored)> {
    let mut reader = Reader::open(path)?;
    let mut key_file = None;
    let mut cluster = None;
    let mut live = Vec::new();
    let mut users = Vec::new();
    while let Some(part) = reader.next()? {
        match part {
            Kind::KeyFile(contents) => key_file = Some(contents),
            Kind::Record(Entry { key, value }) if key == CLUSTER => cluster = Some(value),
            Kind::Record(entry) if entry.key.starts_with(LIVE) => live.push(entry),
            Kind::Record(entry) => users.extend(entry.key.strip_prefix(USERS).map(str::to_owned)),
            _ => {}
        }
    }
    let cluster: ClusterRecord = records::decode(CLUSTER, cluster.context("it holds no cluster")?)?;
    ensure!(cluster.format <= FORMAT, WrongStore::Newer(cluster.format));
    let mut restored = Restored {
        last_job: cluster.next_job.saturating_sub(1),
        next_job: cluster.next_job + JOB_GAP,
        running_points: 0,
        users,
    };
    for Entry { key, value } in live {
        restored.running_points +=
            u64::from(records::decode::<JobRecord>(&key, value)?.progress.counts[State::Running]);
    }
    Ok((Keys::parse(&key_file.context("it holds no keys")?, path)?, cluster, restored))
}

/// Removes what a restore that was cut off has left, which may have been another backup.
async fn clear(store: &dyn Store, term: &mut dyn Term) -> Result<()> {
    while let page = store.scan("", "", COMMIT_RECORDS).await?
        && page.iter().any(|(key, _)| key != CLUSTER)
    {
        term.commit(page.into_iter().filter(|(key, _)| key != CLUSTER).map(|(key, _)| vec![(key, None)]).collect())
            .await?;
    }
    Ok(())
}

pub async fn restore(path: &Path, config: &StorageConfig) -> Result<Restored> {
    let (keys, cluster, restored) = survey(path).with_context(|| format!("can't restore {}", path.display()))?;
    let _lock = config.lock()?;
    let (store, present) = config.open_store("").await?;
    if present.is_some_and(|present| !present.is_being_restored) {
        bail!("that store already holds a cluster: restore into a new --data-dir, and with etcd a new --etcd-prefix");
    }
    let key_path = config.key_path();
    let fingerprint = keys.ca_fingerprint;
    let keys = Keys::load_or_create(&key_path, || Ok(keys))?;
    if keys.ca_fingerprint != fingerprint {
        bail!("{} is another cluster's: give --key-file a new path, which gets the backup's keys", key_path.display());
    }
    let objects = config.open_objects()?;
    let object_store =
        if config.objects_are_the_clusters(None) { storage::claim(&objects, &keys).await? } else { String::new() };
    let term = tokio::time::timeout(ELECTION_TIMEOUT, store.lead(&|_| {})).await;
    let mut term = term.ok().context("a controller is running on that store: stop it first")??;

    let next_attempt = (cluster.next_attempt + ATTEMPT_GAP).max(berth_host::unix_time_ms() * 1000);
    let mut cluster = ClusterRecord {
        object_store,
        next_job: restored.next_job,
        // The old cluster may still be deleting under the names that would come next.
        blob_generation: cluster.blob_generation + ATTEMPT_GAP,
        snapshot_generation: cluster.snapshot_generation + ATTEMPT_GAP,
        next_attempt,
        restored_below: next_attempt,
        is_being_restored: true,
        lineage: String::new(),
        ..cluster
    };
    term.commit(vec![vec![put(CLUSTER.to_owned(), &cluster)]]).await?;
    clear(&*store, &mut *term).await?;
    let mut reader = Reader::open(path)?;
    let mut units = Vec::new();
    let mut writing = None::<(String, _)>;
    while let Some(part) = reader.next()? {
        match part {
            Kind::Record(Entry { key, value }) if key != CLUSTER => units.push(vec![(key, Some(value))]),
            Kind::Object(Entry { key, value }) => {
                if let Some((_, mut finished)) = writing.take_if(|(name, _)| *name != key) {
                    AsyncWriteExt::shutdown(&mut finished).await?;
                }
                writing.get_or_insert_with(|| (key.clone(), objects.writer(&key))).1.put(value).await?;
            }
            _ => {}
        }
        if units.len() >= COMMIT_RECORDS {
            term.commit(std::mem::take(&mut units)).await?;
        }
    }
    if let Some((_, mut finished)) = writing {
        finished.shutdown().await?;
    }
    cluster.is_being_restored = false;
    units.push(vec![put(CLUSTER.to_owned(), &cluster)]);
    term.commit(units).await?;
    store.resign().await;
    keys.publish(&config.data_dir, &cluster)?;
    Ok(restored)
}
