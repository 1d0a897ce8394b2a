//! Users, their tokens, and what each has used.

use super::commit::Change;
use crate::auth::Role;
use crate::error::{Answer, Error};
use crate::storage::cold::Database;
use crate::storage::records::{self, USAGE, USERS, put};
use berth_model::{Attempt, Charge, Event, JobId, JobRecord, Owner, Usage};
use berth_proto::store::v1::{UsageRecord, UserRecord};
use berth_proto::v1::{self, get_usage_response};
use berth_scheduler::{Input, decayed};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

const MAX_USERS: usize = 100_000;

#[derive(Default)]
pub struct Users {
    by_name: BTreeMap<Arc<str>, UserRecord>,
    /// It outlives users and their jobs.
    usage: BTreeMap<Owner, UsageRecord>,
    changes: Vec<Change>,
    charged: BTreeSet<Owner>,
}

pub fn check_name(what: &'static str, name: &str) -> Answer<()> {
    let is_plain = name.chars().all(|c| c.is_ascii_alphanumeric() || "._-@".contains(c)) && !name.starts_with('-');
    if is_plain && (1..=64).contains(&name.len()) {
        Ok(())
    } else {
        Err(Error::BadName { what, name: name.to_owned() })
    }
}

/// Gives the name for what earlier users of a name have used. No user can have it.
fn former(name: &str) -> Owner {
    Owner::User(format!("{name} (removed)").into())
}

fn usage_key(owner: &Owner) -> String {
    format!("{USAGE}{}", owner.user().map_or("", |name| name))
}

fn aged(usage: UsageRecord, now_ms: u64) -> UsageRecord {
    let age = Duration::from_millis(now_ms.saturating_sub(usage.decayed_at_ms));
    UsageRecord { decayed_gpu_seconds: decayed(usage.decayed_gpu_seconds, age), decayed_at_ms: now_ms, ..usage }
}

/// `more` must have been aged until `now_ms`.
fn add(sum: &mut UsageRecord, more: UsageRecord, now_ms: u64) {
    *sum = aged(*sum, now_ms);
    sum.gpu_seconds += more.gpu_seconds;
    sum.decayed_gpu_seconds += more.decayed_gpu_seconds;
    if let Some(joules) = more.energy_j {
        *sum.energy_j.get_or_insert(0.0) += joules;
    }
}

fn fresh(gpu_seconds: f64, energy_j: Option<f64>) -> UsageRecord {
    UsageRecord { gpu_seconds, decayed_gpu_seconds: gpu_seconds, energy_j, ..UsageRecord::default() }
}

impl Users {
    pub async fn load(db: &Database, now_ms: u64) -> anyhow::Result<Users> {
        let mut users = Users::default();
        for (name, value) in db.scan(USERS, "", MAX_USERS).await? {
            users.by_name.insert(name.as_str().into(), records::decode(&name, value)?);
        }
        for (name, value) in db.scan(USAGE, "", MAX_USERS).await? {
            let owner = if name.is_empty() { Owner::Admin } else { Owner::User(name.as_str().into()) };
            users.usage.insert(owner, aged(records::decode(&name, value)?, now_ms));
        }
        Ok(users)
    }

    /// Gives what a new scheduler must be told.
    pub fn inputs(&self) -> Vec<Input> {
        let caps = self.by_name.iter().map(|(name, user)| Input::Cap(Owner::User(name.clone()), user.max_gpus));
        caps.chain(self.usage.iter().map(|(owner, usage)| Input::Used(owner.clone(), usage.decayed_gpu_seconds)))
            .collect()
    }

    pub fn has_any_idle_timeout(&self) -> bool {
        self.by_name.values().any(|user| user.policy.is_some_and(|it| it.idle_timeout_ms.is_some()))
    }

    pub fn is_empty(&self) -> bool {
        self.by_name.is_empty()
    }

    pub fn get(&self, name: &str) -> Option<&UserRecord> {
        self.by_name.get(name)
    }

    /// Gives the role of each token, by the hash of its secret.
    pub fn tokens(&self) -> impl Iterator<Item = ([u8; 32], Role)> {
        self.by_name.iter().filter_map(|(name, user)| {
            Some((
                user.token_sha256[..].try_into().ok()?,
                Role::User { name: name.clone(), first_job: JobId(user.first_job), is_admin: user.is_admin },
            ))
        })
    }

    /// Gives the job's user, unless that has been removed, whoever has the name now.
    pub fn user_of(&self, job: &JobRecord) -> Option<&UserRecord> {
        self.get(job.owner.user()?).filter(|user| job.id.0 >= user.first_job)
    }

    pub fn is_orphan(&self, job: &JobRecord) -> bool {
        job.owner != Owner::Admin && self.user_of(job).is_none()
    }

    /// Gives the name under which the job's use is counted.
    fn payer(&self, job: &JobRecord) -> Owner {
        match job.owner.user() {
            Some(name) if self.by_name.contains_key(name) && self.is_orphan(job) => former(name),
            _ => job.owner.clone(),
        }
    }

    /// A new user starts with nothing used. It gives the decayed GPU-seconds that the name has shed for that.
    pub fn add(&mut self, name: Arc<str>, user: UserRecord, event: Event) -> f64 {
        let owner = Owner::User(name.clone());
        let mut shed = 0.0;
        if let Some(usage) = self.usage.remove(&owner).map(|usage| aged(usage, event.time_ms)) {
            let sum = self.usage.entry(former(&name)).or_default();
            add(sum, usage, event.time_ms);
            self.charged.remove(&owner);
            self.changes.push(vec![put(usage_key(&former(&name)), sum), (usage_key(&owner), None)].into());
            shed = usage.decayed_gpu_seconds;
        }
        self.replace(name, user, event);
        shed
    }

