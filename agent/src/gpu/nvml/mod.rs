//! NVIDIA GPUs. NVML is loaded only in processes of its own, one for each GPU, so that a crash or a hang costs that one.

mod describe;
mod device;
mod discovery;
mod events;
mod process;
mod server;

pub(super) use discovery::Cards;
pub use server::{DRIVER_COMMAND, serve_driver};

use super::device::DriverResult;
use nvml_wrapper::error::NvmlError;

/// Of `/dev/nvidia0` and the others.
const MAJOR: u32 = 195;

fn supported<T>(result: Result<T, NvmlError>) -> DriverResult<Option<T>> {
    match result {
        Err(NvmlError::NotSupported) => Ok(None),
        result => result.map(Some).map_err(explain),
    }
}

fn explain(error: NvmlError) -> String {
    match error {
        NvmlError::NoPermission => "NVML: no permission".to_owned(),
        NvmlError::GpuLost => "NVML: the GPU is lost".to_owned(),
        NvmlError::ResetRequired => "NVML: the GPU needs a reset".to_owned(),
        NvmlError::LibRmVersionMismatch => "NVML: the driver has been upgraded, and the node needs a reboot".to_owned(),
        NvmlError::FailedToLoadSymbol(_) => "NVML lacks a function: Berth needs driver 470 or later".to_owned(),
        error => format!("NVML: {error}"),
    }
}

fn is_wsl() -> bool {
    std::path::Path::new("/dev/dxg").exists()
}
