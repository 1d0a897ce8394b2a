//! Notes which attempts ran at the same time with patterns for the same files. A metric from a file that either could
//! have written belongs to neither.
//!
//! The node doesn't count, since nothing tells whether two nodes share a file system.

use super::{Leader, LiveJob};
use crate::slurm;
use berth_proto::store::v1::Rival;
use berth_proto::v1;
use berth_scheduler::{AttemptId, PointId};
use berth_spec::claim::{Claim, Variables, literal_pattern, may_match, may_overlap};
use berth_spec::units::joined;
use berth_spec::{MetricSource, is_set_by_berth};
use std::path::Path;

/// Past this many, one that takes every file stands for the rest.
const MAX_RIVALS: usize = 64;

/// A file that metrics were read from, and the job of an attempt that may have written it.
pub(super) struct Contest<'a> {
    pub file: &'a v1::SharedFile,
    pub job: u64,
}

impl Contest<'_> {
    pub fn reason(&self, point: PointId) -> String {
        let name = Path::new(&self.file.path).file_name().unwrap_or_default().display();
        let (other, meanwhile) = if self.job == point.job.0 {
            ("another point".to_owned(), format!("; points now run one at a time, also in `ctl retry {}`", self.job))
        } else {
            (format!("job {}", self.job), String::new())
        };
        format!(
            "can't tell whose {name} is, so `{}` is null: {other} ran at the same time, and its `file` matches that too. \
             Write it to $BERTH_OUTPUT_DIR, or put the parameters in `file`{meanwhile}",
            joined(&self.file.metrics, "`, `")
        )
    }
}

impl LiveJob {
    pub(super) fn directory(&self) -> String {
        String::from_utf8_lossy(&self.environment.directory).into_owned()
    }

    /// The same path or pattern without the links in the submitter's directory, so that two jobs spell it alike.
    fn physical(&self, path: &str, spell: fn(&str) -> String) -> String {
        let physical = &self.environment.physical_directory;
        match Path::new(path).strip_prefix(spell(&self.directory())) {
            Ok(rest) if !physical.is_empty() => format!("{}/{}", spell(physical), rest.display()),
            _ => path.to_owned(),
        }
    }

    pub(super) fn claims(&self, number: u32, attempt_number: u32, attempt: &v1::Attempt) -> Vec<Claim> {
        let spec = &self.plan.spec;
        let reads_files = spec.metrics.iter().any(|metric| matches!(metric.source, MetricSource::File { .. }));
        let Some(Ok(point)) = reads_files.then(|| crate::orders::point_of(&self.plan, number, attempt)) else {
            return Vec::new();
        };
        let mut known = vec![
            ("BERTH_JOB_ID", self.record.id.to_string()),
            ("BERTH_POINT", number.to_string()),
            ("BERTH_ATTEMPT", attempt_number.to_string()),
            ("BERTH_REPEAT", self.plan.round(number).to_string()),
            ("BERTH_NODE", attempt.node.clone()),
            ("BERTH_GPU_IDS", joined(&attempt.gpu_ids, " ")),
            ("BERTH_GPU_COUNT", attempt.gpu_ids.len().to_string()),
        ];
        let directory = self.directory();
        let workdir = Path::new(&directory).join(point.workdir.as_deref().unwrap_or_default());
        known.push(("PWD", if spec.sync { ".".to_owned() } else { workdir.to_string_lossy().into_owned() }));
        if spec.slurm.is_some() {
            known.extend(slurm::Run { job: &self.record, number, point: &point, node: &attempt.node }.variables());
            known.push(("SLURM_SUBMIT_DIR", if spec.sync { ".".to_owned() } else { directory.clone() }));
        }
        let outer = |name: &str| match known.iter().find(|(known, _)| *known == name) {
            Some((_, value)) => Some(value.clone()),
            None if is_set_by_berth(name) || !spec.inherit_env => None,
            None => {
                let variable = self.environment.variables.iter().find(|variable| variable.name == name.as_bytes())?;
                Some(String::from_utf8_lossy(&variable.value).into_owned())
            }
        };
        Variables::new(spec, &point, &outer).claims(Path::new(&directory))
    }
}

