//! Who is calling, and what they may do. The leader says which tokens count; each call is checked against that.

use crate::storage::keys::Keys;
use berth_proto::store::v1::{ClusterRecord, JobRecord};
use berth_proto::{Token, fingerprint};
use std::collections::HashMap;
use std::sync::{Arc, PoisonError, RwLock};
use tokio::sync::watch;
use tonic::{Request, Status};

/// The admin's name in listings, which no user can have.
pub(crate) const ADMIN: &str = "admin";

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Role {
    #[default]
    Admin,
    Agent,
    /// With the id from which on the jobs under that name are theirs.
    User(Arc<str>, u64),
}

/// The holder of an accepted token.
#[derive(Clone)]
pub(crate) struct Caller {
    pub role: Role,
    /// Turns true when the token is revoked.
    revoked: watch::Sender<bool>,
}

/// By the hash of the token's secret, which also keeps the time of a look-up from telling anything about it.
#[derive(Default)]
pub(crate) struct Access(RwLock<HashMap<[u8; 32], Caller>>);

impl Role {
    /// As records spell it.
    pub(crate) fn owner(&self) -> &str {
        if let Role::User(name, _) = self { name } else { "" }
    }

    pub(crate) fn first_job(&self) -> u64 {
        if let Role::User(_, first_job) = self { *first_job } else { 0 }
    }

    pub(crate) fn has_submitted(&self, job: &JobRecord) -> bool {
        *self != Role::Agent && self.owner() == job.owner && job.id >= self.first_job()
    }

    pub(crate) fn may_use(&self, job: &JobRecord) -> bool {
        *self == Role::Admin || self.has_submitted(job)
    }

    pub(crate) fn check_owns(&self, job: &JobRecord) -> Result<(), Status> {
        let whose = match job.owner.as_str() {
            "" => "the admin",
            owner if owner == self.owner() => "an earlier user of your name",
            owner => owner,
        };
        let refusal =
            || Status::permission_denied(format!("job {} belongs to {whose}: you can only see its state", job.id));
        self.may_use(job).then_some(()).ok_or_else(refusal)
    }

    pub(crate) fn check_is_admin(&self) -> Result<(), Status> {
        let refusal = || Status::permission_denied("only the admin may do this: use the controller's admin.token");
        (*self == Role::Admin).then_some(()).ok_or_else(refusal)
    }
}

impl Caller {
    pub fn of<T>(request: &Request<T>) -> Result<Caller, Status> {
        request.extensions().get().cloned().ok_or_else(|| Status::unauthenticated("the call has no token"))
    }

    pub async fn revoked(&self) -> Status {
        let _ = self.revoked.subscribe().wait_for(|revoked| *revoked).await;
        Status::unauthenticated("this token has been revoked")
    }
}

impl Access {
    /// Tokens that are no longer among these are revoked, which ends their open calls.
    pub fn set(&self, keys: &Keys, cluster: &ClusterRecord, users: impl Iterator<Item = ([u8; 32], Role)>) {
        let own = [
            (Role::Admin, keys.admin_token(cluster.admin_generation)),
            (Role::Agent, keys.join_token(cluster.join_generation)),
        ];
        let own = own.map(|(role, token)| (fingerprint(&token.secret), role));
        let mut accepted = self.0.write().unwrap_or_else(PoisonError::into_inner);
        let mut earlier = std::mem::take(&mut *accepted);
        for (hash, role) in own.into_iter().chain(users) {
            accepted.insert(hash, earlier.remove(&hash).unwrap_or(Caller { role, revoked: Default::default() }));
        }
        earlier.values().for_each(|caller| _ = caller.revoked.send_replace(true));
    }

    /// Adds the [`Caller`] to the request, if its token is of the kind that the service is for.
    pub fn admit(&self, mut request: Request<()>, for_agents: bool) -> Result<Request<()>, Status> {
        let header = request.metadata().get("authorization").and_then(|value| value.to_str().ok());
        let token = header.and_then(|value| Token::parse(value.strip_prefix("Bearer ")?));
        let accepted = self.0.read().unwrap_or_else(PoisonError::into_inner);
        let wanted = if for_agents {
            "the controller's join.token"
        } else {
            "one from `ctl users add`, or the controller's admin.token"
        };
        let Some(caller) = token.and_then(|token| accepted.get(&fingerprint(&token.secret))) else {
            return Err(Status::unauthenticated(format!(
                "the controller doesn't accept this token, or no longer: use {wanted}"
            )));
        };
        let kind = match (&caller.role, for_agents) {
            (Role::Admin, true) => "the admin token",
            (Role::User(..), true) => "a user's token",
            (Role::Agent, false) => "the join token",
            _ => {
                request.extensions_mut().insert(caller.clone());
                return Ok(request);
            }
        };
        Err(Status::permission_denied(format!("this is {kind}: use {wanted}")))
    }
}
