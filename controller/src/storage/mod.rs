//! All that a cluster keeps: opening it, and checking that its parts belong together.

pub(crate) mod backup;
pub(crate) mod blobs;
pub(crate) mod cold;
pub(crate) mod keys;
pub mod kv;
pub(crate) mod logs;
pub(crate) mod migrations;
pub(crate) mod objects;
pub mod points;
pub(crate) mod recall;
pub mod records;
pub(crate) mod sealing;

use crate::shared_values::SharedValues;
use anyhow::{Context, Result, bail};
use berth_host::write_private;
use berth_proto::store::v1::ClusterRecord;
use cold::Database;
use futures_util::TryStreamExt;
use keys::Keys;
use kv::{EtcdConfig, EtcdStore, RedbStore, Store};
use logs::{LOGS, OUTPUTS, READINGS, SNAPSHOTS, is_berths};
use object_store::ObjectMeta;
use objects::{Objects, may_pass};
use records::{BLOBS, CLUSTER, FORMAT, SEGMENTS};
use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

/// The object that tells one object store from another, and names the cluster that it belongs to.
pub(crate) const MARK: &str = "cluster.id";
/// Repeats the embedded store's format, since merely opening that file changes it.
const FORMAT_FILE: &str = "store.format";

#[derive(Clone, Default)]
pub struct StorageConfig {
    pub data_dir: PathBuf,
    /// Without it, the embedded store is used.
    pub etcd: Option<EtcdConfig>,
    pub key_file: Option<PathBuf>,
    pub object_store: Option<String>,
}

pub struct Storage {
    pub db: Database,
    pub(crate) keys: Arc<Keys>,
    /// By their definition's name, so that equal jobs and queries share one.
    pub(crate) plans: SharedValues<String, berth_spec::Plan>,
    requests: SharedValues<berth_spec::Request, berth_spec::Request>,
    /// The names of large blobs that were just stored, which mustn't wait for the mover to come round.
    pub(crate) large_blobs: parking_lot::Mutex<Vec<String>>,
    /// What [`MARK`] holds; empty for the embedded store's own directory.
    pub(crate) mark: String,
    /// The leader sets it.
    pub(crate) generation: tokio::sync::watch::Sender<Generation>,
    pub(crate) recalled: SharedValues<berth_model::JobId, parking_lot::Mutex<recall::Changes>>,
    /// Whether long computations can go to another thread.
    has_threads: bool,
}

/// Part of the names of blobs and snapshots. It rises before some are deleted, so a deletion that lands late can't hit
/// a job that has come since.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Generation {
    pub blobs: u64,
    pub snapshots: u64,
}

impl Generation {
    pub(crate) fn of(cluster: &ClusterRecord) -> Generation {
        Generation { blobs: cluster.blob_generation, snapshots: cluster.snapshot_generation }
    }
}

/// Trying again won't help.
#[derive(Debug, thiserror::Error)]
pub(crate) enum WrongStore {
    #[error("the store has format {0}, which is newer than this Berth's {FORMAT}: upgrade this controller")]
    Newer(u32),
    #[error(
        "the store was made with another key file: pass that cluster's with --key-file, or for a second cluster in one etcd, set --etcd-prefix"
    )]
    OtherKey,
    #[error(
        "{0} isn't this cluster's object store, whose `{MARK}` holds `{1}`: give every controller the same --object-store. If the cluster has none yet, start with the controller that has that file in its `objects`; each then moves its own objects over"
    )]
    OtherObjects(String, String),
    #[error("a restore into this store didn't finish: run `ctl restore` again")]
    HalfRestored,
}

impl StorageConfig {
    /// The directory is this process's for as long as it keeps the file.
    pub(crate) fn lock(&self) -> Result<File> {
        let dir = &self.data_dir;
        if let Some(format) = fs::read_to_string(dir.join(FORMAT_FILE)).ok().and_then(|text| text.trim().parse().ok())
            && format > FORMAT
        {
            return Err(WrongStore::Newer(format).into());
        }
        let created = DirBuilder::new().recursive(true).mode(0o700).create(dir);
        let lock = created.and_then(|()| File::create(dir.join("controller.lock")));
        let lock = lock.with_context(|| format!("can't use {} as the data directory", dir.display()))?;
        if lock.try_lock().is_err() {
            bail!("another controller is using {}: stop it, or give this one another --data-dir", dir.display());
        }
        Ok(lock)
    }

