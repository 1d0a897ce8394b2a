//! What each of `sbatch`'s options means for a Berth job.

use super::directives::Directive;
use crate::syntax::diagnostic::{Diagnostic, Result, Span};
use crate::syntax::node::{Entry, Kind, YamlNode};
use crate::syntax::units;
use indexmap::{IndexMap, IndexSet};

/// These only name things of a site, or ask for what Berth does anyway.
const PASSED_OVER: [&str; 14] = [
    "account",
    "clusters",
    "comment",
    "mail-type",
    "mail-user",
    "no-requeue",
    "parsable",
    "partition",
    "qos",
    "quiet",
    "reservation",
    "time-min",
    "wait-all-nodes",
    "wckey",
];

type Values = IndexMap<&'static str, (Span, String)>;

#[derive(Default)]
pub struct Options {
    pub fields: Values,
    /// The fields of `slurm`.
    pub logs: Values,
    pub array: Option<Array>,
    given: IndexMap<&'static str, String>,
    passed_over: IndexSet<String>,
    first_passed_over: Option<Span>,
}

pub struct Array {
    pub span: Span,
    /// The first and the last index of each part, and its step.
    parts: Vec<[u32; 3]>,
}

impl Directive {
    fn flag(&self) -> String {
        format!("{}{}", if self.option.chars().count() == 1 { "-" } else { "--" }, self.option)
    }

    fn wrong(&self, wanted: &str) -> Diagnostic {
        Diagnostic::new(self.span, format!("`{}` can't be `{}`", self.flag(), self.value)).hint(format!("use {wanted}"))
    }

    fn refused(&self, way: &str) -> Diagnostic {
        Diagnostic::new(self.span, format!("Berth can't do what `{}` asks for here", self.flag()))
            .hint(format!("remove it{way}"))
    }

    fn count(&self) -> Result<u64> {
        self.value.parse::<u32>().map(u64::from).map_err(|_| self.wrong("a whole number"))
    }

    /// A bare number is in MiB.
    fn mebibytes(&self) -> Result<u64> {
        let has_unit = self.value.ends_with(char::is_alphabetic);
        let size = if has_unit { self.value.clone() } else { format!("{}M", self.value) };
        units::mebibytes(&size).map_err(|_| self.wrong("a size such as `4000` or `40G`"))
    }

    /// Zero is no limit.
    fn seconds(&self) -> Result<u64> {
        if ["unlimited", "infinite", "-1"].contains(&self.value.to_lowercase().as_str()) {
            return Ok(0);
        }
        let wrong = || self.wrong("minutes, `MM:SS`, `HH:MM:SS` or `DAYS-HH:MM:SS`");
        let number = |text: &str| text.parse::<u32>().map(u64::from).map_err(|_| wrong());
        let (days, clock) = self.value.split_once('-').map_or((None, &*self.value), |(days, rest)| (Some(days), rest));
        let clock = clock.split(':').map(number).collect::<Result<Vec<_>>>()?;
        let units: &[u64] = match (days, clock.len()) {
            (Some(_), 1..=3) | (None, 3) => &[3600, 60, 1],
            (None, 1 | 2) => &[60, 1],
            _ => return Err(wrong()),
        };
        Ok(days.map_or(Ok(0), number)? * 86_400
            + clock.iter().zip(units).map(|(count, unit)| count * unit).sum::<u64>())
    }
}

impl Options {
    /// `gpus`, `cpus` and `nodes` are what flags or the job file have set.
    pub fn read(directives: &[Directive], [gpus, cpus, nodes]: [Option<String>; 3]) -> Result<Options> {
        let given = [("gpus", gpus), ("cpus", cpus), ("nodes", nodes)]
            .into_iter()
            .filter_map(|(field, value)| Some((field, value?)));
        let mut options = Options { given: given.collect(), ..Options::default() };
        // What depends on a count of nodes, GPUs or CPUs goes later, since those may be counted in any line.
        let turn = |directive: &&Directive| match directive.option.as_str() {
            "nodes" => 0,
            "cpus-per-gpu" => 2,
            "mem-per-cpu" | "mem-per-gpu" => 3,
            _ => 1,
        };
        let mut in_turn: Vec<&Directive> = directives.iter().collect();
        in_turn.sort_by_key(turn);
        for directive in in_turn {
            options.take(directive)?;
        }
        Ok(options)
    }

    pub fn note(&self) -> Option<Diagnostic> {
        let message =
            format!("passed over, as having no meaning here: {}", berth_model::text::joined(&self.passed_over, ", "));
        Some(Diagnostic::new(self.first_passed_over?, message))
    }

