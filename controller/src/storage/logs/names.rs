//! The objects' names.

use berth_model::{AllocationId, AttemptId, LogId};

pub(crate) const LOGS: &str = "logs/";
pub(crate) const OUTPUTS: &str = "outputs/";
pub(crate) const READINGS: &str = "readings/";
pub(crate) const SNAPSHOTS: &str = "snapshots/";

pub(super) fn object_name(log: LogId) -> String {
    format!("{LOGS}{}/{}", log.number() >> 12, log.file_name())
}

pub(super) fn partial_name(log: LogId) -> String {
    object_name(log) + ".partial"
}

pub(crate) fn outputs_name(attempt: AttemptId) -> String {
    format!("{OUTPUTS}{}/{attempt}.tar", attempt.0 >> 12)
}

pub(crate) fn history_name(attempt: AttemptId) -> String {
    format!("{READINGS}{}/{attempt}.pb", attempt.0 >> 12)
}

pub(crate) fn snapshot_name(name: &str) -> String {
    format!("{SNAPSHOTS}{name}.sealed")
}

pub(crate) fn snapshot_of(object: &str) -> Option<&str> {
    let (name, extension) = object.strip_prefix(SNAPSHOTS)?.split_once('.')?;
    (matches!(extension, "sealed" | "tar") && name.len() == 40 && hex::decode(name).is_ok()).then_some(name)
}

/// The folders that a log lies in, and for a run its outputs and readings.
pub(super) fn shelves(log: LogId) -> [String; 3] {
    [LOGS, OUTPUTS, READINGS].map(|folder| format!("{folder}{}/", log.number() >> 12))
}

/// The log that an object is, or for outputs and readings the log of their attempt.
pub(crate) fn log_of(object: &str) -> Option<LogId> {
    let (path, extension) = object.split_once('.')?;
    let [folder, shelf, id] = path.split('/').collect::<Vec<_>>()[..] else { return None };
    let id = id.parse::<u64>().ok().filter(|id| (id >> 12).to_string() == shelf)?;
    match (folder, extension) {
        ("logs", "run" | "run.partial") | ("outputs", "tar") | ("readings", "pb") => Some(LogId::Run(AttemptId(id))),
        ("logs", "server" | "server.partial") => Some(LogId::Server(AllocationId(id))),
        _ => None,
    }
}

/// The object store may be a directory in which people keep files of their own.
pub(crate) fn is_berths(name: &str) -> bool {
    log_of(name).is_some() || snapshot_of(name).is_some() || crate::storage::blobs::blob_of(name).is_some()
}
