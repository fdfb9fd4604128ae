//! Tokenizing so that text from users stays text.
//!
//! Before the template sees a user's string, a mark is put inside each spelling of a control token.
//! The tokenizer looks for control tokens first, and so finds only the template's. It then drops the
//! marks as its first step of normalisation, and the spelling is encoded as the plain text that it is.

use std::collections::HashSet;

use aho_corasick::AhoCorasick;
use serde_json::Value;
use tokenizers::normalizers::{NormalizerWrapper, Replace, Sequence};
use tokenizers::{AddedToken, Error, ModelWrapper};

use super::pieces::Pieces;
use super::python_text::is_space;
use super::words::{Wholes, Words};
use crate::memo;

/// Unicode sets these aside for a program's own use. A user's own `ESCAPE` is escaped too.
pub const MARK_CHARACTERS: [char; 3] = [ESCAPE, '\u{fdd1}', '\u{fdd2}'];
const ESCAPE: char = '\u{fdd0}';
const BREAK: &str = "\u{fdd0}\u{fdd1}";
const LITERAL_ESCAPE: &str = "\u{fdd0}\u{fdd2}";
/// Templates look these up, and write none as a tag.
const STRUCTURAL_KEYS: [&str; 11] = [
    "role",
    "content",
    "name",
    "id",
    "type",
    "function",
    "arguments",
    "description",
    "parameters",
    "tool_calls",
    "reasoning_content",
];
/// More than ordinary text has, so that a prompt which fits is nearly always encoded once.
const FIRST_BYTES_PER_TOKEN: usize = 6;
/// Cutting a text can add a few tokens at the cut, but never this many.
const CUT_TOKENS: usize = 256;

pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    controls: AhoCorasick,
    /// Every proper beginning of a control token's spelling.
    beginnings: HashSet<String>,
    longest: usize,
    /// Of those spellings, and of `ESCAPE`.
    first_bytes: [bool; 256],
    pieces: Pieces,
    wholes: Wholes,
}

/// Publishers leave many markers, such as `<tool_call>`, unflagged. Added words and runs of spaces
/// are ordinary text.
fn is_control(token: &AddedToken) -> bool {
    let text = &token.content;
    let is_bracketed =
        [('<', '>'), ('[', ']')].iter().any(|(open, close)| text.starts_with(*open) && text.ends_with(*close));
    text.chars().count() > 1 && (token.special || is_bracketed)
}

/// The text that the tokenizer makes of a marked one.
pub fn unmark(text: &str) -> String {
    text.replace(BREAK, "").replace(LITERAL_ESCAPE, &ESCAPE.to_string())
}

impl Tokenizer {
    pub fn new(json: &[u8]) -> Result<Self, Error> {
        let mut inner = tokenizers::Tokenizer::from_bytes(json.strip_prefix(b"\xef\xbb\xbf").unwrap_or(json))?;
        // The library's cache of words is shared by all tenants, and each thread keeps megabytes of it for good.
        let mut model = inner.get_model().clone();
        model.resize_cache(0);
        if let ModelWrapper::BPE(merges) = &mut model {
            // Even an empty one would be joined to a copy of every letter.
            merges.continuing_subword_prefix.take_if(|it| it.is_empty());
            merges.end_of_word_suffix.take_if(|it| it.is_empty());
        }
        inner.with_model(model).with_truncation(None)?.with_padding(None);
        let controls: Vec<AddedToken> = inner.get_added_tokens_decoder().into_values().filter(is_control).collect();
        // A token that is looked for after normalisation would be found once its mark is gone.
        let late: Vec<_> =
            controls.iter().filter(|token| token.normalized).map(|token| token.clone().normalized(false)).collect();
        inner.add_tokens(late)?;
        let unmark = [Replace::new(BREAK, "")?, Replace::new(LITERAL_ESCAPE, ESCAPE)?].map(NormalizerWrapper::from);
        let steps = unmark.into_iter().chain(inner.get_normalizer().cloned()).collect();
        inner.with_normalizer(Some(Sequence::new(steps)))?;

        let spellings = || controls.iter().map(|token| token.content.as_str());
        let mut first_bytes = [false; 256];
        spellings().chain([BREAK]).for_each(|text| first_bytes[usize::from(text.as_bytes()[0])] = true);
        Ok(Self {
            first_bytes,
            controls: AhoCorasick::new(spellings())?,
            beginnings: spellings()
                .flat_map(|text| text.char_indices().skip(1).map(|(end, _)| text[..end].to_owned()))
                .collect(),
            longest: spellings().map(str::len).max().unwrap_or_default(),
            pieces: Pieces::new(&Vec::from_iter(inner.get_added_tokens_decoder().into_values()), is_control)?,
            wholes: Wholes::new(inner.get_model()),
            inner,
        })
    }

