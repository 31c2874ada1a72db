fn main() -> Result<(), Box<dyn std::error::Error>> {
    let directories = ["proto", "../metadata/proto"];
    for directory in directories {
        println!("cargo::rerun-if-changed={directory}");
    }
    prost_build::Config::new()
        .extern_path(".millrace.state.v1", "::millrace_metadata::proto")
        .compile_fds(protox::compile(["backup.proto"], directories)?)?;
    Ok(())
}
