//! Whether another request is expected to go on from an output. The gateway names the texts that show it.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use rouse_api::{FOREVER, rpc};

use crate::load::Notes;

/// A model's tokens as bytes.
pub struct Spellings {
    notes: Arc<Notes>,
    starts: OnceLock<Vec<u32>>,
}

impl Spellings {
    pub fn new(notes: Arc<Notes>) -> Arc<Self> {
        Arc::new(Self { notes, starts: OnceLock::new() })
    }

    fn of(&self, token: u32) -> &[u8] {
        let Notes { token_bytes, token_lengths, .. } = &*self.notes;
        let next = |end: &mut u32, length: &u32| Some(std::mem::replace(end, *end + length));
        let starts = self.starts.get_or_init(|| token_lengths.iter().scan(0, next).collect());
        let place = starts.get(token as usize).zip(token_lengths.get(token as usize));
        place.map_or(&[], |(start, length)| &token_bytes[*start as usize..][..*length as usize])
    }
}

pub struct Sequel {
    pub terms: rpc::Sequel,
    pub spellings: Arc<Spellings>,
}

impl Sequel {
    pub fn within(&self, output: &[u32]) -> Option<Duration> {
        let bytes: Vec<u8> = output.iter().flat_map(|token| self.spellings.of(*token)).copied().collect();
        let text = String::from_utf8_lossy(&bytes);
        let is_expected = self.terms.signs.iter().any(|sign| text.contains(sign));
        is_expected.then(|| Duration::from_millis(self.terms.within_ms).min(FOREVER))
    }
}
