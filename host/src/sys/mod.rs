//! The calls to the kernel and to NVML that have no safe wrapper. This is the only `unsafe` code in Berth.
#![allow(unsafe_code)]

pub mod bpf;
pub mod nvml;

use nix::unistd::{self, Gid, Uid};
use rustix::process::{Resource, Rlimit, Signal};
use std::fs::File;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::process::CommandExt;
use std::process::Command;

/// The limits that a job inherits. `NPROC` counts all of a user's processes, so it isn't the job's to carry along.
pub const RESOURCES: [(&str, Resource); 8] = [
    ("AS", Resource::As),
    ("CORE", Resource::Core),
    ("CPU", Resource::Cpu),
    ("DATA", Resource::Data),
    ("FSIZE", Resource::Fsize),
    ("MEMLOCK", Resource::Memlock),
    ("NOFILE", Resource::Nofile),
    ("STACK", Resource::Stack),
];

fn check(result: libc::c_int) -> io::Result<libc::c_int> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

fn signal_set(signals: &[libc::c_int]) -> libc::sigset_t {
    let mut set = MaybeUninit::uninit();
    // SAFETY: `sigemptyset` initialises the set, and `sigaddset` only changes it.
    unsafe {
        libc::sigemptyset(set.as_mut_ptr());
        for signal in signals.iter() {
            let _ = libc::sigaddset(set.as_mut_ptr(), *signal);
        }
        set.assume_init()
    }
}

/// Blocks the signals that would end a supervisor, and gives a file from which those that it heeds are read.
pub fn take_over_signals() -> io::Result<File> {
    let heeded = [libc::SIGCHLD, libc::SIGHUP, libc::SIGTERM, libc::SIGUSR1, libc::SIGUSR2];
    let blocked = signal_set(&[&heeded[..], &[libc::SIGINT, libc::SIGQUIT, libc::SIGXFSZ]].concat());
    // SAFETY: the sets are valid for the calls, and the new descriptor has no other owner.
    unsafe {
        // If this were inherited as ignored, the kernel would discard exit statuses.
        libc::signal(libc::SIGCHLD, libc::SIG_DFL);
        check(libc::sigprocmask(libc::SIG_BLOCK, &blocked, std::ptr::null_mut()))?;
        let heard = signal_set(&heeded);
        let descriptor = check(libc::signalfd(-1, &heard, libc::SFD_CLOEXEC | libc::SFD_NONBLOCK))?;
        Ok(File::from_raw_fd(descriptor))
    }
}

/// What a job's first process gets between fork and exec.
#[derive(Default)]
pub struct PreExec {
    pub umask: Option<u32>,
    pub limits: Vec<(Resource, Rlimit)>,
    /// Their `cgroup.procs`.
    pub cgroups: Vec<File>,
    pub cpus: Option<rustix::thread::CpuSet>,
    pub account: Option<(Uid, Gid, Vec<Gid>)>,
    /// Whether its standard input becomes its controlling terminal.
    pub has_terminal: bool,
}

/// Makes `command` start in a session of its own, with no signal ignored or blocked, and die with its parent.
pub fn start_clean(command: &mut Command, pre_exec: PreExec) {
    let prepare = move || {
        // The kernel's `sigaction`, all zero, means SIG_DFL. libc's would skip the signals that it keeps for itself.
        let default_action = [0u64; 4];
        // SAFETY: the pointers are valid for the calls, and the kernel's structure is no larger than the array.
        unsafe {
            for signal in 1..=64 {
                libc::syscall(libc::SYS_rt_sigaction, signal, default_action.as_ptr(), std::ptr::null::<u8>(), 8);
            }
            check(libc::sigprocmask(libc::SIG_SETMASK, &signal_set(&[]), std::ptr::null_mut()))?;
        }
        rustix::process::setsid()?;
        if pre_exec.has_terminal {
            rustix::process::ioctl_tiocsctty(rustix::stdio::stdin())?;
        }
        pre_exec.cgroups.iter().try_for_each(|cgroup| rustix::io::write(cgroup, b"0").map(drop))?;
        pre_exec.cpus.iter().try_for_each(|cpus| rustix::thread::sched_setaffinity(None, cpus))?;
        pre_exec.umask.map(|mask| rustix::process::umask(rustix::fs::Mode::from_bits_truncate(mask)));
        pre_exec.limits.iter().try_for_each(|(resource, limit)| rustix::process::setrlimit(*resource, *limit))?;
        if let Some((uid, gid, groups)) = &pre_exec.account {
            unistd::setgroups(groups).and_then(|()| unistd::setgid(*gid)).and_then(|()| unistd::setuid(*uid))?;
        }
        // Last, since a change of user clears it.
        Ok(rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?)
    };
    // SAFETY: between fork and exec, `prepare` makes only system calls and doesn't allocate.
    unsafe { command.pre_exec(prepare) };
}

/// Makes `command` start in a session of its own, and with none of the caller's files but its standard streams.
/// A daemon that kept a pipe of the caller's would make whoever reads that pipe wait for it.
pub fn detach(command: &mut Command) {
    let prepare = || {
        // SAFETY: it takes no pointer, and only marks descriptors. Kernels before 5.11 refuse, which loses nothing.
        unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC) };
        Ok(rustix::process::setsid().map(drop)?)
    };
    // SAFETY: between fork and exec, `prepare` makes only system calls and doesn't allocate.
    unsafe { command.pre_exec(prepare) };
}

/// Locks that belong to the open file, unlike POSIX's, which belong to the process. A length of 0 has no end.
fn range_lock(
    file: &File,
    operation: libc::c_int,
    kind: libc::c_int,
    offset: i64,
    length: i64,
) -> io::Result<libc::flock> {
    let mut lock =
        libc::flock { l_type: kind as _, l_whence: libc::SEEK_SET as _, l_start: offset, l_len: length, l_pid: 0 };
    // SAFETY: the descriptor is open, and `lock` is valid for the call.
    check(unsafe { libc::fcntl(file.as_raw_fd(), operation, &mut lock) })?;
    Ok(lock)
}

pub fn set_shared_lock(file: &File, offset: i64, held: bool) -> io::Result<()> {
    range_lock(file, libc::F_OFD_SETLK, if held { libc::F_RDLCK } else { libc::F_UNLCK }, offset, 1).map(drop)
}

/// Whether any other open file has a lock on this byte.
pub fn is_locked(file: &File, offset: i64) -> io::Result<bool> {
    Ok(libc::c_int::from(range_lock(file, libc::F_OFD_GETLK, libc::F_WRLCK, offset, 1)?.l_type) != libc::F_UNLCK)
}

pub fn unlock_all(file: &File) -> io::Result<()> {
    range_lock(file, libc::F_OFD_SETLK, libc::F_UNLCK, 0, 0).map(drop)
}

/// glibc reserves 64 MiB of address space for each thread's arena, which soon runs into `ulimit -v`.
pub fn limit_malloc_arenas() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes no pointer, and only sets a parameter of the allocator.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 2);
    }
}
