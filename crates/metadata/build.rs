fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let files = protox::compile(["state.proto", "disk.proto"], ["proto"])?;
    // Ordered maps make the encoding, and so a delta's hash, deterministic.
    prost_build::Config::new()
        .btree_map(["."])
        .type_attribute("Loss", "#[derive(Eq)]")
        .type_attribute("ObjectStorageReport", "#[derive(Eq)]")
        .type_attribute("ObjectStorageStatus", "#[derive(Eq)]")
        .compile_fds(files)?;
    Ok(())
}
