//! The object store: a directory or S3. It holds logs, outputs, and the records that have moved out of etcd.

use anyhow::{Context, Result, bail};
use bytes::Bytes;
use futures_util::stream::{BoxStream, StreamExt, TryStreamExt};
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey};
use object_store::buffered::BufWriter;
use object_store::{ClientConfigKey, ObjectMeta, ObjectStore, ObjectStoreExt, PutMode, RetryConfig};
use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};
use tokio::io::AsyncWriteExt;

/// The most that one read gives.
pub(crate) const CHUNK_BYTES: u64 = 2 << 20;
/// For the calls that a client or a new leader waits for.
const SMALL_CALL_TIMEOUT: Duration = Duration::from_secs(5);
/// A listing may have many pages, and this is for each.
const PAGE_TIMEOUT: Duration = Duration::from_secs(30);
const DELETIONS_AT_ONCE: usize = 16;

#[derive(Clone)]
pub struct Objects {
    store: Arc<dyn ObjectStore>,
    directory: Option<PathBuf>,
    may_hang: bool,
    pub url: String,
}

/// `AWS_ENDPOINT_URL_S3` goes before `AWS_ENDPOINT_URL`. Empty for AWS's own.
fn s3_endpoint() -> String {
    let builder = AmazonS3Builder::from_env();
    let keys = [AmazonS3ConfigKey::S3Endpoint, AmazonS3ConfigKey::Endpoint];
    keys.iter().find_map(|key| builder.get_config_value(key)).unwrap_or_default()
}

fn s3(bucket: &str, prefix: &str) -> Result<Arc<dyn ObjectStore>> {
    berth_client::choose_tls_provider();
    // Google's store has no bulk delete.
    let builder = AmazonS3Builder::from_env().with_bucket_name(bucket).with_disable_bulk_delete(true);
    let is_plain = s3_endpoint().starts_with("http://");
    // Callers try again themselves, and would rather hear of an outage.
    let retry = RetryConfig { max_retries: 2, retry_timeout: SMALL_CALL_TIMEOUT, ..Default::default() };
    let builder = builder.with_retry(retry).with_config(AmazonS3ConfigKey::Client(ClientConfigKey::Timeout), "5m");
    let store = if is_plain { builder.with_allow_http(true) } else { builder }.build()?;
    Ok(Arc::new(object_store::prefix::PrefixStore::new(store, prefix)))
}

fn found<T>(result: object_store::Result<T>) -> object_store::Result<Option<T>> {
    match result {
        Err(object_store::Error::NotFound { .. }) => Ok(None),
        result => result.map(Some),
    }
}

/// Whether the object store was slow, unreachable or failing, as opposed to refusing.
pub(crate) fn may_pass(error: &anyhow::Error) -> bool {
    error.is::<tokio::time::error::Elapsed>()
        || matches!(error.downcast_ref(), Some(object_store::Error::Generic { store: "S3", .. }))
}

impl Objects {
    pub fn open(url: &str) -> Result<Objects> {
        match url.split_once("://") {
            Some(("s3", rest)) => {
                let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
                let store = s3(bucket, prefix).with_context(|| format!("can't use the object store {url}"))?;
                Ok(Objects { store, directory: None, url: url.to_owned(), may_hang: true })
            }
            Some(("file", path)) => Objects::in_directory(path.as_ref()),
            Some(_) => bail!("`{url}` isn't an object store: give --object-store a directory, or s3://BUCKET/PREFIX"),
            None => Objects::in_directory(url.as_ref()),
        }
    }

    pub fn in_directory(path: &Path) -> Result<Objects> {
        use std::os::unix::fs::DirBuilderExt;
        let unusable = || format!("can't use {} as the object store", path.display());
        fs::DirBuilder::new().recursive(true).mode(0o700).create(path).with_context(unusable)?;
        let store =
            object_store::local::LocalFileSystem::new_with_prefix(path).with_context(unusable)?.with_fsync(true);
        Ok(Objects {
            store: Arc::new(store),
            directory: Some(path.canonicalize()?),
            url: path.display().to_string(),
            may_hang: true,
        })
    }

