//! Every field of a job file. The parser, the JSON Schema and `ctl init` all go by these tables.

/// What a field's value looks like. Any single value may also be text with `$name` in it.
#[derive(Clone, Copy)]
pub(crate) enum Form {
    Value,
    Choice(&'static [&'static str]),
    /// One value, or a list of them.
    Values,
    /// Names, each with a value.
    Mapping,
    Fields(&'static [FieldDef]),
    /// One value, or these fields.
    ValueOr(&'static [FieldDef]),
    /// One value, or a mapping of anything.
    Free,
    /// Names, each with these fields.
    Named(&'static [&'static [FieldDef]]),
    Sweep,
    Metrics,
}

use Form::*;

#[derive(Clone, Copy)]
pub(crate) struct FieldDef {
    pub name: &'static str,
    pub form: Form,
    pub about: &'static str,
}

const fn word(name: &'static str, form: Form, about: &'static str) -> FieldDef {
    FieldDef { name, form, about }
}

pub(crate) fn names(tables: &[&[FieldDef]]) -> Vec<&'static str> {
    tables.iter().copied().flatten().map(|word| word.name).collect()
}

const SWITCH: Form = Choice(&["true", "false"]);

/// A top-level key that starts with this is only a place for YAML anchors.
pub(crate) const ANCHORS_PREFIX: &str = "x-";

pub(crate) const TOP_LEVEL: [&[FieldDef]; 4] = [JOB, REQUEST, RUN, OWN_SYNTAX];

/// One value for the whole job.
pub(crate) const JOB: &[FieldDef] = &[
    word("name", Value, "A label in listings, which also works in place of the id"),
    word("inherit_env", SWITCH, "Pass on the submitter's variables, umask and limits"),
    word("secrets", Values, "Variables of the submitter that are masked in logs"),
    word("after", Values, "Jobs that must succeed first"),
    word("after_any", Values, "Jobs that must end first"),
    word("priority", Value, "Higher goes first"),
    word("repeat", Value, "Run the whole sweep this many times, in rounds"),
    word("max_parallel", Value, "Points at once. With 1, they run strictly in order"),
    word("on_failure", Choice(&["continue", "stop"]), "`stop` skips the points that haven't started"),
    word("mix_gpu_models", SWITCH, "Let the points run on different GPU models"),
    word("pin", SWITCH, "Keep all points on the same node and GPUs"),
    word("requeue_after", Value, "How long its node may be out of contact before it is run elsewhere"),
    word("preemptible", SWITCH, "It may be stopped for a job of higher priority, and is then queued again"),
    word("notify", ValueOr(NOTIFY), "Send a message to this destination when the job ends"),
    word("sync", SWITCH, "Ship a snapshot of the working directory to the node"),
];

/// What a point asks of a node.
pub(crate) const REQUEST: &[FieldDef] = &[
    word("gpus", Value, "Whole GPUs, on each of its nodes"),
    word("nodes", Value, "Run on this many nodes at once"),
    word("spread", SWITCH, "Let the `servers` lie on several nodes"),
    word("gpu_share", Value, "This much of one GPU's memory, beside other such jobs, such as 10GiB"),
    word("gpu_model", Value, "Part of the GPU model's name"),
    word("gpu_memory", Value, "The least memory of each GPU, such as 40GiB"),
    word("labels", Mapping, "Labels that the node must have"),
    word("node", Value, "Run on this node only"),
    word("gpu_ids", Values, "The GPU indexes to choose from"),
    word("interconnect", Choice(&["any", "fast"]), "`fast` insists on NVLink, NVSwitch or xGMI between every pair"),
    word("cpus", Value, "CPUs to reserve, and its limit"),
    word("memory", Value, "Memory to reserve, and its limit, such as 16GiB"),
    word("ports", Value, "Free ports, as $BERTH_PORT, $BERTH_PORT_2 and so on"),
    word("exclusive", SWITCH, "No other job on the node meanwhile"),
    word("power_limit", Value, "Watts for each GPU while it runs"),
    word("gpu_clock", Value, "A locked clock in MHz while it runs"),
];

const TIMEOUT: FieldDef = word("timeout", Value, "Stop it after this long: 90s, 1h30m or 1:30:00");
const STOP_SIGNAL: FieldDef = word("stop_signal", Value, "What all its processes get when it is stopped");
const IMAGE: FieldDef = word("image", Value, "Run in a container of this image");
const COMMAND: FieldDef = word("run", Values, "The command: a script for bash, or a list that is run with no shell");

/// How a point runs once it is placed.
pub(crate) const RUN: &[FieldDef] = &[
    IMAGE,
    word("mounts", Values, "Paths of the node for the container, as HOST:CONTAINER[:ro]"),
    word("workdir", Value, "Where it runs, counted from the submitter's directory"),
    TIMEOUT,
    STOP_SIGNAL,
    word("stop_grace", Value, "How long after the stop signal its processes get SIGKILL"),
    word("retries", Value, "Further attempts after a failure"),
];

