use std::process::Command;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=fake-nvml/nvml.c");
    let library = format!("{}/libnvidia-ml.so.1", std::env::var("OUT_DIR")?);
    let compiler = std::env::var("CC").unwrap_or("cc".to_owned());
    let flags = ["-shared", "-fPIC", "-O1", "-Wall", "-Wextra", "-o", &library, "fake-nvml/nvml.c", "-ldl"];
    if Command::new(compiler).args(flags).status()?.success() {
        Ok(())
    } else {
        Err("can't compile the fake NVML".into())
    }
}
