//! Notes which attempts ran at the same time with patterns for the same files. A metric from a file that either could
//! have written belongs to neither.
//!
//! The node doesn't count, since nothing tells whether two nodes share a file system.

use super::{LiveJob, orders, slurm};
use berth_model::text::joined;
use berth_model::{Attempt, AttemptId, JobId, Owner, PointId, Rival};
use berth_proto::v1;
use berth_spec::claim::{Claim, Variables, literal_directory, literal_pattern, may_match, may_overlap};
use std::collections::BTreeMap;
use std::path::Path;

/// Past this size of a point's rivals, one that takes every file stands for the rest.
const MAX_RIVALS_BYTES: usize = 128 << 10;

/// A running attempt's claims, without the links in their directory.
struct Stake {
    point: PointId,
    owner: Owner,
    unix_account: Option<String>,
    claims: Vec<Claim>,
}

/// It has the running attempts that may read metrics from where others can write.
#[derive(Default)]
pub(super) struct Stakes(BTreeMap<AttemptId, Stake>);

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

    pub(super) fn claims(&self, number: u32, attempt_number: u32, attempt: &Attempt) -> Vec<Claim> {
        let spec = &self.plan.spec;
        let Some(Ok(point)) = spec.reads_files().then(|| orders::point_of(&self.plan, number, attempt)) else {
            return Vec::new();
        };
        let member = attempt.members.first();
        let mut known = vec![
            ("BERTH_JOB_ID", self.record.id.to_string()),
            ("BERTH_POINT", number.to_string()),
            ("BERTH_ATTEMPT", attempt_number.to_string()),
            ("BERTH_REPEAT", self.plan.round(number).to_string()),
            ("BERTH_NODE", member.node.to_string()),
            ("BERTH_NODE_RANK", "0".to_owned()),
            ("BERTH_GPU_IDS", joined(member.gpus(), " ")),
            ("BERTH_GPU_COUNT", member.grants.len().to_string()),
        ];
        let directory = self.directory();
        let workdir = Path::new(&directory).join(point.workdir.as_deref().unwrap_or_default());
        known.push(("PWD", if spec.sync { ".".to_owned() } else { workdir.to_string_lossy().into_owned() }));
        if spec.slurm.is_some() {
            known.extend(slurm::Run { job: &self.record, number, point: &point, node: &member.node }.variables());
            known.push(("SLURM_SUBMIT_DIR", if spec.sync { ".".to_owned() } else { directory.clone() }));
        }
        let outer = |name: &str| match known.iter().find(|(known, _)| *known == name) {
            Some((_, value)) => Some(value.clone()),
            None if spec.inherit_env => orders::inherited(&self.environment, name),
            None => None,
        };
        let root = self.physical(&format!("{directory}/"), str::to_owned);
        let leaves_a_copy = |glob: &str| {
            let physical = self.physical(glob, literal_pattern);
            Path::new(glob).starts_with(literal_pattern(&directory))
                && !Path::new(&physical).starts_with(literal_pattern(&root))
        };
        Variables::new(spec, &point, &outer).claims(Path::new(&directory), &leaves_a_copy)
    }

    fn rivals(&self, point: u32) -> &[Rival] {
        self.point(point).map_or(&[], |record| &record.rivals)
    }

    /// Gives what to add to the point's rivals for this one, unless one that it has stands for it.
    pub(super) fn new_rival(&self, point: u32, mut rival: Rival) -> Option<Rival> {
        let known = self.rivals(point);
        // Of other jobs, one is enough to name.
        let is_known = |new: &Rival| {
            known.iter().any(|known| {
                known.glob == new.glob
                    && known.takes_named_files == new.takes_named_files
                    && known.is_another_users == new.is_another_users
                    && (known.job == self.record.id) == (new.job == self.record.id)
            })
        };
        if !is_known(&rival) && known.iter().map(|known| known.glob.len() + 16).sum::<usize>() > MAX_RIVALS_BYTES {
            rival.glob = "*".to_owned();
            rival.takes_named_files = true;
        }
        (!is_known(&rival)).then_some(rival)
    }

    /// Gives the job of an attempt that may have written the file. That is this job, if it may be.
    pub(super) fn rival_for(&self, point: u32, file: &v1::SharedFile) -> Option<JobId> {
        let path = self.physical(&file.path, str::to_owned);
        let takes_it = |rival: &&Rival| {
            let is_out_of_reach =
                (file.is_named && !rival.takes_named_files) || (file.is_private && rival.is_another_users);
            !is_out_of_reach && may_match(&rival.glob, &path)
        };
        self.rivals(point).iter().filter(takes_it).map(|rival| rival.job).max_by_key(|job| *job == self.record.id)
    }
}

impl Stake {
    /// What `other` may write of the files that this one may read.
    fn rivals_from(&self, other: &Stake) -> Vec<Rival> {
        let job = other.point.job;
        let is_another_users = other.owner != Owner::Admin && other.unix_account != self.unix_account;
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

impl Stakes {
    /// Keeps the claims of an attempt that is running.
    pub fn stake(&mut self, job: &LiveJob, point: PointId, id: AttemptId) {
        let Some((attempt_number, attempt)) = job.attempt(point.point, id) else { return };
        let mut claims = job.claims(point.point, attempt_number, attempt);
        for claim in &mut claims {
            for glob in claim.own.iter_mut().map(|file| &mut file.glob).chain([&mut claim.glob]) {
                *glob = job.physical(glob, literal_pattern);
            }
        }
        if !claims.is_empty() {
            let unix_account = job.record.unix_account.clone();
            self.0.insert(id, Stake { point, owner: job.record.owner.clone(), unix_account, claims });
        }
    }

    /// Says whether the attempt had a stake.
    pub fn withdraw(&mut self, id: AttemptId) -> bool {
        self.0.remove(&id).is_some()
    }

    pub fn has_any_for(&self, point: PointId) -> bool {
        self.0.values().any(|stake| stake.point == point)
    }

    /// An attempt that has just begun is the rival of those that run, and they are its own. Each comes with whose it is.
    pub fn rivals_brought_by(&self, id: AttemptId) -> Vec<(PointId, Rival)> {
        let Some(newcomer) = self.0.get(&id) else { return Vec::new() };
        let mut rivals = Vec::new();
        for (_, running) in self.0.iter().filter(|(other, _)| **other != id) {
            for (own, other) in [(newcomer, running), (running, newcomer)] {
                rivals.extend(own.rivals_from(other).into_iter().map(|rival| (own.point, rival)));
            }
        }
        rivals.dedup();
        rivals
    }
}
