fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let files = protox::compile(["state.proto"], ["proto"])?;
    // Ordered maps make the encoding, and so a delta's hash, deterministic.
    prost_build::Config::new().btree_map(["."]).compile_fds(files)?;
    Ok(())
}
