//! Generates the gRPC services without needing `protoc`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let files = protox::compile(["worker.proto", "pool.proto"], ["proto"])?;
    let as_field =
        r#"#[derive(serde::Deserialize, serde::Serialize, schemars::JsonSchema)] #[serde(rename_all = "lowercase")]"#;
    let builder = tonic_prost_build::configure().btree_map(".").bytes(".").skip_debug(["rouse.v1.Access"]);
    builder.type_attribute("rouse.v1.Quantization", as_field).compile_fds(files)?;
    Ok(())
}
