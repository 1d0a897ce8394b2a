//! What the admin sets for a lab: the limits for users' jobs, and the destinations of notifications.

use crate::error::{Answer, Error};
use crate::leader::Leader;
use crate::leader::destinations::MAX_DESTINATIONS;
use crate::leader::policy::{self, Rules};
use crate::leader::users::check_name;
use crate::storage::records::{CLUSTER, put};
use base64::prelude::{BASE64_STANDARD, Engine};
use berth_model::text::{short_list, show_duration};
use berth_model::{Action, Actor, JobRecord, News, Owner};
use berth_proto::store::v1::{DestinationRecord, DestinationSecrets, destination_record};
use berth_proto::stored::Record;
use berth_proto::v1::{self, change_destination_request::Change, destination::Kind};
use berth_scheduler::Refusal;
use berth_spec::Plan;
use std::sync::Arc;

const MAX_URL_BYTES: usize = 2000;

fn check_url(url: &str) -> Answer<()> {
    let is_http = reqwest::Url::parse(url).is_ok_and(|url| matches!(url.scheme(), "http" | "https"));
    if is_http && url.len() <= MAX_URL_BYTES { Ok(()) } else { Err(Error::BadUrl) }
}

impl Leader {
    /// The admin's own jobs have none.
    pub(in crate::leader) fn rules_for(&self, job: &JobRecord) -> Rules {
        match job.owner {
            Owner::Admin => Rules::default(),
            Owner::User(_) => {
                policy::merged(self.cluster.policy, self.users.user_of(job).and_then(|user| user.policy)).into()
            }
        }
    }

    pub(crate) fn policy_for(&self, caller: &Owner) -> v1::GetPolicyResponse {
        let own = caller.user().and_then(|name| self.users.get(name)?.policy);
        v1::GetPolicyResponse { cluster: self.cluster.policy.map(policy::to_wire), own: own.map(policy::to_wire) }
    }

    /// A sweep may have a million timeouts, so only those at its ends are looked at. Any other is cut to the maximum.
    pub(super) fn breach(&self, job: &JobRecord, plan: &Plan) -> Option<Refusal> {
        let timeout = |point| plan.point(point).ok()?.limits.timeout;
        if let Some(most) = job.max_timeout
            && timeout(1).max(timeout(plan.total())) > Some(most)
        {
            let message = format!("your jobs may run for at most {}", show_duration(most));
            return Some(Refusal::new(
                Some("timeout"),
                message,
                "lower it, or ask an admin; `ctl policy` shows the limits",
            ));
        }
        let known = self.destinations.all();
        let unknown = job.notify.as_ref().filter(|notify| !known.contains_key(&notify.to))?;
        let hint = if known.is_empty() {
            "an admin can add one with `ctl notify add`".to_owned()
        } else {
            format!("the destinations are {}", short_list(known.keys()))
        };
        let name = berth_model::text::shortened(&unknown.to, 100);
        Some(Refusal::new(Some("notify"), format!("there is no destination `{name}`"), &hint))
    }

    pub(in crate::leader) fn set_policy(&mut self, by: Owner, new: v1::Policy) -> Answer<()> {
        let merged = Some(policy::checked(policy::merged(self.cluster.policy, Some(policy::to_store(new))))?);
        if merged != self.cluster.policy {
            self.cluster.policy = merged;
            self.batch.cluster_events.push(self.event(Actor::Person(by), Action::PolicyChanged));
            self.batch.first.push(vec![put(CLUSTER.to_owned(), &self.cluster)].into());
        }
        Ok(())
    }

    pub(in crate::leader) async fn change_destination(
        &mut self,
        by: Owner,
        request: v1::ChangeDestinationRequest,
    ) -> Answer<v1::ChangeDestinationResponse> {
        let (change, by) = (request.change(), Actor::Person(by));
        let destination = request.destination.unwrap_or_default();
        let name = Arc::<str>::from(destination.name.as_str());
        let signing_key = self.storage.keys.signing_key(&request.key);
        let mut response = v1::ChangeDestinationResponse::default();
        if change == Change::Add && destination.kind() == Kind::Webhook {
            response.secret = format!("whsec_{}", BASE64_STANDARD.encode(&signing_key));
        }
        if self.earlier_answer(&request.key).await?.is_some() {
            return Ok(response);
        }
        match (change, self.destinations.all().get(&name).cloned()) {
            (Change::Add, None) if self.destinations.all().len() >= MAX_DESTINATIONS => {
                return Err(Error::TooManyDestinations(MAX_DESTINATIONS));
            }
            (Change::Add, earlier) => {
                check_name("a destination's name", &name)?;
                check_url(&request.url)?;
                let secrets = DestinationSecrets { url: request.url, signing_key: signing_key.into() }.to_bytes();
                let secrets_name = self.storage.keys.blob_name(0, &secrets);
                let kind = destination_record::Kind::from_str_name(destination.kind().as_str_name());
                let record = DestinationRecord {
                    kind: kind.unwrap_or_default().into(),
                    gets_faults: destination.gets_faults,
                    secrets: self.storage.keys.seal(&secrets_name, secrets)?.into(),
                    secrets_name,
                    next_events: earlier.map_or(self.cluster.next_events, |earlier| earlier.next_events),
                };
                let added = self.event(by, Action::DestinationAdded(name.clone()));
                self.destinations.replace(name, record, vec![added]);
            }
            (Change::Remove, Some(_)) => {
                self.destinations.remove(&name, self.event(by, Action::DestinationRemoved(name.clone())));
            }
            (Change::Test, Some(record)) => {
                let due = self.event(by, Action::MessageDue { to: name.clone(), news: News::Test });
                self.destinations.replace(name, record, vec![due]);
            }
            (Change::Unspecified, _) => return Err(Error::NoChange),
            (_, None) => return Err(Error::NoSuchDestination(destination.name)),
        }
        self.note_answer(request.key, None, 0);
        Ok(response)
    }
}