    /// Marks every string in `value`, keys included, as a user's text.
    pub fn mark_all(&self, value: &mut Value) {
        match value {
            Value::String(text) if !self.is_harmless(text) => *text = self.mark(text),
            Value::Array(items) => items.iter_mut().for_each(|item| self.mark_all(item)),
            Value::Object(map) => {
                map.values_mut().for_each(|item| self.mark_all(item));
                if !map.keys().all(|key| self.is_harmless(key) && !self.could_be_tag(key)) {
                    *map = std::mem::take(map).into_iter().map(|(key, item)| (self.mark_key(&key), item)).collect();
                }
            }
            _ => {}
        }
    }

    /// Whether it has none of the bytes that a mark could be needed for. Most strings are so.
    fn is_harmless(&self, text: &str) -> bool {
        !text.bytes().any(|byte| self.first_bytes[usize::from(byte)])
    }

    /// A template may write a schema's keys as tags.
    fn could_be_tag(&self, key: &str) -> bool {
        let start = &key[..key.floor_char_boundary(self.longest)];
        let is_control =
            |open| self.controls.find_overlapping_iter(&[open, start, ">"].concat()).any(|it| it.start() == 0);
        !STRUCTURAL_KEYS.contains(&key) && ["<", "</"].into_iter().any(is_control)
    }

    fn mark_key(&self, key: &str) -> String {
        [if self.could_be_tag(key) { BREAK } else { "" }, &self.mark(key)].concat()
    }

    fn mark(&self, text: &str) -> String {
        let text = text.replace(ESCAPE, LITERAL_ESCAPE);
        // A template may trim this string and put another straight after it, which could finish a
        // spelling that this one begins.
        let trimmed = text.trim_end_matches(is_space);
        let tail = trimmed.len().saturating_sub(self.longest)..trimmed.len();
        let unfinished = tail.filter(|start| trimmed.get(*start..).is_some_and(|rest| self.beginnings.contains(rest)));
        let mut starts: Vec<usize> =
            self.controls.find_overlapping_iter(&text).map(|found| found.start()).chain(unfinished).collect();
        starts.sort_unstable();
        starts.dedup();

        let (mut marked, mut copied) = (String::with_capacity(text.len()), 0);
        for start in starts {
            let end = text.ceil_char_boundary(start + 1);
            marked.extend([&text[copied..end], BREAK]);
            copied = end;
        }
        marked + &text[copied..]
    }

    /// Encodes what a template made of marked strings. The template has written any start token.
    pub fn encode_rendered(&self, text: &str, context: usize, tenant: &str) -> Result<Vec<u32>, Error> {
        self.encode_if_short(text, context, tenant, usize::MAX).expect("no text is that long")
    }

    /// As [`Self::encode_rendered`], unless more than `new_bytes` of the text are new. A known piece counts as one.
    pub fn encode_if_short(
        &self,
        text: &str,
        context: usize,
        tenant: &str,
        mut new_bytes: usize,
    ) -> Option<Result<Vec<u32>, Error>> {
        let mut tokens = Vec::new();
        for piece in self.pieces.cut(text) {
            let Some(left) = context.checked_sub(tokens.len()) else { break };
            let key = memo::key(tenant, piece.as_bytes());
            let known = self.pieces.get(&key);
            new_bytes = new_bytes.checked_sub(if known.is_some() { 1 } else { piece.len() })?;
            if let Some(known) = known {
                tokens.extend_from_slice(&known);
                continue;
            }
            let new = match self.encode(piece, false, left) {
                Ok(new) => new,
                failure => return Some(failure),
            };
            if new.len() <= left {
                self.pieces.keep(key, &new);
            }
            tokens.extend(new);
        }
        Some(Ok(tokens))
    }

