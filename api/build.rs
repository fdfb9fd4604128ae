//! Generates the gRPC services without needing `protoc`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let files = protox::compile(["worker.proto", "pool.proto"], ["proto"])?;
    tonic_prost_build::configure().btree_map(".").bytes(".").skip_debug(["rouse.v1.Access"]).compile_fds(files)?;
    Ok(())
}
