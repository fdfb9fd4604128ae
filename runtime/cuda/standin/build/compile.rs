//! Runs the C++ compiler. An object is named for all that went into it, so a change to one kernel compiles one file.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;
use std::{env, fs, thread};

pub const DRIVER: &str = "libcuda.so";

const COMMON_FLAGS: &[&str] = &["-std=c++17", "-O2", "-fPIC", "-fno-strict-aliasing", "-fno-plt", "-Wall"];
const HOST_FLAGS: &[&str] = &["-fno-semantic-interposition", "-ftree-vectorize"];
const KERNEL_FLAGS: &[&str] = &[
    // Without their libraries: `native/gpu/hooks.cpp` answers the calls.
    "-fsanitize=thread,alignment,bounds,integer-divide-by-zero,signed-integer-overflow,shift-exponent",
    "-fno-sanitize-recover=alignment,bounds,integer-divide-by-zero,signed-integer-overflow,shift-exponent",
    "-fvisibility=hidden",
    "-fno-builtin",
    "-fno-exceptions",
    "-fno-math-errno",
    "-nostdinc",
    "-g1",
    "-Wno-unknown-pragmas",
    // A fiber's stack has no guard page.
    "-Werror=frame-larger-than=65536",
];
const GCC_KERNEL_FLAGS: &[&str] = &[
    "--param=tsan-instrument-func-entry-exit=0",
    // These passes add loads and stores that the source would not make, which could look like races.
    "-fno-tree-loop-im",
    "-fno-tree-cselim",
    "-fno-hoist-adjacent-loads",
];

pub struct Unit {
    source: PathBuf,
    is_kernel: bool,
    inputs_hash: u64,
}

impl Unit {
    pub fn host(source: PathBuf, headers: &[PathBuf]) -> Self {
        let mut hasher = DefaultHasher::new();
        for file in headers.iter().chain([&source]) {
            fs::read(file).unwrap().hash(&mut hasher);
        }
        Self { source, is_kernel: false, inputs_hash: hasher.finish() }
    }

    pub fn kernel(source: PathBuf, included: &[PathBuf]) -> Self {
        Self { is_kernel: true, ..Self::host(source, included) }
    }
}

pub struct Builder {
    compiler: cc::Tool,
    native: PathBuf,
    objects: PathBuf,
    libraries: PathBuf,
}

impl Builder {
    pub fn new(native: &Path, out: &Path) -> Self {
        let (objects, libraries) = (out.join("objects"), out.join("lib"));
        fs::create_dir_all(&objects).unwrap();
        fs::create_dir_all(&libraries).unwrap();
        Self { compiler: cc::Build::new().cpp(true).get_compiler(), native: native.to_owned(), objects, libraries }
    }

    pub fn compile<'a>(&self, units: impl Iterator<Item = &'a Unit>) {
        let units: Vec<_> = units.collect();
        let wanted: Vec<_> = units.iter().map(|unit| self.object(unit)).collect();
        for entry in fs::read_dir(&self.objects).unwrap() {
            let path = entry.unwrap().path();
            if !wanted.contains(&path) {
                fs::remove_file(path).unwrap();
            }
        }
        let missing = Mutex::new(units.iter().zip(&wanted).filter(|(_, object)| !object.exists()));
        let next = || missing.lock().unwrap().next();
        let jobs = env::var("NUM_JOBS").map_or(1, |jobs| jobs.parse().unwrap());
        thread::scope(|scope| {
            for _ in 0..jobs {
                scope.spawn(|| {
                    while let Some((unit, object)) = next() {
                        produce(self.command(unit), object);
                    }
                });
            }
        });
    }

    pub fn link(&self, name: &str, units: &[Unit]) {
        let mut command = Command::new(self.compiler.path());
        command.args(["-shared", "-Wl,-z,defs,-z,nodelete,-Bsymbolic-functions,--as-needed,-rpath,$ORIGIN"]);
        command.arg(format!("-Wl,-soname,{name}")).args(units.iter().map(|unit| self.object(unit)));
        if name != DRIVER {
            command.arg(self.libraries.join(DRIVER));
        }
        command.args(["-ldl", "-pthread"]);
        produce(command, &self.libraries.join(name));
    }

    /// Not `cc`'s own arguments, which follow the profile: unoptimised, the emulation is too slow to test with.
    fn command(&self, unit: &Unit) -> Command {
        let mut command = Command::new(self.compiler.path());
        command.args(COMMON_FLAGS).args(if unit.is_kernel { KERNEL_FLAGS } else { HOST_FLAGS });
        if unit.is_kernel && !self.compiler.is_like_clang() {
            command.args(GCC_KERNEL_FLAGS);
        }
        command.arg("-I").arg(&self.native).arg("-c").arg(&unit.source);
        command
    }

    fn object(&self, unit: &Unit) -> PathBuf {
        let mut hasher = DefaultHasher::new();
        (unit.inputs_hash, format!("{:?}", self.command(unit))).hash(&mut hasher);
        self.objects.join(format!("{:016x}.o", hasher.finish()))
    }
}

/// By way of a rename, so that neither an interrupted build nor a running test meets half a file.
fn produce(mut command: Command, output: &Path) {
    let partial = output.with_added_extension("partial");
    let status = command.arg("-o").arg(&partial).status().expect("the stand-in needs a C++17 compiler");
    assert!(status.success(), "{command:?} failed");
    fs::rename(partial, output).unwrap();
}
