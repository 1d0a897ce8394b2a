//! The part of a submit or a retry that needn't hold up the leader's task.

use crate::api::{no_such_job, store_failed};
use crate::auth::Role;
use crate::leader::{NewJob, Retry};
use crate::storage::recall::Recalled;
use crate::storage::{Storage, off_thread};
use berth_proto::store::v1::{Definition, JobRecord};
use berth_proto::v1;
use berth_spec::{Diagnostic, Plan};
use std::collections::BTreeMap;
use tonic::Status;

/// More than the kernel lets a process have by default.
const MAX_ENVIRONMENT_BYTES: usize = 2 << 20;

pub(crate) fn check_key(key: &str) -> Result<(), Status> {
    match key.len() {
        8..=128 => Ok(()),
        _ => Err(Status::invalid_argument("`key` must be random text of 8 to 128 bytes")),
    }
}

fn label(text: &str) -> String {
    text.chars().take(200).collect()
}

impl Storage {
    /// All but `reuse`, which needs the logs.
    pub async fn prepare(&self, request: v1::SubmitRequest, role: &Role) -> Result<NewJob, Status> {
        let v1::SubmitRequest {
            key,
            job_json,
            job_file,
            environment,
            user,
            allow_unplaceable,
            snapshot_sha256,
            interactive,
            traceparent,
            ..
        } = request;
        check_key(&key)?;
        let environment = environment.unwrap_or_default();
        if prost::Message::encoded_len(&environment) > MAX_ENVIRONMENT_BYTES {
            return Err(Status::invalid_argument(
                "the environment is larger than the limit of 2 MiB: set `inherit_env: false`",
            ));
        }
        let generation = *self.generation.borrow();
        let definition = Definition { job_json, job_file };
        let (definition_name, mut blobs) =
            self.prepare_blob(generation.blobs, &definition).await.map_err(store_failed)?;
        let (environment_name, more_blobs) =
            self.prepare_blob(generation.blobs, &environment).await.map_err(store_failed)?;
        blobs.extend(more_blobs);
        let plan = match self.plans.get(&definition_name) {
            Some(plan) => plan,
            None => {
                let checked = move || Plan::from_submitted_json(&definition.job_json);
                let plan = off_thread(checked).await.map_err(|error| Status::internal(error.to_string()))?;
                let plan = plan.map_err(|error: Diagnostic| Status::invalid_argument(error.to_string()))?;
                self.plans.share(definition_name.clone(), || plan.into())
            }
        };
        let snapshot = if plan.spec.sync {
            self.keys.snapshot_name(role, generation.snapshots, &snapshot_sha256)
        } else {
            String::new()
        };
        if plan.spec.sync
            && self
                .db
                .objects
                .describe(&crate::storage::logs::snapshot_name(&snapshot))
                .await
                .map_err(store_failed)?
                .is_none()
        {
            return Err(Status::failed_precondition("the job has `sync`, but its directory hasn't been uploaded"));
        } else if interactive && (plan.spec.is_sweep || plan.spec.run.is_none() || plan.spec.has_warmup()) {
            return Err(Status::invalid_argument("a shell is one command, with no `sweep`, `repeat` or `warmup`"));
        }
        let record = JobRecord {
            owner: role.owner().to_owned(),
            snapshot,
            traceparent: berth_proto::trace::current_or(&traceparent).unwrap_or_default(),
            is_interactive: interactive,
            name: label(&plan.spec.name),
            user: label(if *role == Role::Admin { &user } else { role.owner() }),
            points: Some(v1::PointCounts { pending: plan.total(), ..Default::default() }),
            is_sweep: plan.spec.is_sweep,
            has_server: plan.spec.server.is_some(),
            is_service: plan.spec.run.is_none(),
            has_warmup: plan.spec.has_warmup(),
            definition: definition_name,
            environment: environment_name,
            ..Default::default()
        };
        let earlier = self.recall_all(plan.spec.after.iter().chain(&plan.spec.after_any)).await?;
        Ok(NewJob {
            key,
            record,
            plan,
            environment,
            blobs,
            reused: Vec::new(),
            allow_unplaceable,
            role: role.clone(),
            generation,
            earlier,
            reused_from: None,
        })
    }

    async fn recall_all(&self, jobs: impl Iterator<Item = &u64>) -> Result<BTreeMap<u64, Recalled>, Status> {
        let mut recalled = BTreeMap::new();
        for job in jobs {
            recalled.insert(*job, self.recall(*job).await.map_err(store_failed)?);
        }
        Ok(recalled)
    }

    pub async fn prepare_retry(&self, role: Role, target: v1::Target, key: String) -> Result<Retry, Status> {
        let job = self.recall_whole(target.job).await.map_err(store_failed)?.ok_or_else(|| no_such_job(target.job))?;
        let earlier = self.recall_all(job.plan.spec.after.iter()).await?;
        Ok(Retry { role, target, key, job, earlier })
    }
}
