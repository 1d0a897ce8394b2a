//! Calls to the controller, carried through its restarts.

pub(crate) mod id;
pub(crate) mod login;

use crate::local::Home;
use crate::output::failure::misuse;
use crate::output::note;
use anyhow::{Result, anyhow, bail};
use berth_proto::v1::{self, Target, cluster_client::ClusterClient};
use berth_proto::{ConnectError, Connection, Dialer, MAX_MESSAGE_BYTES};
use std::cell::Cell;
use std::time::{Duration, Instant};
use tokio::sync::Mutex;
use tonic::{Code, Status};

/// For a controller that has never answered this command, and for one that has.
const FIRST_TIMEOUT: Duration = Duration::from_secs(2);
const TIMEOUT: Duration = Duration::from_secs(15);
const RETRY: std::ops::Range<Duration> = Duration::from_millis(20)..Duration::from_secs(1);

pub type Api = ClusterClient<Connection>;

pub struct Client {
    home: Option<Home>,
    route: Mutex<Route>,
    was_reached: Cell<bool>,
    has_complained: Cell<bool>,
    /// So that a sweep's logs don't each say the same.
    last_note: Cell<String>,
}

struct Route {
    dialer: Dialer,
    /// With a number, so that of many calls that fail together only the first drops it.
    api: Option<(u64, Api)>,
    dialled: u64,
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// The one in the variables or the saved login.
pub fn named_cluster() -> Result<Option<Dialer>> {
    let (mut address, mut token) = (variable("BERTH_ADDR"), variable("BERTH_TOKEN"));
    // The saved token goes only to a controller that proves to be of its cluster.
    if let Some(saved) = (address.is_none() || token.is_none()).then(login::saved).transpose()?.flatten() {
        (address, token) = (address.or(Some(saved.address)), token.or(Some(saved.token)));
    }
    match (address, token) {
        (Some(address), Some(token)) => Dialer::new(&address, &token)
            .map(Some)
            .map_err(|cause| anyhow!("BERTH_ADDR or BERTH_TOKEN is wrong: {cause}")),
        (Some(_), None) => bail!("BERTH_ADDR is set, but BERTH_TOKEN isn't: set it to your token, or run `ctl login`"),
        (None, Some(_)) => {
            bail!("BERTH_TOKEN is set, but BERTH_ADDR isn't: set it to the controller's HOST:PORT, or unset both")
        }
        (None, None) => Ok(None),
    }
}

/// Whether the same call may succeed later: the connection broke, or the controller doesn't lead.
fn is_transient(status: &Status) -> bool {
    matches!(status.code(), Code::Unavailable | Code::Cancelled | Code::Unknown)
        || std::error::Error::source(status).is_some()
}

/// Whether a call that failed may have been carried out.
pub fn leaves_doubt(status: &Status) -> bool {
    is_transient(status) && !status.metadata().contains_key(berth_proto::NOTHING_DONE)
}

impl Client {
    pub async fn connect() -> Result<Client> {
        Client::connect_or_start(None).await
    }

    /// As `connect`, but it makes no new cluster.
    pub async fn connect_to_existing() -> Result<Client> {
        if named_cluster()?.is_none() && !Home::find()?.has_cluster() {
            bail!("this machine has no cluster of its own: set BERTH_ADDR and BERTH_TOKEN, or give --data-dir");
        }
        Client::connect().await
    }

    pub async fn connect_or_start(simulate_gpus: Option<u32>) -> Result<Client> {
        match named_cluster()? {
            Some(_) if simulate_gpus.is_some() => Err(misuse(
                "--simulate-gpus is for this machine's own cluster: unset BERTH_ADDR, or `ctl logout`, to use that",
            )),
            Some(dialer) => Ok(Client::new(dialer, None)),
            None => {
                let home = Home::find()?;
                Ok(Client::new(home.ensure_running(simulate_gpus).await?, Some(home)))
            }
        }
    }

    /// As `connect_or_start`, but an idle cluster that came up by itself on other GPUs than this shell has makes way.
    pub async fn connect_to_submit(simulate_gpus: Option<u32>) -> Result<Client> {
        if named_cluster()?.is_none() {
            Home::find()?.follow_mask().await?;
        }
        Client::connect_or_start(simulate_gpus).await
    }

    pub fn new(dialer: Dialer, home: Option<Home>) -> Client {
        let route = Mutex::new(Route { dialer, api: None, dialled: 0 });
        Client {
            home,
            route,
            was_reached: Cell::new(false),
            has_complained: Cell::new(false),
            last_note: Cell::default(),
        }
    }

    pub fn home(&self) -> Option<&Home> {
        self.home.as_ref()
    }

    async fn api(&self) -> Result<Result<(u64, Api), Status>> {
        let route = &mut *self.route.lock().await;
        if let Some(api) = &route.api {
            return Ok(Ok(api.clone()));
        }
        route.dialled += 1;
        // This machine's own cluster gets a new port each time that it starts.
        if let Some(home) =
            self.home.as_ref().filter(|home| route.dialled > 1 && !(self.was_reached.get() && home.was_shut_down()))
        {
            route.dialer = Box::pin(home.ensure_running(None)).await?;
        }
        match route.dialer.dial().await {
            Ok(connection) => {
                self.was_reached.set(true);
                Ok(Ok(route
                    .api
                    .insert((
                        route.dialled,
                        ClusterClient::new(connection).max_decoding_message_size(MAX_MESSAGE_BYTES),
                    ))
                    .clone()))
            }
            Err(error @ ConnectError::OtherCluster(_)) => {
                bail!("{error}: set BERTH_TOKEN to that controller's admin.token")
            }
            Err(error) => Ok(Err(Status::unavailable(format!(
                "{error}: check BERTH_ADDR or your `ctl login`, and that `ctl controller` runs there"
            )))),
        }
    }

