//! Gives a Slurm script what it would find under Slurm: its variables, its output files, `srun` and `scontrol`.

use berth_model::JobRecord;
use berth_proto::v1;
use berth_spec::{ARRAY_TASK, MAX_POINTS, Point, READY_FOR_STEPS, STEPS_COMMAND, Slurm, Template};

const WRAPPER: &str = include_str!("script.sh");
const SRUN: &str = include_str!("srun.sh");
const SCONTROL: &str = include_str!("scontrol.sh");
/// What Slurm has for `%a` outside an array.
const NO_TASK: &str = "4294967294";
const WIDEST_NUMBER: usize = 10;
/// How long a further node may take to listen for steps.
pub const STEPS_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(600);

pub struct Run<'a> {
    pub job: &'a JobRecord,
    pub number: u32,
    pub point: &'a Point,
    pub node: &'a str,
}

impl Run<'_> {
    /// Scripts name their files after it, so each point of a sweep has its own, as each task of an array does.
    fn id(&self) -> u64 {
        if self.job.is_sweep { self.job.id.0 * u64::from(MAX_POINTS) + u64::from(self.number) } else { self.job.id.0 }
    }

    pub fn variables(&self) -> Vec<(&'static str, String)> {
        let request = &self.point.request;
        let mut variables = vec![
            ("SLURM_JOB_ID", self.id().to_string()),
            ("SLURM_JOBID", self.id().to_string()),
            ("SLURM_JOB_NAME", self.job.name.clone()),
            ("SLURM_CPUS_PER_TASK", request.millicpus.div_ceil(1000).max(1).to_string()),
            ("SLURM_GPUS_ON_NODE", request.gpus.to_string()),
            ("SLURM_JOB_NUM_NODES", request.nodes.to_string()),
            ("SLURM_NNODES", request.nodes.to_string()),
            ("SLURMD_NODENAME", self.node.to_owned()),
        ];
        // Lightning takes a count of tasks for a sign that it needn't start a process for each GPU.
        if request.nodes > 1 {
            variables.extend([("SLURM_NTASKS", request.nodes.to_string()), ("SLURM_NTASKS_PER_NODE", "1".to_owned())]);
            variables
                .extend(["SLURM_GPUS_PER_NODE", "SLURM_GPUS_PER_TASK"].map(|name| (name, request.gpus.to_string())));
        }
        if self.point.params.get(ARRAY_TASK).is_some() {
            variables.push(("SLURM_ARRAY_JOB_ID", self.job.id.to_string()));
        }
        variables
    }

    /// Fills in a pattern such as `logs/%x-%A_%3a.out`.
    fn file_name(&self, pattern: &str) -> String {
        if pattern.contains('\\') {
            return pattern.replace('\\', "");
        }
        let task = self.point.params.get(ARRAY_TASK);
        let mut name = String::new();
        let mut rest = pattern;
        while let Some((before, after)) = rest.split_once('%') {
            name.push_str(before);
            let mut letters = after.trim_start_matches(|c: char| c.is_ascii_digit()).chars();
            let width = after[..after.len() - letters.as_str().len()].parse().unwrap_or(0).min(WIDEST_NUMBER);
            let padded = |number: &dyn std::fmt::Display| format!("{:0>width$}", number.to_string());
            name.push_str(&match letters.next() {
                Some('A') if task.is_some() => padded(&self.job.id),
                Some('j' | 'J' | 'A') => padded(&self.id()),
                Some('a') => padded(&task.unwrap_or(NO_TASK)),
                Some('n' | 't') => padded(&0),
                Some('s') => "batch".to_owned(),
                Some('x') => self.job.name.clone(),
                Some('u') => self.job.submitter.clone(),
                Some('N') => self.node.to_owned(),
                Some('%') | None => "%".to_owned(),
                Some(other) => format!("%{other}"),
            });
            rest = letters.as_str();
        }
        name + rest
    }

    /// `directory` is the submitter's, or `None` if the job runs in a copy of it.
    /// The script runs on the first member alone, and the others wait for its steps.
    pub fn wrap(&self, slurm: &Slurm, directory: Option<&str>, position: usize, work: &mut v1::Work) {
        let Some(run) = &mut work.run else { return };
        let file = |pattern: &Option<String>| pattern.as_deref().map(|it| self.file_name(it)).unwrap_or_default();
        let mut words = Vec::from(["bash", "--norc", "-c", WRAPPER, "berth", SRUN, SCONTROL].map(str::to_owned));
        words.push(slurm.script.clone().unwrap_or_default());
        words.extend([file(&slurm.output), file(&slurm.error), slurm.append.to_string()]);
        if run.shell {
            words.extend(["bash", "--norc", "-eo", "pipefail", "-c", "--"].map(str::to_owned));
        }
        words.append(&mut run.words);
        let steps = |role: &str, rest: Vec<String>| v1::Command {
            words: [STEPS_COMMAND, role].map(str::to_owned).into_iter().chain(rest).collect(),
            is_steps: true,
            ..Default::default()
        };
        if position > 0 {
            let ready = Some(v1::server::Ready::ReadyRegex(READY_FOR_STEPS.to_owned()));
            work.server = Some(v1::Server { run: Some(steps("serve", Vec::new())), ready, ..Default::default() });
            work.run = None;
            work.ports = work.ports.max(1);
        } else if self.point.request.nodes > 1 {
            *run = steps("script", words);
        } else {
            *run = v1::Command { words, ..Default::default() };
        }

        let literal = |text: &str| Template::literal(text).to_string();
        let submit_dir = ("SLURM_SUBMIT_DIR", directory.map_or("$PWD".to_owned(), literal));
        let variables = self.variables().into_iter().map(|(name, value)| (name, literal(&value))).chain([submit_dir]);
        work.env.splice(..0, variables.map(|(name, value)| v1::Pair { name: name.to_owned(), value }));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn file_names_are_filled_in_as_sbatch_does() {
        let plan =
            berth_spec::Plan::from_json(r#"{"run": "true", "sweep": {"SLURM_ARRAY_TASK_ID": ["4", "7"]}}"#).unwrap();
        let job = JobRecord {
            id: berth_model::JobId(12),
            name: "train".into(),
            submitter: "ana".into(),
            is_sweep: true,
            ..Default::default()
        };
        let run = Run { job: &job, number: 2, point: &plan.point(2).unwrap(), node: "gpu1" };
        assert_eq!(run.file_name("logs/%x-%A_%3a.out"), "logs/train-12_007.out");
        assert_eq!(run.file_name("%u.%N.%j"), "ana.gpu1.12000002");
        assert_eq!(run.file_name("100%% %é 5%"), "100% %é 5%");
        assert_eq!(run.file_name(r"\%j"), "%j");
    }
}