const OWN_SYNTAX: &[FieldDef] = &[
    COMMAND,
    word("load", Fields(LOAD), "In place of `run`: send requests to an OpenAI-compatible server, and measure them"),
    word("env", Mapping, "More variables"),
    word("sweep", Sweep, "A point for each combination. Its parameters are variables for the command"),
    word("derive", Mapping, "Parameters that are computed from others"),
    word("where", Value, "Keep the points for which this expression holds"),
    word("cutoff", Fields(CUTOFF), "End a series of points once a condition holds"),
    word("search", Fields(SEARCH), "Run only the points that it takes to find the best, or the last within a bound"),
    word(
        "warmup",
        Fields(WARMUP),
        "A run before the first point on each node or shared server, with no row in the results",
    ),
    word("server", Fields(SERVER), "Started before the command, and stopped after it"),
    word("servers", Named(&[SERVER, NAMED_SERVER]), "Several servers, each under its name. `load` goes to the last"),
    word("measure", Fields(MEASURE), "Measure energy, power and peaks only between two lines of the output"),
    word("slurm", Fields(SLURM), "What `ctl submit` keeps of a Slurm script"),
    word("metrics", Metrics, "Numbers for the results: a regex on the output, {file: …, key: …} or {expr: …}"),
    word("check", Value, "An expression that must hold, or the point has failed"),
];

pub(crate) const SERVER: &[FieldDef] = &[
    COMMAND,
    IMAGE,
    word("ready", Value, "A URL or a path such as /health that answers, or a regex on its log, once it is ready"),
    word("ready_timeout", Value, "How long it may take to be ready"),
    word("reset", Values, "A command that is run between the points that share it"),
    word("per", Values, "Points that agree on these parameters share one server"),
];

/// What each of `servers` has besides.
pub(crate) const NAMED_SERVER: &[FieldDef] = &[
    word("gpus", Value, "Whole GPUs for each copy"),
    word("ports", Value, "Free ports for each copy"),
    word("env", Mapping, "More variables, for this server alone"),
    word("copies", Value, "How many of it run"),
    word("after", Values, "Servers that must be ready before it starts"),
];

pub(crate) const NOTIFY: &[FieldDef] = &[
    word("to", Value, "A destination from `ctl notify list`"),
    word("on", Choice(&["end", "failure"]), "With `failure`, a job that succeeds or is cancelled sends nothing"),
];

pub(crate) const MEASURE: &[FieldDef] = &[
    word("from", Value, "A regex. The window begins at the first line that matches"),
    word("to", Value, "A regex. The window ends at the last line that matches"),
];

pub(crate) const SLURM: &[FieldDef] = &[
    word("script", Value, "The script's text. `run` finds a copy at $BERTH_SCRIPT"),
    word("output", Value, "A file that gets the output too, with Slurm's % patterns"),
    word("error", Value, "The same for standard error, if it goes apart"),
    word("append", SWITCH, "Add to those files, in place of emptying them first"),
];

pub(crate) const CUTOFF: &[FieldDef] = &[
    word("axis", Value, "Points that differ only in this parameter run in order"),
    word("when", Value, "The first point for which this expression holds ends the series"),
];

pub(crate) const SEARCH: &[FieldDef] = &[
    word("axis", Value, "A numeric parameter, more of which makes `within` harder to keep"),
    word("within", Value, "An expression that the answer must keep"),
    word("best", Value, "max:EXPR or min:EXPR. Without it, the answer is each series' last point within"),
    word("budget", Value, "At most this many points, or this much GPU time, such as 8h"),
];

pub(crate) const LOAD: &[FieldDef] = &[
    word("url", Value, "The server's base URL, if it isn't the job's own"),
    word("model", Value, "The model to ask for, if it isn't the server's first"),
    word("api", Choice(&["completions", "chat"]), "Which of the two endpoints to call"),
    word("rate", Value, "Requests a second, or inf"),
    word("burstiness", Value, "1 is Poisson, less is burstier, and inf is even"),
    word("concurrency", Value, "The most requests at once. Alone, it is that many users"),
    word("requests", Value, "Stop sending after this many"),
    word("duration", Value, "Stop sending after this long"),
    word("input_tokens", ValueOr(LENGTHS), "The length of each prompt"),
    word("output_tokens", ValueOr(LENGTHS), "The length of each reply"),
    word("prefix_tokens", ValueOr(LENGTHS), "How much of its start a prompt shares with all others"),
    word("dataset", Value, "ShareGPT's JSON, or JSON Lines of prompts or of a timed trace"),
    word("trace_unit", Choice(&["ms", "s"]), "The unit of a trace's timestamps"),
    word("slo", Fields(SLO), "Bounds for each request, for goodput_per_s"),
    word("seed", Value, "Send the same prompts at the same times again"),
    word("body", Free, "More fields for each request"),
    word("request_timeout", Value, "A request has failed this long after it was sent"),
];

pub(crate) const LENGTHS: &[FieldDef] = &[word("from", Value, "The least"), word("to", Value, "The most")];

pub(crate) const SLO: &[FieldDef] = &[
    word("ttft_ms", Value, "The time to the first token"),
    word("tpot_ms", Value, "The mean time for each further token"),
    word("e2e_ms", Value, "The time to the last token"),
];

pub(crate) const WARMUP: &[FieldDef] =
    &[word("with", Mapping, "Its parameters. The rest come from the first point"), TIMEOUT, STOP_SIGNAL];

pub(crate) const METRIC: &[FieldDef] = &[
    word("file", Value, "A pattern for a JSON or CSV file, in the output directory or else in `workdir`"),
    word("key", Value, "The number's path in that file, such as a.b.0, or its column"),
    word("expr", Value, "An expression over parameters and other metrics"),
];
