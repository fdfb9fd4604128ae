//! Builds the three stand-in libraries, and a fourth with the kernels compiled as C++, into `OUT_DIR/lib`.

mod compile;
mod generate;

use std::path::{Path, PathBuf};
use std::{env, fs};

use compile::{Builder, Unit};

/// The back end's kernels, and the faulty ones that test the stand-in.
const KERNEL_FOLDERS: [&str; 2] = ["../kernels", "tests/kernels"];

fn main() {
    let root = PathBuf::from(env::var_os("CARGO_MANIFEST_DIR").unwrap());
    let out = PathBuf::from(env::var_os("OUT_DIR").unwrap());
    for folder in KERNEL_FOLDERS.iter().chain(&["native"]) {
        println!("cargo::rerun-if-changed={folder}");
    }

    let native = |folders: &[&str], extension| files(&root.join("native"), folders, extension);
    let headers = native(&["gpu", "driver", "nvrtc", "cublaslt"], "h");
    let plain = |sources: Vec<PathBuf>| sources.into_iter().map(|source| Unit::host(source, &headers)).collect();
    let kernel_files = files(&root, &KERNEL_FOLDERS, "cu");
    let kernel_headers = files(&root, &KERNEL_FOLDERS, "cuh");

    let mut nvrtc = native(&["nvrtc"], "cpp");
    nvrtc.push(generate::source_table(&out, kernel_files.iter().chain(&kernel_headers)));
    let mut kernels = Vec::new();
    for file in &kernel_files {
        let inputs = [&headers[..], &kernel_headers, std::slice::from_ref(file)].concat();
        kernels.push(Unit::kernel(generate::wrapper(&out, file), &inputs));
    }
    // Last, so that even the last shared array has a whole slot, in which an overrun is known as its own.
    kernels.push(Unit::host(generate::anchor(&out), &[]));

    // The driver comes first, as the others link to it.
    let libraries: [(&str, Vec<Unit>); 4] = [
        (compile::DRIVER, plain(native(&["gpu", "driver"], "cpp"))),
        ("libcublasLt.so.12", plain(native(&["cublaslt"], "cpp"))),
        ("libnvrtc.so.12", plain(nvrtc)),
        ("libstandin_kernels.so", kernels),
    ];
    let builder = Builder::new(&root.join("native"), &out);
    builder.compile(libraries.iter().rev().flat_map(|(_, units)| units));
    for (name, units) in &libraries {
        builder.link(name, units);
    }
}

fn files(root: &Path, folders: &[&str], extension: &str) -> Vec<PathBuf> {
    let entries = folders.iter().flat_map(|folder| {
        fs::read_dir(root.join(folder)).unwrap_or_else(|error| panic!("cannot list {folder}: {error}"))
    });
    let mut paths: Vec<_> = entries.map(|entry| entry.unwrap().path()).collect();
    paths.retain(|path| path.extension().is_some_and(|found| found == extension));
    paths.sort();
    paths
}
