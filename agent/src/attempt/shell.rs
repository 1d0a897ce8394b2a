//! A shell's streams, which outlast the connection to its user, and the agent too: the supervisor holds a copy of them.

use super::allocation::cancelled;
use crate::control::ledger::Stop;
use crate::control::tunnel::Tunnel;
use crate::host::console::Console;
use crate::supervisor::Task;
use berth_proto::{SHELL_TIMEOUT, v1};
use tokio::sync::{mpsc, watch};

pub type User = (v1::Opening, Tunnel);
pub type Users = mpsc::Receiver<User>;

/// For a shell that an earlier agent started.
pub async fn adopt(task: Task, users: Users, stop: watch::Receiver<Stop>) {
    let files = task.borrow_console().await;
    match files.and_then(Console::from_files) {
        Ok(console) => serve(task, console, None, users, stop).await,
        Err(_) => task.stop(),
    }
}

/// Joins the console to each connection in turn. When it returns, a terminal is hung up.
pub async fn serve(
    task: Task,
    mut console: Console,
    mut next: Option<User>,
    mut users: Users,
    stop: watch::Receiver<Stop>,
) {
    console.far_ends.clear();
    task.deposit_console(&console.files());
    loop {
        let (_, mut tunnel) = match next.take() {
            Some(user) => user,
            None => tokio::select! {
                Some(user) = users.recv() => user,
                _ = task.exit() => return,
                () = cancelled(stop.clone()) => return,
                () = tokio::time::sleep(SHELL_TIMEOUT) => return task.stop(),
            },
        };
        let exit = tokio::select! {
            exit = tunnel.converse(&mut console, &task, || task.close_input()) => exit,
            Some(user) = users.recv() => {
                next = Some(user);
                None
            }
        };
        if let Some(exit) = exit {
            drop(console);
            return tunnel.tell_exit(exit).await;
        }
    }
}
