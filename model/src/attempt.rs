//! One try at running a point.

use crate::text::{shorten, shorten_lines};
use crate::{AllocationId, AttemptId, Charge, Explanation, LogId, NodeName, Site, State, Target, Warning};

const PATH_BYTES: usize = 4 << 10;
const NAME_BYTES: usize = 512;
/// This is more than a job's declared, built-in and `metrics.json` metrics together.
const METRICS: usize = 600;
const BRIEF_BYTES: usize = 60;

#[derive(Clone, Debug, PartialEq)]
pub struct Attempt {
    pub id: AttemptId,
    /// Attempts that shared a server have the same.
    pub allocation: AllocationId,
    pub members: Members,
    pub state: State,
    pub reason: Option<Explanation>,
    /// It is 128 + the signal for a process that was killed, and 124 after a timeout.
    pub exit_code: Option<i32>,
    pub started_at_ms: u64,
    pub finished_at_ms: Option<u64>,
    pub metrics: Vec<Metric>,
    pub warnings: Vec<Warning>,
    pub telemetry: Option<Box<Telemetry>>,
    /// After `--reuse`, this is the point whose result it is.
    pub reused_from: Option<Target>,
    /// In the warm-up of a shared server, this is the point that the server was started for.
    pub warms_for: Option<u32>,
}

/// An attempt's members in the order of their ranks. There is always a first, whose metrics are the attempt's.
#[derive(Clone, Debug, PartialEq)]
pub struct Members(Vec<Member>);

