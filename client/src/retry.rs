//! Calls to the controller, carried through its restarts.

use crate::dial::{ConnectError, Connection, Dialer};
use anyhow::{Result, bail};
use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use berth_proto::MAX_MESSAGE_BYTES;
use berth_proto::v1::cluster_client::ClusterClient;
use futures_util::future::LocalBoxFuture;
use std::cell::Cell;
use std::time::{Duration, Instant};
use tokio::sync::Mutex;
use tonic::{Code, Status};

/// This is how long a controller is tried that has never answered this client.
const FIRST_TIMEOUT: Duration = Duration::from_secs(2);
const TIMEOUT: Duration = Duration::from_secs(15);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

pub type Api = ClusterClient<Connection>;

/// The mistake is the caller's, so that trying again is no use.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct BadRequest(pub String);

/// The controller has turned a call down.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Refused {
    pub code: Code,
    pub message: String,
}

/// A cluster that the client can start again. It gets a new port each time.
pub trait LocalCluster {
    /// Says whether it ended on purpose, as opposed to crashing.
    fn was_shut_down(&self) -> bool;
    fn revive(&self) -> LocalBoxFuture<'_, Result<Dialer>>;
}

pub struct Client {
    local: Option<Box<dyn LocalCluster>>,
    route: Mutex<Route>,
    /// It tells the user of something that is no failure.
    note: fn(String),
    was_reached: Cell<bool>,
    has_complained: Cell<bool>,
    last_note: Cell<String>,
}

struct Route {
    dialer: Dialer,
    link: Option<Link>,
    times_dialled: u64,
}

#[derive(Clone)]
struct Link {
    api: Api,
    /// By this, only the first of many calls that fail together drops the link.
    number: u64,
}

/// The time for which calls have been failing.
struct Outage {
    began: Instant,
    pauses: ExponentialBackoff,
}

impl Outage {
    fn begin() -> Outage {
        let pauses = ExponentialBuilder::new()
            .with_min_delay(Duration::from_millis(10))
            .with_factor(1.1)
            .with_max_delay(LONGEST_PAUSE)
            .with_jitter()
            .without_max_times();
        Outage { began: Instant::now(), pauses: pauses.build() }
    }
}

/// Says whether the same call may succeed later: the connection broke, or the controller doesn't lead.
fn is_transient(status: &Status) -> bool {
    matches!(status.code(), Code::Unavailable | Code::Cancelled | Code::Unknown)
        || std::error::Error::source(status).is_some()
}

/// Says whether a call that failed may have been carried out.
pub fn leaves_doubt(status: &Status) -> bool {
    is_transient(status) && !status.metadata().contains_key(berth_proto::NOTHING_DONE)
}

impl Client {
    pub fn new(dialer: Dialer, note: fn(String)) -> Client {
        Client {
            local: None,
            route: Mutex::new(Route { dialer, link: None, times_dialled: 0 }),
            note,
            was_reached: Cell::new(false),
            has_complained: Cell::new(false),
            last_note: Cell::default(),
        }
    }

    pub fn with_local(self, cluster: impl LocalCluster + 'static) -> Client {
        Client { local: Some(Box::new(cluster)), ..self }
    }

    pub fn is_local(&self) -> bool {
        self.local.is_some()
    }

    /// The logs of a sweep would otherwise each say the same.
    pub(crate) fn note_once(&self, text: String) {
        if self.last_note.replace(text.clone()) != text {
            (self.note)(text);
        }
    }

    /// The inner error is one that may pass.
    async fn link(&self) -> Result<Result<Link, Status>> {
        let route = &mut *self.route.lock().await;
        if let Some(link) = &route.link {
            return Ok(Ok(link.clone()));
        }
        route.times_dialled += 1;
        if let Some(local) = &self.local
            && route.times_dialled > 1
            && !(self.was_reached.get() && local.was_shut_down())
        {
            route.dialer = local.revive().await?;
        }
        match route.dialer.dial().await {
            Ok(connection) => {
                self.was_reached.set(true);
                let api = ClusterClient::new(connection).max_decoding_message_size(MAX_MESSAGE_BYTES);
                Ok(Ok(route.link.insert(Link { api, number: route.times_dialled }).clone()))
            }
            Err(error @ ConnectError::OtherCluster(_)) => {
                bail!("{error}: set BERTH_TOKEN to that controller's admin.token")
            }
            Err(error) => Ok(Err(Status::unavailable(format!(
                "{error}: check BERTH_ADDR or your `ctl login`, and that `ctl controller` runs there"
            )))),
        }
    }

    pub(crate) async fn retry<T>(&self, for_ever: bool, mut call: impl AsyncFnMut(Api) -> Result<T>) -> Result<T> {
        let began = Instant::now();
        let mut outage = None;
        loop {
            let called = Instant::now();
            let status = match self.link().await? {
                Err(status) => status,
                Ok(Link { api, number }) => match call(api).await.map_err(anyhow::Error::downcast::<Status>) {
                    Ok(answer) => return Ok(answer),
                    Err(Err(other)) => return Err(other),
                    Err(Ok(status)) if status.code() == Code::InvalidArgument => {
                        bail!(BadRequest(status.message().to_owned()))
                    }
                    Err(Ok(status)) if !is_transient(&status) => {
                        bail!(Refused { code: status.code(), message: status.message().to_owned() })
                    }
                    Err(Ok(status)) => {
                        // A stream that worked for a while starts a new outage.
                        if called.elapsed() > TIMEOUT {
                            outage = None;
                        }
                        self.route.lock().await.link.take_if(|link| link.number == number);
                        status
                    }
                },
            };
            let outage = outage.get_or_insert_with(Outage::begin);
            let failing_for = outage.began.elapsed();
            let is_hopeless = if self.was_reached.get() {
                failing_for >= TIMEOUT && !for_ever
            } else {
                began.elapsed() >= FIRST_TIMEOUT
            };
            if is_hopeless {
                bail!("{}", status.message());
            }
            if failing_for >= FIRST_TIMEOUT && !self.has_complained.replace(true) {
                (self.note)(format!("waiting for the controller to come back: {}", status.message()));
            }
            tokio::time::sleep(outage.pauses.next().unwrap_or(LONGEST_PAUSE)).await;
        }
    }

    /// `call` is made again after a transient failure, so it must be safe to repeat.
    pub async fn call<T>(&self, call: impl AsyncFnMut(Api) -> Result<T>) -> Result<T> {
        self.retry(false, call).await
    }

    /// This is like `call`, but it outlasts any outage.
    pub async fn follow<T>(&self, call: impl AsyncFnMut(Api) -> Result<T>) -> Result<T> {
        self.retry(true, call).await
    }
}