/// The part of a pattern that is a plain directory.
fn literal_directory(glob: &str) -> &str {
    let head = glob.split(['*', '?', '[']).next().unwrap_or_default();
    head.rsplit_once('/').map_or("", |(directory, _)| directory)
}

/// What `other` may write of the files that `own` may read.
fn rivals_from((own_job, own): (&LiveJob, &Claim), (other_job, other): (&LiveJob, &Claim)) -> Vec<Rival> {
    let glob = other_job.physical(&other.glob, literal_pattern);
    let own_glob = own_job.physical(&own.glob, literal_pattern);
    // Or one user's wide pattern would fail the points of all others.
    let is_in_reach =
        own_job.record.owner == other_job.record.owner || literal_directory(&glob) == literal_directory(&own_glob);
    if !is_in_reach || !may_overlap(&glob, &own_glob) {
        return Vec::new();
    }
    let job = other_job.record.id;
    let is_named_by_both =
        |named: &String| own.own.iter().any(|file| may_overlap(named, &own_job.physical(&file.glob, literal_pattern)));
    let named = other.own.iter().map(|file| other_job.physical(&file.glob, literal_pattern)).filter(is_named_by_both);
    let mut rivals = Vec::from_iter(named.map(|glob| Rival { glob, takes_named_files: true, job }));
    rivals.push(Rival { glob, takes_named_files: other.own.is_empty(), job });
    rivals
}

impl Leader {
    /// Keeps the claims of an attempt that is running.
    pub(super) fn stake_claims(&mut self, point: PointId, id: AttemptId) {
        let Some((attempt_number, attempt)) = self.attempt(point, id) else { return };
        let claims = self.jobs[&point.job].claims(point.point, attempt_number, attempt);
        if !claims.is_empty() {
            self.claims.insert(id, (point, claims));
        }
    }

    /// Makes an attempt that has just begun the rival of those that run, and those its own.
    pub(super) fn meet_rivals(&mut self, id: AttemptId) {
        let Some(newcomer) = self.claims.get(&id) else { return };
        let mut news = Vec::new();
        for (_, running) in self.claims.iter().filter(|(other, _)| **other != id) {
            for ((point, own), (other_point, others)) in [(newcomer, running), (running, newcomer)] {
                let (job, other_job) = (&*self.jobs[&point.job], &*self.jobs[&other_point.job]);
                for (claim, other) in own.iter().flat_map(|claim| others.iter().map(move |other| (claim, other))) {
                    news.extend(rivals_from((job, claim), (other_job, other)).into_iter().map(|rival| (*point, rival)));
                }
            }
        }
        for (point, rival) in news {
            let known = self.rivals(point);
            if known.len() < MAX_RIVALS && !known.contains(&rival) {
                self.change_point(point, |record| record.rivals.push(rival));
            } else if known.len() == MAX_RIVALS && !known.contains(&rival) {
                let everything = Rival { glob: "*".to_owned(), takes_named_files: true, ..rival };
                self.change_point(point, |record| record.rivals.push(everything));
            }
        }
    }

    fn rivals(&self, point: PointId) -> &[Rival] {
        self.jobs[&point.job].points.get(&point.point).map_or(&[], |record| &record.rivals)
    }

    /// Which of an ended attempt's files aren't known to be its own.
    pub(super) fn settle_claims<'a>(
        &mut self,
        point: PointId,
        id: AttemptId,
        files: &'a [v1::SharedFile],
    ) -> Vec<Contest<'a>> {
        if self.claims.remove(&id).is_none() {
            return Vec::new();
        }
        let contest = |file: &'a v1::SharedFile| {
            let path = self.jobs[&point.job].physical(&file.path, str::to_owned);
            let takes_it =
                |rival: &&Rival| (rival.takes_named_files || !file.is_named) && may_match(&rival.glob, &path);
            let rival = self.rivals(point).iter().filter(takes_it).max_by_key(|rival| rival.job == point.job.0)?;
            Some(Contest { file, job: rival.job })
        };
        let contests = files.iter().filter_map(contest).collect();
        // Warm-ups share one record.
        if !self.claims.values().any(|(running, _)| *running == point) {
            self.change_point(point, |record| record.rivals.clear());
        }
        contests
    }
}
