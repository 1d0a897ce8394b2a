//! A live job's timeout, the time that it has left, and how long its GPUs have been idle, in words.

use berth_model::text::show_duration;
use berth_proto::v1;
use std::time::Duration;

/// Most jobs begin with a pause as short as this.
pub const NOTABLY_IDLE_MS: u64 = 10_000;
pub const NAMES: [&str; 3] = ["timeout", "time left", "GPUs idle"];

/// They are in the order of [`NAMES`].
pub fn in_words(job: &v1::Job) -> [Option<String>; 3] {
    let v1::TimeLimits { timeout_ms, left_ms, idle_ms } = job.time_limits.unwrap_or_default();
    let idle_ms = idle_ms.filter(|ms| *ms >= NOTABLY_IDLE_MS);
    [timeout_ms, left_ms, idle_ms].map(|ms| Some(show_duration(Duration::from_secs(ms?.div_ceil(1000)))))
}

/// Gives `idle for 5m, 1h left of 2h`, or as much of that as there is.
pub fn summary(job: &v1::Job) -> Option<String> {
    let [timeout, left, idle] = in_words(job);
    let limit =
        timeout.map(|timeout| left.map_or(format!("timeout {timeout}"), |left| format!("{left} left of {timeout}")));
    idle.map(|idle| format!("idle for {idle}"))
        .into_iter()
        .chain(limit)
        .reduce(|idle, limit| format!("{idle}, {limit}"))
}
