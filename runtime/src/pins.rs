//! The pinned copies of a worker's weights, from which a GPU wakes fastest.
//!
//! The pool keeps the parked models within the host memory. Pinning takes seconds, so a model that wakes keeps
//! its copy too, until one that parks needs the room.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use rouse_backend::{Bytes, Result};

#[derive(Default)]
struct State {
    /// Counted from when pinning begins.
    bytes: u64,
    copy: Option<Bytes>,
    is_parked: bool,
    /// Whether the model has no other copy to fall back on.
    is_needed: bool,
}

/// One model's copy, which goes with the last clone of this.
#[derive(Clone, Default)]
pub struct Pin(Arc<Mutex<State>>);

pub struct Pins {
    max_bytes: u64,
    /// Least recently parked first.
    all: Mutex<Vec<Weak<Mutex<State>>>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Pin {
    /// Gives the copy, if it has one.
    pub fn set_parked(&self, is_parked: bool) -> Option<Bytes> {
        let mut state = lock(&self.0);
        state.is_parked = is_parked;
        state.copy.clone()
    }

    /// Gives the copy, if it has one, which from now on is never given up.
    pub fn rely_on(&self) -> Option<Bytes> {
        let mut state = lock(&self.0);
        state.is_needed = state.copy.is_some();
        state.copy.clone()
    }
}

impl Pins {
    pub fn new(max_bytes: u64) -> Self {
        Self { max_bytes, all: Mutex::default() }
    }

    /// Makes a copy of this many bytes, unless `pin` has one or is getting one. It blocks.
    pub fn fill(&self, pin: &Pin, bytes: u64, copy: impl FnOnce() -> Result<Bytes>) -> Result<()> {
        let mut all = lock(&self.all);
        all.retain(|other| other.strong_count() > 0 && other.as_ptr() != Arc::as_ptr(&pin.0));
        all.push(Arc::downgrade(&pin.0));
        if std::mem::replace(&mut lock(&pin.0).bytes, bytes) > 0 {
            return Ok(());
        }
        let states: Vec<_> = all.iter().filter_map(Weak::upgrade).collect();
        let (mut used, mut given_up) = (states.iter().map(|state| lock(state).bytes).sum::<u64>(), Vec::new());
        for mut state in states.iter().map(|state| lock(state)) {
            if used > self.max_bytes && !state.is_parked && !state.is_needed && state.copy.is_some() {
                used -= std::mem::take(&mut state.bytes);
                given_up.push(state.copy.take());
            }
        }
        // Unpinning is slow too, so it happens without the locks.
        drop((all, given_up, states));
        let made = copy().inspect_err(|_| lock(&pin.0).bytes = 0)?;
        lock(&pin.0).copy = Some(made);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use rouse_backend::DeviceError;

    use super::*;

    #[test]
    fn a_serving_model_keeps_its_copy_until_one_that_parks_needs_the_room() {
        let (pins, [a, b, c]) = (Pins::new(20), [(); 3].map(|()| Pin::default()));
        let park = |pin: &Pin| {
            pin.set_parked(true);
            pins.fill(pin, 10, || Ok(Bytes::new())).unwrap();
        };
        pins.fill(&a, 10, || Err(DeviceError(String::new()))).unwrap_err();
        [&a, &b].into_iter().for_each(park);
        assert!(a.set_parked(false).is_some() && b.set_parked(false).is_some());
        pins.fill(&a, 10, || unreachable!("it has its copy")).unwrap();
        park(&c);
        assert_eq!([&a, &b, &c].map(|pin| pin.set_parked(false).is_some()), [true, false, true]);
        drop(c);
        park(&b);
        assert_eq!([&a, &b].map(|pin| pin.set_parked(false).is_some()), [true, true]);
        a.rely_on();
        park(&Pin::default());
        assert_eq!([&a, &b].map(|pin| pin.set_parked(false).is_some()), [true, false]);
    }
}
