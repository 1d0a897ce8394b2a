//! One try at running a point.

use crate::text::shorten;
use crate::{AllocationId, AttemptId, Charge, Explanation, LogId, Member, Members, State, Target, TaskName, Warning};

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
    /// The position of the member that has failed first.
    pub blamed: usize,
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
            blamed: 0,
        }
    }

    pub fn is_running(&self) -> bool {
        self.state == State::Running
    }

    /// What it counts as in caps, fair share and usage.
    pub fn charge(&self) -> Charge {
        self.members.charge()
    }

    /// One that still runs is charged until `now_ms`.
    pub fn gpu_seconds(&self, now_ms: u64) -> f64 {
        let ms = self.finished_at_ms.unwrap_or(now_ms).saturating_sub(self.started_at_ms);
        ms as f64 / 1e3 * self.charge().gpus()
    }

    /// To its agent each member is an attempt of its own, numbered on from this one. Gives the position of that member.
    pub fn position_of(&self, member: AttemptId) -> Option<usize> {
        Some(member.0.checked_sub(self.id.0)? as usize).filter(|position| *position < self.members.len())
    }

    /// Gives each log that a member may have, with that member.
    pub fn logs_by_member(&self) -> impl Iterator<Item = (LogId, &Member)> {
        self.members.iter().enumerate().flat_map(|(position, member)| {
            [LogId::Run(self.id.of_member(position)), LogId::Server(self.allocation.of_member(position))]
                .map(|log| (log, member))
        })
    }

    pub fn logs(&self) -> impl Iterator<Item = LogId> {
        self.logs_by_member().map(|(log, _)| log)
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
        self.members.bound();
    }

    /// This is no less than it takes in a message.
    pub fn size(&self) -> usize {
        let line = |text: &str| text.len() + 16;
        let of_member = |member: &Member| {
            let texts = member.outputs.left_out.iter().chain(&member.outputs.directory).chain([&member.gpu_model]);
            let addresses = member.tasks.iter().flat_map(|task| &task.address).chain(&member.server);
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
        for member in self.members.iter_mut() {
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
    let outputs =
        crate::Outputs { directory: Some(long.clone()), is_shipped: true, left_out: vec![String::new(); 100_000] };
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
