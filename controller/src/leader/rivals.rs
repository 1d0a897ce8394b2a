//! Notes which attempts ran at the same time with patterns for the same files. A metric from a file that either could
//! have written belongs to neither.
//!
//! The node doesn't count, since nothing tells whether two nodes share a file system.

use super::{Leader, LiveJob};
use crate::leader::{convert, slurm};
use berth_proto::store::v1::Rival;
use berth_proto::v1;
use berth_scheduler::{AttemptId, JobId, PointId};
use berth_spec::WARMUP_POINT;
use berth_spec::claim::{Claim, Variables, literal_directory, literal_pattern, may_match, may_overlap};
use berth_spec::units::joined;
use prost::Message;
use std::path::Path;

/// Past this size of a point's rivals, one that takes every file stands for the rest.
const MAX_RIVALS_BYTES: usize = 128 << 10;

/// A running attempt's claims, without the links in their directory.
pub(super) struct Stake {
    point: PointId,
    owner: String,
    unix_account: String,
    claims: Vec<Claim>,
}

/// A file that metrics were read from, and the job of an attempt that may have written it.
pub(super) struct Contest<'a> {
    pub file: &'a v1::SharedFile,
    pub job: u64,
}

impl Contest<'_> {
    pub fn is_within(&self, job: JobId) -> bool {
        self.job == job.0
    }

    pub fn reason(&self, point: PointId) -> String {
        let name = &self.file.shown_name;
        let other = if self.is_within(point.job) { "another point".to_owned() } else { format!("job {}", self.job) };
        format!(
            "can't tell whose {name} is, so `{}` is null: {other} ran at the same time, and its `file` matches that too. \
             Write it to $BERTH_OUTPUT_DIR, or put $BERTH_POINT in its name and in `file`",
            joined(&self.file.metrics, "`, `")
        )
    }
}

impl LiveJob {
    pub(super) fn directory(&self) -> String {
        String::from_utf8_lossy(&self.environment.directory).into_owned()
    }

    /// The same path or pattern without its links, so that two jobs spell it alike.
    fn physical(&self, path: &str, spell: fn(&str) -> String) -> String {
        // In this order, the last link that is on its way is the deepest.
        let mut links = self.environment.links.iter().rev();
        let through = |(link, target): (&String, &String)| {
            Some(format!("{}/{}", spell(target), Path::new(path).strip_prefix(spell(link)).ok()?.display()))
        };
        links.find_map(through).unwrap_or_else(|| path.to_owned())
    }

    pub(super) fn claims(&self, number: u32, attempt_number: u32, attempt: &v1::Attempt) -> Vec<Claim> {
        let spec = &self.plan.spec;
        let Some(Ok(point)) = spec.reads_files().then(|| crate::leader::orders::point_of(&self.plan, number, attempt))
        else {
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
            None => convert::inherited(&self.environment, name).filter(|_| spec.inherit_env),
        };
        let root = self.physical(&format!("{directory}/"), str::to_owned);
        let leaves_a_copy = |glob: &str| {
            let physical = self.physical(glob, literal_pattern);
            Path::new(glob).starts_with(literal_pattern(&directory))
                && !Path::new(&physical).starts_with(literal_pattern(&root))
        };
        Variables::new(spec, &point, &outer).claims(Path::new(&directory), &leaves_a_copy)
    }
}

impl Stake {
    /// What `other` may write of the files that this one may read.
    fn rivals_from(&self, other: &Stake) -> Vec<Rival> {
        let job = other.point.job.0;
        let is_another_users = !other.owner.is_empty() && other.unix_account != self.unix_account;
        let mut rivals = Vec::new();
        for theirs in other.claims.iter().filter(|claim| !claim.is_an_output || other.point.job == self.point.job) {
            for own in self.claims.iter().filter(|own| may_overlap(&own.glob, &theirs.glob)) {
                // Or one user's wide pattern would fail the points of all others.
                if self.owner != other.owner && literal_directory(&own.glob) != literal_directory(&theirs.glob) {
                    continue;
                }
                let rival = |glob: &str, takes_named_files| Rival {
                    glob: glob.to_owned(),
                    takes_named_files,
                    job,
                    is_another_users,
                };
                let named_by_both =
                    theirs.own.iter().filter(|file| own.own.iter().any(|it| may_overlap(&it.glob, &file.glob)));
                rivals.extend(named_by_both.map(|file| rival(&file.glob, true)));
                rivals.push(rival(&theirs.glob, theirs.own.is_empty()));
            }
        }
        rivals
    }
}

impl Leader {
    /// Keeps the claims of an attempt that is running.
    pub(super) fn stake_claims(&mut self, point: PointId, id: AttemptId) {
        let Some((attempt_number, attempt)) = self.attempt(point, id) else { return };
        let job = &self.jobs[&point.job];
        let mut claims = job.claims(point.point, attempt_number, attempt);
        for claim in &mut claims {
            for glob in claim.own.iter_mut().map(|file| &mut file.glob).chain([&mut claim.glob]) {
                *glob = job.physical(glob, literal_pattern);
            }
        }
        if !claims.is_empty() {
            let (owner, unix_account) = (job.record.owner.clone(), job.record.unix_account.clone());
            self.stakes.insert(id, Stake { point, owner, unix_account, claims });
        }
    }

    /// Makes an attempt that has just begun the rival of those that run, and those its own.
    pub(super) fn meet_rivals(&mut self, id: AttemptId) {
        let Some(newcomer) = self.stakes.get(&id) else { return };
        let mut news = Vec::new();
        for (_, running) in self.stakes.iter().filter(|(other, _)| **other != id) {
            for (own, other) in [(newcomer, running), (running, newcomer)] {
                news.extend(own.rivals_from(other).into_iter().map(|rival| (own.point, rival)));
            }
        }
        news.dedup();
        for (point, mut rival) in news {
            let known = self.rivals(point);
            // Of other jobs, one is enough to name.
            let stands_for = |known: &Rival, new: &Rival| {
                (known.glob == new.glob && known.takes_named_files == new.takes_named_files)
                    && (known.is_another_users == new.is_another_users)
                    && (known.job == point.job.0) == (new.job == point.job.0)
            };
            if known.iter().any(|known| stands_for(known, &rival)) {
                continue;
            } else if known.iter().map(Message::encoded_len).sum::<usize>() > MAX_RIVALS_BYTES {
                (rival.glob, rival.takes_named_files) = ("*".to_owned(), true);
            }
            if !known.iter().any(|known| stands_for(known, &rival)) {
                self.change_point(point, |record| record.rivals.push(rival));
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
        if self.stakes.remove(&id).is_none() {
            return Vec::new();
        }
        let contest = |file: &'a v1::SharedFile| {
            let path = self.jobs[&point.job].physical(&file.path, str::to_owned);
            let takes_it = |rival: &&Rival| {
                let is_out_of_reach =
                    (file.is_named && !rival.takes_named_files) || (file.is_private && rival.is_another_users);
                !is_out_of_reach && may_match(&rival.glob, &path)
            };
            let rival = self.rivals(point).iter().filter(takes_it).max_by_key(|rival| rival.job == point.job.0)?;
            Some(Contest { file, job: rival.job })
        };
        let contests = files.iter().filter_map(contest).collect();
        // Warm-ups share one record.
        if point.point != WARMUP_POINT || !self.stakes.values().any(|running| running.point == point) {
            self.change_point(point, |record| record.rivals.clear());
        }
        contests
    }
}
