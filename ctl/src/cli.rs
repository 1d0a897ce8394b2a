//! The commands. Each one's flags are beside its code.

use crate::{attach, backup, control, daemons, login, logs, metrics, nodes, pull, report, results, submit, users};
use berth_proto::v1::Target;
use clap::{Parser, Subcommand};

/// Run GPU jobs and measurement sweeps on one machine or a cluster.
///
/// Commands find the cluster in BERTH_ADDR and BERTH_TOKEN, or in what `ctl login` saved. With neither, they use this machine's own cluster, and
/// start it if need be.
#[derive(Parser)]
#[command(name = "ctl", version, max_term_width = 110)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    #[command(flatten)]
    Client(Box<ClientCommand>),
    /// Run a cluster's controller
    Controller(Box<daemons::ControllerFlags>),
    /// Offer this machine's GPUs to a controller
    Agent(Box<daemons::AgentFlags>),
}

#[derive(Subcommand)]
pub enum ClientCommand {
    /// Queue a job or a sweep, and print its id
    Submit(Box<submit::Flags>),
    /// List the jobs that wait or run
    Jobs(crate::jobs::ListFlags),
    /// Show a job or a point, and why it waits
    Show {
        #[arg(value_parser = target)]
        id: Target,
        #[arg(long)]
        json: bool,
    },
    /// List the nodes and their GPUs
    Nodes {
        #[arg(long)]
        json: bool,
        #[command(subcommand)]
        command: Option<nodes::Command>,
    },
    /// Print a job's output
    Logs(logs::Flags),
    /// Print a job's GPU readings and metrics
    Metrics(metrics::Flags),
    /// Wait until a job or a point ends, and exit with its status
    Wait {
        #[arg(value_parser = target)]
        id: Target,
    },
    /// Stop jobs or points
    Cancel {
        #[arg(value_parser = target, required = true, value_name = "ID")]
        ids: Vec<Target>,
    },
    /// Run again the points that didn't succeed, under the same id
    Retry {
        #[arg(value_parser = target)]
        id: Target,
    },
    /// Start no more points of these jobs. Those that run go on
    Hold {
        #[arg(value_parser = job, required = true, value_name = "ID")]
        ids: Vec<u64>,
    },
    /// Let held jobs go on
    Release {
        #[arg(value_parser = job, required = true, value_name = "ID")]
        ids: Vec<u64>,
    },
    /// Change a job's priority, timeout or max_parallel
    Update(control::UpdateFlags),
    /// Wait for GPUs, and open a terminal there. They are freed when it ends
    Shell(Box<submit::ShellFlags>),
    /// Run a command beside your running job
    Exec(attach::ExecFlags),
    /// Bring a job's port to localhost
    PortForward(attach::PortFlags),
    /// Show each user's GPU-hours and energy
    Usage {
        #[arg(long)]
        json: bool,
    },
    /// Save a cluster's address and your token for later commands
    Login(login::Flags),
    /// Forget what `ctl login` saved
    Logout,
    /// Add, list and remove users
    #[command(subcommand)]
    Users(users::Command),
    /// Delete ended jobs, with their results, logs and outputs
    Rm {
        #[arg(value_parser = job, required = true, value_name = "ID")]
        ids: Vec<u64>,
    },
    /// Copy a job's output directories here
    Pull(pull::Flags),
    /// Print a table of parameters and metrics
    Results(results::Flags),
    /// Write a page of plots, as one HTML file
    Report(report::Flags),
    /// Start nothing more on a node or a GPU. What runs there goes on
    Drain(nodes::Place),
    /// Put a node or a GPU back into service. For a GPU, this also clears its errors so far
    Undrain(nodes::Place),
    /// Write all jobs, results, logs and outputs, and the keys, to one file
    Backup(Box<backup::BackupFlags>),
    /// Fill a new controller's store from a backup
    Restore(Box<backup::RestoreFlags>),
    /// Start this machine's own cluster in the background, until `ctl down`
    Up(daemons::NodeFlags),
    /// Stop this machine's own cluster. Running jobs go on, unless --cancel is given
    Down {
        /// Cancel its jobs first, and wait for them to end
        #[arg(long)]
        cancel: bool,
    },
    #[command(subcommand, hide = true)]
    Hook(crate::hooks::Command),
}

pub fn target(text: &str) -> Result<Target, String> {
    let (job, point) = text.split_once('.').map_or((text, None), |(job, point)| (job, Some(point)));
    match (job.parse(), point.map(str::parse).transpose()) {
        (Ok(job), Ok(point)) => Ok(Target { job, point }),
        _ => Err("an id is a job's number, such as 12, or a point's, such as 12.7".to_owned()),
    }
}

pub fn job(text: &str) -> Result<u64, String> {
    text.parse().map_err(|_| "give the number of a whole job, such as 12".to_owned())
}
