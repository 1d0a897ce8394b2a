//! The `berth.v1` gRPC API and the controller's stored records, kept apart, and their conversion to the model.

pub mod stored;

pub mod trace;
pub mod wire;

/// Raised with every change to what agents and controllers say to each other. Each refuses any other.
pub const PROTOCOL_VERSION: u32 = 5;
/// For a synced directory: the sum of its files, and the archive of them.
pub const MAX_SNAPSHOT_BYTES: u64 = 256 << 20;
pub const MAX_SNAPSHOT_ARCHIVE_BYTES: u64 = 2 * MAX_SNAPSHOT_BYTES;
/// In the metadata of an UNAVAILABLE, for a call that reached no leader.
pub const NOTHING_DONE: &str = "berth-nothing-done";
/// A job with a million values read from a file must fit.
pub const MAX_MESSAGE_BYTES: usize = 64 << 20;
/// So that a chunk of a log is one frame.
pub const MAX_FRAME_BYTES: u32 = 512 << 10;
/// How long a shell waits for its user after a controller or its agent has gone.
pub const SHELL_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(600);
/// For gRPC reflection.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.pb"));

#[allow(clippy::all)]
pub mod v1 {
    include!(concat!(env!("OUT_DIR"), "/berth.v1.rs"));
}

#[allow(clippy::all)]
pub mod store {
    pub mod v1 {
        include!(concat!(env!("OUT_DIR"), "/berth.store.v1.rs"));
    }
}
