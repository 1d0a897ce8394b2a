//! The `berth.v1` gRPC API, the controller's stored records, and how to reach a controller.

pub mod bounds;
mod connect;
mod token;
pub mod trace;

pub use connect::{ConnectError, Connection, Dialer, SERVER_NAME, choose_tls_provider};
pub use token::{Token, fingerprint};

/// Raised with every change to what agents and controllers say to each other. Each refuses any other.
pub const PROTOCOL_VERSION: u32 = 2;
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

impl v1::State {
    /// As JSON and tables spell it.
    pub fn word(self) -> String {
        self.as_str_name().trim_start_matches("STATE_").to_lowercase()
    }

    pub fn has_ended(self) -> bool {
        !matches!(self, v1::State::Unspecified | v1::State::Pending | v1::State::Running)
    }
}

impl v1::Node {
    /// As JSON and tables spell it.
    pub fn state(&self) -> &'static str {
        match (self.reachable, self.draining) {
            (false, _) => "unreachable",
            (true, true) => "draining",
            (true, false) => "ready",
        }
    }
}

impl v1::node::gpu::State {
    /// As JSON and tables spell it.
    pub fn word(self) -> String {
        self.as_str_name().trim_start_matches("STATE_").to_lowercase()
    }
}

impl v1::PointCounts {
    pub fn by_state(&self) -> [(v1::State, u32); 8] {
        use v1::State::*;
        [
            (Pending, self.pending),
            (Running, self.running),
            (Succeeded, self.succeeded),
            (Failed, self.failed),
            (TimedOut, self.timed_out),
            (Cancelled, self.cancelled),
            (Skipped, self.skipped),
            (Lost, self.lost),
        ]
    }

    pub fn ended(&self) -> u32 {
        self.total() - self.pending - self.running
    }

    pub fn total(&self) -> u32 {
        self.by_state().iter().map(|(_, count)| count).sum()
    }
}

impl v1::Attempt {
    /// What it counts as in caps, fair share and usage.
    pub fn charged_gpus(&self) -> u32 {
        self.node_gpus.max(self.gpu_ids.len() as u32)
    }

    /// Its own, and that of its server, if it has one.
    pub fn logs(&self) -> [v1::LogId; 2] {
        [v1::LogId::run(self.id), v1::LogId::server(self.allocation)]
    }

    /// Whether the controller is sent all of its output directory.
    pub fn ships_all_outputs(&self) -> bool {
        self.has_outputs && self.outputs_left_out.is_empty()
    }
}

impl v1::LogId {
    pub fn run(attempt: u64) -> Self {
        Self { owner: attempt, kind: v1::log_id::Kind::Run.into() }
    }

    /// On the node and on the controller. Both have stored logs under it, so it can't change.
    pub fn file_name(self) -> String {
        format!("{}.{}", self.owner, if self.kind() == v1::log_id::Kind::Server { "server" } else { "run" })
    }

    pub fn server(allocation: u64) -> Self {
        Self { owner: allocation, kind: v1::log_id::Kind::Server.into() }
    }
}

impl From<v1::frame::Kind> for v1::Frame {
    fn from(kind: v1::frame::Kind) -> Self {
        Self { kind: Some(kind) }
    }
}

impl std::fmt::Display for v1::Target {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}", self.job)?;
        self.point.iter().try_for_each(|point| write!(f, ".{point}"))
    }
}

pub fn unix_time_ms() -> u64 {
    std::time::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_millis() as u64)
}

/// Changes when the machine restarts, which is the one sure sign that its processes are gone.
pub fn boot_id() -> std::io::Result<String> {
    Ok(std::fs::read_to_string("/proc/sys/kernel/random/boot_id")?.trim().to_owned())
}

/// 128 random bits as text.
pub fn random_id() -> std::io::Result<String> {
    let bits = ring::rand::generate::<[u8; 16]>(&ring::rand::SystemRandom::new());
    Ok(hex::encode(bits.map_err(|_| std::io::Error::other("the system gives no random numbers"))?.expose()))
}
