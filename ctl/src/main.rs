//! `ctl`: the client, the controller and the agent, in one binary.

mod cli;
mod client;
mod control;
mod daemons;
mod environment;
mod failure;
mod jobs;
mod local;
mod logs;
mod metrics;
mod nodes;
mod output;
mod report;
mod results;
mod submit;
mod wait;

use anyhow::Result;
use clap::Parser;
use cli::{Cli, Command};
use std::process::ExitCode;

fn main() -> ExitCode {
    berth_agent::limit_malloc_arenas();
    let mut arguments = std::env::args_os().skip(1);
    // These skip argument parsing and the async runtime: there is a supervisor for every task.
    let result = match arguments.next().as_ref().and_then(|first| first.to_str()) {
        Some(berth_agent::SUPERVISE_COMMAND) => berth_agent::supervise().map(|()| 0).map_err(Into::into),
        Some(berth_agent::RESTORE_COMMAND) => {
            berth_agent::restore_settings(arguments.next().unwrap_or_default().as_ref()).map(|()| 0)
        }
        Some(local::SERVE_COMMAND) => daemons::run(local::serve()),
        _ => run(Cli::parse().command),
    };
    ExitCode::from(result.unwrap_or_else(|error| failure::report(&error)))
}

/// Gives the exit status.
fn run(command: Command) -> Result<u8> {
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build();
    match command {
        Command::Controller(flags) => daemons::run(daemons::controller(flags)),
        Command::Agent(flags) => daemons::run(daemons::agent(flags)),
        Command::Client(command) => {
            let runtime = runtime()?;
            let status = runtime.block_on(run_client(command));
            // A name lookup that hangs mustn't hold up the exit.
            runtime.shutdown_background();
            status
        }
    }
}

async fn run_client(command: cli::ClientCommand) -> Result<u8> {
    use cli::ClientCommand::*;
    match command {
        Submit(flags) => return submit::submit(*flags).await,
        Wait { id } => return wait::wait(id).await,
        Logs(flags) => return logs::logs(flags).await,
        Metrics(flags) => return metrics::metrics(flags).await,
        Cancel { ids } => return control::cancel(ids).await,
        Retry { id } => control::retry(id).await?,
        Jobs { all, json } => jobs::list(all, json).await?,
        Show { id, json } => jobs::show(id, json).await?,
        Nodes { json } => nodes::list(json).await?,
        Results(flags) => results::results(flags).await?,
        Report(flags) => report::report(flags).await?,
        Up(flags) => local::up(flags).await?,
        Down { cancel } => local::down(cancel).await?,
    }
    Ok(0)
}
