//! Compresses the BFCL data, which would otherwise take nearly 2 MB of the binary.

use std::fs::{self, File};
use std::io;
use std::path::PathBuf;

use flate2::Compression;
use flate2::write::GzEncoder;

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=data");
    let out = PathBuf::from(std::env::var_os("OUT_DIR").expect("cargo sets it"));
    for folder in ["data", "data/answers"] {
        fs::create_dir_all(out.join(folder))?;
        for path in fs::read_dir(folder)?.flatten().map(|entry| entry.path()) {
            if path.extension().is_some_and(|extension| extension == "jsonl") {
                let mut encoder = GzEncoder::new(File::create(out.join(&path))?, Compression::default());
                io::copy(&mut File::open(&path)?, &mut encoder)?;
                encoder.finish()?;
            }
        }
    }
    Ok(())
}