    fn set(&mut self, field: &'static str, directive: &Directive, value: impl ToString) {
        self.fields.insert(field, (directive.span, value.to_string()));
    }

    /// How many there are of what `directive` gives an amount for each of.
    fn count_of(&self, field: &str, directive: &Directive) -> Result<u64> {
        let count = self.given.get(field).or(self.fields.get(field).map(|(_, value)| value));
        let varies = || {
            directive.refused(&format!(
                ", since `{field}` isn't one whole number, and give `--gpus`, `--cpus` and `--memory`"
            ))
        };
        count.map_or(Ok(1), |count| count.parse::<u32>().map(u64::from).map_err(|_| varies()))
    }

    fn take(&mut self, directive: &Directive) -> Result<()> {
        let value = directive.value.as_str();
        let memory = |count: u64| Ok::<_, Diagnostic>(format!("{}MiB", directive.mebibytes()?.saturating_mul(count)));
        match directive.option.as_str() {
            "job-name" | "chdir" | "output" | "error" if value.is_empty() => return Err(directive.wrong("a name")),
            "job-name" => self.set("name", directive, value),
            "chdir" => self.set("workdir", directive, value),
            "gres" => self.take_gres(directive)?,
            "gpus" => self.take_all_gpus(directive)?,
            "gpus-per-node" | "gpus-per-task" => self.take_gpus(directive, value)?,
            "nodes" => self.take_nodes(directive)?,
            "ntasks" if value == "1" || directive.count()? == self.count_of("nodes", directive)? => {}
            "cpus-per-task" => self.set("cpus", directive, directive.count()?),
            "cpus-per-gpu" => self.set("cpus", directive, directive.count()? * self.count_of("gpus", directive)?),
            "mem" => self.set("memory", directive, memory(1)?),
            "mem-per-cpu" => self.set("memory", directive, memory(self.count_of("cpus", directive)?)?),
            "mem-per-gpu" => self.set("memory", directive, memory(self.count_of("gpus", directive)?)?),
            "time" => match directive.seconds()? {
                0 => self.set("timeout", directive, "none"),
                seconds => self.set("timeout", directive, format!("{seconds}s")),
            },
            "exclusive" => self.set("exclusive", directive, true),
            "array" => self.take_array(directive)?,
            "dependency" => self.take_dependencies(directive)?,
            "output" => _ = self.logs.insert("output", (directive.span, value.to_owned())),
            "error" => _ = self.logs.insert("error", (directive.span, value.to_owned())),
            "open-mode" if matches!(value, "append" | "truncate") => {
                self.logs.insert("append", (directive.span, (value == "append").to_string()));
            }
            "begin" if value == "now" => {}
            "ntasks-per-node" | "tasks-per-node" if value == "1" => {}
            "export" if value.eq_ignore_ascii_case("all") => {}
            option if PASSED_OVER.contains(&option) => {
                self.passed_over.insert(directive.flag());
                self.first_passed_over.get_or_insert(directive.span);
            }
            option => return Err(directive.refused(the_berth_way(option))),
        }
        Ok(())
    }

    /// Of a range such as `2-4`, it takes the least.
    fn take_nodes(&mut self, directive: &Directive) -> Result<()> {
        let least = directive.value.split('-').next().unwrap_or_default().parse::<u32>();
        match least.map_err(|_| directive.wrong("a whole number"))? {
            1 => _ = self.fields.shift_remove("nodes"),
            count => self.set("nodes", directive, count),
        }
        Ok(())
    }

    /// `--gpus` counts those of all the nodes together.
    fn take_all_gpus(&mut self, directive: &Directive) -> Result<()> {
        self.take_gpus(directive, &directive.value)?;
        let nodes = self.count_of("nodes", directive)?.max(1);
        let total: u64 = self.fields["gpus"].1.parse().unwrap_or_default();
        if !total.is_multiple_of(nodes) {
            return Err(directive.wrong(&format!("a multiple of the {nodes} nodes, or `--gpus-per-node`")));
        }
        self.set("gpus", directive, total / nodes);
        Ok(())
    }

    fn take_gres(&mut self, directive: &Directive) -> Result<()> {
        match directive.value.trim_start_matches("gres/").split_once(':') {
            _ if directive.value == "gpu" => self.take_gpus(directive, "1"),
            _ if directive.value.eq_ignore_ascii_case("none") => self.take_gpus(directive, "0"),
            Some(("gpu", wanted)) if !wanted.contains(',') => self.take_gpus(directive, wanted),
            _ => Err(directive.refused(", or ask only for GPUs of one model: `--gres=gpu:a100:2`")),
        }
    }

