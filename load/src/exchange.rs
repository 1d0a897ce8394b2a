//! Sends one request and reads its answer, on a connection that is kept for the next.

use crate::endpoint::{Connection, Endpoint};
use crate::error::Failure;
use crate::events::{EventReader, Reply};
use crate::redaction::{own_words, redact};
use berth_spec::load::Api;
use bytes::Bytes;
use futures_util::FutureExt;
use http::Response;
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};
use tokio::time::timeout;

const MAX_ANSWER_BYTES: usize = 64 << 20;
/// A server may close a connection that has been idle for longer, just as it is used.
const LONGEST_IDLE: Duration = Duration::from_secs(1);

struct Idle {
    connection: Connection,
    /// A reply ends at `[DONE]`, and its response may end a moment later.
    rest: Option<Incoming>,
    since: Instant,
}

pub struct Client {
    endpoint: Arc<Endpoint>,
    /// The one that has waited longest is first.
    idle: RefCell<VecDeque<Idle>>,
    /// Whether a connection has served a second request.
    keeps_connections: Cell<bool>,
}

impl Idle {
    fn is_still_answering(&mut self) -> bool {
        let Some(rest) = &mut self.rest else { return false };
        // The first poll asks the reader for more, and the second gets it.
        (0..2).all(|_| self.connection.drive(rest.frame()).now_or_never().is_none())
    }
}

impl Connection {
    /// Awaits `work` while it reads from the socket.
    async fn drive<T>(&mut self, work: impl Future<Output = T>) -> T {
        let mut work = pin!(work);
        poll_fn(|context| {
            if self.reader.as_mut().is_some_and(|reader| reader.as_mut().poll(context).is_ready()) {
                self.reader = None;
            }
            work.as_mut().poll(context)
        })
        .await
    }

    fn is_usable(&mut self) -> bool {
        self.drive(async {}).now_or_never();
        self.reader.is_some() && self.sender.is_ready()
    }

    async fn read_all(&mut self, response: Response<Incoming>) -> Bytes {
        let whole = self.drive(Limited::new(response.into_body(), MAX_ANSWER_BYTES).collect()).await;
        whole.map(|whole| whole.to_bytes()).unwrap_or_default()
    }
}

impl Client {
    pub fn new(endpoint: Arc<Endpoint>) -> Client {
        Client { endpoint, idle: RefCell::default(), keeps_connections: Cell::default() }
    }

    fn keep(&self, connection: Connection, rest: Option<Incoming>) {
        self.idle.borrow_mut().push_back(Idle { connection, rest, since: Instant::now() });
    }

    fn take_idle(&self) -> Option<Connection> {
        let mut all = self.idle.borrow_mut();
        while let Some(mut idle) = all.pop_front() {
            if idle.since.elapsed() > LONGEST_IDLE {
                continue;
            } else if idle.is_still_answering() {
                all.push_front(idle);
                break;
            } else if idle.connection.is_usable() {
                return Some(idle.connection);
            }
        }
        None
    }

    /// llama.cpp's server closes each connection after a stream, without saying so. A request that meets that is sent
    /// again. Where a server does keep connections, a request that it drops has failed.
    async fn send(&self, path: &str, body: &Bytes) -> Result<(Connection, Response<Incoming>), Failure> {
        let mut idle = self.take_idle();
        loop {
            let was_idle = idle.is_some();
            let mut connection = match idle.take() {
                Some(connection) => connection,
                None => self.endpoint.connect().await?,
            };
            let response = connection.sender.send_request(self.endpoint.request(path, body.clone()));
            let response = connection.drive(response).await;
            if was_idle && response.is_ok() {
                self.keeps_connections.set(true);
            }
            match response {
                Ok(response) if response.status().is_success() => return Ok((connection, response)),
                Ok(response) => {
                    let status = response.status();
                    return Err(Failure::Status(status, own_words(&connection.read_all(response).await)));
                }
                Err(error) if was_idle && (error.is_canceled() || !self.keeps_connections.get()) => {}
                Err(error) => return Err(Failure::Closed(error.to_string())),
            }
        }
    }

    async fn within<T>(
        &self,
        limit: Duration,
        body: &Bytes,
        work: impl Future<Output = Result<T, Failure>>,
    ) -> Result<T, Failure> {
        let result = timeout(limit, work).await.unwrap_or(Err(Failure::TimedOut(limit)));
        result.map_err(|failure| failure.cleaned(|text| redact(text, self.endpoint.key.as_deref(), body)))
    }

    /// It is for an answer that isn't a stream.
    pub async fn fetch(&self, path: &str, body: Bytes, limit: Duration) -> Result<Bytes, Failure> {
        self.within(limit, &body, async {
            let (mut connection, response) = self.send(path, &body).await?;
            let answer = connection.read_all(response).await;
            self.keep(connection, None);
            Ok(answer)
        })
        .await
    }

    pub async fn stream(&self, api: Api, body: Bytes, limit: Duration) -> Result<Reply, Failure> {
        let path = if api == Api::Chat { "/v1/chat/completions" } else { "/v1/completions" };
        self.within(limit, &body, async {
            let (mut connection, response) = self.send(path, &body).await?;
            let mut frames = response.into_body();
            let mut events = EventReader::new(api);
            let read = async {
                while !events.is_done()
                    && let Some(frame) = frames.frame().await
                {
                    if let Some(bytes) = frame.map_err(|_| Failure::Cut)?.data_ref() {
                        events.feed(bytes, Instant::now())?;
                    }
                }
                Ok(())
            };
            connection.drive(read).await?;
            self.keep(connection, events.is_done().then_some(frames));
            events.finish()
        })
        .await
    }
}
