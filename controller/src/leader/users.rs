//! Users, their tokens, and what each has used.

use super::Leader;
use super::jobs::Answer;
use crate::access::ADMIN;
use crate::records::{self, USAGE, USERS, put};
use anyhow::Result;
use berth_proto::store::v1::{UsageRecord, UserRecord};
use berth_proto::v1::{self, change_user_request::Change, get_usage_response::Usage};
use berth_scheduler::{Event, Owner, decayed};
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
    let gpu_seconds = until_ms.saturating_sub(attempt.started_at_ms) as f64 / 1e3 * attempt.gpu_ids.len() as f64;
    usage.gpu_seconds += gpu_seconds;
    usage.decayed_gpu_seconds += gpu_seconds;
}

fn aged(usage: UsageRecord, now_ms: u64) -> UsageRecord {
    let age = Duration::from_millis(now_ms.saturating_sub(usage.decayed_at_ms));
    UsageRecord { decayed_gpu_seconds: decayed(usage.decayed_gpu_seconds, age), decayed_at_ms: now_ms, ..usage }
}

impl Leader {
    pub(super) async fn load_users(&mut self) -> Result<()> {
        for (name, value) in self.storage.archive.scan(USERS, "", MAX_USERS).await? {
            let user: UserRecord = records::decode(&name, value)?;
            self.apply(Event::Cap(name.as_str().into(), user.max_gpus));
            self.users.insert(name.into(), user);
        }
        for (name, value) in self.storage.archive.scan(USAGE, "", MAX_USERS).await? {
            let usage = aged(records::decode(&name, value)?, self.now.unix_ms);
            self.apply(Event::Used(name.as_str().into(), usage.decayed_gpu_seconds));
            self.usage.insert(name.into(), usage);
        }
        self.batch.tokens_changed = true;
        Ok(())
    }

    pub(super) fn publish_tokens(&self) {
        let hashes =
            self.users.iter().filter_map(|(name, user)| Some((name.clone(), user.token_sha256[..].try_into().ok()?)));
        self.live.access.set(&self.storage.keys, self.cluster.join_generation, hashes);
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
                    "there is a user {name} already: `ctl users update {name}`, or for a new token remove and add them"
                )));
            }
            (Change::Add, _) => {
                response.token = token.reveal();
                Some(UserRecord { token_sha256, unix_account, max_gpus })
            }
            (Change::Update, Some(user)) => Some(UserRecord { unix_account, max_gpus, ..user.clone() }),
            (Change::Remove, _) if let Some(earlier) = self.earlier_answer(&request.key).await? => {
                return Ok(v1::ChangeUserResponse { live_jobs: earlier.points, ..response });
            }
            (Change::Remove, Some(_)) => {
                response.live_jobs = self.jobs.values().filter(|job| *job.record.owner == *name).count() as u32;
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
        match record {
            Some(record) => self.users.insert(name, record),
            None => self.users.remove(&name),
        };
        Ok(response)
    }

    pub(super) async fn rotate_join_token(&mut self, key: String) -> Answer<v1::RotateJoinTokenResponse> {
        if self.earlier_answer(&key).await?.is_none() {
            self.cluster.join_generation += 1;
            self.batch.tokens_changed = true;
            self.note_answer(key, 0, 0);
        }
        Ok(v1::RotateJoinTokenResponse { token: self.storage.keys.join_token(self.cluster.join_generation).reveal() })
    }

    pub(crate) fn list_users(&self) -> Vec<v1::User> {
        let describe = |(name, user): (&Owner, &UserRecord)| v1::User {
            name: name.to_string(),
            unix_account: user.unix_account.clone(),
            max_gpus: user.max_gpus,
        };
        self.users.iter().map(describe).collect()
    }

    pub(super) fn charge(&mut self, owner: &str, attempt: &v1::Attempt, energy_j: Option<f64>) {
        if !attempt.gpu_ids.is_empty() {
            let usage = self.usage.entry(owner.into()).or_default();
            *usage = aged(*usage, self.now.unix_ms);
            add(usage, attempt, attempt.finished_at_ms);
            usage.energy_j = energy_j.map(|joules| joules + usage.energy_j.unwrap_or(0.0)).or(usage.energy_j);
            self.batch.charged.insert(owner.into());
        }
    }

    pub(crate) fn list_usage(&self) -> Vec<Usage> {
        let known = self.users.keys().map(|name| (&**name, Default::default()));
        let mut all: BTreeMap<&str, (UsageRecord, u32)> = known.collect();
        all.extend(self.usage.iter().map(|(name, usage)| (&**name, (aged(*usage, self.now.unix_ms), 0))));
        for (id, point) in &self.running {
            let Some((_, attempt)) = self.attempt(*point, *id) else { continue };
            let (usage, gpus_now) = all.entry(&self.jobs[&point.job].record.owner).or_default();
            add(usage, attempt, self.now.unix_ms);
            *gpus_now += attempt.gpu_ids.len() as u32;
        }
        let describe = |(name, (usage, gpus_now)): (&str, (UsageRecord, u32))| Usage {
            user: if name.is_empty() { ADMIN } else { name }.to_owned(),
            gpu_hours: usage.gpu_seconds / 3600.0,
            decayed_gpu_hours: usage.decayed_gpu_seconds / 3600.0,
            energy_j: usage.energy_j,
            gpus_now,
            max_gpus: self.users.get(name).and_then(|user| user.max_gpus),
        };
        all.into_iter().map(describe).collect()
    }
}
