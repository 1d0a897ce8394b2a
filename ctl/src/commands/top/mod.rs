//! `ctl top`: the cluster, live, in a terminal.

mod draw;
mod model;
mod screen;

use crate::cluster;
use crate::commands::logs;
use crate::output::divert_notes;
use crate::output::failure::misuse;
use anyhow::{Context, Result, bail};
use berth_client::{Api, Client};
use berth_proto::v1::{Overview, Target, WatchClusterRequest};
use crossterm::event::{Event, EventStream};
use futures_util::future::{Fuse, FusedFuture, LocalBoxFuture};
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use model::{Action, LOG_LINES, Model};
use rustix::process::Signal;
use screen::Screen;
use std::cell::RefCell;
use std::io::IsTerminal;
use std::rc::Rc;
use std::time::Duration;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::Notify;
use tokio::time::timeout;
use tonic::Status;

/// A flood of output is drawn no more often than this.
const FRAME: Duration = Duration::from_millis(30);
/// The controller sends each second.
const SILENCE_LIMIT: Duration = Duration::from_secs(5);

/// The model, as the streams change it behind the drawing loop.
#[derive(Default)]
struct Shared {
    model: RefCell<Model>,
    changed: Notify,
}

impl Shared {
    fn change<T>(&self, change: impl FnOnce(&mut Model) -> T) -> T {
        self.changed.notify_one();
        change(&mut self.model.borrow_mut())
    }
}

async fn watch(client: &Client, shared: &Shared) -> Result<()> {
    let read = async |mut api: Api| {
        let mut overviews = api.watch_cluster(WatchClusterRequest::default()).await?.into_inner();
        loop {
            let next = timeout(SILENCE_LIMIT, overviews.message()).await;
            let next = next.unwrap_or_else(|_| Err(Status::unavailable("the controller has gone silent")));
            let overview: Overview = next?.ok_or_else(|| Status::unavailable("the controller ended the stream"))?;
            shared.change(|model| model.update(overview));
        }
    };
    client.follow(read).await
}

/// Of a sweep, a point that runs.
async fn follow_log(client: &Client, shared: &Shared, mut target: Target) -> Result<()> {
    if target.point.is_none() && client.job(target.job, false).await?.is_sweep {
        let readings =
            client.call(async |mut api| Ok(api.stream_readings(target).await?.into_inner().message().await?));
        match readings.await?.and_then(|readings| readings.points.first().map(|running| running.point)) {
            Some(point) => target.point = Some(point),
            None => bail!("no point of job {target} runs now; `ctl logs {target}` has the earlier ones"),
        }
    }
    shared.change(|model| model.open_log(target));
    let take = |data: &[u8]| {
        shared.change(|model| model.add_to_log(data));
        Ok(())
    };
    logs::follow_tail(client, target, LOG_LINES as u64, &take).await?;
    shared.change(|model| model.say(format!("job {target} has ended")));
    Ok(())
}

async fn cancel(client: &Client, target: Target) -> String {
    match client.call(async |mut api| Ok(api.cancel(target).await?.into_inner().had_ended)).await {
        Ok(true) => format!("job {target} had already ended"),
        Ok(false) => format!("job {target} is cancelled"),
        Err(error) => format!("{error:#}"),
    }
}

pub async fn top() -> Result<u8> {
    if !std::io::stdout().is_terminal() || !std::io::stdin().is_terminal() {
        return Err(misuse("`ctl top` needs a terminal: in a script, use `ctl nodes` and `ctl jobs`"));
    }
    let client = cluster::connect().await?;
    let shared = Rc::new(Shared::default());
    // A wrong address or token is said on the ordinary screen.
    client.usage().await?;
    let mut endings = FuturesUnordered::new();
    for ending in [Signal::HUP, Signal::INT, Signal::QUIT, Signal::TERM].map(Signal::as_raw) {
        let mut arrivals = signal(SignalKind::from_raw(ending))?;
        endings.push(async move { arrivals.recv().map(|_| 128 + ending as u8).await });
    }
    let mut suspensions = signal(SignalKind::from_raw(Signal::TSTP.as_raw()))?;
    let noted = shared.clone();
    let _notes = divert_notes(move |text| noted.change(|model| model.say(text)));
    let mut screen = Screen::enter()?;
    let mut events = EventStream::new();
    let mut watching = std::pin::pin!(watch(&client, &shared));
    let mut log = Fuse::<LocalBoxFuture<Result<()>>>::terminated();
    let mut cancels = FuturesUnordered::new();
    loop {
        screen.draw(|frame| draw::draw(frame, &mut shared.model.borrow_mut()))?;
        let wish = tokio::select! {
            Some(status) = endings.next() => return Ok(status),
            _ = suspensions.recv() => Some(Action::Suspend),
            event = events.next() => match event.context("the terminal has gone")?? {
                Event::Key(key) => shared.model.borrow_mut().press(key),
                _ => None,
            },
            failure = &mut watching => return failure.map(|()| 1),
            Err(error) = &mut log, if !log.is_terminated() => Some(Action::Say(format!("{error:#}"))),
            Some(said) = cancels.next() => Some(Action::Say(said)),
            // The clock in the picture goes on while the controller is away.
            _ = timeout(Duration::from_secs(1), tokio::time::sleep(FRAME).then(|()| shared.changed.notified())) => None,
        };
        match wish {
            Some(Action::Quit) => return Ok(0),
            Some(Action::Suspend) => screen.suspend()?,
            Some(Action::OpenLog(target)) => log = follow_log(&client, &shared, target).boxed_local().fuse(),
            Some(Action::CloseLog) => log = Fuse::terminated(),
            Some(Action::Cancel(target)) => cancels.push(cancel(&client, target)),
            Some(Action::Say(text)) => shared.change(|model| model.say(text)),
            None => {}
        }
    }
}
