//! `ctl`: the client, the controller and the agent, in one binary.

mod cluster;
mod commands;
mod daemon;
mod local;
mod login;
mod node_flags;
mod output;

use anyhow::Result;
use clap::FromArgMatches;

use commands::cli::{self, Cli, Command};
use commands::{
    attach, backup, compare, control, doctor, events, hooks, jobs, load, logs, manual, metrics, nodes, notify, plot,
    policy, pull, report, results, ssh, submit, top, users, wait, web,
};
use daemon::telemetry;
use output::failure;
use std::process::ExitCode;

fn main() -> ExitCode {
    berth_host::sys::limit_malloc_arenas();
    let mut arguments = std::env::args_os().skip(1);
    // These skip argument parsing and the async runtime: there is a supervisor for every task.
    let result = match arguments.next().as_ref().and_then(|first| first.to_str()) {
        Some(berth_agent::SUPERVISE_COMMAND) => {
            berth_agent::supervise(arguments.next().map(Into::into)).map(|()| 0).map_err(Into::into)
        }
        Some(berth_agent::DRIVER_COMMAND) => {
            berth_agent::serve_driver(arguments.next().unwrap_or_default().as_ref()).map(|()| 0).map_err(Into::into)
        }
        Some(berth_agent::POD_COMMAND) => berth_agent::supervise_in_pod().map(|()| 0).map_err(Into::into),
        Some(berth_agent::RESTORE_COMMAND) => {
            berth_agent::restore_settings(arguments.next().unwrap_or_default().as_ref()).map(|()| 0)
        }
        Some(berth_agent::FILE_OP_COMMAND) => berth_agent::run_file_op().map(|()| 0).map_err(Into::into),
        Some(berth_agent::CONTAINER_COMMAND) => {
            berth_agent::run_container_command(arguments.next().and_then(|name| name.into_string().ok()))
        }
        Some(telemetry::EXPORT_COMMAND) => {
            telemetry::export(arguments.next().unwrap_or_default().as_encoded_bytes()).map(|()| 0)
        }
        Some(berth_spec::load::COMMAND) => load::in_a_job(arguments.next().unwrap_or_default().as_encoded_bytes()),
        Some(berth_spec::STEPS_COMMAND) => commands::steps::run(arguments.collect()),
        Some(local::SERVE_COMMAND) => daemon::run(daemon::local_cluster()),
        _ => run(Cli::from_arg_matches(&manual::command().get_matches()).unwrap_or_else(|error| error.exit()).command),
    };
    ExitCode::from(result.unwrap_or_else(|error| failure::report(&error)))
}

/// Gives the exit status.
fn run(command: Command) -> Result<u8> {
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build();
    match command {
        Command::Controller(flags) => daemon::run(daemon::controller(*flags)),
        Command::Agent(flags) => daemon::run(daemon::agent(*flags)),
        Command::Load(flags) => load::load(*flags),
        Command::Client(command) => {
            if matches!(*command, cli::ClientCommand::Backup(_) | cli::ClientCommand::Restore(_)) {
                telemetry::log_to_stderr();
            }
            let runtime = runtime()?;
            let status = runtime.block_on(run_client(*command));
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
        Cancel(flags) => return control::cancel(flags).await,
        Retry { id } => control::retry(id).await?,
        Jobs(flags) => jobs::list(flags).await?,
        Show(flags) => jobs::show(flags).await?,
        Top => return top::top().await,
        Doctor(flags) => return doctor::doctor(*flags).await,
        Init { file } => manual::init(&file)?,
        Completions { shell } => manual::completions(shell)?,
        Man { directory } => manual::man_pages(&directory)?,
        Schema => manual::schema()?,
        Hold { ids } => return control::hold(ids, true).await,
        Release { ids } => return control::hold(ids, false).await,
        Update(flags) => control::update(flags).await?,
        Shell(flags) => return attach::shell(*flags).await,
        Exec(flags) => return attach::exec(flags).await,
        PortForward(flags) => return attach::port_forward(flags).await,
        Usage(flags) => events::usage(flags).await?,
        Events(flags) => events::events(flags).await?,
        Policy(flags) => policy::policy(flags).await?,
        Notify(command) => notify::notify(command).await?,
        SshConfig { id } => ssh::config(id).await?,
        SshProxy(flags) => return ssh::proxy(flags).await,
        Web(flags) => web::serve(flags).await?,
        Login(flags) => commands::login::login(flags).await?,
        Logout => commands::login::logout()?,
        Users(command) => users::users(command).await?,
        Rm { ids } => control::remove(ids).await?,
        Pull(flags) => return pull::pull(flags).await,
        Nodes(cli::NodesCommand::Nodes { json, command }) => match command {
            None => nodes::list(json).await?,
            Some(nodes::Command::Remove { node }) => nodes::remove(node).await?,
        },
        Drain { place, reason } => nodes::drain(place, false, reason).await?,
        Undrain(place) => nodes::drain(place, true, String::new()).await?,
        Backup(flags) => backup::backup(*flags).await?,
        Restore(flags) => backup::restore(*flags).await?,
        Results(flags) => results::results(flags).await?,
        Report(flags) => report::report(flags).await?,
        Plot(flags) => plot::plot(flags).await?,
        Compare(flags) => return compare::compare(flags).await,
        Hook(command) => hooks::run(command).await?,
        Up(flags) => commands::local::up(flags).await?,
        Down { cancel } => commands::local::down(cancel).await?,
    }
    Ok(0)
}
