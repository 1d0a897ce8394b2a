//! Finds out when a server is ready.

use super::environment::Setting;
use super::verdict::Failure;
use crate::supervisor::{LogReader, Task};
use berth_proto::v1::{self, attempt_ended::Outcome, server::Ready};
use regex::bytes::{Regex, RegexBuilder};
use std::fmt;
use std::time::{Duration, Instant};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tonic::transport::Uri;

const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);
const INTERVAL: std::ops::Range<Duration> = Duration::from_millis(5)..Duration::from_millis(250);
/// How far back in the log a match may reach.
const WINDOW_BYTES: usize = 16 << 10;

pub enum Probe {
    /// With the URL as it may be shown.
    Http(Uri, String),
    Log(Regex),
    Port(u16),
    Nothing,
}

impl Probe {
    pub fn new(server: &v1::Server, setting: &Setting) -> Result<Probe, Failure> {
        let wrong = |cause: String| {
            Failure::new(Outcome::ServerExitedEarly, setting.mask(format!("`server.ready` is wrong: {cause}")))
        };
        Ok(match &server.ready {
            Some(Ready::ReadyUrl(template)) => {
                let url = setting.expand(template).map_err(wrong)?;
                Probe::Http(url.parse().map_err(|error| wrong(format!("{url}: {error}")))?, setting.mask(url))
            }
            Some(Ready::ReadyRegex(pattern)) => Probe::Log(
                RegexBuilder::new(pattern).multi_line(true).build().map_err(|error| wrong(error.to_string()))?,
            ),
            None => {
                let names_port = server.run.iter().flat_map(|run| &run.words).any(|word| word.contains("BERTH_PORT"));
                setting.port().filter(|_| names_port).map_or(Probe::Nothing, Probe::Port)
            }
        })
    }

    pub async fn until_ready(&self, server: &Task) {
        match self {
            Probe::Http(url, _) => poll(|| is_healthy(url)).await,
            Probe::Port(port) => poll(|| async { TcpStream::connect(("localhost", *port)).await.ok().map(drop) }).await,
            Probe::Log(regex) => {
                let (mut log, mut window) = (LogReader::new(server, 0), Vec::new());
                while let Ok(Some(output)) = log.next().await {
                    window.drain(..window.len().saturating_sub(WINDOW_BYTES));
                    window.extend_from_slice(&output);
                    if regex.is_match(&berth_spec::plain_text(&window)) {
                        return;
                    }
                }
                std::future::pending().await
            }
            Probe::Nothing => {}
        }
    }
}

impl fmt::Display for Probe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Probe::Http(_, url) => write!(f, "{url} never answered with success"),
            Probe::Log(regex) => write!(f, "its log never matched `{regex}`"),
            Probe::Port(port) => write!(f, "nothing listened on port {port}"),
            Probe::Nothing => Ok(()),
        }
    }
}

/// Asks less often as time goes on, which adds about 1% to the time that a server takes to load.
async fn poll<F: Future<Output = Option<()>>>(ask: impl Fn() -> F) {
    let began = Instant::now();
    while !matches!(tokio::time::timeout(ANSWER_TIMEOUT, ask()).await, Ok(Some(()))) {
        tokio::time::sleep((began.elapsed() / 50).clamp(INTERVAL.start, INTERVAL.end)).await;
    }
}

/// Only the status line matters, and no proxy may come between, so there is no need for an HTTP client.
async fn is_healthy(url: &Uri) -> Option<()> {
    let host = url.host()?.trim_matches(['[', ']']);
    let mut stream = TcpStream::connect((host, url.port_u16().unwrap_or(80))).await.ok()?;
    let path = url.path_and_query().map_or("/", |path| path.as_str());
    stream
        .write_all(format!("GET {path} HTTP/1.1\r\nHost: {}\r\nConnection: close\r\n\r\n", url.authority()?).as_bytes())
        .await
        .ok()?;
    let mut status = [0; b"HTTP/1.1 2".len()];
    stream.read_exact(&mut status).await.ok()?;
    // Hanging up on the rest would put a broken pipe in the server's log.
    let _ =
        tokio::time::timeout(Duration::from_millis(100), tokio::io::copy(&mut stream, &mut tokio::io::sink())).await;
    (status.starts_with(b"HTTP/") && status.ends_with(b" 2")).then_some(())
}
