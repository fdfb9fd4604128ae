//! A few places that threads take in the order of their coming. More are made only while the line stands still, and not
//! because it is long.

use std::collections::VecDeque;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

struct State<T> {
    /// One of these two is empty.
    free: Vec<T>,
    line: VecDeque<Sender<T>>,
    /// How many more places there are than at first.
    spares: usize,
    last_taken: Instant,
    /// When the line has stood still for this long, another is made.
    patience: Duration,
}

impl<T: Default> State<T> {
    fn take_free(&mut self, now: Instant) -> Option<T> {
        self.free.pop().inspect(|_| self.last_taken = now)
    }

    /// If none is free, this joins the line, and one will come by the error.
    fn take(&mut self, now: Instant) -> Result<T, Receiver<T>> {
        self.take_free(now).ok_or_else(|| {
            let (sender, receiver) = mpsc::channel();
            self.line.push_back(sender);
            receiver
        })
    }

    /// Makes a spare if one is due, and returns how long it is until the next may be.
    fn grow(&mut self, now: Instant) -> Duration {
        if !self.line.is_empty() && now >= self.last_taken + self.patience {
            self.spares += 1;
            self.put_back(T::default(), now);
        }
        (self.last_taken + self.patience).saturating_duration_since(now)
    }

    /// Returns it if it is one too many.
    fn put_back(&mut self, place: T, now: Instant) -> Option<T> {
        if let Some(first) = self.line.pop_front() {
            self.last_taken = now;
            first.send(place).ok();
        } else if self.spares > 0 && !self.free.is_empty() {
            self.spares -= 1;
            return Some(place);
        } else {
            self.free.push(place);
        }
        None
    }
}

pub struct Places<T>(Mutex<State<T>>);

/// It goes back when it is dropped.
pub struct Taken<T: Default + Send + 'static> {
    pub place: T,
    places: Arc<Places<T>>,
}

impl<T: Default + Send + 'static> Drop for Taken<T> {
    fn drop(&mut self) {
        let surplus = self.places.state().put_back(std::mem::take(&mut self.place), Instant::now());
        // Dropping one may take time, and this thread may be one that must not block.
        if let Some(surplus) = surplus {
            std::thread::Builder::new().spawn(move || drop(surplus)).ok();
        }
    }
}

impl<T: Default + Send + 'static> Places<T> {
    /// The last is taken first.
    pub fn new(free: Vec<T>, patience: Duration) -> Arc<Self> {
        Self(State { free, line: VecDeque::new(), spares: 0, last_taken: Instant::now(), patience }.into()).into()
    }

    fn state(&self) -> MutexGuard<'_, State<T>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn wait(&self, coming: Receiver<T>) -> T {
        loop {
            let left = self.state().grow(Instant::now());
            if let Ok(place) = coming.recv_timeout(left) {
                return place;
            }
        }
    }

    /// Blocks until there is a place.
    pub fn take(self: &Arc<Self>) -> Taken<T> {
        let taken = self.state().take(Instant::now());
        Taken { place: taken.unwrap_or_else(|coming| self.wait(coming)), places: self.clone() }
    }

    /// None is free while anybody is in line.
    pub fn take_free(self: &Arc<Self>) -> Option<Taken<T>> {
        let place = self.state().take_free(Instant::now())?;
        Some(Taken { place, places: self.clone() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PATIENCE: Duration = Duration::from_millis(20);

    /// With one place, which has been taken at time 0, and so many in line. A new place is 0.
    fn crowded(count: usize) -> (State<u8>, Vec<Receiver<u8>>, impl Fn(u64) -> Instant) {
        let places = Arc::into_inner(Places::new(vec![1], PATIENCE)).unwrap();
        let (mut state, start) = (places.0.into_inner().unwrap(), Instant::now());
        assert_eq!(state.take(start).unwrap(), 1);
        let line = (0..count).map(|_| state.take(start).unwrap_err()).collect();
        (state, line, move |milliseconds| start + Duration::from_millis(milliseconds))
    }

    #[test]
    fn a_line_that_moves_keeps_its_order_and_gets_no_spare_however_long_it_is() {
        let (mut state, line, at) = crowded(10);
        for (first, time) in line.iter().zip((15..).step_by(15)) {
            assert_eq!(state.grow(at(time)), Duration::from_millis(5));
            assert_eq!((state.put_back(1, at(time)), first.try_recv()), (None, Ok(1)));
        }
    }

    #[test]
    fn one_that_stands_still_gets_one_at_a_time() {
        let (mut state, line, at) = crowded(3);
        let left = [19, 20, 20, 39, 40, 60, 80].map(|time| (state.grow(at(time)).as_millis(), state.spares));
        assert_eq!(left, [(1, 0), (20, 1), (20, 1), (1, 1), (20, 2), (20, 3), (0, 3)]);
        assert!(line.iter().all(|coming| coming.try_recv() == Ok(0)));
    }

    #[test]
    fn a_spare_is_used_again_until_another_place_is_free() {
        let (mut state, line, at) = crowded(2);
        state.grow(at(20));
        assert_eq!((state.put_back(2, at(21)), line[1].try_recv()), (None, Ok(2)));
        assert_eq!((state.put_back(2, at(22)), state.take(at(23)).ok()), (None, Some(2)));
        assert_eq!([2, 1].map(|place| state.put_back(place, at(24))), [None, Some(1)]);
        assert_eq!((state.free, state.spares), (vec![2], 0));
    }

    #[test]
    fn work_that_is_stuck_holds_up_no_other_for_good() {
        let places = Places::new(vec![1], PATIENCE);
        let first = places.take_free().unwrap();
        assert!(places.take_free().is_none());
        assert_eq!([first.place, places.take().place], [1, 0]);
        drop(first);
        assert_eq!(places.state().free.len(), 1);
    }

    #[test]
    fn threads_share_a_place_one_after_another() {
        let places = Places::new(vec![0], Duration::from_secs(60));
        let add = |count: &mut u32| {
            *count += 1;
            std::thread::yield_now();
        };
        std::thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(|| (0..200).for_each(|_| add(&mut places.take().place)));
            }
        });
        assert_eq!(places.state().free, [1600]);
    }
}
