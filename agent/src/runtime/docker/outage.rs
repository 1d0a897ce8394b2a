//! Follows a container through a restart of the Docker engine, which it outlives where that has `live-restore`.

use super::engine::has_status;
use crate::host::processes;
use bollard::Docker;
use bollard::errors::Error;
use bollard::models::ContainerState;
use bollard::query_parameters::EventsOptions;
use futures_util::TryStreamExt;
use std::cell::Cell;
use std::convert::Infallible;
use std::time::{Duration, Instant};

const LOOK_AGAIN: Duration = Duration::from_millis(100);
/// The engine's status for a container whose end it has missed.
const UNKNOWN_STATUS: i64 = 255;

pub(super) struct Outages<'a> {
    docker: &'a Docker,
    name: &'a str,
    /// The container's first process, if it can be seen from here.
    pid: Option<u32>,
    /// Whether the engine has been away, and whether it has been since it last said that the container runs.
    pub has_happened: Cell<bool>,
    is_open: Cell<bool>,
    /// When the container was seen to end while the engine couldn't say so.
    pub ended_at: Cell<Option<Instant>>,
}

impl<'a> Outages<'a> {
    pub async fn new(docker: &'a Docker, name: &'a str) -> Outages<'a> {
        let state = docker.inspect_container(name, None).await.ok().and_then(|found| found.state);
        let pid =
            state.and_then(|state| u32::try_from(state.pid?).ok()).filter(|pid| processes::is_in_a_container(*pid));
        Outages {
            docker,
            name,
            pid,
            has_happened: Cell::new(false),
            is_open: Cell::new(false),
            ended_at: Cell::new(None),
        }
    }

    fn note_outage(&self) {
        self.has_happened.set(true);
        self.is_open.set(true);
    }

    /// Whether the time of its end is known, though the engine may have told of it late.
    pub fn knows_the_end(&self) -> bool {
        !self.is_open.get() || self.pid.is_some()
    }

    /// Where systemd holds the engine's socket, no call fails during a restart. Only a stream's end shows it.
    pub async fn watch(&self, on_end: impl Fn()) -> Infallible {
        let filters = Some([("container".to_owned(), vec![self.name.to_owned()])].into());
        loop {
            let events = self.docker.events(Some(EventsOptions { filters: filters.clone(), ..Default::default() }));
            if let Err(Error::DockerResponseServerError { .. }) = events.try_for_each(async |_| Ok(())).await {
                return std::future::pending().await;
            }
            self.note_outage();
            let until_it_ends = async {
                while self.pid.is_none_or(processes::is_alive) {
                    tokio::time::sleep(LOOK_AGAIN).await;
                }
                self.ended_at.set(Some(Instant::now()));
                on_end();
            };
            tokio::select! {
                Ok(ContainerState { running: Some(true), .. }) = self.state() => self.is_open.set(false),
                () = until_it_ends => return std::future::pending().await,
            }
            tokio::time::sleep(LOOK_AGAIN).await;
        }
    }

    /// The container's state, once the engine answers. The error says why it is lost.
    pub async fn state(&self) -> Result<ContainerState, String> {
        let state = loop {
            match self.docker.inspect_container(self.name, None).await {
                Ok(found) => break found.state.unwrap_or_default(),
                Err(error) if has_status(&error, 404) => return Err("Docker no longer has its container".to_owned()),
                Err(_) => self.note_outage(),
            }
            tokio::time::sleep(LOOK_AGAIN).await;
        };
        if self.is_open.get() && state.running != Some(true) {
            // Without `live-restore` the engine has stopped it, and a program that ends well on SIGTERM hasn't succeeded.
            if self.docker.info().await.ok().and_then(|engine| engine.live_restore_enabled) != Some(true) {
                return Err(
                    "Docker stopped its container when the engine restarted; `live-restore` there lets jobs go on"
                        .to_owned(),
                );
            } else if state.exit_code == Some(UNKNOWN_STATUS) {
                return Err("Docker lost track of its container when the engine restarted".to_owned());
            }
        }
        Ok(state)
    }
}
