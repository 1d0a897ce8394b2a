//! What an agent would find on this machine, for `ctl doctor`.

use crate::gpu::{Backend, Driver, SLOW_DRIVER};
use crate::host::limits;
use crate::runtime::docker;
use berth_proto::v1::GpuInfo;
use std::time::Duration;
use tokio::time::timeout;

const TIMEOUT: Duration = Duration::from_secs(20);

pub struct Drivers {
    pub version: String,
    pub gpus: Vec<GpuInfo>,
    pub problem: Option<String>,
    /// Each GPU that can run nothing, with the cause.
    pub out_of_service: Vec<(u32, String)>,
}

pub async fn drivers(backend: Backend) -> Result<Drivers, String> {
    let discovery = timeout(TIMEOUT, tokio::task::spawn_blocking(move || Driver::new(backend).discover())).await;
    let found = discovery.map_err(|_| SLOW_DRIVER)?.map_err(|error| error.to_string())??;
    let failure = found.gpus.iter().find_map(|gpu| Some(format!("GPU {}: {}", gpu.info.index, gpu.failure.as_ref()?)));
    let problem = found.problem.or(failure);
    let health =
        found.gpus.iter().filter(|gpu| !gpu.info.uuid.is_empty()).map(|gpu| (gpu.info.index, gpu.device.clone()));
    let health = Vec::from_iter(health);
    let ask =
        move || Vec::from_iter(health.iter().filter_map(|(index, gpu)| Some((*index, gpu.health().out_of_service?))));
    let out_of_service =
        timeout(TIMEOUT, tokio::task::spawn_blocking(ask)).await.ok().and_then(Result::ok).unwrap_or_default();
    Ok(Drivers {
        version: found.driver,
        gpus: found.gpus.into_iter().map(|gpu| gpu.info).collect(),
        problem,
        out_of_service,
    })
}

/// Of `cpus`, `memory` and `gpus`.
pub fn enforceable() -> Vec<&'static str> {
    limits::Enforcer::survey().into_iter().map(berth_model::Enforced::word).collect()
}

pub async fn docker_version() -> Result<String, String> {
    timeout(TIMEOUT, docker::engine_version()).await.map_err(|_| "the Docker engine doesn't answer")?
}
