//! Packed weights on their way to the device: piece by piece while they are read, or else all at once.

use std::sync::{Arc, OnceLock};

use rouse_backend::{Backend, Bytes, DeviceError, Result};

pub struct Upload<B: Backend> {
    backend: Arc<B>,
    addresses: Arc<B::Addresses>,
    /// Made for the first piece, since only then is its size known.
    store: OnceLock<Result<B::Store>>,
    failure: OnceLock<DeviceError>,
}

/// Its copies may still be under way.
pub struct Uploaded<B: Backend> {
    pub addresses: Arc<B::Addresses>,
    pub store: B::Store,
}

impl<B: Backend> Upload<B> {
    pub fn new(backend: Arc<B>, addresses: Arc<B::Addresses>) -> Self {
        Self { backend, addresses, store: OnceLock::new(), failure: OnceLock::new() }
    }

    /// Forgets the pieces so far.
    pub fn restart(self) -> Self {
        Self::new(self.backend, self.addresses)
    }

    /// `total` is the length of all the weights. [`Self::finish`] repeats an error.
    pub fn write(&self, total: usize, offset: usize, piece: &[u8]) -> Result<()> {
        if self.failure.get().is_none() {
            let store = self.store.get_or_init(|| self.backend.store(&self.addresses, total));
            let outcome = store.as_ref().map_err(Clone::clone).and_then(|it| self.backend.upload(it, offset, piece));
            outcome.unwrap_or_else(|error| drop(self.failure.set(error)));
        }
        self.failure.get().cloned().map_or(Ok(()), Err)
    }

    /// Uploads `packed`, unless it has come in pieces.
    pub fn finish(self, packed: &Bytes) -> Result<Uploaded<B>> {
        let Self { backend, addresses, store, failure } = self;
        failure.into_inner().map_or(Ok(()), Err)?;
        let whole = || {
            let store = backend.store(&addresses, packed.len())?;
            backend.upload_all(&store, packed).map(|()| store)
        };
        Ok(Uploaded { store: store.into_inner().unwrap_or_else(whole)?, addresses })
    }
}
