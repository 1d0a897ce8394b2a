//! The flags of `ctl submit`, and how they are laid over the job file.

use crate::output::failure::misuse;
use berth_client::Id;
use berth_spec::{Diagnostic, Draft};
use clap::Args;
use std::path::PathBuf;

#[derive(Args)]
pub struct Flags {
    /// The job file; `-` for standard input
    #[arg(short, long, value_name = "FILE")]
    pub file: Option<PathBuf>,
    /// Show progress, then print the results table
    #[arg(long, conflicts_with = "follow")]
    pub wait: bool,
    /// Print the job's output as it comes
    #[arg(long)]
    pub follow: bool,
    /// List the points, and submit nothing
    #[arg(long)]
    pub dry_run: bool,
    /// With --dry-run or --wait, print JSON
    #[arg(long)]
    pub json: bool,
    /// Take over the results of this job's identical, successful points
    #[arg(long, value_name = "ID", value_parser = Id::parse_job)]
    pub reuse: Option<Id>,
    /// Queue the job even if no known node could run it
    #[arg(long)]
    pub allow_unplaceable: bool,
    /// Start this machine's own cluster with simulated GPUs
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(0..=64))]
    pub simulate_gpus: Option<u32>,
    /// A Slurm script, which is copied now, and its arguments. Those that start with `-` go after `--`
    #[arg(value_name = "SCRIPT")]
    pub script: Vec<String>,
    #[command(flatten)]
    pub fields: Fields,
}

#[derive(Args)]
pub struct ShellFlags {
    /// A job file to take the GPUs, image and variables from
    #[arg(short, long, value_name = "FILE")]
    file: Option<PathBuf>,
    /// Start this machine's own cluster with simulated GPUs
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(0..=64))]
    simulate_gpus: Option<u32>,
    /// Only caught, to say where it belongs.
    #[arg(hide = true)]
    stray: Vec<String>,
    #[command(flatten)]
    fields: Fields,
}

impl TryFrom<ShellFlags> for Flags {
    type Error = anyhow::Error;

    fn try_from(ShellFlags { file, simulate_gpus, stray, mut fields }: ShellFlags) -> anyhow::Result<Flags> {
        if let Some(word) = stray.first() {
            return Err(misuse(format!(
                "`ctl shell` makes a new job, and a command goes after `--`. For a shell in a running job: ctl exec {word} bash"
            )));
        }
        if !fields.has_command() {
            fields.run = Some(
                r#"for shell in "$SHELL" bash sh; do ! command -v "$shell" >/dev/null || exec "$shell"; done"#
                    .to_owned(),
            );
            fields.name.get_or_insert_with(|| "shell".to_owned());
        }
        let (wait, follow, dry_run, json, reuse, allow_unplaceable) = Default::default();
        Ok(Flags { file, wait, follow, dry_run, json, reuse, allow_unplaceable, simulate_gpus, script: stray, fields })
    }
}

