//! A load generator for OpenAI-compatible servers. It knows nothing of the cluster.
//!
//! The caller's thread keeps the schedule, since a runtime's timers are only good to a millisecond. Workers on threads of
//! their own send the requests, and note when each chunk of a reply arrives.

mod body;
mod dataset;
mod driver;
mod endpoint;
mod error;
mod events;
mod exchange;
mod probe;
mod prompts;
mod redaction;
mod schedule;
mod tally;
mod workers;

pub use driver::Edge;
pub use error::Error;

use berth_spec::load::{Settings, Summary};
use endpoint::Endpoint;
use rand::SeedableRng;
use rand::rngs::StdRng;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use std::io::Write;
use std::sync::Arc;

pub struct Run<'a> {
    pub settings: &'a Settings,
    pub url: &'a str,
    pub key: Option<String>,
    /// It is called once the load can begin. What it gives gets a line of JSON for each request.
    pub open_log: &'a dyn Fn() -> Result<Box<dyn Write>, Error>,
    /// It is told at once when the window for energy begins, which may be twice, and when it ends.
    pub on_window: &'a dyn Fn(Edge),
}

/// Blocks until the last reply has ended. It fails if the load couldn't begin.
pub fn run(Run { settings, url, key, open_log, on_window }: Run<'_>) -> Result<Summary, Error> {
    // Each request at once takes a socket, and the usual soft limit is 1,024.
    let files = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });

    let mut random = settings.seed.map_or_else(rand::make_rng, StdRng::seed_from_u64);
    let endpoint = Arc::new(Endpoint::new(url, key)?);
    let dataset = settings.dataset.as_deref().map(|path| dataset::read(path, settings, &mut random)).transpose()?;
    let schedule = schedule::Schedule::new(settings, dataset.as_ref(), StdRng::from_rng(&mut random))?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let prompts = runtime.block_on(async {
        let has_texts = dataset.as_ref().is_some_and(|dataset| !dataset.texts.is_empty());
        let server = probe::Server::find(&endpoint, settings, has_texts).await?;
        prompts::Prompts::new(server, settings, dataset, schedule.requests(), random).await
    })?;
    // A connection that stayed open would keep one of the server's threads.
    drop(runtime);
    driver::drive(settings, endpoint, prompts, schedule, &mut open_log()?, on_window)
}
