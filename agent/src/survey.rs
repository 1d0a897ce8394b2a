//! What an agent would find on this machine, for `ctl doctor`.

use crate::gpu::Backend;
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
}

pub async fn drivers(backend: Backend) -> Result<Drivers, String> {
    let discovery = timeout(TIMEOUT, tokio::task::spawn_blocking(move || backend.discover())).await;
    let found = discovery.map_err(|_| "the driver doesn't answer")?.map_err(|error| error.to_string())??;
    Ok(Drivers {
        version: found.driver,
        gpus: found.gpus.into_iter().map(|gpu| gpu.info).collect(),
        problem: found.problem,
    })
}

/// Of `cpus` and `memory`.
pub fn enforceable() -> Vec<&'static str> {
    limits::Enforcer::find().enforced().map(berth_model::Enforced::word).collect()
}

pub async fn docker_version() -> Result<String, String> {
    timeout(TIMEOUT, docker::engine_version()).await.map_err(|_| "the Docker engine doesn't answer")?
}