    pub(crate) fn embedded_file(&self) -> PathBuf {
        self.data_dir.join("store.redb")
    }

    pub(crate) fn key_path(&self) -> PathBuf {
        self.key_file.clone().unwrap_or_else(|| self.data_dir.join("cluster.key"))
    }

    /// Gives the store and its cluster record.
    pub(crate) async fn open_store(&self, address: &str) -> Result<(Arc<dyn Store>, Option<ClusterRecord>)> {
        let dir = &self.data_dir;
        let embedded = self.embedded_file();
        let store: Arc<dyn Store> = match &self.etcd {
            None if dir.join(EtcdStore::LEASE_FILE).exists() => {
                bail!("{} belongs to a cluster on etcd: pass --etcd, or use another --data-dir", dir.display())
            }
            None => Arc::new(RedbStore::open(&embedded)?),
            Some(_) if embedded.exists() => bail!(
                "{} holds an embedded store: leave out --etcd, or move it to etcd with `ctl backup` and `ctl restore`",
                dir.display()
            ),
            Some(etcd) => Arc::new(EtcdStore::connect(etcd, dir, address).await?),
        };
        let cluster = read_cluster(&*store).await?;
        Ok((store, cluster))
    }

    pub(crate) fn open_objects(&self) -> Result<Objects> {
        self.object_store
            .as_deref()
            .map_or_else(|| Objects::in_directory(&self.data_dir.join("objects")), Objects::open)
    }

    /// Whether the object store must be told from others. Only the embedded store's own directory needn't be.
    pub(crate) fn objects_are_the_clusters(&self, cluster: Option<&ClusterRecord>) -> bool {
        self.etcd.is_some()
            || self.object_store.is_some()
            || cluster.is_some_and(|cluster| !cluster.object_store.is_empty())
    }

    /// A file that a crash or a copy has emptied would pass for a new store.
    fn check_embedded_file(&self) -> Result<()> {
        let file = self.embedded_file();
        if file.metadata().is_ok_and(|file| file.len() == 0) && self.data_dir.join(FORMAT_FILE).exists() {
            bail!("{} is empty, but was a cluster's store: {}", file.display(), self.way_out_of_a_lost_store());
        }
        Ok(())
    }

    fn way_out_of_a_lost_store(&self) -> String {
        if self.etcd.is_some() {
            return "check --etcd and --etcd-prefix, or `ctl restore` a backup".to_owned();
        }
        let objects = if self.object_store.is_some() { ", and give --object-store an empty one" } else { "" };
        format!(
            "put the file back or `ctl restore` a backup. For a new cluster, move {} away{objects}",
            self.data_dir.display()
        )
    }
}

async fn read_cluster(store: &dyn Store) -> Result<Option<ClusterRecord>> {
    match store.get(CLUSTER).await?.map(|value| records::decode::<ClusterRecord>(CLUSTER, value)).transpose()? {
        Some(cluster) if cluster.format > FORMAT => Err(WrongStore::Newer(cluster.format).into()),
        cluster => Ok(cluster),
    }
}

async fn read_mark(objects: &Objects) -> Result<Option<String>> {
    Ok(objects.get(MARK).await?.map(|mark| String::from_utf8_lossy(&mark).trim().to_owned()))
}

