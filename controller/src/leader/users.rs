//! Users, their tokens, and what each has used.

use super::Leader;
use super::jobs::Answer;
use crate::auth::{ADMIN, Role};
use crate::storage::records::{self, USAGE, USERS, put};
use anyhow::Result;
use berth_proto::store::v1::{JobRecord, UsageRecord, UserRecord};
use berth_proto::v1::{self, change_user_request::Change, get_usage_response::Usage};
use berth_scheduler::{Event, JobId, Owner, decayed};
use std::collections::BTreeMap;
use std::time::Duration;
use tonic::Status;

const MAX_USERS: usize = 100_000;

fn check_name(what: &str, name: &str) -> Answer<()> {
    let is_plain = name.chars().all(|c| c.is_ascii_alphanumeric() || "._-@".contains(c)) && !name.starts_with('-');
    let refusal = || format!("`{name}` can't be {what}: use up to 64 letters, digits, `.`, `_`, `-` and `@`");
    (is_plain && (1..=64).contains(&name.len())).then_some(()).ok_or_else(|| Status::invalid_argument(refusal()))
}

fn add(usage: &mut UsageRecord, attempt: &v1::Attempt, until_ms: u64) {
    let gpu_seconds = until_ms.saturating_sub(attempt.started_at_ms) as f64 / 1e3 * f64::from(attempt.charged_gpus());
    usage.gpu_seconds += gpu_seconds;
    usage.decayed_gpu_seconds += gpu_seconds;
}

fn add_energy(usage: &mut UsageRecord, energy_j: Option<f64>) {
    if let Some(joules) = energy_j {
        *usage.energy_j.get_or_insert(0.0) += joules;
    }
}

/// No user can have such a name.
fn former(name: &str) -> Owner {
    format!("{name} (removed)").into()
}

fn aged(usage: UsageRecord, now_ms: u64) -> UsageRecord {
    let age = Duration::from_millis(now_ms.saturating_sub(usage.decayed_at_ms));
    UsageRecord { decayed_gpu_seconds: decayed(usage.decayed_gpu_seconds, age), decayed_at_ms: now_ms, ..usage }
}

impl Leader {
    pub(super) async fn load_users(&mut self) -> Result<()> {
        for (name, value) in self.storage.db.scan(USERS, "", MAX_USERS).await? {
            let user: UserRecord = records::decode(&name, value)?;
            self.apply(Event::Cap(name.as_str().into(), user.max_gpus));
            self.users.insert(name.into(), user);
        }
        for (name, value) in self.storage.db.scan(USAGE, "", MAX_USERS).await? {
            let usage = aged(records::decode(&name, value)?, self.now.unix_ms);
            self.apply(Event::Used(name.as_str().into(), usage.decayed_gpu_seconds));
            self.usage.insert(name.into(), usage);
        }
        self.batch.tokens_changed = true;
        Ok(())
    }

    pub(super) fn publish_tokens(&self) {
        let role = |(name, user): (&Owner, &UserRecord)| {
            Some((user.token_sha256[..].try_into().ok()?, Role::User(name.clone(), user.first_job)))
        };
        self.live.access.set(&self.storage.keys, &self.cluster, self.users.iter().filter_map(role));
    }

    /// Whether its user has been removed, whoever has the name now.
    pub(super) fn is_orphan(&self, job: &JobRecord) -> bool {
        !job.owner.is_empty() && self.users.get(job.owner.as_str()).is_none_or(|user| job.id < user.first_job)
    }

    pub(crate) fn has_users(&self) -> bool {
        !self.users.is_empty()
    }

    /// The name under which the job's use is counted.
    fn payer(&self, job: &JobRecord) -> Owner {
        match self.users.get(job.owner.as_str()) {
            Some(user) if job.id < user.first_job => former(&job.owner),
            _ => job.owner.as_str().into(),
        }
    }

    /// A new user of a name starts with nothing used.
    fn set_usage_aside(&mut self, name: &Owner) {
        let Some(usage) = self.usage.remove(name) else { return };
        let usage = aged(usage, self.now.unix_ms);
        self.apply(Event::Used(name.clone(), -usage.decayed_gpu_seconds));
        let sum = self.usage.entry(former(name)).or_default();
        *sum = aged(*sum, self.now.unix_ms);
        sum.gpu_seconds += usage.gpu_seconds;
        sum.decayed_gpu_seconds += usage.decayed_gpu_seconds;
        add_energy(sum, usage.energy_j);
        self.batch.charged.remove(name);
        self.batch.first.push(vec![put(format!("{USAGE}{}", former(name)), sum), (format!("{USAGE}{name}"), None)]);
    }