// Values stay text here, so that a flag and a field are checked by the same code.
#[derive(Args)]
#[command(next_help_heading = "Job fields, which override the file")]
pub struct Fields {
    /// A label in listings
    #[arg(long)]
    name: Option<String>,
    /// The command, for bash. Put it in single quotes
    #[arg(long, value_name = "SCRIPT", conflicts_with = "command")]
    pub run: Option<String>,
    /// A field of `load`, which stands in place of the command: 'rate=$rate'
    #[arg(long, value_name = "FIELD=VALUE")]
    load: Vec<String>,
    /// Whole GPUs, on each of its nodes [default: 1]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    gpus: Option<String>,
    /// Run on this many nodes at once [default: 1]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    nodes: Option<String>,
    /// Let the job file's `servers` lie on several nodes
    #[arg(long, value_name = "BOOL", num_args = 0..=1, default_missing_value = "true")]
    spread: Option<String>,
    /// This much of one GPU's memory, beside other such jobs
    #[arg(long, value_name = "SIZE")]
    gpu_share: Option<String>,
    /// Part of the GPU model's name
    #[arg(long, value_name = "TEXT")]
    gpu_model: Option<String>,
    /// The least memory of each GPU
    #[arg(long, value_name = "SIZE")]
    gpu_memory: Option<String>,
    /// The indexes to choose from
    #[arg(long, value_name = "0,1,…")]
    gpu_ids: Option<String>,
    /// A label that the node must have
    #[arg(long, visible_alias = "labels", value_name = "KEY=VALUE", value_delimiter = ',')]
    label: Vec<String>,
    /// Run on this node only
    #[arg(long, value_name = "NAME")]
    node: Option<String>,
    /// `fast` insists on NVLink, NVSwitch or xGMI between every pair
    #[arg(long, value_name = "any|fast")]
    interconnect: Option<String>,
    /// CPUs to reserve, and its limit
    #[arg(long, value_name = "N")]
    cpus: Option<String>,
    /// Memory to reserve, and its limit
    #[arg(long, value_name = "SIZE")]
    memory: Option<String>,
    /// Free ports, as $BERTH_PORT, $BERTH_PORT_2… [default: 1]
    #[arg(long, value_name = "N")]
    ports: Option<String>,
    /// No other job on the node meanwhile
    #[arg(long, value_name = "BOOL", num_args = 0..=1, default_missing_value = "true")]
    exclusive: Option<String>,
    /// Where it runs [default: the current directory]
    #[arg(long, value_name = "DIR")]
    workdir: Option<String>,
    /// Ship a snapshot of the working directory to the node
    #[arg(long, value_name = "BOOL", num_args = 0..=1, default_missing_value = "true")]
    sync: Option<String>,
    /// Run in a container of this image
    #[arg(long, value_name = "NAME")]
    image: Option<String>,
    /// A path of the node for the container
    #[arg(long, visible_alias = "mounts", value_name = "HOST:CONTAINER[:ro]")]
    mount: Vec<String>,
    /// An extra variable
    #[arg(long, value_name = "NAME=VALUE")]
    env: Vec<String>,
    /// Pass on this shell's variables, umask and limits [default: true]
    #[arg(long, value_name = "BOOL", num_args = 0..=1, default_missing_value = "true")]
    inherit_env: Option<String>,
    /// A variable of this shell that is masked in logs
    #[arg(long, visible_alias = "secrets", value_name = "NAME")]
    secret: Vec<String>,
    /// Stop it after this long: 90s, 2h, 1h30m
    #[arg(long, value_name = "DURATION")]
    timeout: Option<String>,
    /// What all its processes get when it is stopped [default: SIGTERM]
    #[arg(long, value_name = "SIGNAL")]
    stop_signal: Option<String>,
    /// How long after that they get SIGKILL [default: 10s]
    #[arg(long, value_name = "DURATION")]
    stop_grace: Option<String>,
    /// Further attempts after a failure
    #[arg(long, value_name = "N")]
    retries: Option<String>,
    /// How long its node may be out of contact before it is stopped and run elsewhere [default: never]
    #[arg(long, value_name = "DURATION")]
    requeue_after: Option<String>,
    /// A job that must succeed first
    #[arg(long, value_name = "ID")]
    after: Vec<String>,
    /// A job that must end first
    #[arg(long, value_name = "ID")]
    after_any: Vec<String>,
    /// Higher goes first
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    priority: Option<String>,
    /// It may be stopped for a job of higher priority, and is then queued again
    #[arg(long, value_name = "BOOL", num_args = 0..=1, default_missing_value = "true")]
    preemptible: Option<String>,
    /// Send a message to this destination when it ends
    #[arg(long, value_name = "NAME")]
    notify: Option<String>,
    /// Add an axis, or replace it: rate=1,2,4 or 'rate={from: 1, to: 9}'
    #[arg(long, value_name = "NAME=VALUES")]
    sweep: Vec<String>,
    /// A parameter that is computed from others
    #[arg(long, value_name = "NAME=EXPR")]
    derive: Vec<String>,
    /// Keep the points for which this holds
    #[arg(long = "where", value_name = "EXPR")]
    filter: Option<String>,
    /// A field of `search`: axis=rate, 'within=p99_ttft_ms <= 500', best=min:j_per_token or budget=40
    #[arg(long, value_name = "FIELD=VALUE")]
    search: Vec<String>,
    /// Run the whole sweep N times
    #[arg(long, value_name = "N")]
    repeat: Option<String>,
    /// Points at once. With 1, they run strictly in order
    #[arg(long, value_name = "N")]
    max_parallel: Option<String>,
    /// `stop` skips the points that haven't started
    #[arg(long, value_name = "continue|stop")]
    on_failure: Option<String>,
    /// Let the points run on different GPU models
    #[arg(long, value_name = "BOOL", num_args = 0..=1, default_missing_value = "true")]
    mix_gpu_models: Option<String>,
    /// Keep all points on the same node and GPUs
    #[arg(long, value_name = "BOOL", num_args = 0..=1, default_missing_value = "true")]
    pin: Option<String>,
    /// Watts for each GPU while it runs
    #[arg(long, value_name = "WATTS")]
    power_limit: Option<String>,
    /// A locked clock while it runs
    #[arg(long, value_name = "MHZ")]
    gpu_clock: Option<String>,
    /// Measure energy, power and peaks only from or to a line of the output
    #[arg(long, value_name = "from=REGEX|to=REGEX")]
    measure: Vec<String>,
    /// A metric: the regex's group at its last match, or 'NAME={file: GLOB, key: PATH}'
    #[arg(long, value_name = "NAME=REGEX")]
    metric: Vec<String>,
    /// What must hold, or the point has failed
    #[arg(long, value_name = "EXPR")]
    check: Option<String>,
    /// The command, run with no shell. {name} stands for a parameter
    #[arg(last = true, value_name = "CMD ARG")]
    pub command: Vec<String>,
}

