//! What is asked of the Docker engine.

use super::Container;
use super::flavour::Flavour;
use super::mounts::Prepared;
use crate::host::account::Account;
use berth_model::text::joined;
use bollard::Docker;
use bollard::errors::Error;
use bollard::models::{ContainerCreateBody, DeviceMapping, HostConfig, HostConfigLogConfig};
use bollard::query_parameters::{CreateImageOptions, RemoveContainerOptions};
use futures_util::TryStreamExt;
use std::time::Duration;

/// A pull or a start may be silent for long.
const TIMEOUT: Duration = Duration::from_secs(3600);
/// The engine refuses smaller limits.
const LEAST_MIB: i64 = 6;
const LEAST_MILLICPUS: u32 = 10;

pub(super) fn explain(error: Error) -> String {
    match error {
        Error::DockerResponseServerError { message, .. } if message.contains("could not select device driver") => {
            format!("Docker can't give a container GPUs: install NVIDIA's container toolkit on the node ({message})")
        }
        Error::DockerResponseServerError { message, .. } | Error::DockerStreamError { error: message } => {
            format!("Docker: {message}")
        }
        error => format!("can't use the node's Docker engine: {error}"),
    }
}

pub(super) fn has_status(error: &Error, status: u16) -> bool {
    matches!(error, Error::DockerResponseServerError { status_code, .. } if *status_code == status)
}

pub(super) async fn connect() -> Result<Docker, String> {
    // The library would take the default socket in its place, and so another engine than was meant.
    if let Ok(host) = std::env::var("DOCKER_HOST")
        && !host.is_empty()
        && !host.starts_with("unix://")
    {
        return Err(format!("DOCKER_HOST is {host}, but jobs run on this node: unset it, or name a unix:// socket"));
    }
    let docker = Docker::connect_with_local_defaults().map_err(explain)?.with_timeout(TIMEOUT);
    docker.negotiate_version().await.map_err(explain)
}

pub async fn engine_version() -> Result<String, String> {
    Ok(connect().await?.version().await.map_err(explain)?.version.unwrap_or_default())
}

/// The variables that the image sets. It is pulled if the node lacks it.
pub async fn image_variables(image: &str) -> Result<Vec<(String, String)>, String> {
    let docker = connect().await?;
    let found = match docker.inspect_image(image).await {
        Err(error) if has_status(&error, 404) => {
            // Without a tag, the engine would pull every one.
            let has_version = image.rsplit('/').next().is_some_and(|name| name.contains([':', '@']));
            let options = CreateImageOptions {
                from_image: Some(image.to_owned()),
                tag: (!has_version).then(|| "latest".to_owned()),
                ..Default::default()
            };
            let pulled = docker.create_image(Some(options), None, None).try_for_each(async |_| Ok(())).await;
            pulled.map_err(|error| {
                format!("the node doesn't have the image {image}, and can't pull it: {}", explain(error))
            })?;
            docker.inspect_image(image).await
        }
        found => found,
    };
    let variables = found.map_err(explain)?.config.and_then(|config| config.env).unwrap_or_default();
    Ok(variables
        .iter()
        .filter_map(|pair| pair.split_once('='))
        .map(|(name, value)| (name.to_owned(), value.to_owned()))
        .collect())
}

pub(super) async fn remove(docker: &Docker, name: &str) -> Result<(), String> {
    match docker.remove_container(name, Some(RemoveContainerOptions { force: true, v: true, link: false })).await {
        Err(error) if has_status(&error, 404) => Ok(()),
        result => result.map_err(explain),
    }
}