    /// `2`, `a100` or `a100:2`.
    fn take_gpus(&mut self, directive: &Directive, wanted: &str) -> Result<()> {
        let (model, count) = match wanted.split_once(':') {
            Some((model, count)) => (Some(model), count),
            None if wanted.contains(char::is_alphabetic) => (Some(wanted), "1"),
            None => (None, wanted),
        };
        self.set("gpus", directive, count.parse::<u32>().map_err(|_| directive.wrong("a count, after any model"))?);
        if let Some(model) = model {
            self.set("gpu_model", directive, model);
        }
        Ok(())
    }

    fn take_array(&mut self, directive: &Directive) -> Result<()> {
        let wrong = || directive.wrong("indexes such as `0-15`, `1,3,5`, `0-15:4` or `0-15%4`");
        let number = |text: &str| text.parse::<u32>().map_err(|_| wrong());
        let (list, at_once) = directive.value.split_once('%').unwrap_or((&directive.value, "0"));
        if let most @ 1.. = number(at_once)? {
            self.set("max_parallel", directive, most);
        }
        let mut parts = Vec::new();
        for part in list.split(',') {
            let (range, step) = part.split_once(':').unwrap_or((part, "1"));
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            let [first, last, step] = [number(first)?, number(last)?, number(step)?];
            if first > last || step == 0 {
                return Err(wrong());
            }
            parts.push([first, last - (last - first) % step, step]);
        }
        self.array = Some(Array { span: directive.span, parts });
        Ok(())
    }

    fn take_dependencies(&mut self, directive: &Directive) -> Result<()> {
        for condition in directive.value.split(',') {
            let (field, jobs) = match condition.split_once(':').unwrap_or(("afterany", condition)) {
                ("afterok", jobs) => ("after", jobs),
                ("afterany", jobs) => ("after_any", jobs),
                _ => ("", ""),
            };
            if jobs.split(':').any(|job| job.parse::<u64>().is_err()) {
                return Err(directive.refused(", or write `afterok:ID` or `afterany:ID` with the id of a Berth job"));
            }
            let earlier = self.fields.get(field).map(|(_, jobs)| format!("{jobs},")).unwrap_or_default();
            self.set(field, directive, earlier + &jobs.replace(':', ","));
        }
        Ok(())
    }
}

/// Completes "remove it".
fn the_berth_way(option: &str) -> &'static str {
    match option {
        "ntasks" | "ntasks-per-node" | "tasks-per-node" | "ntasks-per-gpu" | "ntasks-per-core"
        | "ntasks-per-socket" => {
            ": a job has one task on each node. Start the ranks with `torchrun --nproc-per-node $BERTH_GPU_COUNT`, or use `--array`"
        }
        "constraint" | "prefer" => ", and submit with `--gpu-model` or `--label`",
        "nodelist" | "exclude" | "x" => ", and submit with `--node` or `--label`",
        "export" => ", and submit with `--inherit-env false` or `--env NAME=VALUE`",
        "signal" => ", and submit with `--stop-signal` and `--stop-grace`",
        "requeue" => ", and submit with `--preemptible`, `--requeue-after` or `--retries`",
        "nice" | "priority" => ", and submit with `--priority`",
        "hold" | "H" | "begin" | "b" => ", and use `ctl hold` and `ctl release`, or `--after`",
        "wait" | "W" => ", and submit with `--wait`",
        "container" | "container-image" | "container-mounts" => ", and submit with `--image` and `--mount`",
        _ => "; `ctl submit --help` lists what a job can ask for",
    }
}

impl Array {
    pub fn values(&self) -> YamlNode {
        let span = self.span;
        let range = |part: &[u32; 3]| {
            let entry = |(key, number): (&str, &u32)| Entry {
                key: key.to_owned(),
                key_span: span,
                value: YamlNode::text_at(span, number.to_string()),
            };
            YamlNode { span, kind: Kind::Map(["from", "to", "step"].into_iter().zip(part).map(entry).collect()) }
        };
        YamlNode { span, kind: Kind::List(self.parts.iter().map(range).collect()) }
    }

    pub fn variables(&self) -> [(&'static str, u64); 4] {
        let parts = || self.parts.iter().map(|part| part.map(u64::from));
        let step = if let [[.., step]] = self.parts[..] { step.into() } else { 1 };
        [
            ("SLURM_ARRAY_TASK_COUNT", parts().map(|[first, last, step]| (last - first) / step + 1).sum()),
            ("SLURM_ARRAY_TASK_MIN", parts().map(|[first, ..]| first).min().unwrap_or_default()),
            ("SLURM_ARRAY_TASK_MAX", parts().map(|[_, last, _]| last).max().unwrap_or_default()),
            ("SLURM_ARRAY_TASK_STEP", step),
        ]
    }
}
