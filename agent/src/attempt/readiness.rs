//! Finds out when a server is ready.

use super::environment::TaskEnv;
use crate::failure::Failure;
use crate::supervisor::{LogReader, Task};
use berth_model::Outcome;
use berth_proto::v1::{self, server::Ready};
use regex::bytes::{Regex, RegexBuilder};
use std::fmt;
use std::time::{Duration, Instant};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tonic::transport::Uri;

const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);
/// A server that is still loading may leave a request unanswered, but so does one that speaks no HTTP.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(10);
const INTERVAL: std::ops::Range<Duration> = Duration::from_millis(5)..Duration::from_millis(250);
/// How far back in the log a match may reach.
const WINDOW_BYTES: usize = 16 << 10;
const STATUS_BYTES: usize = "HTTP/1.1 2".len();

pub enum Probe {
    /// With the URL as it may be shown.
    Http(Uri, String),
    Log(Regex),
    /// `GET /health`, which only a 5xx status fails.
    Port {
        url: Uri,
        /// A container engine accepts connections for a server that isn't listening yet, and closes them.
        is_forwarded: bool,
    },
    Nothing,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Readiness {
    Shown,
    Assumed,
}

#[derive(Clone, Copy, PartialEq)]
enum Answer {
    Unreachable,
    /// The first digit of the status.
    Status(u8),
    NotHttp,
    Closed,
    Silence,
}

impl Probe {
    pub fn new(server: &v1::Server, env: &TaskEnv) -> Result<Probe, Failure> {
        let wrong = |cause: String| {
            Failure::new(Outcome::ServerExitedEarly, env.mask(format!("`server.ready` is wrong: {cause}")))
        };
        Ok(match &server.ready {
            Some(Ready::ReadyUrl(template)) => {
                let url = env.expand(template).map_err(wrong)?;
                Probe::Http(url.parse().map_err(|error| wrong(format!("{url}: {error}")))?, env.mask(url))
            }
            Some(Ready::ReadyRegex(pattern)) => Probe::Log(
                RegexBuilder::new(pattern).multi_line(true).build().map_err(|error| wrong(error.to_string()))?,
            ),
            Some(Ready::ReadyPort(template)) => {
                let port = env.expand(template).map_err(wrong)?;
                let words = server.run.iter().flat_map(|run| &run.words).flat_map(|text| text.split_whitespace());
                let is_forwarded = words.into_iter().any(|word| matches!(word, "docker" | "podman"));
                match format!("http://localhost:{port}/health").parse() {
                    Ok(url) if !port.is_empty() => Probe::Port { url, is_forwarded },
                    _ => Probe::Nothing,
                }
            }
            None => Probe::Nothing,
        })
    }

    /// The port that it asks, if that is this machine's.
    pub fn local_port(&self) -> Option<u16> {
        let (Probe::Http(url, _) | Probe::Port { url, .. }) = self else { return None };
        matches!(url.host()?, "localhost" | "127.0.0.1" | "0.0.0.0" | "[::1]").then(|| url.port_u16().unwrap_or(80))
    }

    /// For before the server has started.
    pub async fn succeeds_already(&self) -> bool {
        match self {
            Probe::Http(url, _) => ask(url, ANSWER_TIMEOUT).await == Answer::Status(b'2'),
            Probe::Port { url, .. } => ask(url, ANSWER_TIMEOUT).await != Answer::Unreachable,
            Probe::Log(_) | Probe::Nothing => false,
        }
    }

    /// The caller gives up after `timeout`.
    pub async fn until_ready(&self, server: &Task, timeout: Duration) -> Readiness {
        match self {
            Probe::Http(url, _) => _ = poll(url, ANSWER_TIMEOUT, |answer| answer == Answer::Status(b'2')).await,
            Probe::Port { url, is_forwarded } => {
                let is_ready = |answer| match answer {
                    Answer::Unreachable | Answer::Status(b'5') => false,
                    Answer::Closed | Answer::Silence => !is_forwarded,
                    Answer::Status(_) | Answer::NotHttp => true,
                };
                if poll(url, SILENCE_TIMEOUT.min(timeout / 2), is_ready).await == Answer::Silence {
                    return Readiness::Assumed;
                }
            }
            Probe::Log(regex) => {
                let mut log = LogReader::new(server, 0);
                let mut window = Vec::new();
                while let Ok(Some(output)) = log.next().await {
                    window.drain(..window.len().saturating_sub(WINDOW_BYTES));
                    window.extend_from_slice(&output);
                    if regex.is_match(&berth_spec::plain_text(&window)) {
                        return Readiness::Shown;
                    }
                }
                std::future::pending().await
            }
            Probe::Nothing => {}
        }
        Readiness::Shown
    }
}

impl fmt::Display for Probe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Probe::Http(_, url) => write!(f, "{url} never answered with success"),
            Probe::Log(regex) => write!(f, "its log never matched `{regex}`"),
            Probe::Port { url, .. } => {
                write!(
                    f,
                    "nothing listened on port {}, or `GET /health` got a 5xx status",
                    url.port_u16().unwrap_or(80)
                )
            }
            Probe::Nothing => Ok(()),
        }
    }
}

/// Asks less often as time goes on, which adds about 1% to the time that a server takes to load.
async fn poll(url: &Uri, timeout: Duration, is_ready: impl Fn(Answer) -> bool) -> Answer {
    let began = Instant::now();
    let mut speaks_http = false;
    loop {
        let answer = ask(url, timeout).await;
        // One that has said it is loading isn't ready merely because it then says nothing.
        speaks_http |= matches!(answer, Answer::Status(_));
        if is_ready(answer) && (!speaks_http || matches!(answer, Answer::Status(_))) {
            return answer;
        }
        tokio::time::sleep((began.elapsed() / 50).clamp(INTERVAL.start, INTERVAL.end)).await;
    }
}

/// Only the status line matters, and no proxy may come between, so there is no need for an HTTP client.
async fn ask(url: &Uri, timeout: Duration) -> Answer {
    let host = url.host().unwrap_or_default().trim_matches(['[', ']']);
    let connect = tokio::time::timeout(timeout, TcpStream::connect((host, url.port_u16().unwrap_or(80))));
    let Ok(Ok(mut stream)) = connect.await else { return Answer::Unreachable };
    let path = url.path_and_query().map_or("/", |path| path.as_str());
    let authority = url.authority().map_or("", |authority| authority.as_str());
    let request = format!("GET {path} HTTP/1.1\r\nHost: {authority}\r\nConnection: close\r\n\r\n");
    let mut head = Vec::new();
    let exchange = async {
        stream.write_all(request.as_bytes()).await?;
        while head.len() < STATUS_BYTES && b"HTTP/".starts_with(&head[..head.len().min(5)]) {
            head.push(stream.read_u8().await?);
        }
        std::io::Result::Ok(())
    };
    let is_in_time = tokio::time::timeout(timeout, exchange).await.is_ok();
    // Hanging up on the rest would put a broken pipe in the server's log.
    let _ =
        tokio::time::timeout(Duration::from_millis(100), tokio::io::copy(&mut stream, &mut tokio::io::sink())).await;
    match head[..] {
        [b'H', b'T', b'T', b'P', b'/', _, _, _, b' ', class] => Answer::Status(class),
        [] if is_in_time => Answer::Closed,
        [] => Answer::Silence,
        _ => Answer::NotHttp,
    }
}
