//! Formats 1 and 2 kept all of a point's attempts in its own record, each with one node, and reasons as plain text.

use crate::storage::points::{PointKey, attempt_key};
use anyhow::{Context, Result};
use berth_model::{
    AllocationId, Attempt, AttemptId, Explanation, Grant, JobId, Member, Members, Metric, Outputs, Target, TaskName,
    Telemetry, Warning,
};
use berth_proto::store::v1::{self as store, attempt_record};
use berth_proto::stored::{PointHead, Record, read_state};
use bytes::Bytes;
use prost::Message;

#[derive(Message)]
struct OldAttempt {
    #[prost(uint64, tag = 1)]
    id: u64,
    #[prost(uint64, tag = 2)]
    allocation: u64,
    #[prost(string, tag = 3)]
    node: String,
    #[prost(uint32, repeated, tag = 4)]
    gpu_ids: Vec<u32>,
    #[prost(string, tag = 5)]
    gpu_model: String,
    #[prost(int32, tag = 6)]
    state: i32,
    #[prost(string, optional, tag = 7)]
    reason: Option<String>,
    #[prost(int32, optional, tag = 8)]
    exit_code: Option<i32>,
    #[prost(uint64, tag = 9)]
    started_at_ms: u64,
    #[prost(uint64, optional, tag = 10)]
    finished_at_ms: Option<u64>,
    #[prost(message, repeated, tag = 11)]
    metrics: Vec<attempt_record::Metric>,
    #[prost(string, repeated, tag = 12)]
    warnings: Vec<String>,
    #[prost(message, optional, tag = 13)]
    telemetry: Option<attempt_record::Telemetry>,
    #[prost(string, optional, tag = 14)]
    output_dir: Option<String>,
    #[prost(string, optional, tag = 15)]
    address: Option<String>,
    #[prost(uint64, optional, tag = 16)]
    log_bytes: Option<u64>,
    #[prost(string, optional, tag = 17)]
    reused_from: Option<String>,
    #[prost(bool, tag = 18)]
    has_outputs: bool,
    #[prost(uint32, optional, tag = 19)]
    warms_for: Option<u32>,
    #[prost(string, repeated, tag = 20)]
    outputs_left_out: Vec<String>,
    #[prost(uint32, optional, tag = 21)]
    node_gpus: Option<u32>,
}

/// Gives the records that replace this one, the head last, or `None` if it is of the present format.
pub fn convert_point(key: &str, value: Bytes) -> Result<Option<Vec<(String, Bytes)>>> {
    let PointKey { point, is_head } = PointKey::parse(key)?;
    if !is_head {
        return Ok(None);
    }
    let damaged = || format!("the stored record {key} is damaged");
    let mut stored = store::PointRecord::decode(value).with_context(damaged)?;
    let mut attempts = Vec::new();
    for old in std::mem::take(&mut stored.unconverted_attempts) {
        attempts.push(convert_attempt(OldAttempt::decode(old).with_context(damaged)?).with_context(damaged)?);
    }
    let Some((_, earlier)) = attempts.split_last() else { return Ok(None) };
    let head = PointHead::of(&PointHead::try_from(stored)?.point, &attempts);
    let earlier = earlier.iter().map(|attempt| (attempt_key(point, attempt.id), attempt.to_bytes().into()));
    Ok(Some(earlier.chain([(key.to_owned(), head.to_bytes().into())]).collect()))
}

/// Keeps of a removed job's point only what says where its files are, in the format that it has.
pub fn strip_point(value: Bytes) -> Result<Bytes> {
    let mut stripped = store::PointRecord::default();
    for old in store::PointRecord::decode(value)?.unconverted_attempts {
        let OldAttempt { id, allocation, node, reused_from, .. } = OldAttempt::decode(old)?;
        let bare = OldAttempt { id, allocation, node, reused_from, ..OldAttempt::default() };
        stripped.unconverted_attempts.push(bare.encode_to_vec().into());
    }
    Ok(stripped.encode_to_vec().into())
}

