//! The checks of this machine, as this account sees it.

use super::{Finding, ok, problem, warning};
use crate::local::Home;
use berth_agent::{Backend, PowerControl, survey};
use berth_model::text::{joined, plural, show_mebibytes};
use std::collections::BTreeSet;
use std::path::PathBuf;

/// One job's log may take this much.
const COMFORTABLE_MIB: u64 = 1024;
const LEAST_MIB: u64 = 16;

/// By the PCI bus, which needs no driver.
fn has_an_nvidia_card() -> bool {
    let is_one = |device: PathBuf| {
        let read = |file| std::fs::read_to_string(device.join(file)).unwrap_or_default();
        read("vendor").trim() == "0x10de" && read("class").starts_with("0x03")
    };
    glob::glob("/sys/bus/pci/devices/*").into_iter().flatten().flatten().any(is_one)
}

pub async fn gpus(backend: Backend, control: PowerControl) -> Vec<Finding> {
    let is_detected = matches!(backend, Backend::Detect);
    let is_simulated = matches!(backend, Backend::Simulated(_));
    let reload = "see that `nvidia-smi` or `rocm-smi` works; after an update of the driver, reboot";
    let survey::Drivers { version, gpus, out_of_service, .. } = match survey::drivers(backend).await {
        Err(cause) | Ok(survey::Drivers { problem: Some(cause), .. }) => return vec![problem("driver", cause, reload)],
        Ok(found) => found,
    };
    if gpus.is_empty() && is_detected && has_an_nvidia_card() {
        let fix = "install NVIDIA's driver; in a container, pass it the GPUs; or name the library with --nvml-lib";
        return vec![problem("driver", "there is an NVIDIA card, but libnvidia-ml.so.1 shows no GPU", fix)];
    } else if gpus.is_empty() {
        let fix = "none is needed to submit to a cluster. To try Berth here, add `--simulate-gpus 4` to `ctl submit`";
        return vec![warning("driver", "this machine has no GPU", fix)];
    }
    let models = joined(BTreeSet::from_iter(gpus.iter().map(|gpu| &gpu.model)), ", ");
    let version = if version.is_empty() || is_simulated { String::new() } else { format!(", with driver {version}") };
    let power = if gpus.iter().all(|gpu| gpu.power_range_mw.is_none()) {
        warning("power limits", "these GPUs have none to set", "leave `power_limit` out of your jobs")
    } else if control == PowerControl::Off {
        warning("power limits", "--power-control is off", "leave it at `auto`, and run the agent as root")
    } else if control == PowerControl::On || gpus.iter().all(|gpu| gpu.controllable) {
        ok("power limits", "this account may set them")
    } else {
        let fix =
            "for `power_limit` and `gpu_clock`, run the agent as root; in a container it also needs CAP_SYS_ADMIN";
        warning("power limits", "this account may not set them", fix)
    };
    let mut findings = vec![ok("driver", format!("{}: {models}{version}", plural(gpus.len(), "GPU"))), power];
    for (index, cause) in out_of_service {
        findings.push(warning("GPUs", format!("GPU {index} is out of service"), cause));
    }
    let whole_only = Vec::from_iter(gpus.iter().filter(|gpu| gpu.shareable_mib.is_none()).map(|gpu| gpu.index));
    if !whole_only.is_empty() {
        let fix = "in compute mode EXCLUSIVE_PROCESS it takes one process at a time, until `nvidia-smi -c DEFAULT`; \
                   under WSL2, or with no reading of its memory, ask for whole GPUs";
        findings.push(warning("shares", format!("GPU {} can't be shared", joined(whole_only, ", ")), fix));
    }
    findings
}

pub fn cgroups() -> Finding {
    let enforceable = survey::enforceable();
    let missing = Vec::from_iter(["cpus", "memory", "gpus"].into_iter().filter(|limit| !enforceable.contains(limit)));
    if missing.is_empty() {
        return ok("cgroups", "`cpus`, `memory` and `gpus` are enforced");
    }
    let found = format!("`{}` would be reserved, but not enforced", missing.join("` and `"));
    warning("cgroups", found, "run the agent as root, with /sys/fs/cgroup writable")
}

pub async fn docker() -> Finding {
    match survey::docker_version().await {
        Ok(version) => ok("docker", format!("engine {version}")),
        Err(cause) => warning(
            "docker",
            cause,
            "for jobs with `image`, install and start Docker, and add the agent's account to its group",
        ),
    }
}

pub fn disk(data_dir: Option<PathBuf>) -> Finding {
    let elsewhere = "or choose another place with BERTH_HOME or --data-dir";
    let directory = match data_dir.map_or_else(Home::location, |directory| Ok(std::path::absolute(directory)?)) {
        Ok(directory) => directory,
        Err(error) => return problem("disk", format!("{error:#}"), "set BERTH_HOME"),
    };
    let existing = directory.ancestors().find(|path| path.exists()).unwrap_or(&directory);
    let disk = rustix::fs::access(existing, rustix::fs::Access::WRITE_OK).and_then(|()| rustix::fs::statvfs(existing));
    let free_mib = match disk {
        Ok(disk) => (disk.f_bavail * disk.f_frsize) >> 20,
        Err(error) => {
            let found = format!("can't write to {}: {error}", existing.display());
            return problem("disk", found, format!("run this as the account that owns it, {elsewhere}"));
        }
    };
    let found = format!("{} free for {}", show_mebibytes(free_mib), directory.display());
    let fix = format!("make room, such as with `ctl rm` and `--retain`, {elsewhere}");
    match free_mib {
        ..LEAST_MIB => problem("disk", found, fix),
        LEAST_MIB..COMFORTABLE_MIB => warning("disk", found, fix),
        _ => ok("disk", found),
    }
}
