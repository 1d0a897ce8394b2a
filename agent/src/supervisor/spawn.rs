//! Starts a task's command: with its streams, in its directory, under its account and its limits.

use super::{End, Launch, Streams};
use crate::host::account::with_rights_of;
use berth_host::sys::{self, PreExec};
use rustix::fs::{Mode, OFlags};
use rustix::process::{Pid, Rlimit};
use rustix::thread::CpuSet;
use std::fs::File;
use std::io::{self, ErrorKind, PipeReader};
use std::os::fd::OwnedFd;
use std::path::Path;
use std::process::Command;
use std::time::Instant;

/// The command's three, and the end from which its log is read.
pub struct OpenStreams(pub [OwnedFd; 3], pub Option<PipeReader>);

pub fn open_streams(launch: &Launch) -> io::Result<OpenStreams> {
    let open = |path: &Path, access| rustix::fs::open(path, access | OFlags::NOCTTY | OFlags::CLOEXEC, Mode::empty());
    let (streams, log) = match &launch.streams {
        Some(Streams::Terminal(path)) => {
            let terminal = open(path, OFlags::RDWR)?;
            return Ok(OpenStreams([terminal.try_clone()?, terminal.try_clone()?, terminal], None));
        }
        Some(Streams::Pipes([input, output, errors])) => {
            ([open(input, OFlags::RDONLY)?, open(output, OFlags::WRONLY)?, open(errors, OFlags::WRONLY)?], None)
        }
        None => {
            let (log, output) = io::pipe()?;
            rustix::io::ioctl_fionbio(&log, true)?;
            ([File::open("/dev/null")?.into(), output.try_clone()?.into(), output.into()], Some(log))
        }
    };
    // Otherwise the job couldn't open /dev/stderr.
    for (pipe, account) in streams.iter().skip(usize::from(log.is_some())).zip(launch.account.iter().cycle()) {
        std::os::unix::fs::fchown(pipe, Some(account.uid), Some(account.gid))?;
    }
    Ok(OpenStreams(streams, log))
}

fn pre_exec(launch: &Launch) -> io::Result<PreExec> {
    let limit = |(name, soft): &(String, Option<u64>)| {
        let resource = sys::RESOURCES.iter().find(|(known, _)| known == name)?.1;
        let maximum = rustix::process::getrlimit(resource).maximum;
        Some((resource, Rlimit { current: soft.iter().chain(&maximum).min().copied(), maximum }))
    };
    let mut cpus = CpuSet::new();
    for cpu in launch.cpus.iter() {
        cpus.set(*cpu);
    }
    Ok(PreExec {
        umask: launch.umask,
        limits: launch.limits.iter().filter_map(limit).collect(),
        cgroups: launch
            .cgroups
            .iter()
            .map(|cgroup| File::options().write(true).open(cgroup.join("cgroup.procs")))
            .collect::<Result<_, _>>()?,
        cpus: (!launch.cpus.is_empty()).then_some(cpus),
        account: launch.account.as_ref().map(|account| (account.uid.into(), account.gid.into(), account.group_ids())),
        has_terminal: matches!(launch.streams, Some(Streams::Terminal(_))),
    })
}

pub fn start(
    launch: &Launch,
    OpenStreams([input, output, errors], log): OpenStreams,
) -> Result<(Pid, Option<PipeReader>, Instant), End> {
    let workdir = Path::new(&launch.workdir);
    let (program, arguments) =
        launch.arguments.split_first().map_or(("", &[][..]), |(program, rest)| (program.as_str(), rest));
    if let Err(error) = with_rights_of(launch.account.as_ref(), || std::env::set_current_dir(workdir)).flatten()
        && !launch.is_workdir_optional
    {
        let cause = match error.kind() {
            ErrorKind::NotFound => "no such directory on this node; `sync: true` ships it there".to_owned(),
            _ => format!("{error} on this node"),
        };
        let reason = format!("can't enter the working directory {}: {cause}", workdir.display());
        return Err(End::NotStarted { reason, exit_code: None });
    }
    let spawn = || {
        let mut command = Command::new(program);
        command
            .args(arguments)
            .env_clear()
            .envs(launch.environment.iter().cloned())
            .stdin(input)
            .stdout(output)
            .stderr(errors);
        sys::start_clean(&mut command, pre_exec(launch)?);
        let began = Instant::now();
        io::Result::Ok((Pid::from_child(&command.spawn()?), log, began))
    };
    spawn().map_err(|error| match error.kind() {
        ErrorKind::NotFound if program.contains(' ') => End::NotStarted {
            reason: format!(
                "can't run `{program}`: no such command; a script needs a shell, as with `submit --run` or `sh -c`"
            ),
            exit_code: Some(127),
        },
        ErrorKind::NotFound => {
            End::NotStarted { reason: format!("can't run `{program}`: no such command"), exit_code: Some(127) }
        }
        _ => End::NotStarted { reason: format!("can't run `{program}`: {error}"), exit_code: Some(126) },
    })
}
