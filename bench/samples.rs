//! Times and sizes, and what is said about them.

use std::time::UNIX_EPOCH;

pub fn now_ms() -> f64 {
    UNIX_EPOCH.elapsed().unwrap().as_secs_f64() * 1e3
}

pub fn percentile(samples: &[f64], share: f64) -> f64 {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[((sorted.len() - 1) as f64 * share) as usize]
}

/// In steps of 10 ms.
pub fn cpu_seconds(pid: u32) -> f64 {
    let clock = std::fs::read_to_string(format!("/proc/{pid}/stat")).unwrap();
    let ticks =
        clock.rsplit_once(") ").unwrap().1.split(' ').skip(11).take(2).map(|ticks| ticks.parse::<f64>().unwrap());
    ticks.sum::<f64>() / 100.0
}

/// A line of one of the files under /proc/PID.
pub fn memory_mib(pid: u32, file: &str, line: &str) -> f64 {
    let text = std::fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap();
    let kib = text
        .lines()
        .find_map(|it| it.strip_prefix(line)?.strip_prefix(':')?.trim().strip_suffix(" kB")?.parse::<f64>().ok());
    kib.unwrap() / 1024.0
}