    pub fn in_memory() -> Objects {
        Objects::without_timers(Arc::new(object_store::memory::InMemory::new()))
    }

    /// It is for a store that always answers, and needs no async runtime.
    pub fn without_timers(store: Arc<dyn ObjectStore>) -> Objects {
        Objects { store, directory: None, url: "memory".to_owned(), may_hang: false }
    }

    /// Whether both are directories, and `other` lies within this one.
    pub fn contains(&self, other: &Objects) -> bool {
        self.directory.as_ref().zip(other.directory.as_ref()).is_some_and(|(own, other)| other.starts_with(own))
    }

    fn failed(&self) -> String {
        format!("the object store {} failed", self.url)
    }

    async fn small_call<T>(&self, call: impl Future<Output = object_store::Result<T>>) -> Result<Option<T>> {
        self.within(SMALL_CALL_TIMEOUT, call).await
    }

    async fn within<T>(
        &self,
        limit: Duration,
        call: impl Future<Output = object_store::Result<T>>,
    ) -> Result<Option<T>> {
        let answer = if self.may_hang {
            tokio::time::timeout(limit, call).await.with_context(|| self.failed())?
        } else {
            call.await
        };
        found(answer).with_context(|| self.failed())
    }

    pub async fn get(&self, name: &str) -> Result<Option<Bytes>> {
        self.small_call(async { self.store.get(&name.into()).await?.bytes().await }).await
    }

    pub async fn describe(&self, name: &str) -> Result<Option<ObjectMeta>> {
        self.small_call(self.store.head(&name.into())).await
    }

    /// The next bytes of an object, up to `length`; none from there on.
    pub async fn read(&self, name: &str, offset: u64, length: u64) -> Result<Bytes> {
        if offset >= length {
            return Ok(Bytes::new());
        }
        let range = offset..length.min(offset + CHUNK_BYTES);
        self.store.get_range(&name.into(), range).await.with_context(|| self.failed())
    }

    pub async fn put(&self, name: &str, contents: Bytes) -> Result<()> {
        self.store.put(&name.into(), contents.into()).await.map(drop).with_context(|| self.failed())
    }

    /// Text that tells this store from others. On S3 it follows from the address, so that controllers which start
    /// together write the same.
    pub fn new_identity(&self) -> Result<String> {
        if self.directory.is_some() {
            return Ok(berth_host::random_id()?);
        }
        Ok(hex::encode(&berth_client::fingerprint(format!("{} {}", s3_endpoint(), self.url).as_bytes())[..16]))
    }

    /// Gives what the object holds afterwards. In a directory, that is another's contents if those came first. Many
    /// stores that speak S3 can't promise that.
    pub async fn create(&self, name: &str, contents: Bytes) -> Result<Bytes> {
        let mode = if self.directory.is_some() { PutMode::Create } else { PutMode::Overwrite };
        match self.store.put_opts(&name.into(), contents.into(), mode.into()).await {
            Ok(_) | Err(object_store::Error::AlreadyExists { .. }) => {
                self.get(name).await?.with_context(|| self.failed())
            }
            Err(error) => Err(error).with_context(|| self.failed()),
        }
    }

    /// The object appears once the writer is shut down.
    pub fn writer(&self, name: &str) -> BufWriter {
        BufWriter::new(self.store.clone(), name.into()).with_max_concurrency(2)
    }

    /// Makes the file an object, durably, and removes it.
    pub async fn move_in(&self, name: &str, file: &Path) -> Result<()> {
        if let Some(directory) = &self.directory {
            let from = file.to_owned();
            let to = directory.join(name);
            match tokio::task::spawn_blocking(move || rename_durably(&from, &to)).await? {
                Err(error) if error.kind() == ErrorKind::CrossesDevices => {}
                result => return result.with_context(|| self.failed()),
            }
        }
        let mut writer = self.writer(name);
        let mut contents = tokio::io::BufReader::with_capacity(1 << 20, tokio::fs::File::open(file).await?);
        if let Err(error) = tokio::io::copy_buf(&mut contents, &mut writer).await {
            let _ = writer.abort().await;
            return Err(error).with_context(|| self.failed());
        }
        writer.shutdown().await.with_context(|| self.failed())?;
        Ok(tokio::fs::remove_file(file).await?)
    }

