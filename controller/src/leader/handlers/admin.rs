//! What the admin asks for: users, tokens, and draining and removing nodes.

use crate::auth::Role;
use crate::error::{Answer, Error};
use crate::leader::Leader;
use crate::leader::policy;
use crate::leader::users::check_name;
use berth_model::text::shortened;
use berth_model::{Action, Actor, JobId, Outcome, Owner, Place, Reason};
use berth_proto::store::v1::UserRecord;
use berth_proto::v1::{self, change_user_request::Change};
use berth_proto::wire::present;
use berth_scheduler::{AllocationInfo, Input};
use std::sync::Arc;

const REASON_BYTES: usize = 200;

impl Leader {
    pub(in crate::leader) async fn change_user(
        &mut self,
        by: Owner,
        request: v1::ChangeUserRequest,
    ) -> Answer<v1::ChangeUserResponse> {
        let by = Actor::Person(by);
        let change = request.change();
        let v1::User { name, unix_account, max_gpus, is_admin, policy } = request.user.unwrap_or_default();
        let policy = policy.map(policy::to_store).map(policy::checked).transpose()?;
        let unix_account = present(unix_account);
        check_name("a user's name", &name)?;
        if let Some(account) = &unix_account {
            check_name("a Unix account", account)?;
        }
        let name = Arc::<str>::from(name);
        let owner = Owner::User(name.clone());
        // It follows from the request's key, so a request that comes twice gives one token.
        let token = self.storage.keys.user_token(&name, &request.key);
        let token_sha256 = bytes::Bytes::from(berth_client::fingerprint(&token.secret).to_vec());
        let mut response = v1::ChangeUserResponse::default();
        match (change, self.users.get(&name).cloned()) {
            (Change::Add, _) if &*name == Owner::ADMIN_NAME => return Err(Error::AdminsName),
            (Change::Add, Some(user)) if user.token_sha256 != token_sha256 => return Err(Error::UserExists(name)),
            (Change::Add, Some(_)) => response.token = token.reveal(),
            (Change::Add, None) => {
                let user = UserRecord {
                    token_sha256,
                    unix_account,
                    max_gpus,
                    is_admin,
                    policy,
                    first_job: self.cluster.next_job,
                };
                let shed = self.users.add(name.clone(), user, self.event(by, Action::UserAdded(name.clone())));
                self.apply(Input::Used(owner.clone(), -shed));
                response.token = token.reveal();
            }
            (Change::Rotate, Some(user)) => {
                let rotated = self.event(by, Action::TokenRotated(owner.clone()));
                self.users.replace(name.clone(), UserRecord { token_sha256, ..user }, rotated);
                response.token = token.reveal();
            }
            (Change::Update, Some(user)) => {
                let updated = self.event(by, Action::UserUpdated(name.clone()));
                self.users.replace(
                    name.clone(),
                    UserRecord { unix_account, max_gpus, is_admin, policy, ..user },
                    updated,
                );
            }
            (Change::Remove, _) if let Some(earlier) = self.earlier_answer(&request.key).await? => {
                response.live_jobs = earlier.count;
            }
            (Change::Remove, Some(_)) => {
                let own = self.jobs.records().filter(|job| job.owner == owner && !self.users.is_orphan(job));
                let own: Vec<JobId> = own.map(|job| job.id).collect();
                response.live_jobs = own.len() as u32;
                self.users.remove(&name, self.event(by, Action::UserRemoved(name.clone())));
                self.note_answer(request.key, None, response.live_jobs);
                for job in own {
                    self.apply_settings(job);
                }
            }
            (Change::Unspecified, _) => return Err(Error::NoChange),
            (_, None) => return Err(Error::NoSuchUser(name)),
        }
        self.batch.have_tokens_changed = true;
        self.apply(Input::Cap(owner, self.users.get(&name).and_then(|user| user.max_gpus)));
        Ok(response)
    }

    pub(in crate::leader) async fn rotate_token(&mut self, by: Owner, whose: Role, key: String) -> Answer<String> {
        let by = Actor::Person(by);
        if self.earlier_answer(&key).await?.is_none() {
            let action = if whose == Role::Admin {
                self.cluster.admin_generation += 1;
                Action::TokenRotated(Owner::Admin)
            } else {
                self.cluster.join_generation += 1;
                Action::JoinTokenRotated
            };
            self.batch.cluster_events.push(self.event(by, action));
            self.batch.have_tokens_changed = true;
            self.note_answer(key, None, 0);
        }
        let token = match whose {
            Role::Admin => self.storage.keys.admin_token(self.cluster.admin_generation),
            _ => self.storage.keys.join_token(self.cluster.join_generation),
        };
        Ok(token.reveal())
    }

    pub(in crate::leader) fn drain(
        &mut self,
        by: Owner,
        v1::DrainRequest { node, gpu, undo, reason }: v1::DrainRequest,
    ) -> Answer<v1::Node> {
        let by = Actor::Person(by);
        let name = self.nodes.find(&node)?;
        let place = Place { node: name.clone(), gpu };
        let event = self.event(by, if undo { Action::Undrained(place) } else { Action::Drained(place) });
        self.nodes.set_drained(&name, gpu, (!undo).then(|| shortened(&reason, REASON_BYTES)), event)?;
        self.nodes.tell_drained(&name);
        self.apply_all(self.nodes.availability(&name));
        Ok(self.describe_node(&name))
    }

    pub(in crate::leader) async fn remove_node(
        &mut self,
        by: Owner,
        request: v1::RemoveNodeRequest,
    ) -> Answer<v1::RemoveNodeResponse> {
        let by = Actor::Person(by);
        if let Some(earlier) = self.earlier_answer(&request.key).await? {
            return Ok(v1::RemoveNodeResponse { lost_attempts: earlier.count });
        }
        let name = self.nodes.find(&request.node)?;
        if self.nodes.session(&name).is_some() {
            return Err(Error::NodeIsConnected(name));
        }
        let allocations = self.scheduler.allocations_on(&name);
        let is_running =
            |held: &&AllocationInfo| held.attempt.is_some_and(|id| self.jobs.running_on(&name, id).is_some());
        let lost_attempts = allocations.iter().filter(is_running).count() as u32;
        for held in &allocations {
            self.declare_gone(held, Outcome::NodeLost, Reason::NodeRemoved(name.clone()));
        }
        self.apply(Input::RemoveNode(name.clone()));
        let removed = self.event(by, Action::NodeRemoved(name.clone()));
        self.nodes.remove(&name, allocations.iter().map(|held| held.allocation), removed);

        self.note_answer(request.key, None, lost_attempts);
        Ok(v1::RemoveNodeResponse { lost_attempts })
    }
}
