//! Small readers that take one character at a time.

use super::table::{ID, ID_LENGTH, NAME};

pub const MAX_HELD_BYTES: usize = 256;
/// In a pattern, any character. No name holds it.
const ANY: char = '\0';

/// A header or footer, as the pattern of its text for one tool.
pub fn pattern(spelling: &str, name: &str) -> String {
    spelling.replace(ID, &ANY.to_string().repeat(ID_LENGTH)).replace(NAME, name)
}

pub enum Progress<T> {
    Going,
    Found(T),
    /// With all that was read.
    Lost(String),
}

/// Reads one of several patterns, of which none begins another.
#[derive(Clone)]
pub struct Choice<T> {
    /// Each with the bytes of it that have been read.
    left: Vec<(String, usize, T)>,
    pub read: String,
}

impl<T: Copy> Choice<T> {
    pub fn new(patterns: impl IntoIterator<Item = (String, T)>) -> Self {
        Self {
            left: patterns.into_iter().map(|(pattern, meaning)| (pattern, 0, meaning)).collect(),
            read: String::new(),
        }
    }

    pub fn push(&mut self, c: char) -> Progress<T> {
        self.read.push(c);
        self.left.retain_mut(|(pattern, done, _)| {
            let next = pattern[*done..].chars().next().filter(|next| [c, ANY].contains(next));
            next.inspect(|next| *done += next.len_utf8()).is_some()
        });
        match self.left.iter().find(|(pattern, done, _)| pattern.len() == *done) {
            Some((.., meaning)) => Progress::Found(*meaning),
            None if self.left.is_empty() => Progress::Lost(std::mem::take(&mut self.read)),
            None => Progress::Going,
        }
    }
}

/// How many bytes at the end of `text` could be the beginning of `marker`, or all of it.
pub fn begun(text: &str, marker: &str) -> usize {
    (1..=marker.len().min(text.len()))
        .rev()
        .find(|length| text.as_bytes().ends_with(&marker.as_bytes()[..*length]))
        .unwrap_or(0)
}

/// How much of `held` is sure to be text, if the rest is white space that a marker may follow. A long run of that is
/// let go, or it would be looked through again for every character.
pub fn certain(held: &str) -> usize {
    if held.len() > MAX_HELD_BYTES { held.len() } else { held.trim_end().len() }
}

/// Where in a JSON text a character lies.
#[derive(Clone, Copy, Default)]
pub struct JsonPlace {
    pub depth: usize,
    pub in_string: bool,
    is_escaped: bool,
}

impl JsonPlace {
    pub fn push(&mut self, c: char) {
        match c {
            '{' if !self.in_string => self.depth += 1,
            '}' if !self.in_string => self.depth = self.depth.saturating_sub(1),
            '"' if !self.is_escaped => self.in_string = !self.in_string,
            _ => {}
        }
        self.is_escaped = c == '\\' && !self.is_escaped;
    }
}