fn convert_attempt(mut old: OldAttempt) -> Result<Attempt> {
    // Format 1 told of outputs that stayed on the node only in a warning.
    if old.outputs_left_out.is_empty() {
        old.outputs_left_out.extend(old.warnings.iter().filter(|warning| warning.contains("--output-cap")).cloned());
    }
    let mut member = Member {
        node: old.node.into(),
        grants: old.gpu_ids.into_iter().map(Grant::whole).collect(),
        gpu_model: old.gpu_model,
        node_gpus: old.node_gpus,

        outputs: Outputs { directory: old.output_dir, is_shipped: old.has_outputs, left_out: old.outputs_left_out },
        ..Member::default()
    };
    if old.address.is_some() {
        member.task_mut(TaskName::Server).address = old.address;
    }
    if old.log_bytes.is_some() {
        member.task_mut(TaskName::Run).log_bytes = old.log_bytes;
    }
    let telemetry = |it: attempt_record::Telemetry| Telemetry {
        is_simulated: it.driver == "simulated",
        driver: it.driver,
        power_limit_w: it.power_limit_w,
        peak_temperature_c: it.peak_temperature_c,
        mean_clock_mhz: it.mean_clock_mhz,
        git_commit: it.git_commit,
    };
    Ok(Attempt {
        id: AttemptId(old.id),
        allocation: AllocationId(old.allocation),
        members: Members::one(member),
        state: read_state(old.state),
        reason: old.reason.as_deref().map(convert_reason),
        exit_code: old.exit_code,
        started_at_ms: old.started_at_ms,
        finished_at_ms: old.finished_at_ms,
        metrics: old.metrics.into_iter().map(|it| Metric { name: it.name, value: it.value }).collect(),
        warnings: old.warnings.into_iter().map(convert_warning).collect(),
        telemetry: old.telemetry.map(telemetry).map(Box::new),
        reused_from: old.reused_from.as_deref().map(convert_target).transpose()?,
        warms_for: old.warms_for,
        blamed: 0,
    })
}

fn convert_target(text: &str) -> Result<Target> {
    Ok(match text.split_once('.') {
        Some((job, point)) => JobId(job.parse()?).point(point.parse()?).into(),
        None => JobId(text.parse()?).into(),
    })
}

fn convert_reason(text: &str) -> Explanation {
    let reason = match text.split_once("; ") {
        Some((summary, detail)) => Explanation::new(summary).with_detail(detail),
        None => Explanation::new(text),
    };
    Explanation { is_out_of_memory: reason.summary.contains("out of memory"), ..reason }
}