impl Fields {
    pub fn has_command(&self) -> bool {
        self.run.is_some() || !self.command.is_empty()
    }

    pub fn lay_over(&self, draft: &mut Draft) -> Result<(), Diagnostic> {
        let single = [
            ("name", &self.name),
            ("run", &self.run),
            ("gpus", &self.gpus),
            ("nodes", &self.nodes),
            ("spread", &self.spread),
            ("gpu_share", &self.gpu_share),
            ("gpu_model", &self.gpu_model),
            ("gpu_memory", &self.gpu_memory),
            ("gpu_ids", &self.gpu_ids),
            ("node", &self.node),
            ("interconnect", &self.interconnect),
            ("cpus", &self.cpus),
            ("memory", &self.memory),
            ("ports", &self.ports),
            ("exclusive", &self.exclusive),
            ("workdir", &self.workdir),
            ("inherit_env", &self.inherit_env),
            ("timeout", &self.timeout),
            ("stop_signal", &self.stop_signal),
            ("stop_grace", &self.stop_grace),
            ("retries", &self.retries),
            ("requeue_after", &self.requeue_after),
            ("sync", &self.sync),
            ("image", &self.image),
            ("preemptible", &self.preemptible),
            ("notify", &self.notify),
            ("priority", &self.priority),
            ("where", &self.filter),
            ("repeat", &self.repeat),
            ("max_parallel", &self.max_parallel),
            ("on_failure", &self.on_failure),
            ("mix_gpu_models", &self.mix_gpu_models),
            ("pin", &self.pin),
            ("power_limit", &self.power_limit),
            ("gpu_clock", &self.gpu_clock),
            ("check", &self.check),
        ];
        for (field, value) in single {
            for value in value.iter() {
                draft.set(field, value);
            }
        }
        let lists = [
            ("after", "after", &self.after),
            ("after_any", "after-any", &self.after_any),
            ("secrets", "secret", &self.secret),
            ("mounts", "mount", &self.mount),
            ("run", "", &self.command),
        ];
        for (field, flag, values) in lists.into_iter().filter(|(.., values)| !values.is_empty()) {
            draft.set_list(field, flag, values);
        }
        let mappings = [
            ("labels", "label", &self.label),
            ("env", "env", &self.env),
            ("derive", "derive", &self.derive),
            ("metrics", "metric", &self.metric),
            ("measure", "measure", &self.measure),
            ("load", "load", &self.load),
            ("search", "search", &self.search),
        ];
        for (field, flag, entries) in mappings {
            entries.iter().try_for_each(|entry| draft.set_entry(field, flag, entry))?;
        }
        self.sweep.iter().try_for_each(|axis| draft.set_axis(axis))
    }
}
