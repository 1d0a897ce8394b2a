//! Who is calling, and what they may do. The leader says which tokens count; each call is checked against that.

use crate::error::{Answer, Error};
use crate::storage::keys::Keys;
use berth_client::{Token, fingerprint};
use berth_model::{JobId, JobRecord, Owner};
use berth_proto::store::v1::ClusterRecord;
use parking_lot::RwLock;
use std::collections::HashMap;
use std::sync::Arc;
use tokio::sync::watch;
use tonic::{Request, Status};

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Role {
    #[default]
    Admin,
    Agent,
    /// The jobs under that name are theirs from `first_job` on.
    User {
        name: Arc<str>,
        first_job: JobId,
        is_admin: bool,
    },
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
    /// Gives whose the jobs are that it submits.
    pub(crate) fn owner(&self) -> Owner {
        if let Role::User { name, .. } = self { Owner::User(name.clone()) } else { Owner::Admin }
    }

    /// Each owner has names of their own, so that knowing a hash gives nobody another's files.
    pub(crate) fn snapshot_name(&self, keys: &Keys, generation: u64, sha256: &[u8]) -> String {
        let whose = match self {
            Role::User { name, first_job, .. } => format!("{name} {first_job}"),
            Role::Admin | Role::Agent => " 0".to_owned(),
        };
        keys.snapshot_name(&whose, generation, sha256)
    }

    pub(crate) fn has_submitted(&self, job: &JobRecord) -> bool {
        match self {
            Role::Admin => job.owner == Owner::Admin,
            Role::Agent => false,
            Role::User { name, first_job, .. } => job.owner.user() == Some(name) && job.id >= *first_job,
        }
    }

    pub(crate) fn is_admin(&self) -> bool {
        matches!(self, Role::Admin | Role::User { is_admin: true, .. })
    }

    pub(crate) fn may_use(&self, job: &JobRecord) -> bool {
        self.is_admin() || self.has_submitted(job)
    }

    pub(crate) fn check_owns(&self, job: &JobRecord) -> Answer<()> {
        let whose = match &job.owner {
            _ if self.may_use(job) => return Ok(()),
            Owner::Admin => "the admin",
            owner if *owner == self.owner() => "an earlier user of your name",
            Owner::User(name) => name,
        };
        Err(Error::NotYours { job: job.id, whose: whose.to_owned() })
    }

    pub(crate) fn check_is_admin(&self) -> Answer<()> {
        if self.is_admin() { Ok(()) } else { Err(Error::AdminOnly) }
    }
}

impl Caller {
    pub fn of<T>(request: &Request<T>) -> Result<Caller, Status> {
        request.extensions().get().cloned().ok_or_else(|| Status::unauthenticated("the call has no token"))
    }

    pub async fn revoked(&self) -> Status {
        let _ = self.revoked.subscribe().wait_for(|revoked| *revoked).await;
        Error::Revoked.into()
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
        let mut accepted = self.0.write();
        let mut earlier = std::mem::take(&mut *accepted);
        for (hash, role) in own.into_iter().chain(users) {
            // One who is no longer an admin loses the calls that are open, too.
            let is_demoted = earlier.get(&hash).is_some_and(|caller| caller.role.is_admin() && !role.is_admin());
            let kept = if is_demoted { None } else { earlier.remove(&hash) };
            accepted.insert(hash, Caller { role, revoked: kept.map(|caller| caller.revoked).unwrap_or_default() });
        }
        for caller in earlier.values() {
            caller.revoked.send_replace(true);
        }
    }

    /// Adds the [`Caller`] to the request, if its token is of the kind that the service is for.
    pub fn admit(&self, mut request: Request<()>, for_agents: bool) -> Result<Request<()>, Status> {
        let header = request.metadata().get("authorization").and_then(|value| value.to_str().ok());
        let token = header.and_then(|value| Token::parse(value.strip_prefix("Bearer ")?));
        let accepted = self.0.read();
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
            (Role::User { .. }, true) => "a user's token",
            (Role::Agent, false) => "the join token",
            _ => {
                request.extensions_mut().insert(caller.clone());
                return Ok(request);
            }
        };
        Err(Status::permission_denied(format!("this is {kind}: use {wanted}")))
    }
}
