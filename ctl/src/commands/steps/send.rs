//! Stands for a step on another node: it has that one's output and status, and passes signals on to it.

use super::{ERRORS, OUTPUT, SIGNAL, STEP, Step, channel, stop_signals};
use anyhow::{Context, Result};
use berth_spec::STEPS_KEY;
use futures_util::StreamExt;
use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use tokio::net::TcpStream;

/// Gives the variables that the process was started with, whatever it has done to them since.
fn first_variables(pid: &str) -> Result<BTreeMap<OsString, OsString>> {
    let entry = |entry: &[u8]| {
        let (name, value) = entry.split_at(entry.iter().position(|byte| *byte == b'=')?);
        Some((OsStr::from_bytes(name).into(), OsStr::from_bytes(&value[1..]).into()))
    };
    Ok(std::fs::read(format!("/proc/{pid}/environ"))?.split(|byte| *byte == 0).filter_map(entry).collect())
}

pub async fn send(script_pid: &str, address: &str, words: &[OsString]) -> Result<u8> {
    let first = first_variables(script_pid)?;
    let key = first.get(OsStr::new(STEPS_KEY)).context("the job has no key for steps")?;
    let home = first.get(OsStr::new("PWD")).and_then(|path| Path::new(path).canonicalize().ok()).unwrap_or_default();
    let here = std::env::current_dir()?;
    let step = Step {
        words: words.to_vec(),
        changed: std::env::vars_os().filter(|(name, value)| first.get(name) != Some(value) && name != "PWD").collect(),
        removed: first.keys().filter(|name| std::env::var_os(name).is_none()).cloned().collect(),
        directory: here.strip_prefix(home).map_or(here.clone(), |within| Path::new(".").join(within)),
    };
    let (mut receiver, mut sender) = channel::open(TcpStream::connect(address).await?, key.as_bytes()).await?;
    let mut signals = stop_signals()?;
    sender.send(STEP, &serde_json::to_vec(&step)?).await?;
    tokio::spawn(async move {
        while let Some(signal) = signals.next().await {
            let _ = sender.send(SIGNAL, &[signal.as_raw() as u8]).await;
        }
    });
    loop {
        match receiver.receive().await? {
            (OUTPUT, data) => std::io::stdout().write_all(&data).and_then(|()| std::io::stdout().flush())?,
            (ERRORS, data) => std::io::stderr().write_all(&data)?,
            (_, status) => return status.first().copied().context("it has no status"),
        }
    }
}
