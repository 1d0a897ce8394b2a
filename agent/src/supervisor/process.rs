//! The supervisor process on a node: it claims a task, sees it through, and writes its exit record.

use super::spawn::open_streams;
use super::watch::{LOOK_AGAIN, Watch};
use super::*;
use crate::host::locks::Locks;
use berth_host::sys;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use std::fs;
use std::io::{self, BufRead, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Instant;

const EXIT_RECORD_BYTES: usize = 2048;

/// Sees through each launch that comes on standard input, one after another, until the agent hangs up.
pub fn supervise(parent_cgroup: Option<PathBuf>) -> io::Result<()> {
    let signals = claim_task()?;
    // Entering a cgroup takes milliseconds, which is why supervisors are started ahead of need, and used again.
    let cgroup = cgroup::enter(parent_cgroup);
    let result = serve(&signals, cgroup.as_deref());
    cgroup.inspect(|path| cgroup::leave(path));
    result
}

/// What a `renice` or `taskset` of one job's process tree would pass on to the next job, and so to its figures.
fn inheritable_traits() -> impl PartialEq {
    let files = ["limits", "oom_score_adj", "cgroup"].map(|file| fs::read(Path::new("/proc/self").join(file)).ok());
    (rustix::process::getpriority_process(None).ok(), rustix::thread::sched_getaffinity(None).ok(), files)
}

fn serve(signals: &File, cgroup: Option<&Path>) -> io::Result<()> {
    let agent = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let first_traits = inheritable_traits();
    for line in io::BufReader::new(&agent).split(b'\n') {
        take_task(serde_json::from_slice(&line?)?, &agent, signals, cgroup.map(Path::to_owned))?;
        std::env::set_current_dir("/")?;
        if inheritable_traits() != first_traits {
            break;
        }
        // A second empty line says that it is free again.
        writeln!(&agent)?;
    }
    Ok(())
}

/// Gives the file from which its signals are read.
pub(super) fn claim_task() -> io::Result<File> {
    let signals = sys::take_over_signals()?;
    let _ = rustix::process::setsid();
    let _ = rustix::thread::set_name(c"berth-task");
    rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
    Ok(signals)
}

fn take_task(launch: Launch, mut agent: &UnixStream, signals: &File, cgroup: Option<PathBuf>) -> io::Result<()> {
    let claimed = Locks::open(&launch.lock_dir).and_then(|locks| {
        locks.share(&launch.locks)?;
        let record = TaskRecord {
            supervisor: std::process::id(),
            cgroup,
            has_container: launch.has_container,
            ..Default::default()
        };
        Ok((locks, open_streams(&launch)?, claim(&launch.directory, record)?))
    });
    // An empty line means that the directory is there, whichever supervisor made it. A number is an errno.
    let problem = match &claimed {
        Err(error) if !launch.directory.exists() => {
            error.raw_os_error().map_or(error.to_string(), |errno| errno.to_string())
        }
        _ => String::new(),
    };
    let _ = writeln!(agent, "{problem}");
    let (locks, streams, (listener, log)) = claimed?;

    let mut watch = Watch::new(&launch, listener, log, None);
    let (mut end, mut duration) = watch.run(streams, signals)?;
    let mut warning = None;
    if launch.has_container {
        let began = Instant::now();
        while !container::remove(&launch.directory) && launch.directory.exists() {
            watch.agents.hear();
            if began.elapsed() > STUCK_AFTER {
                watch.agents.announce(STUCK);
            }
            std::thread::sleep(LOOK_AGAIN);
        }
        if let Some(ending) = container::ending(&launch.directory) {
            end = ending.end;
            duration = ending.duration;
            warning = ending.warning;
        }
    }
    // A quick task ends before the agent that launched it has connected to its socket.
    let has_agent = watch.agents.are_there() || is_open(agent);
    if let Some(settings) = launch.settings.as_ref().filter(|settings| !has_agent && settings.exists()) {
        let _ = Command::new(OWN_BINARY).arg(RESTORE_COMMAND).arg(settings).stdin(Stdio::null()).status();
    }
    drop(locks);
    let (mut exit, _agents) = watch.finish(end, duration);
    exit.warnings.extend(warning);
    // Where even the room that was set aside isn't enough, the status waits here rather than being lost.
    while write_exit(&launch.directory, &exit).is_err() && launch.directory.exists() {
        std::thread::sleep(LOOK_AGAIN);
    }
    Ok(())
}

fn is_open(socket: &UnixStream) -> bool {
    poll(&mut [PollFd::new(socket, PollFlags::RDHUP)], Some(&Timespec::default())) == Ok(0)
}

fn write_exit(directory: &Path, exit: &Exit) -> io::Result<()> {
    let staged = directory.join(STAGED_EXIT);
    File::options()
        .write(true)
        .create(true)
        .truncate(false)
        .open(&staged)?
        .write_all_at(&serde_json::to_vec(exit)?, 0)?;
    fs::rename(staged, directory.join("exit.json"))
}

/// The directory appears complete or not at all, and only once, so a task can't be started twice.
pub(super) fn claim(directory: &Path, record: TaskRecord) -> io::Result<(UnixListener, File)> {
    let staged = directory.with_added_extension(std::process::id().to_string());
    let prepare = || {
        fs::create_dir_all(&staged)?;
        let listener = UnixListener::bind(socket_path(&File::open(&staged)?))?;
        listener.set_nonblocking(true)?;
        let record = TaskRecord { boot_id: berth_host::boot_id()?, ..record };
        fs::write(staged.join("task.json"), serde_json::to_vec(&record)?)?;
        fs::write(staged.join(STAGED_EXIT), [b' '; EXIT_RECORD_BYTES])?;
        let log = File::create(staged.join("log"))?;
        fs::rename(&staged, directory)?;
        Ok((listener, log))
    };
    prepare().inspect_err(|_| _ = fs::remove_dir_all(&staged))
}
