//! The kinds of driver, and the choice among them.

use super::device::{Discovery, DriverResult};
use super::{nvml, simulated, sysfs};
use serde::{Deserialize, Serialize};
use std::path::PathBuf;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Backend {
    /// NVIDIA's if its library is there, or else AMD's or Hygon's, or else no GPUs. Never simulated ones.
    Detect,
    Nvml(PathBuf),
    Sysfs(PathBuf),
    Simulated(u32),
}

/// It keeps NVIDIA's GPUs open from one discovery to the next, since opening one can take longer than a discovery waits.
pub struct Driver {
    backend: Backend,
    nvidia: nvml::Cards,
}

impl Driver {
    pub fn new(backend: Backend) -> Driver {
        Driver { backend, nvidia: nvml::Cards::default() }
    }

    /// It blocks. An error means a wrong flag, and what may pass is a `problem`.
    pub fn discover(&self) -> DriverResult<Discovery> {
        match &self.backend {
            Backend::Nvml(library) => self.nvidia.discover(library),
            Backend::Sysfs(root) if !root.is_dir() => Err(format!("--sysfs-root {} isn't a directory", root.display())),
            Backend::Sysfs(root) => Ok(sysfs::discover(root)),
            Backend::Simulated(count) => Ok(simulated::discover(*count)),
            Backend::Detect => {
                Ok(choose(self.nvidia.discover("libnvidia-ml.so.1".as_ref()).ok(), sysfs::discover("/sys".as_ref())))
            }
        }
    }
}

/// A processor's built-in GPU is no reason to give up on an NVIDIA driver that doesn't work yet.
fn choose(nvidia: Option<Discovery>, amd: Discovery) -> Discovery {
    let has_a_card = amd.gpus.iter().any(|gpu| !gpu.is_built_in);
    let is_better = |nvidia: &Discovery| {
        !nvidia.gpus.is_empty() || amd.gpus.is_empty() || (nvidia.problem.is_some() && !has_a_card)
    };
    nvidia.filter(is_better).unwrap_or(amd)
}

#[test]
fn a_broken_nvidia_driver_gives_way_to_an_amd_card_and_not_to_a_built_in_gpu() {
    for is_built_in in [true, false] {
        let mut amd = simulated::discover(1);
        amd.gpus[0].is_built_in = is_built_in;
        let nvidia = Discovery { problem: Some("NVML: driver not loaded".to_owned()), ..Discovery::default() };
        assert_eq!(choose(Some(nvidia), amd).problem.is_some(), is_built_in);
    }
}
