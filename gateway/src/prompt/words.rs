//! A shorter way through the usual tokenizer, which cuts a text into words by patterns and then merges their bytes.
//!
//! The library keeps track of where each byte came from, and that is half its work. Here its own patterns and merges
//! are used on plain slices of the text.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};

use tokenizers::pre_tokenizers::PreTokenizerWrapper;
use tokenizers::pre_tokenizers::split::Split;
use tokenizers::{Error, Model, OffsetReferential, OffsetType, SplitDelimiterBehavior, Tokenizer};

/// Each takes a frame of the stack. Published tokenizers have up to three.
const MAX_CUTS: usize = 16;

/// The tokens that are known to be what their own spelling merges to. Most words are one of them, and need no merging.
///
/// Trying all at once would delay a model's first request, and trying those that are sent would let the time tell of
/// other tenants' words. So they are tried in the order of their ids, one for each word that is merged.
pub struct Wholes {
    is_whole: Box<[AtomicBool]>,
    tried: AtomicU32,
}

impl Wholes {
    pub fn new(model: &impl Model) -> Self {
        // Where an id is left out, two spellings may share another, and what holds of one need not hold of both.
        let ids = 0..model.get_vocab_size() as u32;
        let count = if ids.clone().all(|id| model.id_to_token(id).is_some()) { ids.len() } else { 0 };
        Self { is_whole: (0..count).map(|_| false.into()).collect(), tried: 0.into() }
    }

    fn get(&self, model: &impl Model, word: &str) -> Option<u32> {
        model.token_to_id(word).filter(|id| self.is_whole.get(*id as usize).is_some_and(|it| it.load(Relaxed)))
    }

    fn try_next(&self, model: &impl Model) {
        let next = |id: u32| ((id as usize) < self.is_whole.len()).then_some(id + 1);
        if let Ok(id) = self.tried.fetch_update(Relaxed, Relaxed, next)
            && let Some(spelling) = model.id_to_token(id)
            && model.tokenize(&spelling).is_ok_and(|tokens| tokens.iter().map(|token| token.id).eq([id]))
        {
            self.is_whole[id as usize].store(true, Relaxed);
        }
    }
}

pub struct Words<'a> {
    tokenizer: &'a Tokenizer,
    /// Each cuts the parts that the one before has made.
    cuts: Vec<&'a Split>,
}

/// A printable byte stands for itself, and the other 68 are U+0100 onwards, in order.
fn letter(byte: u8) -> char {
    let code = match u32::from(byte) {
        code @ ..=0x20 => 0x100 + code,
        code @ 0x7f..=0xa0 => 0x121 + code - 0x7f,
        0xad => 0x143,
        code => code,
    };
    char::from_u32(code).expect("it is below the surrogates")
}

impl<'a> Words<'a> {
    /// `None` for a tokenizer of another kind.
    pub fn of(tokenizer: &'a Tokenizer) -> Option<Self> {
        let Some(PreTokenizerWrapper::Sequence(steps)) = tokenizer.get_pre_tokenizer() else { return None };
        let [cuts @ .., PreTokenizerWrapper::ByteLevel(last)] = steps.as_ref() else { return None };
        let cut = |step: &'a PreTokenizerWrapper| match step {
            PreTokenizerWrapper::Split(cut) => match (cut.behavior, cut.invert) {
                (SplitDelimiterBehavior::Isolated, _) | (SplitDelimiterBehavior::Removed, true) => Some(cut),
                _ => None,
            },
            _ => None,
        };
        let cuts: Vec<_> = cuts.iter().map(cut).collect::<Option<_>>()?;
        (!last.add_prefix_space && !last.use_regex && cuts.len() <= MAX_CUTS).then_some(Self { tokenizer, cuts })
    }

    /// Without the post-processor, which would put tokens around it.
    pub fn encode(&self, text: &str, wholes: &Wholes) -> Result<Vec<u32>, Error> {
        let parts = self.tokenizer.get_added_vocabulary().extract_and_normalize(self.tokenizer.get_normalizer(), text);
        let (model, mut tokens, mut letters) = (self.tokenizer.get_model(), Vec::new(), String::new());
        for (part, _, added) in parts.get_splits(OffsetReferential::Normalized, OffsetType::None) {
            match added {
                Some(added) => tokens.extend(added.iter().map(|token| token.id)),
                None => cut(&self.cuts, part, &mut |word| {
                    letters.clear();
                    letters.extend(word.bytes().map(letter));
                    if let Some(token) = wholes.get(model, &letters) {
                        tokens.push(token);
                    } else {
                        tokens.extend(model.tokenize(&letters)?.iter().map(|token| token.id));
                        wholes.try_next(model);
                    }
                    Ok(())
                })?,
            }
        }
        Ok(tokens)
    }
}

