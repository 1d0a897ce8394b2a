//! The objects' names.

use berth_proto::v1::LogId;

pub(crate) const LOGS: &str = "logs/";
pub(crate) const OUTPUTS: &str = "outputs/";
pub(crate) const SNAPSHOTS: &str = "snapshots/";

pub(super) fn object_name(log: LogId) -> String {
    format!("{LOGS}{}/{}", log.owner >> 12, log.file_name())
}

pub(super) fn partial_name(log: LogId) -> String {
    object_name(log) + ".partial"
}

pub(crate) fn outputs_name(attempt: u64) -> String {
    format!("{OUTPUTS}{}/{attempt}.tar", attempt >> 12)
}

pub(crate) fn snapshot_name(name: &str) -> String {
    format!("{SNAPSHOTS}{name}.tar")
}

/// The object store may be a directory in which people keep files of their own.
pub(crate) fn is_berths(name: &str) -> bool {
    let Some((path, extension)) = name.split_once('.') else { return name.starts_with(crate::records::BLOBS) };
    match (&path.split('/').collect::<Vec<_>>()[..], extension) {
        (["logs", shelf, id], "run" | "server" | "run.partial" | "server.partial")
        | (["outputs", shelf, id], "tar") => id.parse::<u64>().is_ok_and(|id| (id >> 12).to_string() == *shelf),
        (["snapshots", hash], "tar") => hash.len() == 40 && hex::decode(hash).is_ok(),
        _ => false,
    }
}