    /// Encodes a user's text as a whole input, with the tokens that the tokenizer puts around one.
    pub fn encode_plain(&self, text: &str, context: usize) -> Result<Vec<u32>, Error> {
        self.encode(&self.mark(text), true, context)
    }

    /// Encodes a completion's prompt, whose author writes the control tokens.
    pub fn encode_raw(&self, text: &str, add_start: bool, context: usize) -> Result<Vec<u32>, Error> {
        self.encode(&text.replace(ESCAPE, LITERAL_ESCAPE), add_start, context)
    }

    /// Of a text that is far longer than `context`, it gives only a beginning that is too long already.
    /// Encoding takes hundreds of bytes for each one, so the work must follow the context, not the text.
    fn encode(&self, text: &str, add_start: bool, context: usize) -> Result<Vec<u32>, Error> {
        let mut bytes = FIRST_BYTES_PER_TOKEN * (context + CUT_TOKENS);
        let words = Words::of(&self.inner).filter(|_| !add_start);
        loop {
            let part = &text[..text.floor_char_boundary(bytes)];
            let tokens = match &words {
                Some(words) => words.encode(part, &self.wholes)?,
                None => self.inner.encode_fast(part, add_start)?.get_ids().to_vec(),
            };
            if bytes >= text.len() || tokens.len() > context + CUT_TOKENS {
                return Ok(tokens);
            }
            bytes *= 2;
        }
    }

    /// With its control tokens. It blocks.
    pub fn decode(&self, tokens: &[u32]) -> String {
        self.inner.decode(tokens, false).unwrap_or_default()
    }