    pub fn replace(&mut self, name: Arc<str>, user: UserRecord, event: Event) {
        self.changes.push(Change::new(put(format!("{USERS}{name}"), &user), vec![event]));
        self.by_name.insert(name, user);
    }

    pub fn remove(&mut self, name: &str, event: Event) {
        self.changes.push(Change::new((format!("{USERS}{name}"), None), vec![event]));
        self.by_name.remove(name);
    }

    /// One that still runs counts until `now_ms`.
    pub fn usage_of(&self, job: &JobRecord, attempt: &Attempt, now_ms: u64) -> Usage {
        let period_ms = attempt.started_at_ms..attempt.finished_at_ms.unwrap_or(now_ms);
        Usage { owner: self.payer(job), gpu_seconds: attempt.gpu_seconds(now_ms), energy_j: None, period_ms }
    }

    /// Counts an attempt that has ended, and gives what it has cost.
    pub fn charge(&mut self, job: &JobRecord, attempt: &Attempt, energy_j: Option<f64>, now_ms: u64) -> Usage {
        let usage = Usage { energy_j, ..self.usage_of(job, attempt, now_ms) };
        if attempt.charge() > Charge::NONE {
            add(self.usage.entry(usage.owner.clone()).or_default(), fresh(usage.gpu_seconds, energy_j), now_ms);
            self.charged.insert(usage.owner.clone());
        }
        usage
    }

    /// They must land before any job that relies on them.
    pub fn take_changes(&mut self) -> Vec<Change> {
        std::mem::take(&mut self.changes)
    }

    /// They must land after the ends of the attempts, or one could be charged twice.
    pub fn take_charges(&mut self) -> Vec<Change> {
        let charged = std::mem::take(&mut self.charged);
        charged.iter().map(|owner| vec![put(usage_key(owner), &self.usage[owner])].into()).collect()
    }

    pub fn list(&self) -> Vec<v1::User> {
        let describe = |(name, user): (&Arc<str>, &UserRecord)| v1::User {
            name: name.to_string(),
            unix_account: user.unix_account.clone().unwrap_or_default(),
            max_gpus: user.max_gpus,
            is_admin: user.is_admin,
            policy: user.policy.map(super::policy::to_wire),
        };
        self.by_name.iter().map(describe).collect()
    }

    /// The `running` attempts count until now.
    pub fn list_usage<'a>(
        &self,
        running: impl Iterator<Item = (&'a JobRecord, &'a Attempt)>,
        now_ms: u64,
    ) -> Vec<get_usage_response::Usage> {
        let mut all = self.usage.clone();
        let mut gpus_now = BTreeMap::<Owner, Charge>::new();
        for name in self.by_name.keys() {
            all.entry(Owner::User(name.clone())).or_default();
        }
        for (job, attempt) in running {
            add(all.entry(self.payer(job)).or_default(), fresh(attempt.gpu_seconds(now_ms), None), now_ms);
            *gpus_now.entry(self.payer(job)).or_default() += attempt.charge();
        }
        let held = |owner: &Owner| gpus_now.get(owner).map_or(0.0, |charge| charge.gpus());
        let describe = |(owner, usage): (Owner, UsageRecord)| get_usage_response::Usage {
            user: owner.to_string(),
            gpu_hours: usage.gpu_seconds / 3600.0,
            decayed_gpu_hours: aged(usage, now_ms).decayed_gpu_seconds / 3600.0,
            energy_j: usage.energy_j,
            gpus_now: held(&owner).ceil() as u32,
            exact_gpus_now: held(&owner),
            max_gpus: owner.user().and_then(|name| self.get(name)?.max_gpus),
        };
        all.into_iter().map(describe).collect()
    }
}

#[test]
fn a_new_user_of_a_name_has_neither_the_jobs_nor_the_use_of_the_last() {
    use berth_model::{Action, Actor, AllocationId, AttemptId, Grant, Member, Members};
    let event = || Event { time_ms: 0, actor: Actor::Controller, action: Action::UserAdded("ann".into()) };
    let job = JobRecord { id: JobId(1), owner: Owner::User("ann".into()), ..JobRecord::default() };
    let members = Members::one(Member { grants: vec![Grant::whole(0)], ..Member::default() });
    let hour = Attempt { finished_at_ms: Some(3_600_000), ..Attempt::begin(AttemptId(1), AllocationId(1), members, 0) };
    let mut users = Users::default();
    users.add("ann".into(), UserRecord { first_job: 1, ..UserRecord::default() }, event());
    users.charge(&job, &hour, Some(5.0), 0);
    assert!(!users.is_orphan(&job));
    users.remove("ann", event());
    assert_eq!(users.add("ann".into(), UserRecord { first_job: 2, ..UserRecord::default() }, event()), 3600.0);
    users.charge(&job, &hour, None, 0);
    assert!(users.is_orphan(&job));
    let listed = users.list_usage([].into_iter(), 0).into_iter().map(|it| format!("{} {}", it.user, it.gpu_hours));
    assert_eq!(Vec::from_iter(listed), ["ann 0", "ann (removed) 2"]);
    assert_eq!(users.take_charges().len(), 1);
}
