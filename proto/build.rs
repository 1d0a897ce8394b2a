fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=berth");
    let files = ["berth/v1/cluster.proto", "berth/v1/agent.proto", "berth/store/v1/records.proto"];
    let descriptors = std::path::Path::new(&std::env::var("OUT_DIR")?).join("descriptors.pb");
    tonic_prost_build::configure()
        .build_server(true)
        .file_descriptor_set_path(descriptors)
        .compile_protos(&files, &["."])?;
    Ok(())
}