    pub fn spelling(&self, token: u32) -> String {
        self.inner.id_to_token(token).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use rand::seq::IndexedRandom;
    use rand::{Rng, SeedableRng};
    use rouse_checkpoint::Vocabulary;

    use super::*;

    const BYTE_LEVEL: &[u8] = include_bytes!("../../../tests/fixtures/granite/tokenizer.json");
    const SENTENCE_PIECE: &[u8] = include_bytes!("../../../tests/fixtures/mistral/tokenizer.json");

    #[test]
    fn no_mix_of_spellings_and_fragments_from_users_becomes_a_control_token() {
        let parts = [
            "<|end|>",
            "<tool_call>",
            "<|",
            "end|>",
            "<",
            "tool_call>",
            " ",
            "é",
            "\u{fdd0}",
            "\u{fdd1}",
            "\u{fdd2}",
            "a",
        ];
        let mut rng = rand::rngs::StdRng::seed_from_u64(5);
        for json in [BYTE_LEVEL, SENTENCE_PIECE] {
            let (tokenizer, vocabulary) = (Tokenizer::new(json).unwrap(), Vocabulary::parse(json, 1024).unwrap());
            let [end, call] = ["<|end|>", "<tool_call>"].map(|text| vocabulary.added_token(text).unwrap());
            for _ in 0..500 {
                let mut text =
                    || (0..rng.random_range(0..5)).map(|_| *parts.choose(&mut rng).unwrap()).collect::<String>();
                let (first, second) = (text(), text());
                let rendered =
                    format!("<|end|>{}{}<tool_call>", tokenizer.mark(&first).trim_end(), tokenizer.mark(&second));
                let tokens = tokenizer.encode_rendered(&rendered, 100, "").unwrap();
                let [head, middle @ .., last] = &tokens[..] else { panic!("{rendered:?}") };
                assert!(
                    (*head, *last) == (end, call) && !middle.contains(&end) && !middle.contains(&call),
                    "{rendered:?}"
                );
                let bytes: Vec<u8> =
                    middle.iter().flat_map(|token| vocabulary.tokens()[*token as usize].clone()).collect();
                assert_eq!(String::from_utf8(bytes).unwrap(), format!("{}{second}", first.trim_end()));
            }
        }
    }

    #[test]
    fn nor_does_a_key_that_is_written_as_a_tag_or_a_text_that_is_trimmed() {
        let tokenizer = Tokenizer::new(BYTE_LEVEL).unwrap();
        let tags = ["|end|", "|end|> x", "tool_call"].map(|key| format!("<{0}></{0}>", tokenizer.mark_key(key)));
        let trimmed = tokenizer.mark("<|\x1f").trim_matches(is_space).to_owned() + "end|>";
        let tokens = tokenizer.encode_rendered(&(tags.concat() + &trimmed), 100, "").unwrap();
        assert!(tokens.iter().all(|token| *token < 300), "{tokens:?}");
    }

    #[test]
    fn a_text_is_encoded_whole_unless_its_beginning_is_already_too_long() {
        let tokenizer = Tokenizer::new(BYTE_LEVEL).unwrap();
        let count = |text: String| tokenizer.encode_raw(&text, true, 1000).unwrap().len();
        assert_eq!(count("</tool_call>".repeat(999)), 999);
        assert!((1001..10_000).contains(&count("z".repeat(1 << 20))));
    }

    #[test]
    fn a_prompt_in_known_pieces_gets_the_tokens_that_it_gets_whole() {
        let parts = ["<|end|>", "<tool_call>", "</tool_call>", "<", " ", "\n", "the", " weather", "é"];
        let mut rng = rand::rngs::StdRng::seed_from_u64(6);
        for json in [BYTE_LEVEL, SENTENCE_PIECE] {
            for quirk in ["", "lstrip", "rstrip", "single_word", "normalized"] {
                let mut json: Value = serde_json::from_slice(json).unwrap();
                let added =
                    json["added_tokens"].as_array_mut().unwrap().iter_mut().filter(|it| it["content"] == "<|end|>");
                added.filter_map(|token| token.get_mut(quirk)).for_each(|flag| *flag = true.into());
                let tokenizer = Tokenizer::new(json.to_string().as_bytes()).unwrap();
                for _ in 0..300 {
                    let text: String = (0..rng.random_range(0..9)).map(|_| *parts.choose(&mut rng).unwrap()).collect();
                    let whole = tokenizer.encode(&text, false, 100).unwrap();
                    assert_eq!(tokenizer.encode_rendered(&text, 100, "").unwrap(), whole, "{quirk}: {text:?}");
                }
            }
        }
    }

    #[test]
    fn a_piece_is_known_only_whole_and_to_its_tenant() {
        let (tokenizer, text) = (Tokenizer::new(BYTE_LEVEL).unwrap(), "z".repeat(5000));
        let key = |tenant| memo::key(tenant, text.as_bytes());
        assert!(tokenizer.encode_rendered(&text, 10, "a").unwrap().len() < 5000);
        assert_eq!(tokenizer.encode_rendered(&text, 5000, "a").unwrap().len(), 5000);
        assert_eq!(["a", "b"].map(|tenant| tokenizer.pieces.get(&key(tenant)).is_some()), [true, false]);
    }

    #[test]
    fn a_prompt_is_short_by_its_new_bytes_and_the_count_of_its_known_pieces() {
        let (tokenizer, known) = (Tokenizer::new(BYTE_LEVEL).unwrap(), format!("a<|end|>{}", "z".repeat(5000)));
        let within = |text: &str, bytes| tokenizer.encode_if_short(text, 9000, "", bytes).map(Result::unwrap);
        assert_eq!(within(&known, 100), None);
        tokenizer.encode_rendered(&known, 9000, "").unwrap();
        let longer = known + "<|end|>the";
        assert_eq!(within(&longer, 11), None);
        assert_eq!(within(&longer, 12), tokenizer.encode(&longer, false, 9000).ok());
    }

    #[test]
    fn harmless_text_gets_the_tokens_of_the_unchanged_tokenizer() {
        for json in [BYTE_LEVEL, SENTENCE_PIECE] {
            let (ours, theirs) = (Tokenizer::new(json).unwrap(), tokenizers::Tokenizer::from_bytes(json).unwrap());
            for text in ["the weather <", " a < b [c]", "烏龍茶\n", "<tool"] {
                let want = theirs.encode(format!("{text}<|end|>{text}"), false).unwrap();
                assert_eq!(
                    ours.encode_rendered(&format!("{0}<|end|>{0}", ours.mark(text)), 100, "").unwrap(),
                    want.get_ids()
                );
            }
        }
    }
}
