//! Shows that the stand-in accepts what is right and that each of its checks can fail.

mod driver;
mod kernels;
mod products;
#[allow(unsafe_code)]
mod rig;