    async fn retry<T>(&self, for_ever: bool, mut call: impl AsyncFnMut(Api) -> Result<T>) -> Result<T> {
        let began = Instant::now();
        let mut first_failure = None;
        loop {
            let called = Instant::now();
            let status = match self.api().await? {
                Err(status) => status,
                Ok((number, api)) => match call(api).await.map_err(anyhow::Error::downcast::<Status>) {
                    Ok(answer) => return Ok(answer),
                    Err(Err(other)) => return Err(other),
                    Err(Ok(status)) if status.code() == Code::InvalidArgument => return Err(misuse(status.message())),
                    Err(Ok(status)) if status.code() == Code::Unimplemented => {
                        bail!("the controller is too old for this command: upgrade it")
                    }
                    Err(Ok(status)) if !is_transient(&status) => bail!("{}", status.message()),
                    Err(Ok(status)) => {
                        // A stream that worked for a while starts a new outage.
                        first_failure.take_if(|_| called.elapsed() > TIMEOUT);
                        self.route.lock().await.api.take_if(|(current, _)| *current == number);
                        status
                    }
                },
            };
            let failing_for = first_failure.get_or_insert_with(Instant::now).elapsed();
            match self.was_reached.get() {
                false if began.elapsed() >= FIRST_TIMEOUT => bail!("{}", status.message()),
                true if failing_for >= TIMEOUT && !for_ever => bail!("{}", status.message()),
                true if failing_for >= FIRST_TIMEOUT && !self.has_complained.replace(true) => {
                    note(format!("waiting for the controller to come back: {}", status.message()))
                }
                _ => {}
            }
            tokio::time::sleep((failing_for / 20).clamp(RETRY.start, RETRY.end)).await;
        }
    }

    /// `call` is made again after a transient failure, so it must be safe to repeat.
    pub async fn call<T>(&self, call: impl AsyncFnMut(Api) -> Result<T>) -> Result<T> {
        self.retry(false, call).await
    }

    /// Like `call`, but it outlasts any outage.
    pub async fn follow<T>(&self, call: impl AsyncFnMut(Api) -> Result<T>) -> Result<T> {
        self.retry(true, call).await
    }

    pub async fn job(&self, job: u64, with_definition: bool) -> Result<v1::Job> {
        self.call(async |mut api| Ok(api.get_job(v1::GetJobRequest { job, with_definition }).await?.into_inner())).await
    }

    pub async fn usage(&self) -> Result<v1::GetUsageResponse> {
        self.call(async |mut api| Ok(api.get_usage(v1::GetUsageRequest {}).await?.into_inner())).await
    }

    pub async fn jobs(&self, request: v1::ListJobsRequest) -> Result<Vec<v1::Job>> {
        self.call(async |mut api| {
            let (mut pages, mut jobs) = (api.list_jobs(request).await?.into_inner(), Vec::new());
            while let Some(page) = pages.message().await? {
                jobs.extend(page.jobs);
            }
            Ok(jobs)
        })
        .await
    }

    /// Passes each point once, in order.
    pub async fn points(&self, target: Target, mut take: impl FnMut(v1::Point)) -> Result<()> {
        let mut last = None;
        self.call(async |mut api| {
            let mut pages = api.list_points(target).await?.into_inner();
            while let Some(page) = pages.message().await? {
                for point in page.points {
                    if Some(point.number) > last {
                        last = Some(point.number);
                        take(point);
                    }
                }
            }
            Ok(())
        })
        .await
    }

    pub async fn point(&self, target: Target) -> Result<v1::Point> {
        let mut found = v1::Point::default();
        self.points(target, |point| found = point).await.map(|()| found)
    }

    /// Passes updates until the job or point has ended, and gives the last.
    pub async fn watch(
        &self,
        target: Target,
        with_points: bool,
        mut take: impl FnMut(&v1::JobUpdate) -> Result<()>,
    ) -> Result<v1::JobUpdate> {
        self.follow(async |mut api| {
            let mut updates =
                api.watch_job(v1::WatchJobRequest { target: Some(target), with_points }).await?.into_inner();
            while let Some(update) = updates.message().await? {
                take(&update)?;
                let point_has_ended =
                    target.point.is_some() && update.points.iter().any(|point| point.state().has_ended());
                if point_has_ended || update.job.as_ref().is_some_and(|job| job.state().has_ended()) {
                    return Ok(update);
                }
            }
            Err(Status::unavailable("the controller ended the watch").into())
        })
        .await
    }

    /// Passes each byte once, in order.
    pub async fn read_log(
        &self,
        mut request: v1::ReadLogRequest,
        mut take: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        self.retry(request.follow, async |mut api| {
            let mut chunks = api.read_log(request).await?.into_inner();
            while let Some(chunk) = chunks.message().await? {
                take(&chunk.data)?;
                if !chunk.note.is_empty() && self.last_note.replace(chunk.note.clone()) != chunk.note {
                    note(format!("note: {}", chunk.note));
                }
                (request.offset, request.tail_lines) = (chunk.offset + chunk.data.len() as u64, None);
            }
            Ok(())
        })
        .await
    }
}