fn convert_warning(text: String) -> Warning {
    if let Some((name, _)) = text.strip_prefix("metric `").and_then(|rest| rest.split_once('`')) {
        Warning::Metric { name: name.to_owned(), text }
    } else if text.starts_with("this row is reused from a run of ") {
        Warning::OtherCode(text)
    } else {
        Warning::Other(text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::storage::kv::{RedbStore, Store, Term, Unit};
    use crate::storage::migrations::{is_up_to_date, migrate};
    use crate::storage::points::{get_points, point_key};
    use crate::storage::records::{self, CLUSTER, POINTS, put};
    use crate::storage::{cold::Database, objects::Objects};
    use berth_proto::store::v1::ClusterRecord;
    use berth_proto::v1;
    use std::sync::Arc;

    /// It lands only so many units, as a store does whose writer is killed.
    struct Doomed(Box<dyn Term>, usize);

    #[tonic::async_trait]
    impl Term for Doomed {
        async fn commit(&mut self, mut units: Vec<Unit>) -> Result<()> {
            let is_whole = units.len() <= self.1;
            units.truncate(self.1);
            self.1 -= units.len();
            self.0.commit(units).await?;
            is_whole.then_some(()).context("killed")
        }

        async fn confirm(&mut self) -> Result<()> {
            Ok(())
        }

        async fn lost(&self) {}
    }

    /// The API's message still has the fields that format 2 stored, so it shows what a user saw and must see again.
    fn old_attempts(point: u32) -> Vec<v1::Attempt> {
        let attempt = |number: u32| v1::Attempt {
            id: u64::from(point * 10 + number),
            allocation: 3,
            node: "a".into(),
            gpu_ids: vec![0, 2],
            gpu_model: "A10".into(),
            state: v1::State::Failed.into(),
            reason: "exit status 1; its last lines:\na; b".into(),
            exit_code: Some(1),
            started_at_ms: 5,
            finished_at_ms: 6,
            metrics: vec![v1::Metric { name: "m".into(), value: Some(0.0) }],
            warnings: vec!["hot".into(), "metric `n`: no line".into()],
            telemetry: Some(v1::Telemetry { driver: "550".into(), git_commit: "abc".into(), ..Default::default() }),
            output_dir: "/o".into(),
            address: "a:1".into(),
            log_bytes: 9,
            reused_from: "7.2".into(),
            has_outputs: true,
            warms_for: Some(1),
            outputs_left_out: vec!["big".into()],
            node_gpus: 4,
            ..Default::default()
        };
        (0..point % 4).map(attempt).collect()
    }

    #[tokio::test]
    async fn a_migration_that_is_killed_again_and_again_loses_nothing_in_the_store_or_in_segments() {
        const POINTS_STORED: u32 = 600;
        for (moves, stride) in [(false, 37), (true, 37), (true, 1)] {
            let dir = tempfile::tempdir().unwrap();
            let store = Arc::new(RedbStore::open(&dir.path().join("store")).unwrap());
            let db = Database::new(store.clone(), Objects::in_memory(), moves);
            let mut term = store.lead(&|_| {}).await.unwrap();
            let old = |point| {
                let unconverted_attempts = old_attempts(point).iter().map(|it| it.encode_to_vec().into()).collect();
                let record = store::PointRecord { unconverted_attempts, failures: point, ..Default::default() };
                vec![(point_key(JobId(1).point(point)), Some(record.encode_to_vec().into()))]
            };
            let total = if stride == 1 { 8 } else { POINTS_STORED };
            let cluster = vec![put(CLUSTER.to_owned(), &ClusterRecord { format: 2, ..Default::default() })];
            term.commit((1..=total).map(old).chain([cluster]).collect()).await.unwrap();
            if moves {
                let moved = db.prepare_move(POINTS, "", |_, _| false).await.unwrap();
                term.commit(moved.writes(&db).await.unwrap()).await.unwrap();
            }
            assert!(get_points(&db, JobId(1)).await.is_err(), "an old record is never taken for a new one");

            let mut kills = 0;
            loop {
                let mut cluster: ClusterRecord = records::get(&db, CLUSTER).await.unwrap().unwrap();
                let mut doomed = Doomed(store.lead(&|_| {}).await.unwrap(), kills * stride);
                if migrate(&db, &mut doomed, &mut cluster).await.is_ok() {
                    assert!(is_up_to_date(&cluster) && kills > 3);
                    break;
                }
                kills += 1;
            }
            let points = get_points(&db, JobId(1)).await.unwrap();
            assert_eq!(points.len() as u32, total);
            for (number, point) in points {
                let metrics_of_warnings = std::collections::BTreeMap::from([(1, "n".to_owned())]);
                let expected = old_attempts(number).into_iter();
                let expected =
                    expected.map(|it| v1::Attempt { metrics_of_warnings: metrics_of_warnings.clone(), ..it });
                assert_eq!(point.failures, number);
                assert_eq!(Vec::from_iter(point.attempts.into_iter().map(v1::Attempt::from)), Vec::from_iter(expected));
            }
        }
    }
}
