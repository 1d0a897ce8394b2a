//! A job can send its supervisor SIGSTOP, and would then outlast its timeout and every cancel.

use crate::host::processes::{self, Process};
use rustix::process::Signal;
use std::convert::Infallible;
use std::time::Duration;

const LOOK_INTERVAL: Duration = Duration::from_secs(1);
/// One that is found stopped this often in a row is being kept so.
const MOST_TIMES: u32 = 5;

/// Wakes the supervisor whenever it is stopped. If that doesn't last, it is killed, and the agent ends its task.
pub(super) async fn keep_running(supervisor: u32) -> Infallible {
    let mut times = 0;
    loop {
        tokio::time::sleep(LOOK_INTERVAL).await;
        if Process::find(supervisor).is_some_and(|process| process.is_stopped) {
            times += 1;
            processes::signal(&[supervisor], if times < MOST_TIMES { Signal::CONT } else { Signal::KILL });
        } else {
            times = 0;
        }
    }
}