    pub async fn copy_to(&self, other: &Objects, object: &ObjectMeta) -> Result<()> {
        let name = object.location.as_ref();
        let mut offset = 0;
        let mut writer = other.writer(name);
        while offset < object.size {
            let chunk = self.read(name, offset, object.size).await?;
            offset += chunk.len() as u64;
            writer.put(chunk).await.with_context(|| other.failed())?;
        }
        writer.shutdown().await.with_context(|| other.failed())
    }

    pub async fn delete(&self, name: &str) -> Result<()> {
        let Some(directory) = &self.directory else {
            return self.small_call(self.store.delete(&name.into())).await.map(drop);
        };
        let path = directory.join(name);
        tokio::task::spawn_blocking(move || delete_file(&path)).await?.with_context(|| self.failed())
    }

    pub async fn delete_all(&self, names: impl IntoIterator<Item = String>) -> Result<()> {
        let names = futures_util::stream::iter(Vec::from_iter(names)).map(anyhow::Ok);
        names.try_for_each_concurrent(DELETIONS_AT_ONCE, |name| async move { self.delete(&name).await }).await
    }

    /// Those of the objects in a folder. In a directory, one counts even if its writer was killed before it appeared.
    pub async fn names(&self, folder: &str) -> Result<BTreeSet<String>> {
        if let Some(directory) = self.directory.clone() {
            let folder = directory.join(folder);
            return tokio::task::spawn_blocking(move || file_names(&directory, &folder))
                .await?
                .with_context(|| self.failed());
        }
        let mut names = BTreeSet::new();
        let mut objects = self.store.list(Some(&folder.into()));
        while let Some(object) = self.within(PAGE_TIMEOUT, objects.try_next()).await?.flatten() {
            names.insert(object.location.to_string());
        }
        Ok(names)
    }

    pub fn list(&self, folder: &str) -> BoxStream<'_, Result<ObjectMeta>> {
        self.store.list(Some(&folder.into())).map_err(|error| anyhow::Error::from(error).context(self.failed())).boxed()
    }
}

/// object_store writes `NAME#1`, or the next number that is free, and renames it when it is whole.
fn delete_file(path: &Path) -> io::Result<()> {
    let remove = |path: &Path| match fs::remove_file(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
        result => result.map(|()| true),
    };
    let mut number = 1;
    while remove(format!("{}#{number}", path.display()).as_ref())? {
        number += 1;
    }
    remove(path)?;
    // Each blob has a folder of its own.
    if let Some(folder) = path.parent().filter(|folder| folder.parent().is_some_and(|above| above.ends_with("blobs"))) {
        let _ = fs::remove_dir(folder);
    }
    Ok(())
}

fn file_names(root: &Path, folder: &Path) -> io::Result<BTreeSet<String>> {
    // A mount that has gone mustn't look like an empty folder.
    fs::metadata(root)?;
    let mut names = BTreeSet::new();
    for entry in walkdir::WalkDir::new(folder) {
        let entry = match entry {
            Err(error) if error.io_error().is_some_and(|error| error.kind() == ErrorKind::NotFound) => continue,
            entry => entry?,
        };
        if let Some(name) = entry.path().strip_prefix(root).ok().and_then(Path::to_str)
            && entry.file_type().is_file()
        {
            names.insert(name.split_once('#').map_or(name, |(name, _)| name).to_owned());
        }
    }
    Ok(names)
}

fn rename_durably(from: &Path, to: &Path) -> io::Result<()> {
    let file = File::options().write(true).open(from)?;
    let folder = to.parent().unwrap_or(to);
    // `--retain` counts from here.
    file.set_modified(SystemTime::now())?;
    file.sync_data()?;
    fs::create_dir_all(folder)?;
    fs::rename(from, to)?;
    File::open(folder)?.sync_all()
}
