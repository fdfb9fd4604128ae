//! Finds NVIDIA's libraries by the versioned names that its images and packages have.
//!
//! cudarc's own search would take a library that is too new for the driver, and panics where it finds none.

use std::ffi::{CStr, c_void};
use std::path::PathBuf;

use rouse_backend::{DeviceError, Result};

use crate::driver::Driver;

/// The major versions of CUDA that work, newest first.
const MAJORS: [u32; 2] = [13, 12];

#[derive(Clone, Debug)]
pub struct Library {
    pub version: String,
    pub path: PathBuf,
}

/// Declares a table of a library's functions.
macro_rules! functions {
    ($table:ident { $(fn $name:ident($($parameter:ty),*) -> $result:ty;)* }) => {
        #[allow(non_snake_case)]
        struct $table {
            $($name: unsafe extern "C" fn($($parameter),*) -> $result,)*
        }

        impl $table {
            /// # Safety
            /// The library's functions of these names have these signatures.
            unsafe fn of(library: &'static libloading::Library) -> rouse_backend::Result<Self> {
                let missing = |name| rouse_backend::DeviceError(format!("CUDA lacks {name}; install version 12 or 13"));
                // SAFETY: the caller vouches for the signatures, and the library is never unloaded.
                Ok(unsafe { Self { $($name: *library.get(stringify!($name)).map_err(|_| missing(stringify!($name)))?,)* } })
            }
        }
    };
}
pub(crate) use functions;

/// It stays loaded, since these libraries register handlers for the process's exit.
pub fn load(path: PathBuf) -> Option<&'static libloading::Library> {
    // SAFETY: NVIDIA's libraries ask nothing of a process that loads them.
    let library = unsafe { libloading::Library::new(&path) };
    let library = library.inspect_err(|error| tracing::debug!("cannot load {}: {error:?}", path.display())).ok()?;
    Some(Box::leak(Box::new(library)))
}

/// The newest that the driver can run: on the loader's path, or else in a toolkit.
pub fn find(stem: &str) -> Result<&'static libloading::Library> {
    let newest = Driver::version().map_or(u32::MAX, |version| version / 1000);
    let majors = MAJORS.into_iter().filter(|major| *major <= newest.max(MAJORS[1]));
    let places = |major: u32| {
        let named = ["CUDA_HOME", "CUDA_PATH"].into_iter().filter_map(std::env::var_os).filter(|it| !it.is_empty());
        let toolkits =
            named.map(PathBuf::from).chain(["/usr/local/cuda".into(), format!("/usr/local/cuda-{major}").into()]);
        let folders = [PathBuf::new()].into_iter().chain(toolkits.map(|toolkit| toolkit.join("lib64")));
        folders.map(move |folder| folder.join(format!("lib{stem}.so.{major}")))
    };
    majors.clone().flat_map(places).find_map(load).ok_or_else(|| {
        let names = majors.map(|major| format!("lib{stem}.so.{major}")).collect::<Vec<_>>().join(" or ");
        DeviceError(format!(
            "there is no {names}; use a CUDA runtime image, or install it and name its folder in LD_LIBRARY_PATH"
        ))
    })
}

/// The file that a function has come from.
pub fn path_of(function: *const c_void) -> PathBuf {
    // SAFETY: the structure is plain data, and `dladdr` either fails or gives a string that the loader keeps.
    unsafe {
        let mut found: libc::Dl_info = std::mem::zeroed();
        if libc::dladdr(function, &mut found) == 0 {
            return PathBuf::new();
        }
        CStr::from_ptr(found.dli_fname).to_string_lossy().into_owned().into()
    }
}