async fn holds_history(objects: &Objects) -> Result<bool> {
    // A listing's error doesn't tell wrong credentials from an outage, and a read's does.
    read_mark(objects).await?;
    for folder in [SEGMENTS, BLOBS, LOGS, OUTPUTS, READINGS, SNAPSHOTS] {
        let is_ours =
            |object: &ObjectMeta| std::future::ready(folder == SEGMENTS || is_berths(object.location.as_ref()));
        if objects.list(folder).try_filter(is_ours).try_next().await?.is_some() {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Gives the object store's mark, and makes one if it has none.
pub(crate) async fn claim(objects: &Objects, keys: &Keys) -> Result<String> {
    let owner = hex::encode(&keys.ca_fingerprint[..8]);
    let mark = match read_mark(objects).await? {
        Some(mark) => mark,
        None => {
            let mark = format!("{owner}-{}", objects.new_identity()?);
            String::from_utf8_lossy(&objects.create(MARK, mark.into()).await?).into_owned()
        }
    };
    if !mark.starts_with(&owner) {
        bail!("the object store {} belongs to another cluster: give --object-store an empty one", objects.url);
    }
    Ok(mark)
}

/// Gives the mark of the object store to use. `own` is the one that this controller had before `--object-store`.
async fn adopt_object_store(
    objects: &Objects,
    own: Option<&Objects>,
    keys: &Keys,
    cluster_mark: &str,
) -> Result<String> {
    let is_the_clusters = |mark: Option<String>| mark.as_deref() == Some(cluster_mark);
    let mark = match (read_mark(objects).await?, own) {
        _ if cluster_mark.is_empty() => claim(objects, keys).await?,
        (Some(mark), _) if mark == cluster_mark => mark,
        (None, Some(own)) if is_the_clusters(read_mark(own).await?) => cluster_mark.to_owned(),
        _ => return Err(WrongStore::OtherObjects(objects.url.clone(), cluster_mark.to_owned()).into()),
    };
    if let Some(own) = own {
        let mut all = own.list("").try_filter(|object| std::future::ready(object.location.as_ref() != MARK));
        while let Some(object) = all.try_next().await? {
            // Another controller may have had more of the same log.
            if objects.describe(object.location.as_ref()).await?.is_none_or(|present| present.size < object.size) {
                own.copy_to(objects, &object).await?;
            }
        }
        objects.create(MARK, mark.clone().into()).await?;
        tracing::info!("moved the objects in {} to {}", own.url, objects.url);
    }
    Ok(mark)
}

impl Storage {
    /// Unlike one that is opened, it needs no async runtime.
    pub fn new(db: Database, keys: Arc<Keys>) -> Storage {
        Storage {
            db,
            keys,
            plans: SharedValues::default(),
            requests: SharedValues::default(),
            large_blobs: Default::default(),
            mark: String::new(),
            generation: Default::default(),
            recalled: SharedValues::default(),
            has_threads: false,
        }
    }

    /// Keeps a long computation off the async threads.
    pub(crate) async fn compute<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> Result<T> {
        if self.has_threads { Ok(tokio::task::spawn_blocking(work).await?) } else { Ok(work()) }
    }

    /// The data directory must be locked. Nothing is changed unless the store is one that this release can use.
    pub(crate) async fn open(config: &StorageConfig, address: &str) -> Result<Storage> {
        // Not for ever, since a wrong address looks like an outage. Each try reads the store afresh.
        let mut pauses = [1, 2, 4, 8].map(Duration::from_secs).into_iter();
        loop {
            let error = match Storage::try_to_open(config, address).await {
                Err(error) if may_pass(&error) => error,
                result => return result,
            };
            let Some(pause) = pauses.next() else {
                return Err(error.context(
                    "gave up on the object store; check the server, and AWS_ENDPOINT_URL and the other AWS_… variables",
                ));
            };
            tracing::warn!("waiting for the object store: {error:#}");
            tokio::time::sleep(pause).await;
        }
    }

    async fn try_to_open(config: &StorageConfig, address: &str) -> Result<Storage> {
        config.check_embedded_file()?;
        let (store, mut cluster) = config.open_store(address).await?;
        let objects = config.open_objects()?;
        if cluster.is_none() && holds_history(&objects).await? {
            // A replica that started with this one may have just made it.
            cluster = read_cluster(&*store).await?;
            if cluster.is_none() {
                bail!(
                    "the store is empty, but {} holds a cluster's history: {}",
                    objects.url,
                    config.way_out_of_a_lost_store()
                );
            }
        }
        let new_keys = || if cluster.is_some() { Err(WrongStore::OtherKey.into()) } else { Keys::generate() };
        let keys = Arc::new(Keys::load_or_create(&config.key_path(), new_keys)?);
        let are_the_clusters = config.objects_are_the_clusters(cluster.as_ref());
        let mut storage = Storage::new(Database::new(store, objects, config.etcd.is_some()), keys);
        storage.has_threads = true;
        storage.check_owner(cluster.as_ref())?;
        let cluster_mark = cluster.map(|cluster| cluster.object_store).unwrap_or_default();
        if are_the_clusters {
            let (objects, own_dir) = (&storage.db.objects, config.data_dir.join("objects"));
            let own = own_dir.exists().then(|| Objects::in_directory(&own_dir)).transpose()?;
            let own = own.filter(|own| !(own.contains(objects) && objects.contains(own)));
            if own.as_ref().is_some_and(|own| own.contains(objects) || objects.contains(own)) {
                bail!(
                    "the object store {} overlaps {}: choose a directory outside the data directory",
                    objects.url,
                    own_dir.display()
                );
            }
            storage.mark = adopt_object_store(objects, own.as_ref(), &storage.keys, &cluster_mark).await?;
            if own.is_some() {
                fs::remove_dir_all(&own_dir).with_context(|| format!("can't remove {}", own_dir.display()))?;
            }
        }
        if config.etcd.is_none() {
            write_private(&config.data_dir.join(FORMAT_FILE), format!("{FORMAT}\n").as_bytes())?;
        }
        Ok(storage)
    }

    /// Changes nothing. `None` if the store is empty.
    pub(crate) async fn open_to_read(config: &StorageConfig) -> Result<Option<Storage>> {
        let (store, Some(_)) = config.open_store("").await? else { return Ok(None) };
        let keys = Keys::load_or_create(&config.key_path(), || Err(WrongStore::OtherKey.into()))?;
        let mut storage = Storage::new(Database::new(store, config.open_objects()?, false), Arc::new(keys));
        storage.mark = read_mark(&storage.db.objects).await?.unwrap_or_default();
        storage.check().await.map(|_| Some(storage))
    }

    /// Writes the token files, which follow a rotation through any replica. It gives the record that it went by.
    pub(crate) async fn publish_tokens(&self, data_dir: &std::path::Path) -> Result<ClusterRecord> {
        let cluster = self.check().await?.unwrap_or_default();
        self.keys.publish(data_dir, &cluster)?;
        Ok(cluster)
    }

    fn check_owner(&self, cluster: Option<&ClusterRecord>) -> Result<(), WrongStore> {
        match cluster {
            Some(cluster) if cluster.ca_fingerprint != self.keys.ca_fingerprint[..] => Err(WrongStore::OtherKey),
            Some(cluster) if cluster.is_being_restored => Err(WrongStore::HalfRestored),
            _ => Ok(()),
        }
    }

    /// Fails if the object store is no longer the one that was opened, as when a mount has gone.
    pub(crate) async fn check_objects(&self) -> Result<()> {
        let objects = &self.db.objects;
        if self.mark.is_empty() || read_mark(objects).await?.as_ref() == Some(&self.mark) {
            Ok(())
        } else {
            Err(WrongStore::OtherObjects(objects.url.clone(), self.mark.clone()).into())
        }
    }

    /// Gives the cluster record, if this controller may use the store.
    pub(crate) async fn check(&self) -> Result<Option<ClusterRecord>> {
        let cluster = read_cluster(&*self.db.store).await?;
        self.check_owner(cluster.as_ref())?;
        match cluster {
            Some(ClusterRecord { object_store, .. }) if !object_store.is_empty() && object_store != self.mark => {
                Err(WrongStore::OtherObjects(self.db.objects.url.clone(), object_store).into())
            }
            cluster => Ok(cluster),
        }
    }
}
