//! `ctl logs`.

use crate::cluster;
use crate::commands::wait::{Progress, until_interrupted};
use crate::output::failure::misuse;
use crate::output::{note, stdout};
use anyhow::Result;
use berth_client::Client;
use berth_client::Id;
use berth_model::WARMUP_POINT;
use berth_model::text::joined;
use berth_proto::v1::{self, LogId, State, Target};
use berth_spec::Plan;
use clap::Args;
use futures_util::future::{join_all, try_join_all};
use futures_util::{StreamExt, TryFutureExt, TryStreamExt, stream};
use std::collections::HashSet;
use std::io::{self, Write};
use tokio::sync::{Mutex, mpsc};

/// In a sweep, a longer line is broken, so that one without an end can't hold back the other points or fill memory.
const MAX_HELD_LINE_BYTES: usize = 1 << 20;
const MAX_STREAMS: usize = 2048;
/// Each log costs several round trips, to the controller and to its object store, so this many are read together.
pub const LOGS_AT_ONCE: usize = 32;
/// A log of at most this size waits in memory for its turn to be printed.
const SMALL_LOG_BYTES: u64 = 256 << 10;

#[derive(Args)]
pub struct Flags {
    /// A job, or a point such as 12.7. The warm-up is 12.0
    #[arg(required_unless_present = "server")]
    id: Option<Id>,
    #[command(flatten)]
    options: Options,
}

#[derive(Args, Default)]
struct Options {
    /// Go on until it ends
    #[arg(short, long)]
    follow: bool,
    /// Only the last N lines of each log
    #[arg(long, value_name = "N")]
    tail: Option<u64>,
    /// This attempt, in place of the last
    #[arg(long, value_name = "N", conflicts_with = "follow", value_parser = clap::value_parser!(u32).range(1..))]
    attempt: Option<u32>,
    /// The servers' output, in place of the run's. With a name, that of one of `servers`
    #[arg(long, value_name = "NAME")]
    server: Option<Option<String>>,
    /// Only what ran on this one of the job's nodes, from 0
    #[arg(long, value_name = "N")]
    rank: Option<u32>,
}

/// One log to print.
struct Source {
    point: u32,
    log: LogId,
    /// Its member's name, if other members' logs are printed too.
    member: Option<String>,
    is_running: bool,
    is_small: bool,
    /// Whether it was there when the command began. Later ones are printed whole, whatever --tail says.
    is_old: bool,
}

type Sink<'a> = &'a dyn Fn(&[u8]) -> io::Result<()>;

struct Printer<'a> {
    client: &'a Client,
    id: Target,
    options: Options,
    sink: Sink<'a>,
    has_prefixes: bool,
    shows_server: bool,
}

fn to_stdout(data: &[u8]) -> io::Result<()> {
    let mut out = stdout();
    out.write_all(data).and_then(|()| out.flush())
}

pub async fn logs(Flags { id, mut options }: Flags) -> Result<u8> {
    // In `ctl logs --server 12`, the word after the flag is the job.
    let id = match id {
        Some(id) => id,
        None => {
            let word = options
                .server
                .as_mut()
                .and_then(Option::take)
                .ok_or_else(|| misuse("name a job: ctl logs ID --server"))?;
            word.parse().map_err(|cause| misuse(format!("`{word}` is no job: {cause}")))?
        }
    };
    let (client, id) = cluster::find(&id).await?;
    let printer = Printer::new(&client, id, options, &to_stdout).await?;
    if printer.options.follow {
        until_interrupted(id, async { printer.follow(false).await.map(|_| 0) }).await
    } else {
        printer.print_stored().await.map(|()| 0)
    }
}

/// Prints all of a job's output from its first attempt on, and gives how it ended.
pub async fn follow_job(client: &Client, id: Target) -> Result<v1::JobUpdate> {
    Printer::new(client, id, Options { follow: true, ..Options::default() }, &to_stdout).await?.follow(true).await
}

