//! The ids of a reply's calls begin alike, so that a result shows which reply it answers.

const PREFIX: &str = "call_";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Stem(u64);

impl Stem {
    pub fn random() -> Self {
        Self(rand::random())
    }

    pub fn of(call_id: &str) -> Option<Self> {
        u64::from_str_radix(call_id.strip_prefix(PREFIX)?.get(..16)?, 16).ok().map(Self)
    }

    pub fn of_choice(self, index: usize) -> Self {
        Self(self.0.wrapping_add(index as u64))
    }

    /// Its end is random, since some clients keep only that.
    pub fn new_call_id(self) -> String {
        format!("{PREFIX}{:016x}{:012x}", self.0, rand::random::<u64>() >> 16)
    }
}
