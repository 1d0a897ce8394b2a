//! The environment variables that a job file may not overwrite.

/// The variables through which GPU runtimes choose their devices. Berth sets or removes each.
const VISIBILITY_VARIABLES: [&str; 6] = [
    "CUDA_VISIBLE_DEVICES",
    "CUDA_DEVICE_ORDER",
    "HIP_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "GPU_DEVICE_ORDINAL",
    "NVIDIA_VISIBLE_DEVICES",
];

/// Read by the shell, the loader or Python. `env` may set them, but a parameter of that name is an accident.
const SYSTEM_VARIABLES: [&str; 26] = [
    "BASH_ENV",
    "BASHOPTS",
    "CDPATH",
    "ENV",
    "EUID",
    "HOME",
    "HOSTNAME",
    "IFS",
    "LANG",
    "LINENO",
    "LOGNAME",
    "OLDPWD",
    "PATH",
    "PPID",
    "PS4",
    "PWD",
    "PYTHONHOME",
    "PYTHONPATH",
    "RANDOM",
    "SECONDS",
    "SHELL",
    "SHELLOPTS",
    "TMPDIR",
    "UID",
    "USER",
    "_",
];

/// Whether Berth gives every job this variable.
pub fn is_set_by_berth(name: &str) -> bool {
    const NAMES: &[&str] = &[
        "ALLOCATION",
        "TASK",
        "JOB_ID",
        "POINT",
        "ATTEMPT",
        "REPEAT",
        "NODE",
        "NODE_RANK",
        "NODE_COUNT",
        "COPY",
        "CHECKPOINT_DIR",
        "GPU_IDS",
        "GPU_COUNT",
        "GPU_UUIDS",
        "GPU_SHARE",
        "GPU_SHARE_MIB",
        "GPU_SIMULATED",
        "PORT",
        "OUTPUT_DIR",
        "SCRATCH",
    ];
    let is_port = |suffix: &str| suffix.strip_prefix("PORT_").is_some_and(|number| number.parse::<u8>().is_ok());
    name == "MASTER_PORT"
        || VISIBILITY_VARIABLES.contains(&name)
        || name
            .strip_prefix("BERTH_")
            .is_some_and(|suffix| NAMES.contains(&suffix) || is_port(suffix) || suffix.ends_with("_ADDRS"))
}

pub(crate) fn is_unfit_for_a_parameter(name: &str) -> bool {
    is_set_by_berth(name) || SYSTEM_VARIABLES.contains(&name) || name.starts_with("LD_") || name.starts_with("BERTH_")
}