/// Passes the last lines of a log, and then what comes until it ends.
pub async fn follow_tail(client: &Client, id: Target, lines: u64, sink: Sink<'_>) -> Result<()> {
    let options = Options { follow: true, tail: Some(lines), ..Options::default() };
    Printer::new(client, id, options, sink).await?.follow(false).await.map(drop)
}

impl<'a> Printer<'a> {
    async fn new(client: &'a Client, id: Target, options: Options, sink: Sink<'a>) -> Result<Printer<'a>> {
        let job = client.job(id.job, false).await?;
        if options.server.is_some() && !job.has_server {
            return Err(misuse(format!("job {} has no server: leave out --server", job.id)));
        }
        if let Some(Some(name)) = &options.server {
            let plan = Plan::from_json(&client.job(id.job, true).await?.job_json)?;
            let names = Vec::from_iter(plan.spec.servers.iter().flat_map(|server| &server.name));
            if !names.contains(&name) {
                let way_out = if names.is_empty() {
                    "leave out the name".to_owned()
                } else {
                    format!("it has {}", joined(names, ", "))
                };
                return Err(misuse(format!("job {} has no server `{name}`: {way_out}", job.id)));
            }
        }
        let has_prefixes = job.is_sweep && id.point.is_none();
        let shows_server = options.server.is_some() || job.is_service;
        Ok(Printer { client, id, options, sink, has_prefixes, shows_server })
    }

    fn sources(&self, point: u32, attempt: &v1::Attempt, is_old: bool) -> Vec<Source> {
        let Options { rank, server, .. } = &self.options;
        let is_wanted = |(_, member): &(usize, &v1::Attempt)| {
            (self.shows_server || !member.is_support)
                && rank.is_none_or(|rank| rank == member.rank)
                && server.iter().flatten().all(|name| *name == member.server)
        };
        let members = Vec::from_iter(attempt.each_member().iter().enumerate().filter(is_wanted));
        let is_running = self.shows_server || attempt.state() == State::Running;
        let source = |(position, member): &(usize, &v1::Attempt)| Source {
            point,
            log: if self.shows_server { LogId::server(member.allocation) } else { LogId::run(member.id) },
            member: (members.len() > 1).then(|| attempt.member_name(*position)),
            is_running,
            // The length of a lost attempt's log was never reported.
            is_small: !is_running && attempt.state() != State::Lost && member.log_bytes <= SMALL_LOG_BYTES,
            is_old,
        };
        members.iter().map(source).collect()
    }

    /// It is for an attempt of which no log is wanted.
    fn no_such_member(&self, attempt: &v1::Attempt) -> anyhow::Error {
        let last = attempt.gpus_by_node().len() as u32 - 1;
        let lack = match self.options.rank {
            Some(rank) if rank > last => format!("has no rank {rank}: its last is {last}"),
            _ if self.shows_server => "had no copy of that server there".to_owned(),
            _ => "has its run on rank 0 alone".to_owned(),
        };
        misuse(format!("job {} {lack}", self.id))
    }

    async fn print_stored(&self) -> Result<()> {
        let mut sources = Vec::new();
        let mut seen = HashSet::new();
        let mut attempts = 0;
        let mut lack = None;
        let choose = |point: v1::Point| {
            attempts = attempts.max(point.attempts.len());
            let chosen =
                self.options.attempt.map_or(point.attempts.last(), |number| point.attempts.get(number as usize - 1));
            if let Some(attempt) = chosen {
                sources.extend(
                    self.sources(point.number, attempt, true).into_iter().filter(|source| seen.insert(source.log)),
                );
                lack = sources.is_empty().then(|| self.no_such_member(attempt));
            }
        };
        self.client.points(self.id, choose).await?;
        if let Some(lack) = lack {
            return Err(lack);
        }
        match self.options.attempt {
            _ if attempts == 0 => {
                note(format!("job {} has no output, since it hasn't run; `ctl show {0}` says why", self.id))
            }
            Some(number) if sources.is_empty() => {
                return Err(misuse(format!("there is no attempt {number}: the last is {attempts}")));
            }
            None if attempts > 1 && !self.has_prefixes => {
                note(format!("this is attempt {attempts}; --attempt N shows an earlier one"))
            }
            _ => {}
        }
        for some in sources.chunks(LOGS_AT_ONCE) {
            self.print_in_order(some).await?;
        }
        Ok(())
    }

    async fn print_in_order(&self, sources: &[Source]) -> Result<()> {
        let read_ahead = async |source: &Source| {
            if !source.is_small {
                return None;
            }
            let mut text = Vec::new();
            let read = self.print(source, |data| text.write_all(data)).await;
            Some((text, read))
        };
        for (source, ahead) in sources.iter().zip(join_all(sources.iter().map(read_ahead)).await) {
            match ahead {
                Some((text, read)) => {
                    (self.sink)(&text)?;
                    read?;
                }
                None => self.print(source, self.sink).await?,
            }
        }
        Ok(())
    }

    async fn follow(&self, from_first_attempt: bool) -> Result<v1::JobUpdate> {
        let (found, mut sources) = mpsc::unbounded_channel();
        let mut seen = HashSet::new();
        let mut is_old = !from_first_attempt;
        let mut progress = Progress::new(true);
        let watch = self.client.watch(self.id, true, move |update| {
            progress.show(update);
            for point in update.points.iter().filter(|point| point.number != WARMUP_POINT || self.id.point.is_some()) {
                for (attempt, number) in point.attempts.iter().zip(1..) {
                    let sources = self.sources(point.number, attempt, is_old);
                    if sources.is_empty() && !self.has_prefixes {
                        return Err(self.no_such_member(attempt));
                    }
                    let is_shown = !is_old || number == point.attempts.len();
                    let new = Vec::from_iter(sources.into_iter().filter(|source| seen.insert(source.log)));
                    if is_shown && !new.is_empty() {
                        let _ = found.send(new);
                    }
                }
            }
            is_old &= update.job.is_none();
            Ok(())
        });
        // Logs that are complete go one at a time, so that their lines stay together.
        let turn = Mutex::new(());
        let print_one = async |source: Source| {
            let _turn = if source.is_running { None } else { Some(turn.lock().await) };
            self.print(&source, self.sink).await
        };
        let print = |members: Vec<Source>| try_join_all(members.into_iter().map(&print_one)).map_ok(drop);
        let at_once = if self.has_prefixes { MAX_STREAMS } else { 1 };
        let print_all =
            stream::poll_fn(|context| sources.poll_recv(context)).map(Ok).try_for_each_concurrent(at_once, print);
        Ok(tokio::try_join!(watch, print_all)?.0)
    }

    async fn print(&self, source: &Source, mut sink: impl FnMut(&[u8]) -> io::Result<()>) -> Result<()> {
        let target = Target { point: Some(source.point), ..self.id };
        let tail_lines = self.options.tail.filter(|_| source.is_old);
        let request = v1::ReadLogRequest {
            target: Some(target),
            log: Some(source.log),
            offset: 0,
            tail_lines,
            follow: self.options.follow,
        };
        let prefix = joined(self.has_prefixes.then(|| target.to_string()).iter().chain(&source.member), " ");
        let mut held = Vec::new();
        let mut write = |data: &[u8], is_end: bool| {
            if prefix.is_empty() {
                return sink(data);
            }
            let mut out = Vec::new();
            held.extend_from_slice(data);
            let complete = held.iter().rposition(|byte| *byte == b'\n').map_or(0, |last| last + 1);
            let ready = if is_end || held.len() - complete > MAX_HELD_LINE_BYTES { held.len() } else { complete };
            for line in held[..ready].split_inclusive(|byte| *byte == b'\n') {
                write!(out, "[{prefix}] ")?;
                out.write_all(line.strip_suffix(b"\n").unwrap_or(line))?;
                writeln!(out)?;
            }
            held.drain(..ready);
            sink(&out)
        };
        self.client.read_log(request, |data| Ok(write(data, false)?)).await?;
        Ok(write(&[], true)?)
    }
}
