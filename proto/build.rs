fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=berth");
    let files = ["berth/v1/cluster.proto", "berth/v1/agent.proto", "berth/store/v1/records.proto"];
    tonic_prost_build::configure().build_server(true).compile_protos(&files, &["."])?;
    Ok(())
}
