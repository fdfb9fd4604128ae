//! Answers a gateway's questions for prompts. Each is complete in itself, so any runner can take any.

use std::io::{self, IoSlice, Read, Write};
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use lru::LruCache;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::renderer::{Refusal, Renderer};
use super::shown::Shown;
use crate::memo::Memo;

const MAX_RENDERERS: NonZeroUsize = NonZeroUsize::new(32).unwrap();
/// Of the text of the lists that are kept, each of which counts for at least the second. They take some tens of times as
/// much memory.
const MAX_KEPT_TOOL_BYTES: usize = 512 << 10;
const ENTRY_BYTES: usize = 1 << 10;

/// A limit that grows with a conversation.
pub struct Allowance {
    pub base: usize,
    pub per_byte: usize,
    pub most: usize,
}

/// Real templates use some hundreds for a message.
const INSTRUCTIONS: Allowance = Allowance { base: 200_000, per_byte: 1_000, most: 20_000_000 };
const PROMPT_BYTES: Allowance = Allowance { base: 2 << 20, per_byte: 40, most: 64 << 20 };

/// JSON that is sent again and again. A runner knows it by its label, and need not parse it twice.
pub struct Labelled {
    label: [u8; 8],
    text: Vec<u8>,
}

impl Labelled {
    pub fn new(value: &impl Serialize) -> Self {
        static COUNT: AtomicU64 = AtomicU64::new(0);
        let text = serde_json::to_vec(value).expect("it is JSON");
        Self { label: COUNT.fetch_add(1, Ordering::Relaxed).to_le_bytes(), text }
    }
}

/// That there are no tools.
impl Default for Labelled {
    fn default() -> Self {
        Self { label: [u8::MAX; 8], text: b"[]".into() }
    }
}

/// A recipe and tools, each after its label, then messages and further variables, and whether to explain.
pub struct Question<'a>(pub [&'a [u8]; 7]);

/// A prompt, and any explanation.
pub type Answer = Result<(String, String), Refusal>;

impl<'a> Question<'a> {
    pub fn new(recipe: &'a Labelled, tools: &'a Labelled, messages: &'a [u8], extra: &'a [u8], explains: bool) -> Self {
        let explains: &[u8] = if explains { &[1] } else { &[] };
        Self([&recipe.label, &recipe.text, &tools.label, &tools.text, messages, extra, explains])
    }

    /// Of what came with the request.
    pub fn bytes(&self) -> usize {
        self.0[3..6].iter().map(|part| part.len()).sum()
    }

    pub fn allowed(&self, Allowance { base, per_byte, most }: Allowance) -> usize {
        most.min(base + per_byte * self.bytes())
    }
}

pub fn send(mut out: impl Write, parts: &[&[u8]]) -> io::Result<()> {
    let lengths: Vec<u8> = parts.iter().flat_map(|part| part.len().to_ne_bytes()).collect();
    let mut slices: Vec<_> = [&lengths[..]].into_iter().chain(parts.iter().copied()).map(IoSlice::new).collect();
    let mut rest = &mut slices[..];
    while !rest.is_empty() {
        match out.write_vectored(rest) {
            Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
            Ok(written) => IoSlice::advance_slices(&mut rest, written),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

pub fn receive<const PARTS: usize>(mut input: impl Read) -> io::Result<[Vec<u8>; PARTS]> {
    let mut lengths = [[0; size_of::<usize>()]; PARTS];
    input.read_exact(lengths.as_flattened_mut())?;
    let mut parts = lengths.map(|length| vec![0; usize::from_ne_bytes(length)]);
    parts.iter_mut().try_for_each(|part| input.read_exact(part))?;
    Ok(parts)
}

/// Whether [`receive`] would find all that it needs in these bytes.
pub fn is_whole<const PARTS: usize>(bytes: &[u8]) -> bool {
    let Some((lengths, parts)) = bytes.split_at_checked(PARTS * size_of::<usize>()) else { return false };
    let mut lengths = lengths.as_chunks().0.iter().copied().map(usize::from_ne_bytes);
    lengths.try_fold(parts.len(), usize::checked_sub).is_some()
}

/// Only a call's arguments, which were text in the request, can be too deep for this.
fn parse<T: DeserializeOwned>(text: &[u8]) -> Result<T, Refusal> {
    serde_json::from_slice(text).map_err(|_| Refusal::Excess("nesting".into()))
}

pub struct Runner {
    renderers: LruCache<Vec<u8>, Renderer>,
    tools: Memo<Arc<Shown>>,
}

impl Runner {
    pub fn new() -> Self {
        Self { renderers: LruCache::new(MAX_RENDERERS), tools: Memo::new(MAX_KEPT_TOOL_BYTES) }
    }

    pub fn answer(&mut self, question: &Question<'_>) -> Answer {
        let [recipe_label, recipe, tools_label, tools, messages, extra, explains] = question.0;
        // How tools are shown depends on the template.
        let key = blake3::hash(&[recipe_label, tools_label].concat());
        let shown =
            self.tools.get(&key).map_or_else(|| parse::<Vec<Value>>(tools).map(|it| Arc::new(it.into())), Ok)?;
        self.tools.keep(key, shown.clone(), tools.len().max(ENTRY_BYTES));
        let renderer =
            self.renderers.try_get_or_insert_mut(recipe_label.into(), || parse(recipe).map(Renderer::new))?;
        renderer.allow_instructions(question.allowed(INSTRUCTIONS) as u64);
        let (prompt, variables) = renderer.prompt(parse(messages)?, &shown, parse(extra)?)?;
        if prompt.len() > question.allowed(PROMPT_BYTES) {
            return Err(Refusal::Excess("output".into()));
        }
        let explanation = (!explains.is_empty()).then(|| serde_json::to_string(&variables).expect("it came from JSON"));
        Ok((prompt, explanation.unwrap_or_default()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Takes three bytes at a time, and is interrupted in between.
    #[derive(Default)]
    struct Narrow {
        taken: Vec<u8>,
        is_interrupted: bool,
    }

    impl Write for Narrow {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            self.is_interrupted ^= true;
            if self.is_interrupted {
                return Err(io::ErrorKind::Interrupted.into());
            }
            self.taken.write(&bytes[..bytes.len().min(3)])
        }

        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }

    #[test]
    fn parts_arrive_whole_however_little_a_write_takes_or_sending_fails() {
        let (parts, mut narrow) = (["", "a long one", "", "b", ""].map(str::as_bytes), Narrow::default());
        send(&mut narrow, &parts).unwrap();
        assert_eq!(receive::<5>(&narrow.taken[..]).unwrap(), parts);
        let whole = (0..=narrow.taken.len()).filter(|end| is_whole::<5>(&narrow.taken[..*end]));
        assert!(whole.eq([narrow.taken.len()]));
        let mut too_small = vec![0; narrow.taken.len() - 1];
        assert_eq!(send(&mut too_small[..], &parts).unwrap_err().kind(), io::ErrorKind::WriteZero);
    }
}
