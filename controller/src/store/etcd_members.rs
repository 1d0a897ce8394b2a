//! Calls to etcd that go on to the next member when one is down, frozen or cut off.
//!
//! etcd-client's own balancing would keep sending a share of all calls to a member that doesn't answer.

use anyhow::{Context, Result, anyhow, bail};
use etcd_client::{Certificate, Client, ConnectOptions, Error, Identity, TlsOptions};
use futures_util::stream::{FuturesUnordered, StreamExt};
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use tokio::time::{Instant, sleep_until};
use tonic::Code;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a member may take before the next is asked beside it.
const HEAD_START: Duration = Duration::from_millis(500);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(50);

#[derive(Clone, Default)]
pub struct EtcdConfig {
    pub endpoints: Vec<String>,
    pub prefix: String,
    /// A name and a password.
    pub user: Option<(String, String)>,
    pub ca_file: Option<PathBuf>,
    /// A certificate and its key.
    pub identity_files: Option<(PathBuf, PathBuf)>,
    pub compact: bool,
}

/// etcd has answered, and would answer the same again.
#[derive(Debug, thiserror::Error)]
#[error("etcd: {0}")]
pub(super) struct Refused(String);

pub(super) struct Members {
    endpoints: Vec<String>,
    options: ConnectOptions,
    clients: Mutex<Vec<Option<Client>>>,
    /// The one that answered last.
    preferred: AtomicUsize,
}

fn tls(config: &EtcdConfig) -> Result<Option<TlsOptions>> {
    let read = |path: &PathBuf| std::fs::read(path).with_context(|| format!("can't read {}", path.display()));
    let secure = config.endpoints.iter().filter(|endpoint| endpoint.starts_with("https://")).count();
    if secure == 0 && config.ca_file.is_none() && config.identity_files.is_none() {
        return Ok(None);
    } else if secure < config.endpoints.len() {
        bail!("for etcd over TLS, every URL in --etcd must start with https://");
    }
    let tls = match &config.ca_file {
        Some(path) => TlsOptions::new().ca_certificate(Certificate::from_pem(read(path)?)),
        None => TlsOptions::new().with_native_roots(),
    };
    Ok(Some(match &config.identity_files {
        Some((certificate, key)) => tls.identity(Identity::from_pem(read(certificate)?, read(key)?)),
        None => tls,
    }))
}

/// `Ok` with the cause if another member, or a later try, may do better.
fn classify(error: Error) -> Result<String, Refused> {
    let innermost = |error: &(dyn std::error::Error + 'static)| {
        std::iter::successors(Some(error), |error| error.source()).last().map(ToString::to_string).unwrap_or_default()
    };
    match error {
        Error::GRpcStatus(status) => match (status.code(), std::error::Error::source(&status)) {
            (_, Some(source)) => Ok(innermost(source)),
            (Code::ResourceExhausted, _) if status.message().contains("database space") => Err(Refused(
                "its database is full: compact and defragment it, then run `etcdctl alarm disarm`".to_owned(),
            )),
            (Code::Unavailable | Code::Unknown | Code::Cancelled | Code::DeadlineExceeded | Code::Internal, _) => {
                Ok(status.message().to_owned())
            }
            _ => Err(Refused(status.message().to_owned())),
        },
        Error::TransportError(error) => Err(Refused(innermost(&error))),
        error => Err(Refused(error.to_string())),
    }
}

impl Members {
    pub fn new(config: &EtcdConfig) -> Result<Members> {
        let mut options = ConnectOptions::new()
            .with_connect_timeout(REQUEST_TIMEOUT)
            .with_keep_alive(2 * REQUEST_TIMEOUT, REQUEST_TIMEOUT)
            .with_require_leader(true)
            .with_auto_token_refresh(true);
        if let Some((name, password)) = &config.user {
            options = options.with_user(name, password);
        }
        if let Some(tls) = tls(config)? {
            options = options.with_tls(tls);
        }
        let clients = Mutex::new(vec![None; config.endpoints.len()]);
        Ok(Members { endpoints: config.endpoints.clone(), options, clients, preferred: AtomicUsize::new(0) })
    }

    fn clients(&self) -> MutexGuard<'_, Vec<Option<Client>>> {
        self.clients.lock().unwrap_or_else(PoisonError::into_inner)
    }

    async fn client(&self, member: usize) -> Result<Client, Error> {
        if let Some(client) = &self.clients()[member] {
            return Ok(client.clone());
        }
        let client = Client::connect([&self.endpoints[member]], Some(self.options.clone())).await?;
        Ok(self.clients()[member].insert(client).clone())
    }

    /// `call` may be carried out several times, and after this has returned.
    pub async fn ask<T, F>(&self, call: impl Fn(Client) -> F) -> Result<T>
    where
        F: Future<Output = Result<T, Error>>,
    {
        let (mut member, mut next_try) = (self.preferred.load(Ordering::Relaxed), Instant::now());
        let (deadline, mut cause) = (next_try + REQUEST_TIMEOUT, "no answer".to_owned());
        let (call, mut tries) = (&call, FuturesUnordered::new());
        while Instant::now() < deadline {
            if Instant::now() >= next_try {
                tries.push(async move { (member, async { call(self.client(member).await?).await }.await) });
                (member, next_try) = ((member + 1) % self.endpoints.len(), Instant::now() + HEAD_START);
            }
            tokio::select! {
                Some((asked, answer)) = tries.next() => match answer {
                    Ok(answer) => {
                        self.preferred.store(asked, Ordering::Relaxed);
                        return Ok(answer);
                    }
                    Err(error) => {
                        // A new connection also logs in again.
                        self.clients()[asked] = None;
                        cause = classify(error)?;
                        next_try = next_try.min(Instant::now() + PAUSE_AFTER_FAILURE);
                    }
                },
                () = sleep_until(next_try) => {}
            }
        }
        self.clients().fill(None);
        Err(anyhow!("etcd at {} has no quorum, or can't be reached ({cause})", self.endpoints.join(",")))
    }
}
