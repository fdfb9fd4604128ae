//! The calls of `native/driver/control.cpp`.

use std::ffi::{CStr, CString, c_char, c_int};
use std::sync::LazyLock;

use libloading::Library;

use crate::{Counters, FOLDER, Spec};

/// The driver first. Never unloaded.
static LIBRARIES: LazyLock<[Library; 3]> = LazyLock::new(|| {
    ["libcuda.so", "libnvrtc.so.12", "libcublasLt.so.12"].map(|name| {
        // SAFETY: the build script made these libraries, and their initialisers only construct their own statics.
        unsafe { Library::new(format!("{FOLDER}/{name}")) }.unwrap_or_else(|error| panic!("{name}: {error:?}"))
    })
});

/// # Safety
///
/// `F` must be the type of the function.
unsafe fn function<F: Copy>(name: &str) -> F {
    // SAFETY: the caller vouches for the type, and the library outlives every copy of the pointer.
    *unsafe { LIBRARIES[0].get::<F>(name.as_bytes()) }.unwrap()
}

/// An ordinal that the driver gave out. It never removes a device, and locks one for each call.
#[derive(Debug)]
pub struct Device(c_int);

impl Device {
    pub fn add(spec: &Spec) -> Self {
        // SAFETY: the signature is that of `control.cpp`, and `Spec` is laid out as in `device.h`.
        Self(unsafe { function::<extern "C" fn(&Spec) -> c_int>("standin_add_device")(spec) })
    }

    pub fn ordinal(&self) -> usize {
        self.0 as usize
    }

    pub fn counters(&self) -> Counters {
        let mut counters = Counters::default();
        // SAFETY: the signature is that of `control.cpp`, and `Counters` is laid out as in `device.h`.
        unsafe { function::<extern "C" fn(c_int, &mut Counters)>("standin_counters")(self.0, &mut counters) };
        counters
    }

    pub fn launches_of(&self, kernel: &str) -> u64 {
        let kernel = CString::new(kernel).unwrap();
        // SAFETY: the signature is that of `control.cpp`, which copies the string.
        unsafe {
            function::<extern "C" fn(c_int, *const c_char) -> u64>("standin_launches_of")(self.0, kernel.as_ptr())
        }
    }

    pub fn take_violation(&self) -> Option<String> {
        type Take = extern "C" fn(c_int, *mut u8, usize) -> bool;
        let mut text = [0; 4096];
        // SAFETY: the signature is that of `control.cpp`, which writes no more than the length that it is given.
        let is_taken = unsafe { function::<Take>("standin_take_violation")(self.0, text.as_mut_ptr(), text.len()) };
        is_taken.then(|| CStr::from_bytes_until_nul(&text).unwrap().to_string_lossy().into_owned())
    }

    pub fn take_memory(&self, bytes: u64) {
        // SAFETY: the signature is that of `control.cpp`.
        unsafe { function::<extern "C" fn(c_int, u64)>("standin_take_memory")(self.0, bytes) }
    }

    pub fn sabotage(&self, what: &str) {
        let what = CString::new(what).unwrap();
        // SAFETY: the signature is that of `control.cpp`, which copies the string.
        unsafe { function::<extern "C" fn(c_int, *const c_char)>("standin_sabotage")(self.0, what.as_ptr()) }
    }
}