/// The engine enters a working directory as root, past any that are closed to the user. So a user's shell does that.
pub(super) fn command(container: &Container) -> Vec<String> {
    let enter = container.account.iter().flat_map(|_| ["/bin/sh", "-c", r#"cd "$BERTH_WORKDIR" && exec "$@""#, "sh"]);
    enter.map(str::to_owned).chain(container.command.iter().cloned()).collect()
}

/// It gets the account's rights, the host's network as a process would, and nothing of root's.
pub(super) fn describe(
    container: &Container,
    prepared: &Prepared,
    mut env: Vec<String>,
    is_terminal: bool,
    flavour: Flavour,
) -> ContainerCreateBody {
    let own = || if flavour.is_rootless { Account::default() } else { Account::own() };
    let account = container.account.clone().unwrap_or_else(own);
    let workdir = prepared.workdir.as_ref().map_or("/".to_owned(), |path| path.display().to_string());
    env.push(format!("BERTH_WORKDIR={workdir}"));
    let system = rustix::system::sysinfo();
    let memory = Some(container.memory_mib as i64).filter(|mib| *mib > 0).map(|mib| mib.max(LEAST_MIB) << 20);
    let device = |path: &std::path::PathBuf| DeviceMapping {
        path_on_host: Some(path.display().to_string()),
        path_in_container: Some(path.display().to_string()),
        cgroup_permissions: Some("rw".to_owned()),
    };
    let host_config = HostConfig {
        // As process 1, the command would ignore its stop signal.
        init: Some(true),
        network_mode: Some("host".to_owned()),
        // NCCL needs gigabytes. Only what is used counts.
        shm_size: Some(memory.unwrap_or((system.totalram * u64::from(system.mem_unit) / 2) as i64)),
        memory,
        memory_swap: memory,
        nano_cpus: Some(container.millicpus)
            .filter(|share| *share > 0)
            .map(|share| i64::from(share.max(LEAST_MILLICPUS)) * 1_000_000),
        cpuset_cpus: Some(joined(&container.cpus, ",")),
        cap_drop: container.account.is_some().then(|| vec!["ALL".to_owned()]),
        security_opt: Some(vec!["no-new-privileges".to_owned()]),
        group_add: Some(account.groups.iter().map(u32::to_string).collect()),
        device_requests: (!container.nvidia_gpus.is_empty()).then(|| vec![flavour.request_for(&container.nvidia_gpus)]),
        devices: Some(container.device_files.iter().map(device).collect()),
        mounts: Some(prepared.mounts.clone()),
        // The engine's own log would have the secrets unmasked.
        log_config: Some(HostConfigLogConfig { typ: Some("none".to_owned()), config: None }),
        ..Default::default()
    };
    ContainerCreateBody {
        image: Some(container.image.clone()),
        entrypoint: Some(command(container)),
        cmd: Some(Vec::new()),
        env: Some(env),
        user: Some(format!("{}:{}", account.uid, account.gid)),
        working_dir: Some(if container.account.is_some() { "/".to_owned() } else { workdir }),
        labels: Some([("berth.task".to_owned(), container.task_directory.display().to_string())].into()),
        tty: Some(is_terminal),
        open_stdin: Some(true),
        stdin_once: Some(true),
        attach_stdin: Some(true),
        host_config: Some(host_config),
        ..Default::default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nvidias_gpus_are_asked_for_by_uuid_and_amds_as_device_files() {
        let describe = |container| {
            describe(&container, &Prepared::default(), Vec::new(), false, Flavour::default()).host_config.unwrap()
        };
        let nvidia = describe(Container { nvidia_gpus: vec!["GPU-b".into(), "GPU-d".into()], ..Default::default() });
        let expected = serde_json::json!([{"DeviceIDs": ["GPU-b", "GPU-d"], "Capabilities": [["gpu"]]}]);
        assert_eq!(serde_json::to_value(nvidia.device_requests).unwrap(), expected);
        let amd = describe(Container { device_files: vec!["/dev/dri/renderD130".into()], ..Default::default() });
        assert_eq!(
            (amd.device_requests, amd.devices.unwrap()[0].path_on_host.as_deref()),
            (None, Some("/dev/dri/renderD130"))
        );
    }
}
