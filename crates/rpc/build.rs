fn main() -> Result<(), Box<dyn std::error::Error>> {
    let directories = ["proto", "../backup/proto", "../metadata/proto"];
    for directory in directories {
        println!("cargo::rerun-if-changed={directory}");
    }
    tonic_prost_build::configure()
        .extern_path(".millrace.state.v1", "::millrace_metadata::proto")
        .extern_path(".millrace.backup.v1", "::millrace_backup::proto")
        .btree_map(".")
        .bytes(".")
        .build_transport(false)
        .compile_fds(protox::compile(["broker.proto", "coordinator.proto"], directories)?)?;
    Ok(())
}
