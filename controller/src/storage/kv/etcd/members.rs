//! Calls to etcd that go on to the next member when one is down, frozen or cut off.
//!
//! etcd-client's own balancing would keep sending a share of all calls to a member that doesn't answer.

use anyhow::{Context, Result, anyhow, bail};
use etcd_client::{Certificate, Client, ConnectOptions, Error, Identity, TlsOptions};
use futures_util::stream::{FuturesUnordered, StreamExt};
use parking_lot::{Mutex, MutexGuard};
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};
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
    pub user: Option<(String, Password)>,
    pub ca_file: Option<PathBuf>,
    /// A certificate and its key.
    pub identity_files: Option<(PathBuf, PathBuf)>,
    /// `None` for only where Berth is etcd's one user.
    pub compact: Option<bool>,
}

#[derive(Clone)]
pub enum Password {
    Given(String),
    InFile(PathBuf),
}

/// etcd has answered, and would answer the same again.
#[derive(Debug, thiserror::Error)]
#[error("etcd: {message}")]
pub(super) struct Refused {
    pub code: Code,
    message: String,
}

enum Failure {
    /// Another member, or a later try, may do better.
    Passing(String),
    /// So may a new connection, which reads the TLS files and logs in again.
    Connection(String),
    Final(Refused),
}

pub(super) struct Members {
    config: EtcdConfig,
    clients: Mutex<Vec<Option<Client>>>,
    /// The one that answered last.
    preferred: AtomicUsize,
}

fn read(path: &PathBuf) -> Result<Vec<u8>> {
    std::fs::read(path).with_context(|| format!("can't read {}", path.display()))
}

fn tls(config: &EtcdConfig) -> Result<Option<TlsOptions>> {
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

/// The files are read for each connection, since certificates and passwords are renewed in place.
fn options(config: &EtcdConfig) -> Result<ConnectOptions> {
    let mut options = ConnectOptions::new()
        .with_connect_timeout(REQUEST_TIMEOUT)
        .with_keep_alive(2 * REQUEST_TIMEOUT, REQUEST_TIMEOUT)
        .with_require_leader(true)
        .with_auto_token_refresh(true);
    if let Some((name, password)) = &config.user {
        let password = match password {
            Password::Given(password) => password.clone(),
            Password::InFile(path) => String::from_utf8(read(path)?)?.trim_end_matches(['\r', '\n']).to_owned(),
        };
        options = options.with_user(name, password);
    }
    Ok(match tls(config)? {
        Some(tls) => options.with_tls(tls),
        None => options,
    })
}

fn innermost(error: &(dyn std::error::Error + 'static)) -> String {
    std::iter::successors(Some(error), |error| error.source()).last().map(ToString::to_string).unwrap_or_default()
}

/// etcd gives passing and final states the same codes, so its own clients go by the text too.
fn classify(error: Error) -> Failure {
    let refused = |code, message| Failure::Final(Refused { code, message });
    let status = match error {
        Error::GRpcStatus(status) => status,
        Error::TransportError(error) => return refused(Code::Unknown, innermost(&error)),
        error => return refused(Code::Unknown, error.to_string()),
    };
    if let Some(source) = std::error::Error::source(&status) {
        return Failure::Connection(innermost(source));
    }
    let message = status.message().to_owned();
    let says = |phrases: &[&str]| phrases.iter().any(|phrase| message.contains(phrase));
    match status.code() {
        _ if says(&["database space"]) => refused(
            status.code(),
            "its database is full: compact and defragment it, then run `etcdctl alarm disarm`".to_owned(),
        ),
        _ if says(&["too many requests", "learner"]) => Failure::Passing(message),
        _ if says(&["revision of auth store is old", "revision in header is old", "invalid auth token"]) => {
            Failure::Connection(message)
        }
        Code::Unavailable | Code::DeadlineExceeded => Failure::Passing(message),
        Code::Unknown | Code::Cancelled | Code::Internal => Failure::Connection(message),
        code => refused(code, message),
    }
}

impl Members {
    pub fn new(config: &EtcdConfig) -> Result<Members> {
        options(config)?;
        let clients = Mutex::new(vec![None; config.endpoints.len()]);
        Ok(Members { config: config.clone(), clients, preferred: AtomicUsize::new(0) })
    }

    fn clients(&self) -> MutexGuard<'_, Vec<Option<Client>>> {
        self.clients.lock()
    }

    async fn client(&self, member: usize) -> Result<Client, Failure> {
        if let Some(client) = &self.clients()[member] {
            return Ok(client.clone());
        }
        let options = options(&self.config).map_err(|error| Failure::Passing(format!("{error:#}")))?;
        let client = Client::connect([&self.config.endpoints[member]], Some(options)).await.map_err(classify)?;
        Ok(self.clients()[member].insert(client).clone())
    }

    /// `call` may be carried out several times, and after this has returned.
    pub async fn ask<T, F>(&self, call: impl Fn(Client) -> F) -> Result<T>
    where
        F: Future<Output = Result<T, Error>>,
    {
        let mut member = self.preferred.load(Ordering::Relaxed);
        let mut next_try = Instant::now();
        let deadline = next_try + REQUEST_TIMEOUT;
        let mut cause = "no answer".to_owned();
        let call = &call;
        let mut tries = FuturesUnordered::new();
        while Instant::now() < deadline {
            if Instant::now() >= next_try {
                tries.push(async move {
                    (member, async { call(self.client(member).await?).await.map_err(classify) }.await)
                });
                member = (member + 1) % self.config.endpoints.len();
                next_try = Instant::now() + HEAD_START;
            }
            tokio::select! {
                Some((asked, answer)) = tries.next() => match answer {
                    Ok(answer) => {
                        self.preferred.store(asked, Ordering::Relaxed);
                        return Ok(answer);
                    }
                    Err(Failure::Final(refused)) => {
                        // These come after a change of password, or once auth has been turned on.
                        if matches!(refused.code, Code::InvalidArgument | Code::Unauthenticated) {
                            self.clients()[asked] = None;
                        }
                        return Err(refused.into());
                    }
                    Err(Failure::Passing(why)) => {
                        cause = why;
                        next_try = next_try.min(Instant::now() + PAUSE_AFTER_FAILURE);
                    }
                    Err(Failure::Connection(why)) => {
                        self.clients()[asked] = None;
                        cause = why;
                        next_try = next_try.min(Instant::now() + PAUSE_AFTER_FAILURE);
                    }
                },
                () = sleep_until(next_try) => {}
            }
        }
        self.clients().fill(None);
        Err(anyhow!("etcd at {} has no quorum, or can't be reached ({cause})", self.config.endpoints.join(",")))
    }
}
