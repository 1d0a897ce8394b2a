//! A machine's worth of fake NVIDIA GPUs. `fake-nvml/nvml.c` lists their files.

use std::fs;
use std::path::{Path, PathBuf};
use tempfile::TempDir;

pub struct FakeNvml(TempDir);

impl FakeNvml {
    pub fn new(count: u32) -> FakeNvml {
        let nvml = FakeNvml(TempDir::new().unwrap());
        fs::copy(concat!(env!("OUT_DIR"), "/libnvidia-ml.so.1"), nvml.library()).unwrap();
        fs::write(nvml.path().join("count"), count.to_string()).unwrap();
        for gpu in 0..count {
            fs::create_dir(nvml.gpu(gpu)).unwrap();
            nvml.set(gpu, "name", "Fake A100");
            nvml.set(gpu, "uuid", format!("GPU-{}-{gpu}", nvml.path().file_name().unwrap().display()));
        }
        nvml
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