    pub(super) async fn change_user(&mut self, request: v1::ChangeUserRequest) -> Answer<v1::ChangeUserResponse> {
        let (change, v1::User { name, unix_account, max_gpus }) = (request.change(), request.user.unwrap_or_default());
        check_name("a user's name", &name)?;
        Some(&unix_account)
            .filter(|account| !account.is_empty())
            .map_or(Ok(()), |account| check_name("a Unix account", account))?;
        let (token, name) = (self.storage.keys.user_token(&name, &request.key), Owner::from(name));
        let token_sha256 = bytes::Bytes::from(berth_proto::fingerprint(&token.secret).to_vec());
        let mut response = v1::ChangeUserResponse::default();
        let record = match (change, self.users.get(&name)) {
            (Change::Add, _) if &*name == ADMIN => {
                return Err(Status::invalid_argument("`admin` is taken: choose another name"));
            }
            (Change::Add, Some(user)) if user.token_sha256 != token_sha256 => {
                return Err(Status::failed_precondition(format!(
                    "there is a user {name} already: `ctl users update {name}`, or for a new token `ctl users rotate {name}`"
                )));
            }
            (Change::Add, Some(user)) => {
                response.token = token.reveal();
                Some(user.clone())
            }
            (Change::Add, None) => {
                response.token = token.reveal();
                self.set_usage_aside(&name);
                Some(UserRecord { token_sha256, unix_account, max_gpus, first_job: self.cluster.next_job })
            }
            (Change::Rotate, Some(user)) => {
                response.token = token.reveal();
                Some(UserRecord { token_sha256, ..user.clone() })
            }
            (Change::Update, Some(user)) => Some(UserRecord { unix_account, max_gpus, ..user.clone() }),
            (Change::Remove, _) if let Some(earlier) = self.earlier_answer(&request.key).await? => {
                return Ok(v1::ChangeUserResponse { live_jobs: earlier.points, ..response });
            }
            (Change::Remove, Some(_)) => {
                response.live_jobs = self.live_ids(|job| *job.owner == *name && !self.is_orphan(job)).len() as u32;
                self.note_answer(request.key, 0, response.live_jobs);
                None
            }
            (Change::Unspecified, _) => return Err(Status::invalid_argument("say what to change")),
            (_, None) => {
                return Err(Status::not_found(format!("there is no user {name}: `ctl users list` lists them")));
            }
        };
        let key = format!("{USERS}{name}");
        self.batch.first.push(vec![record.as_ref().map_or((key.clone(), None), |record| put(key, record))]);
        self.batch.tokens_changed = true;
        self.apply(Event::Cap(name.clone(), record.as_ref().and_then(|record| record.max_gpus)));
        if let Some(record) = record {
            self.users.insert(name, record);
        } else {
            self.users.remove(&name);
            for job in self.live_ids(|job| *job.owner == *name) {
                self.apply_settings(JobId(job));
            }
        }
        Ok(response)
    }

    pub(super) async fn rotate_token(&mut self, whose: Role, key: String) -> Answer<String> {
        if self.earlier_answer(&key).await?.is_none() {
            match whose {
                Role::Admin => self.cluster.admin_generation += 1,
                _ => self.cluster.join_generation += 1,
            }
            self.batch.tokens_changed = true;
            self.note_answer(key, 0, 0);
        }
        let token = match whose {
            Role::Admin => self.storage.keys.admin_token(self.cluster.admin_generation),
            _ => self.storage.keys.join_token(self.cluster.join_generation),
        };
        Ok(token.reveal())
    }

    pub(crate) fn list_users(&self) -> Vec<v1::User> {
        let describe = |(name, user): (&Owner, &UserRecord)| v1::User {
            name: name.to_string(),
            unix_account: user.unix_account.clone(),
            max_gpus: user.max_gpus,
        };
        self.users.iter().map(describe).collect()
    }

    pub(super) fn charge(&mut self, job: JobId, attempt: &v1::Attempt, energy_j: Option<f64>) {
        if attempt.charged_gpus() > 0 {
            let payer = self.payer(&self.jobs[&job].record);
            let usage = self.usage.entry(payer.clone()).or_default();
            *usage = aged(*usage, self.now.unix_ms);
            add(usage, attempt, attempt.finished_at_ms);
            add_energy(usage, energy_j);
            self.batch.charged.insert(payer);
        }
    }

    pub(crate) fn list_usage(&self) -> Vec<Usage> {
        let known = self.users.keys().map(|name| (name.clone(), Default::default()));
        let mut all: BTreeMap<Owner, (UsageRecord, u32)> = known.collect();
        all.extend(self.usage.iter().map(|(name, usage)| (name.clone(), (aged(*usage, self.now.unix_ms), 0))));
        for (id, point) in &self.running {
            let Some((_, attempt)) = self.attempt(*point, *id) else { continue };
            let (usage, gpus_now) = all.entry(self.payer(&self.jobs[&point.job].record)).or_default();
            add(usage, attempt, self.now.unix_ms);
            *gpus_now += attempt.charged_gpus();
        }
        let describe = |(name, (usage, gpus_now)): (Owner, (UsageRecord, u32))| Usage {
            user: if name.is_empty() { ADMIN } else { &name }.to_owned(),
            gpu_hours: usage.gpu_seconds / 3600.0,
            decayed_gpu_hours: usage.decayed_gpu_seconds / 3600.0,
            energy_j: usage.energy_j,
            gpus_now,
            max_gpus: self.users.get(&name).and_then(|user| user.max_gpus),
        };
        all.into_iter().map(describe).collect()
    }
}
