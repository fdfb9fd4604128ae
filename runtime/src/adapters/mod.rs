//! LoRA adapters. The pool says which ones a placement may load, and a request names one. It is brought into host memory
//! while the request waits at the door, and then onto the device, out of the memory that plans leave spare.

mod load;
mod resident;
mod shelf;

pub use resident::Residents;
pub use shelf::{Adapter, Shelf};

const _: () = assert!(rouse_backend::MAX_RANK == rouse_checkpoint::MAX_RANK, "back ends take what is not refused");
