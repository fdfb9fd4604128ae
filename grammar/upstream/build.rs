//! Compiles XGrammar from the sources that the `xgrammar` crate bundles, with no tool but a C++
//! compiler, and tells dependants where the headers are.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

/// `prelude.h` replaces the first, `parser.cc` includes the second, and the bridge the third.
const LEFT_OUT: [&str; 3] = ["logging.cc", "earley_parser.cc", "grammar_compiler.cc"];

fn main() -> Result<(), Box<dyn Error>> {
    for own in ["Cargo.toml", "allowance.cc", "allowance.h", "prelude.h", "parser.cc"] {
        println!("cargo::rerun-if-changed={own}");
    }
    let (root, own) = (bundled_sources()?, PathBuf::from(env::var("CARGO_MANIFEST_DIR")?));
    let includes = ["", "include", "cpp", "3rdparty/picojson", "3rdparty/dlpack/include"].map(|dir| root.join(dir));
    let includes = [&includes[..], std::slice::from_ref(&own)].concat();

    let mut build = cc::Build::new();
    for dir in ["cpp", "cpp/support", "cpp/converter_ext"] {
        let mut files: Vec<PathBuf> =
            fs::read_dir(root.join(dir))?.map(|entry| entry.map(|entry| entry.path())).collect::<Result<_, _>>()?;
        files.retain(|file| file.extension().is_some_and(|ext| ext == "cc"));
        files.retain(|file| !LEFT_OUT.iter().any(|name| file.ends_with(name)));
        files.sort();
        build.files(files);
    }
    build
        .files(["allowance.cc", "parser.cc"])
        .flags(["-include", "prelude.h"])
        .cpp(true)
        .std("c++17")
        .includes(&includes)
        .define("XGRAMMAR_ENABLE_CPPTRACE", "0")
        .define("XGRAMMAR_LOG_CUSTOMIZE", "1")
        .define("XGRAMMAR_ENABLE_INTERNAL_CHECK", "0")
        .define("NDEBUG", None)
        .opt_level(2)
        .debug(false)
        .warnings(false)
        .compile("xgrammar");
    println!("cargo::metadata=include={}", env::join_paths(includes)?.to_string_lossy());
    Ok(())
}

/// Has Cargo fetch the `xgrammar` crate, as it would for the bare-metal target that depends on it.
fn bundled_sources() -> Result<PathBuf, Box<dyn Error>> {
    let output = Command::new(env::var("CARGO")?)
        .args(["metadata", "--format-version=1", "--filter-platform=x86_64-unknown-none"])
        .output()?;
    if !output.status.success() {
        let cause = String::from_utf8_lossy(&output.stderr);
        return Err(format!("cannot fetch XGrammar's sources; run `cargo fetch` while online: {cause}").into());
    }
    let metadata: serde_json::Value = serde_json::from_slice(&output.stdout)?;
    let manifest = metadata["packages"]
        .as_array()
        .and_then(|packages| packages.iter().find(|package| package["name"] == "xgrammar"))
        .and_then(|package| package["manifest_path"].as_str())
        .ok_or("`cargo metadata` does not list the xgrammar crate")?;
    Ok(Path::new(manifest).with_file_name("thirdparty/xgrammar"))
}
