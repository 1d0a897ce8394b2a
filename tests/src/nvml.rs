//! A machine's worth of fake NVIDIA GPUs. `fake-nvml/nvml.c` lists their files.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use tempfile::TempDir;

pub struct FakeNvml(TempDir);

impl FakeNvml {
    pub fn new(count: u32) -> FakeNvml {
        let nvml = FakeNvml(TempDir::new().unwrap());
        nvml.install_driver(550);
        // Users' jobs write there too.
        fs::set_permissions(nvml.path(), Permissions::from_mode(0o755)).unwrap();
        fs::write(nvml.path().join("count"), count.to_string()).unwrap();
        for gpu in 0..count {
            fs::create_dir_all(nvml.gpu(gpu).join("held")).unwrap();
            fs::set_permissions(nvml.gpu(gpu).join("held"), Permissions::from_mode(0o777)).unwrap();
            nvml.set(gpu, "name", "Fake A100");
            nvml.set(gpu, "uuid", format!("GPU-{}-{gpu}", nvml.path().file_name().unwrap().display()));
        }
        nvml
    }

    fn with(count: u32, files: &[(&str, &str)]) -> FakeNvml {
        let nvml = FakeNvml::new(count);
        for gpu in 0..count {
            for (file, value) in files {
                nvml.set(gpu, file, value);
            }
        }
        nvml
    }

    /// It drives a screen, so some of its memory is always in use.
    pub fn desktop_geforce() -> FakeNvml {
        let memory = [("total_mib", "24564"), ("reserved_mib", "455"), ("used_mib", "1900")];
        let rest =
            [("name", "NVIDIA GeForce RTX 4090"), ("least_mw", "150000"), ("most_mw", "600000"), ("top_mhz", "3105")];
        FakeNvml::with(1, &[&memory[..], &rest].concat())
    }

    pub fn h100s_behind_nvswitch(count: u32) -> FakeNvml {
        let memory = [("total_mib", "81559"), ("reserved_mib", "480"), ("used_mib", "0")];
        let power = [("least_mw", "200000"), ("most_mw", "700000"), ("top_mhz", "1980")];
        let rest = [("name", "NVIDIA H100 80GB HBM3"), ("nvlink", "1"), ("fabric", "3")];
        FakeNvml::with(count, &[memory, power, rest].concat())
    }

    /// Its memory is a NUMA node, where the page cache counts as used.
    pub fn gh200s(count: u32) -> FakeNvml {
        let memory = [("total_mib", "97871"), ("reserved_mib", "560"), ("used_mib", "69000")];
        FakeNvml::with(
            count,
            &[memory, [("name", "NVIDIA GH200 480GB"), ("numa_node", "1"), ("top_mhz", "1980")]].concat(),
        )
    }

    /// Windows' own use counts as used, and driver 555 gives a name that is no text. The agent must see `/dev/dxg`.
    pub fn wsl2(count: u32) -> FakeNvml {
        let nvml = FakeNvml::with(count, &[("total_mib", "12282"), ("used_mib", "2900")]);
        for gpu in 0..count {
            fs::write(nvml.gpu(gpu).join("name"), b"\xf8\x95\xa0\x81").unwrap();
        }
        nvml
    }

    /// Replaces the library as a package does, with that of driver 470, 535, 550 or 700.
    pub fn install_driver(&self, driver: u32) {
        let staged = self.path().join("staged");
        fs::copy(format!("{}/libnvidia-ml.so.{driver}", env!("OUT_DIR")), &staged).unwrap();
        fs::rename(staged, self.library()).unwrap();
    }

    /// Whether any process has it open, which keeps it from being reset.
    pub fn is_open(&self, gpu: u32) -> bool {
        fs::File::open(self.gpu(gpu).join("device")).is_ok_and(|device| device.try_lock().is_err())
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    pub fn library(&self) -> String {
        self.path().join("libnvidia-ml.so.1").display().to_string()
    }

    pub fn gpu(&self, gpu: u32) -> PathBuf {
        self.path().join(gpu.to_string())
    }

    pub fn set(&self, gpu: u32, file: &str, value: impl ToString) {
        let staged = self.gpu(gpu).join("from-test");
        fs::write(&staged, value.to_string()).unwrap();
        fs::rename(staged, self.gpu(gpu).join(file)).unwrap();
    }

    pub fn get(&self, gpu: u32, file: &str) -> String {
        fs::read_to_string(self.gpu(gpu).join(file)).unwrap_or_default().trim().to_owned()
    }
}
