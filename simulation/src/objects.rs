//! An object store whose calls may fail, before or after they have taken effect.

use futures_util::stream::{self, BoxStream, StreamExt};
use object_store::memory::InMemory;
use object_store::path::Path;
use object_store::{
    CopyOptions, Error, GetOptions, GetResult, ListResult, MultipartUpload, ObjectMeta, ObjectStore,
    PutMultipartOptions, PutOptions, PutPayload, PutResult, Result,
};
use std::sync::Mutex;

#[derive(Debug)]
pub struct FailingObjects {
    objects: InMemory,
    faults: Mutex<Faults>,
}

#[derive(Debug)]
struct Faults {
    /// There is none once the faults have stopped.
    random: Option<fastrand::Rng>,
    count: u64,
}

impl FailingObjects {
    pub fn new(random: fastrand::Rng) -> FailingObjects {
        FailingObjects { objects: InMemory::new(), faults: Mutex::new(Faults { random: Some(random), count: 0 }) }
    }

    pub fn calm_down(&self) {
        self.faults.lock().unwrap().random = None;
    }

    pub fn failures(&self) -> u64 {
        self.faults.lock().unwrap().count
    }

    fn may_fail(&self) -> Result<()> {
        let mut faults = self.faults.lock().unwrap();
        if faults.random.as_mut().is_some_and(|random| random.u32(..20) == 0) {
            faults.count += 1;
            return Err(Error::Generic { store: "S3", source: "no answer".into() });
        }
        Ok(())
    }
}

impl std::fmt::Display for FailingObjects {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.objects.fmt(f)
    }
}

#[tonic::async_trait]
impl ObjectStore for FailingObjects {
    async fn put_opts(&self, path: &Path, payload: PutPayload, options: PutOptions) -> Result<PutResult> {
        self.may_fail()?;
        let result = self.objects.put_opts(path, payload, options).await;
        self.may_fail().and(result)
    }

    async fn put_multipart_opts(&self, path: &Path, options: PutMultipartOptions) -> Result<Box<dyn MultipartUpload>> {
        self.may_fail()?;
        self.objects.put_multipart_opts(path, options).await
    }

    async fn get_opts(&self, path: &Path, options: GetOptions) -> Result<GetResult> {
        self.may_fail()?;
        self.objects.get_opts(path, options).await
    }

    fn delete_stream(&self, paths: BoxStream<'static, Result<Path>>) -> BoxStream<'static, Result<Path>> {
        match self.may_fail() {
            Ok(()) => self.objects.delete_stream(paths),
            Err(error) => stream::iter([Err(error)]).boxed(),
        }
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        self.objects.list(prefix).chain(stream::iter(self.may_fail().err().map(Err))).boxed()
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        self.may_fail()?;
        self.objects.list_with_delimiter(prefix).await
    }

    async fn copy_opts(&self, from: &Path, to: &Path, options: CopyOptions) -> Result<()> {
        self.may_fail()?;
        self.objects.copy_opts(from, to, options).await
    }
}