fn cut(cuts: &[&Split], text: &str, take: &mut impl FnMut(&str) -> Result<(), Error>) -> Result<(), Error> {
    let Some((first, further)) = cuts.split_first() else { return take(text) };
    let (keeps_gaps, mut done) = (first.behavior == SplitDelimiterBehavior::Isolated, 0);
    for (start, end) in first.regex.find_iter(text).chain([(text.len(), text.len())]) {
        let gap = if keeps_gaps { &text[done..start] } else { "" };
        for part in [gap, &text[start..end]].into_iter().filter(|part| !part.is_empty()) {
            cut(further, part, take)?;
        }
        done = end;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use rand::seq::IndexedRandom;
    use rand::{Rng, SeedableRng};
    use serde_json::{Value, json};

    use super::*;

    fn with_steps(cuts: &[(&str, &str, bool)], last: Value) -> Tokenizer {
        let mut json: Value =
            serde_json::from_slice(include_bytes!("../../../tests/fixtures/granite/tokenizer.json")).unwrap();
        let cut = |(pattern, behavior, invert): &(&str, &str, bool)| json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior, "invert": invert});
        json["pre_tokenizer"] =
            json!({"type": "Sequence", "pretokenizers": Vec::from_iter(cuts.iter().map(cut).chain([last]))});
        json["normalizer"] = json!({"type": "NFC"});
        Tokenizer::from_bytes(json.to_string()).unwrap()
    }

    fn bytes(add_prefix_space: bool, use_regex: bool) -> Value {
        json!({"type": "ByteLevel", "add_prefix_space": add_prefix_space, "trim_offsets": true, "use_regex": use_regex})
    }

    fn merging(vocab: Value, merges: &[&str]) -> Tokenizer {
        let steps = json!({"type": "Sequence", "pretokenizers": [bytes(false, false)]});
        let model = json!({"type": "BPE", "vocab": vocab, "merges": merges});
        Tokenizer::from_bytes(json!({"model": model, "pre_tokenizer": steps}).to_string()).unwrap()
    }

    #[test]
    fn any_text_gets_the_tokens_that_the_library_gives_it() {
        let (words, digits, maybe) = (r" ?\p{L}+|\s+(?!\S)|\s+", r"\p{N}{1,3}", "e*");
        let parts = ["<|end|>", "<tool_call>", " the", " weather", "e\u{301}", "12345", "  ", "\n", "{\"", "烏", "😀"];
        let mut rng = rand::rngs::StdRng::seed_from_u64(7);
        for cuts in [
            &[(words, "Isolated", false)][..],
            &[(words, "Removed", true)],
            &[(digits, "Isolated", false), (words, "Isolated", true)],
            &[(maybe, "Isolated", false)],
            &[],
        ] {
            let tokenizer = with_steps(cuts, bytes(false, false));
            let (words, wholes) = (Words::of(&tokenizer).unwrap(), Wholes::new(tokenizer.get_model()));
            let every_byte: String = ('\0'..='\u{7ff}').chain(('\u{800}'..=char::MAX).step_by(0x800)).collect();
            let mixed = |_| (0..rng.random_range(0..12)).map(|_| *parts.choose(&mut rng).unwrap()).collect();
            for text in (0..300).map(mixed).chain([every_byte]) {
                let want = tokenizer.encode(text.as_str(), false).unwrap();
                assert_eq!(words.encode(&text, &wholes).unwrap(), want.get_ids(), "{cuts:?}: {text:?}");
            }
        }
    }

    #[test]
    fn a_word_is_taken_whole_only_if_its_merges_lead_there() {
        let tokenizer = merging(json!({"a": 0, "b": 1, "c": 2, "ab": 3, "bc": 4, "abc": 5}), &["a b", "b c", "a bc"]);
        let (words, wholes) = (Words::of(&tokenizer).unwrap(), Wholes::new(tokenizer.get_model()));
        let known = || ["ab", "abc"].map(|word| wholes.get(tokenizer.get_model(), word));
        assert_eq!((words.encode("ab", &wholes).unwrap(), known()), (vec![3], [None, None]));
        (0..10).for_each(|_| assert_eq!(words.encode("abc", &wholes).unwrap(), [3, 2]));
        assert_eq!((words.encode("ab", &wholes).unwrap(), known()), (vec![3], [Some(3), None]));
    }

    #[test]
    fn nor_because_another_spelling_has_its_id() {
        // Which of the two an id spells differs from load to load.
        for _ in 0..20 {
            let tokenizer = merging(json!({"a": 0, "b": 1, "ab": 2, "ba": 2}), &["a b"]);
            let (words, wholes) = (Words::of(&tokenizer).unwrap(), Wholes::new(tokenizer.get_model()));
            (0..10).for_each(|_| assert_eq!(words.encode("ba", &wholes).unwrap(), [1, 0]));
        }
    }

    #[test]
    fn any_other_step_is_left_to_the_library() {
        for tokenizer in [
            with_steps(&[], bytes(true, false)),
            with_steps(&[], bytes(false, true)),
            with_steps(&[], json!({"type": "Whitespace"})),
            with_steps(&[(" ", "Isolated", false); MAX_CUTS + 1], bytes(false, false)),
            with_steps(&[(" ", "Removed", false)], bytes(false, false)),
            with_steps(&[(" ", "MergedWithNext", false)], bytes(false, false)),
        ] {
            assert!(Words::of(&tokenizer).is_none());
        }
    }
}
