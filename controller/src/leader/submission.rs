//! The part of a submit or a retry that needn't hold up the leader's task.

use super::{NewJob, Retry};
use crate::auth::Role;
use crate::error::{Answer, Error};
use crate::storage::Storage;
use crate::storage::logs::snapshot_name;
use crate::storage::recall::Recalled;
use berth_model::{Counts, JobId, JobRecord, Progress, Target};
use berth_proto::store::v1::Definition;
use berth_proto::v1;
use berth_spec::Plan;
use std::collections::{BTreeMap, BTreeSet};

/// This is more than the kernel lets a process have by default.
const MAX_ENVIRONMENT_BYTES: usize = 2 << 20;

pub(crate) fn check_key(key: &str) -> Answer<()> {
    if (8..=128).contains(&key.len()) { Ok(()) } else { Err(Error::BadKey) }
}

fn label(text: &str) -> String {
    text.chars().take(200).collect()
}

/// It does all but `reuse`, which needs the logs.
pub async fn prepare(storage: &Storage, request: v1::SubmitRequest, role: &Role) -> Answer<NewJob> {
    check_key(&request.key)?;
    let environment = request.environment.unwrap_or_default();
    if prost::Message::encoded_len(&environment) > MAX_ENVIRONMENT_BYTES {
        return Err(Error::EnvironmentTooLarge);
    }
    let generation = *storage.generation.borrow();
    let definition = Definition { job_json: request.job_json, job_file: request.job_file };
    let (definition_name, mut blobs) = storage.prepare_blob(generation.blobs, &definition).await?;
    let (environment_name, more_blobs) = storage.prepare_blob(generation.blobs, &environment).await?;
    blobs.extend(more_blobs);
    let plan = match storage.plans.get(&definition_name) {
        Some(plan) => plan,
        None => {
            let checked = storage.compute(move || Plan::from_submitted_json(&definition.job_json)).await;
            let plan = checked.map_err(|error| Error::BadJob(error.to_string()))?;
            let plan = plan.map_err(|diagnostic| Error::BadJob(diagnostic.to_string()))?;
            storage.share_plan(definition_name.clone(), plan)
        }
    };
    let spec = &plan.spec;
    let snapshot = spec.sync.then(|| role.snapshot_name(&storage.keys, generation.snapshots, &request.snapshot_sha256));
    if let Some(snapshot) = &snapshot
        && storage.db.objects.describe(&snapshot_name(snapshot)).await?.is_none()
    {
        return Err(Error::NoSnapshot);
    } else if request.interactive && (spec.is_sweep || spec.run.is_none() || spec.has_warmup()) {
        return Err(Error::NotAShell);
    } else if request.interactive && plan.lanes()[0].request.nodes > 1 {
        return Err(Error::ShellOfSeveralNodes);
    }
    let owner = role.owner();
    let record = JobRecord {
        name: label(&spec.name),
        submitter: label(owner.user().map_or(&request.user, |name| name)),
        owner,
        snapshot,
        traceparent: berth_proto::trace::current_or(&request.traceparent),
        is_interactive: request.interactive,
        progress: Progress { counts: Counts::all_pending(plan.total()), ..Progress::default() },
        is_sweep: spec.is_sweep,
        has_server: spec.has_server(),
        is_service: spec.is_service(),
        is_search: spec.search.is_some(),
        notify: spec.notify.as_deref().cloned(),
        has_warmup: spec.has_warmup(),
        definition: definition_name,
        environment: environment_name,
        ..JobRecord::default()
    };
    Ok(NewJob {
        key: request.key,
        earlier: recall_all(storage, [&spec.after[..], &spec.after_any].concat()).await?,
        record,
        plan,
        environment,
        blobs,
        reused: Vec::new(),
        allow_unplaceable: request.allow_unplaceable,
        role: role.clone(),
        generation,
        reused_from: None,
    })
}

async fn recall_all(storage: &Storage, jobs: Vec<u64>) -> Answer<BTreeMap<JobId, Recalled>> {
    let mut recalled = BTreeMap::new();
    for job in BTreeSet::from_iter(jobs.into_iter().map(JobId)) {
        recalled.insert(job, storage.recall(job).await?);
    }
    Ok(recalled)
}

pub async fn prepare_retry(storage: &Storage, role: Role, target: Target, key: String) -> Answer<Retry> {
    let job = storage.recall_whole(target.job).await?.ok_or(Error::NoSuchJob(target.job))?;
    let earlier = recall_all(storage, job.plan.spec.after.clone()).await?;
    Ok(Retry { role, target, key, job, earlier })
}
