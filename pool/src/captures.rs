//! The latest prompts and outputs of the models that ask for that. They are only in memory.

use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use prost::Message;
use rouse_api::rpc::Capture;

/// Beyond any of these, the oldest go.
const MAX_BYTES: usize = 32 << 20;
const MAX_ENTRIES: usize = 4096;
const LIFETIME: Duration = Duration::from_secs(3600);

#[derive(Default)]
struct Kept {
    oldest_first: VecDeque<(Instant, Capture)>,
    bytes: usize,
}

#[derive(Default)]
pub struct Captures(Mutex<Kept>);

impl Captures {
    fn trimmed(&self, now: Instant) -> MutexGuard<'_, Kept> {
        let mut kept = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        while let Some((since, oldest)) = kept.oldest_first.front()
            && (*since + LIFETIME <= now || kept.bytes > MAX_BYTES || kept.oldest_first.len() > MAX_ENTRIES)
        {
            kept.bytes -= oldest.encoded_len();
            kept.oldest_first.pop_front();
        }
        kept
    }

    pub fn add(&self, capture: Capture, now: Instant) {
        let mut kept = self.trimmed(now);
        kept.bytes += capture.encoded_len();
        kept.oldest_first.push_back((now, capture));
    }

    /// Fills in the generations of that key's requests with that id.
    pub fn get(&self, asked: Capture, now: Instant) -> Capture {
        let kept = self.trimmed(now);
        let own = kept.oldest_first.iter().filter(|(_, it)| it.key == asked.key && it.request_id == asked.request_id);
        Capture { generations: own.flat_map(|(_, it)| it.generations.iter().cloned()).collect(), ..asked }
    }
}

#[cfg(test)]
mod tests {
    use rouse_api::rpc::Generation;

    use super::*;

    #[test]
    fn a_capture_is_its_own_key_s_until_it_is_too_old_or_newer_ones_need_the_room() {
        let (captures, now) = (Captures::default(), Instant::now());
        let capture = |key: &str, id: &str, bytes| Capture {
            key: key.into(),
            request_id: id.into(),
            generations: vec![Generation { prompt: "a".repeat(bytes), ..Generation::default() }],
        };
        let count = |key, id, time| captures.get(capture(key, id, 0), time).generations.len();
        ["1", "1", "2"].into_iter().for_each(|id| captures.add(capture("k", id, MAX_BYTES / 4), now));
        assert_eq!([count("k", "1", now), count("other", "1", now)], [2, 0]);
        captures.add(capture("k", "3", MAX_BYTES / 4), now);
        assert_eq!([count("k", "1", now), count("k", "2", now), count("k", "2", now + LIFETIME)], [1, 1, 0]);
    }
}