/// The part of an attempt that is on one node.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Member {
    pub node: NodeName,
    pub grants: Vec<Grant>,
    pub gpu_model: String,
    /// An exclusive job keeps others from all of the node's GPUs, and is charged for this many.
    pub node_gpus: Option<u32>,
    /// Those of which something is known.
    pub tasks: Vec<Task>,
    pub outputs: Outputs,
    /// Whether its readings over time go to the object store.
    pub has_history: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Grant {
    /// The index on its node.
    pub gpu: u32,
    pub share: Share,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Share {
    Whole,
    Part { mib: u64, card_mib: u64 },
}

/// Each task is one command under its own supervisor.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum TaskName {
    #[default]
    Run,
    Server,
    Reset,
    Exec,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Task {
    pub name: TaskName,
    /// A server has its `host:port` here once it is ready.
    pub address: Option<String>,
    /// The length of its log, once it has ended.
    pub log_bytes: Option<u64>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Outputs {
    /// The path on the node.
    pub directory: Option<String>,
    /// Whether the directory goes to the object store.
    pub is_shipped: bool,
    /// What of it is only on the node, and why.
    pub left_out: Vec<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Metric {
    pub name: String,
    pub value: Option<f64>,
}

/// What makes a measurement comparable with another.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Telemetry {
    pub driver: String,
    pub is_simulated: bool,
    pub power_limit_w: Option<f64>,
    pub peak_temperature_c: Option<f64>,
    pub mean_clock_mhz: Option<f64>,
    pub git_commit: Option<String>,
}

impl Members {
    pub fn one(member: Member) -> Members {
        Members(vec![member])
    }

    /// Gives `None` if there is no member.
    pub fn new(members: Vec<Member>) -> Option<Members> {
        (!members.is_empty()).then_some(Members(members))
    }

    pub fn first(&self) -> &Member {
        &self.0[0]
    }

    pub fn iter(&self) -> impl Iterator<Item = &Member> {
        self.0.iter()
    }

    pub fn on(&self, node: &str) -> Option<&Member> {
        self.0.iter().find(|member| *member.node == *node)
    }

    pub fn on_mut(&mut self, node: &str) -> Option<&mut Member> {
        self.0.iter_mut().find(|member| *member.node == *node)
    }
}

impl Grant {
    pub fn whole(gpu: u32) -> Grant {
        Grant { gpu, share: Share::Whole }
    }

    pub fn share_mib(self) -> Option<u64> {
        if let Share::Part { mib, .. } = self.share { Some(mib) } else { None }
    }

    fn charge(self) -> Charge {
        match self.share {
            Share::Whole => Charge::whole(1),
            Share::Part { mib, card_mib } => Charge::share(mib, card_mib),
        }
    }
}

impl TaskName {
    pub fn word(self) -> &'static str {
        match self {
            TaskName::Run => "run",
            TaskName::Server => "server",
            TaskName::Reset => "reset",
            TaskName::Exec => "exec",
        }
    }
}

impl Member {
    pub fn gpus(&self) -> Vec<u32> {
        self.grants.iter().map(|grant| grant.gpu).collect()
    }

    pub fn share_mib(&self) -> Option<u64> {
        self.grants.first()?.share_mib()
    }

    fn charge(&self) -> Charge {
        Charge::whole(self.node_gpus.unwrap_or(0)).max(self.grants.iter().map(|grant| grant.charge()).sum())
    }

    pub fn site(&self) -> Site {
        Site { node: self.node.clone(), gpus: self.gpus() }
    }

    fn task(&self, name: TaskName) -> Option<&Task> {
        self.tasks.iter().find(|task| task.name == name)
    }

    /// The task is added if nothing was known of it.
    pub fn task_mut(&mut self, name: TaskName) -> &mut Task {
        let position = self.tasks.iter().position(|task| task.name == name).unwrap_or(self.tasks.len());
        if position == self.tasks.len() {
            self.tasks.reserve_exact(1);
            self.tasks.push(Task { name, address: None, log_bytes: None });
        }
        &mut self.tasks[position]
    }

    pub fn server_address(&self) -> Option<&str> {
        self.task(TaskName::Server)?.address.as_deref()
    }

    pub fn run_log_bytes(&self) -> u64 {
        self.task(TaskName::Run).and_then(|task| task.log_bytes).unwrap_or(0)
    }
}

impl Outputs {
    /// Whether the controller is sent all of the directory.
    pub fn is_shipped_whole(&self) -> bool {
        self.is_shipped && self.left_out.is_empty()
    }
}

impl Attempt {
    pub fn begin(id: AttemptId, allocation: AllocationId, members: Members, started_at_ms: u64) -> Attempt {
        Attempt {
            id,
            allocation,
            members,
            state: State::Running,
            reason: None,
            exit_code: None,
            started_at_ms,
            finished_at_ms: None,
            metrics: Vec::new(),
            warnings: Vec::new(),
            telemetry: None,
            reused_from: None,
            warms_for: None,
        }
    }

    pub fn is_running(&self) -> bool {
        self.state == State::Running
    }

    /// What it counts as in caps, fair share and usage.
    pub fn charge(&self) -> Charge {
        self.members.iter().map(Member::charge).sum()
    }

    /// One that still runs is charged until `now_ms`.
    pub fn gpu_seconds(&self, now_ms: u64) -> f64 {
        let ms = self.finished_at_ms.unwrap_or(now_ms).saturating_sub(self.started_at_ms);
        ms as f64 / 1e3 * self.charge().gpus()
    }

    /// Gives its run's log, and the one that its server has if there is a server.
    pub fn logs(&self) -> [LogId; 2] {
        [LogId::Run(self.id), LogId::Server(self.allocation)]
    }

    /// A job's text reaches reasons and warnings in many ways, so they are cut here and not where each is made.
    pub fn bound(&mut self) {
        if let Some(reason) = &mut self.reason {
            reason.bound();
        }
        Warning::bound_all(&mut self.warnings);
        Metric::bound_all(&mut self.metrics);
        if let Some(telemetry) = &mut self.telemetry {
            for text in telemetry.git_commit.iter_mut().chain([&mut telemetry.driver]) {
                shorten(text, NAME_BYTES);
            }
        }
        for member in &mut self.members.0 {
            shorten_lines(&mut member.outputs.left_out, |line| line, |more| more);
            if let Some(directory) = &mut member.outputs.directory {
                shorten(directory, PATH_BYTES);
            }
            for text in member.tasks.iter_mut().flat_map(|task| &mut task.address).chain([&mut member.gpu_model]) {
                shorten(text, NAME_BYTES);
            }
        }
    }

    /// This is no less than it takes in a message.
    pub fn size(&self) -> usize {
        let line = |text: &str| text.len() + 16;
        let of_member = |member: &Member| {
            let texts = member.outputs.left_out.iter().chain(&member.outputs.directory).chain([&member.gpu_model]);
            let addresses = member.tasks.iter().flat_map(|task| &task.address);
            texts.chain(addresses).map(|text| line(text)).sum::<usize>() + line(&member.node) + member.grants.len() * 4
        };
        let of_telemetry = |it: &Telemetry| 32 + line(&it.driver) + it.git_commit.as_deref().map_or(0, line);
        64 + self.members.iter().map(of_member).sum::<usize>()
            + self.reason.as_ref().map_or(0, Explanation::size)
            + self.metrics.iter().map(|metric| line(&metric.name)).sum::<usize>()
            + self.warnings.iter().map(|it| line(it.text()) + it.metric().map_or(0, line)).sum::<usize>()
            + self.telemetry.as_deref().map_or(0, of_telemetry)
    }

    /// Keeps only what says where its files are, when it ran and how it ended.
    pub fn drop_details(&mut self) {
        self.metrics = Vec::new();
        self.warnings = Vec::new();
        self.telemetry = None;
        if let Some(reason) = &mut self.reason {
            reason.detail = None;
            shorten(&mut reason.summary, BRIEF_BYTES);
        }
        for member in &mut self.members.0 {
            member.tasks.retain(|task| task.name == TaskName::Run);
            member.outputs.left_out.truncate(1);
            for line in &mut member.outputs.left_out {
                shorten(line, BRIEF_BYTES);
            }
        }
    }
}

impl Metric {
    pub fn bound_all(metrics: &mut Vec<Metric>) {
        metrics.retain(|metric| metric.name.len() <= NAME_BYTES);
        metrics.truncate(METRICS);
    }
}

#[test]
fn an_attempt_of_any_size_fits_a_record_and_keeps_the_ends_of_its_text() {
    let long = format!("start {} end", "é".repeat(20_000));
    let outputs = Outputs { directory: Some(long.clone()), is_shipped: true, left_out: vec![String::new(); 100_000] };
    let members = Members::one(Member { outputs, ..Member::default() });
    let mut attempt = Attempt {
        reason: Some(Explanation::new(&long).with_detail(&long)),
        warnings: vec![Warning::Other(long); 300],
        metrics: vec![Metric { name: "m".repeat(NAME_BYTES), value: Some(1.0) }; 1000],
        ..Attempt::begin(AttemptId(1), AllocationId(1), members, 0)
    };
    attempt.bound();
    assert!(attempt.size() < 480 << 10, "{}", attempt.size());
    assert!(attempt.warnings[0].text().starts_with("start é") && attempt.warnings[0].text().ends_with("é end"));
    assert_eq!(attempt.warnings.last().unwrap().text(), format!("and {} more", 301 - attempt.warnings.len()));
    let once = attempt.clone();
    attempt.bound();
    assert_eq!(attempt, once);
}
