//! A device with a context, a stream, the sample kernels and a little memory.
//!
//! Every argument of the stand-in's functions is an integer or a pointer, so one signature of 64-bit words calls all.

use std::ffi::{CStr, CString};

use libloading::Library;
use rouse_cuda_standin::{Gpu, Spec};

pub const SAMPLES: &str = include_str!("../kernels/samples.cu");
pub const DATA_BYTES: u64 = 1024;

pub fn address<T: ?Sized>(value: &T) -> u64 {
    std::ptr::from_ref(value).expose_provenance() as u64
}

pub fn address_mut<T: ?Sized>(value: &mut T) -> u64 {
    std::ptr::from_mut(value).expose_provenance() as u64
}

/// Pointers among the arguments must be what the function expects.
pub fn call(name: &str, arguments: &[u64]) -> i32 {
    type W = u64;
    type Function = extern "C" fn(W, W, W, W, W, W, W, W, W, W, W, W, W, W, W, W) -> i32;
    let library = match &name[..3] {
        "nvr" => "libnvrtc.so.12",
        "cub" => "libcublasLt.so.12",
        _ => "libcuda.so",
    };
    let mut words = [0; 16];
    words[..arguments.len()].copy_from_slice(arguments);
    let [a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p] = words;
    // SAFETY: `Gpu::new` has loaded the library. On 64-bit Linux an integer argument takes a register or a word of the
    // stack whatever its width, and the caller removes the extra ones. The tests pass pointers to live values.
    unsafe {
        let library = Library::new(library).unwrap();
        library.get::<Function>(name.as_bytes()).unwrap()(a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p)
    }
}

#[track_caller]
pub fn ok(name: &str, arguments: &[u64]) {
    assert_eq!(call(name, arguments), 0, "{name}");
}

/// For a function whose first argument receives the result.
#[track_caller]
pub fn create(name: &str, arguments: &[u64]) -> u64 {
    let mut result = 0;
    ok(name, &[&[address_mut(&mut result)], arguments].concat());
    result
}

pub fn compile(source: &str, architecture: u32) -> Result<Vec<u8>, i32> {
    let source = CString::new(source).unwrap();
    let option = CString::new(format!("--gpu-architecture=sm_{architecture}")).unwrap();
    let mut program = create("nvrtcCreateProgram", &[address(&*source), address(c"samples.cu"), 0, 0, 0]);
    let status = call("nvrtcCompileProgram", &[program, 1, address(&option.as_ptr())]);
    let mut size = 0_usize;
    ok("nvrtcGetCUBINSize", &[program, address_mut(&mut size)]);
    let mut cubin = vec![0; size];
    ok("nvrtcGetCUBIN", &[program, address_mut(&mut cubin[..])]);
    ok("nvrtcDestroyProgram", &[address_mut(&mut program)]);
    if status == 0 { Ok(cubin) } else { Err(status) }
}

pub struct Rig {
    pub gpu: Gpu,
    pub context: u64,
    pub stream: u64,
    pub module: u64,
    pub data: u64,
}

impl Rig {
    pub fn new() -> Self {
        let gpu = Gpu::new(Spec::default());
        ok("cuInit", &[0]);
        let context = create("cuDevicePrimaryCtxRetain", &[gpu.ordinal() as u64]);
        ok("cuCtxSetCurrent", &[context]);
        let module = create("cuModuleLoadData", &[address(&compile(SAMPLES, 90).unwrap()[..])]);
        let mut rig = Self { gpu, context, stream: create("cuStreamCreate", &[1]), module, data: 0 };
        rig.data = rig.allocate(DATA_BYTES);
        rig
    }

    pub fn properties(&self) -> [u32; 8] {
        [1, 0, 1, self.gpu.ordinal() as u32, 0, 0, 0, 0]
    }

    /// At the start of a reservation twice as large.
    pub fn allocate(&self, bytes: u64) -> u64 {
        let start = create("cuMemAddressReserve", &[2 * bytes, 0, 0, 0]);
        self.map(start, bytes);
        start
    }

    pub fn map(&self, start: u64, bytes: u64) {
        let handle = create("cuMemCreate", &[bytes, address(&self.properties()), 0]);
        ok("cuMemMap", &[start, bytes, 0, handle, 0]);
        ok("cuMemRelease", &[handle]);
        ok("cuMemSetAccess", &[start, bytes, address(&[1, self.gpu.ordinal() as u32, 3]), 1]);
    }

    pub fn launch(&self, kernel: &CStr, blocks: u64, threads: u64, arguments: &[u64]) -> i32 {
        let function = create("cuModuleGetFunction", &[self.module, address(kernel)]);
        let pointers: Vec<_> = arguments.iter().map(address).collect();
        call("cuLaunchKernel", &[function, blocks, 1, 1, threads, 1, 1, 0, self.stream, address(&pointers[..]), 0])
    }

    pub fn wait(&self) -> i32 {
        call("cuStreamSynchronize", &[self.stream])
    }

    pub fn upload<T>(&self, to: u64, values: &[T]) {
        ok("cuMemcpyHtoDAsync_v2", &[to, address(values), size_of_val(values) as u64, self.stream]);
    }

    pub fn download(&self, from: u64, count: usize) -> Vec<u32> {
        let mut words = vec![0; count];
        ok("cuMemcpyDtoHAsync_v2", &[address_mut(&mut words[..]), from, 4 * count as u64, self.stream]);
        words
    }

    #[track_caller]
    pub fn expect_violation(&self, part: &str) {
        let violations = self.gpu.violations();
        assert!(matches!(&violations[..], [only] if only.contains(part)), "wanted {part:?}, got {violations:?}");
    }
}
