fn main() -> Result<(), Box<dyn std::error::Error>> {
    let folders = ["proto", "../metadata/proto"];
    for folder in folders {
        println!("cargo::rerun-if-changed={folder}");
    }
    tonic_prost_build::configure()
        .extern_path(".millrace.state.v1", "::millrace_metadata::proto")
        .btree_map(".")
        .bytes(".")
        .build_transport(false)
        .compile_fds(protox::compile(["broker.proto", "coordinator.proto"], folders)?)?;
    Ok(())
}
