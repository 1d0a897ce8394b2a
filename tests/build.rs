use std::process::Command;

/// It names a directory with NVIDIA's `nvml.h`, against which the fake's signatures and layouts are then compiled.
const INCLUDE: &str = "BERTH_NVML_INCLUDE";

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=fake-nvml");
    println!("cargo::rerun-if-env-changed={INCLUDE}");
    for driver in [470, 535, 550, 700] {
        let library = format!("{}/libnvidia-ml.so.{driver}", std::env::var("OUT_DIR")?);
        let mut compile = Command::new(std::env::var("CC").unwrap_or("cc".to_owned()));
        compile.args(["-shared", "-fPIC", "-O1", "-Wall", "-Wextra", "-o", &library, "fake-nvml/nvml.c", "-ldl"]);
        compile.arg(format!("-DDRIVER={driver}"));
        if let Ok(directory) = std::env::var(INCLUDE) {
            compile.args(["-DWITH_NVIDIAS_HEADER", "-Werror", "-Wmissing-prototypes", "-I", &directory]);
        }
        if !compile.status()?.success() {
            return Err("can't compile the fake NVML".into());
        }
    }
    Ok(())
}
