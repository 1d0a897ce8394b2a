//! The commands. Each one's flags are beside its code.

use crate::commands::login;
use crate::commands::{
    attach, backup, compare, control, events, load, logs, metrics, nodes, notify, plot, policy, pull, report, results,
    ssh, submit, users, web,
};
use crate::daemon;
use berth_client::Id;
use clap::{Parser, Subcommand};
use std::path::PathBuf;

/// Run GPU jobs and measurement sweeps on one machine or a cluster.
///
/// Commands find the cluster in BERTH_ADDR and BERTH_TOKEN, or in what `ctl login` saved. With neither, they use this machine's own cluster, and
/// start it if need be.
///
/// An ID is a job (12), a point of a sweep (12.7), a job's name, or `last`.
#[derive(Parser)]
#[command(name = "ctl", version, max_term_width = 110)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

// Only the flags of the command that is given are built, which saves each call a millisecond. A doc comment on a struct
// of flags would then take the place of the command's own.
#[derive(Subcommand)]
#[command(defer = true)]
pub enum Command {
    #[command(flatten)]
    Client(Box<ClientCommand>),
    /// Send requests to an OpenAI-compatible server, and measure them. It needs no cluster
    Load(Box<load::Flags>),
    /// Run a cluster's controller
    Controller(Box<daemon::ControllerFlags>),
    /// Offer this machine's GPUs to a controller
    Agent(Box<daemon::AgentFlags>),
}

#[derive(Subcommand)]
#[command(defer = true)]
pub enum ClientCommand {
    /// Queue a job or a sweep, and print its id
    Submit(Box<submit::Flags>),
    /// Write a job file to start from
    Init {
        /// `-` for standard output
        #[arg(default_value = "job.yaml")]
        file: PathBuf,
    },
    /// Watch the GPUs and the queue, read logs and cancel jobs, on one screen
    Top,
    /// Serve the cluster, its jobs and their results as a web page
    Web(web::Flags),
    /// List the jobs that wait or run
    Jobs(crate::commands::jobs::ListFlags),
    /// Show a job or a point, and why it waits
    Show(crate::commands::jobs::ShowFlags),
    #[command(flatten)]
    Nodes(NodesCommand),
    /// Print a job's output
    Logs(logs::Flags),
    /// Print a job's GPU readings and metrics
    Metrics(metrics::Flags),
    /// Wait until a job or a point ends, and exit with its status
    Wait { id: Id },
    /// Stop jobs or points, or all jobs that match a filter
    Cancel(control::CancelFlags),
    /// Run again the points that didn't succeed, under the same id
    Retry { id: Id },
    /// Start no more points of these jobs. Those that run go on
    Hold {
        #[arg(value_parser = Id::parse_job, required = true, value_name = "ID")]
        ids: Vec<Id>,
    },
    /// Let held jobs go on
    Release {
        #[arg(value_parser = Id::parse_job, required = true, value_name = "ID")]
        ids: Vec<Id>,
    },
    /// Change a job's priority, timeout or max_parallel
    Update(control::UpdateFlags),
    /// Wait for GPUs, and open a terminal there. They are freed when it ends
    Shell(Box<submit::ShellFlags>),
    /// Run a command beside your running job
    Exec(attach::ExecFlags),
    /// Bring a job's port to localhost
    PortForward(attach::PortFlags),
    /// Print the lines with which ssh and VS Code get into your running job
    SshConfig { id: Id },
    #[command(hide = true)]
    SshProxy(ssh::ProxyFlags),
    /// Show each user's GPU-hours and energy
    Usage(events::Flags),
    /// List who did what
    Events(events::Flags),
    /// Show or set the time limits for users' jobs
    Policy(policy::Flags),
    /// Add, list and remove the destinations of notifications
    #[command(subcommand)]
    Notify(notify::Command),
    /// Save a cluster's address and your token for later commands
    Login(login::Flags),
    /// Forget what `ctl login` saved
    Logout,
    /// Add, list and remove users
    #[command(subcommand)]
    Users(users::Command),
    /// Delete ended jobs, with all that the cluster and its nodes have of them
    Rm {
        #[arg(value_parser = Id::parse_job, required = true, value_name = "ID")]
        ids: Vec<Id>,
    },
    /// Copy a job's output directories here
    Pull(pull::Flags),
    /// Print a table of parameters and metrics
    Results(results::Flags),
    /// Write a page of plots, as one HTML file
    Report(report::Flags),
    /// Draw one figure, as SVG, PNG or PDF
    Plot(plot::Flags),
    /// Compare the results of two jobs or files, or the values of one parameter
    Compare(compare::Flags),
    /// Start nothing more on a node or a GPU. What runs there goes on
    Drain {
        #[command(flatten)]
        place: nodes::Place,
        /// Why, for `ctl nodes` to show
        #[arg(long, value_name = "TEXT", default_value = "", hide_default_value = true)]
        reason: String,
    },
    /// Put a node or a GPU back into service. For a GPU, this also clears its errors so far
    Undrain(nodes::Place),
    /// Check this machine and the cluster, and say how to fix what is wrong
    Doctor(Box<crate::commands::doctor::Flags>),
    /// Write all jobs, results, logs and outputs, and the keys, to one file
    Backup(Box<backup::BackupFlags>),
    /// Fill a new controller's store from a backup
    Restore(Box<backup::RestoreFlags>),
    /// Start this machine's own cluster in the background, until `ctl down`
    Up(crate::node_flags::NodeFlags),
    /// Stop this machine's own cluster. Running jobs go on, unless --cancel is given
    Down {
        /// Cancel its jobs first, and wait for them to end
        #[arg(long)]
        cancel: bool,
    },
    /// Print the script that completes commands and flags in a shell
    Completions { shell: clap_complete::Shell },
    /// Write the man pages
    Man {
        #[arg(value_name = "DIR")]
        directory: PathBuf,
    },
    /// Print the JSON Schema of job files, for an editor
    Schema,
    #[command(subcommand, hide = true)]
    Hook(crate::commands::hooks::Command),
}

// It isn't deferred, since its own subcommands must be there to be given their examples.
#[derive(Subcommand)]
pub enum NodesCommand {
    /// List the nodes and their GPUs
    Nodes {
        /// Print JSON
        #[arg(long)]
        json: bool,
        #[command(subcommand)]
        command: Option<nodes::Command>,
    },
}
