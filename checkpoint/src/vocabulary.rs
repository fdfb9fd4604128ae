//! The bytes that each token stands for. Masks and detokenizing both use this table, so the text
//! that a grammar allowed is the text that the client gets.

use std::borrow::Cow;
use std::collections::HashMap;

use serde::de::{IgnoredAny, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::Value;

use crate::Error;
use crate::checkpoint::TOKENIZER;
use crate::error::parse_json;

/// What models write around tool calls and reasoning. These keep their bytes where a tokenizer calls them special, or
/// no mask could ask for them and no parser could see them. Cache entries hold the bytes, so a change needs a new format.
const MARKERS: [&str; 23] = [
    "<tool_call>",
    "</tool_call>",
    "<think>",
    "</think>",
    "<|tool_call|>",
    "<|python_tag|>",
    "[TOOL_CALLS]",
    "[CALL_ID]",
    "[ARGS]",
    "[THINK]",
    "[/THINK]",
    "<|action_start|>",
    "<|plugin|>",
    "<|action_end|>",
    "<｜tool▁calls▁begin｜>",
    "<｜tool▁call▁begin｜>",
    "<｜tool▁sep｜>",
    "<｜tool▁call▁end｜>",
    "<｜tool▁calls▁end｜>",
    "｜DSML｜",
    "<|channel|>",
    "<|message|>",
    "<|constrain|>",
];
/// Markers only beside `<|channel|>`. Other families end a turn with these.
const HARMONY_MARKERS: [&str; 2] = ["<|start|>", "<|end|>"];

/// That of an encoder is empty, since it writes nothing.
#[derive(Default)]
pub struct Vocabulary {
    special_markers: Vec<u32>,
    tokens: Vec<Vec<u8>>,
    added: HashMap<String, u32>,
    pads_first_word: bool,
}

#[derive(Deserialize)]
struct TokenizerFile<'a> {
    #[serde(default)]
    added_tokens: Vec<AddedToken>,
    #[serde(default)]
    decoder: Value,
    #[serde(borrow)]
    model: Model<'a>,
}

#[derive(Deserialize)]
struct AddedToken {
    id: u32,
    content: String,
    special: bool,
}

#[derive(Deserialize)]
struct Model<'a> {
    #[serde(borrow, deserialize_with = "pieces")]
    vocab: Vec<(Piece<'a>, u32)>,
}

#[derive(Deserialize)]
struct Piece<'a>(#[serde(borrow)] Cow<'a, str>);

/// Every load from a source reads them all, so they are neither hashed nor copied.
fn pieces<'a, D: Deserializer<'a>>(deserializer: D) -> Result<Vec<(Piece<'a>, u32)>, D::Error> {
    struct Entries;
    impl<'a> Visitor<'a> for Entries {
        type Value = Vec<(Piece<'a>, u32)>;

        fn expecting(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            formatter.write_str("a map")
        }

        fn visit_map<M: MapAccess<'a>>(self, mut map: M) -> Result<Self::Value, M::Error> {
            std::iter::from_fn(|| map.next_entry().transpose()).collect()
        }
    }
    deserializer.deserialize_map(Entries)
}

impl Vocabulary {
    /// Whether a model can use it. An encoder's may be of any kind.
    pub fn check(tokenizer_json: &[u8], size: usize, is_of_encoder: bool) -> Result<(), Error> {
        match is_of_encoder {
            true => parse_json::<IgnoredAny>(TOKENIZER, tokenizer_json).map(drop),
            false => Self::parse(tokenizer_json, size).map(drop),
        }
    }

    /// `size` is the model's vocabulary, which is often padded beyond the tokenizer's.
    pub fn parse(tokenizer_json: &[u8], size: usize) -> Result<Self, Error> {
        let file: TokenizerFile<'_> = parse_json(TOKENIZER, tokenizer_json)?;
        let has_step = |kind: &str| {
            let steps = file.decoder["decoders"].as_array().map_or(std::slice::from_ref(&file.decoder), Vec::as_slice);
            steps.iter().any(|step| step["type"] == kind)
        };
        let byte_level = has_step("ByteLevel");
        if !byte_level && !has_step("ByteFallback") && !has_step("Metaspace") {
            let remedy = "use a checkpoint with a byte-level or SentencePiece BPE tokenizer";
            return Err(Error::Unsupported { what: format!("the decoder in {TOKENIZER}"), remedy });
        }
        let mut tokens = vec![Vec::new(); size];
        for (Piece(piece), id) in &file.model.vocab {
            if let Some(bytes) = tokens.get_mut(*id as usize) {
                *bytes = if byte_level { byte_level_bytes(piece) } else { sentence_piece_bytes(piece) };
            }
        }
        let (is_harmony, mut special_markers) =
            (file.added_tokens.iter().any(|it| it.content == "<|channel|>"), Vec::new());
        for AddedToken { id, content, special } in &file.added_tokens {
            let is_marker = MARKERS.contains(&&**content) || is_harmony && HARMONY_MARKERS.contains(&&**content);
            if let Some(bytes) = tokens.get_mut(*id as usize) {
                *bytes = if *special && !is_marker { Vec::new() } else { content.clone().into_bytes() };
                special_markers.extend((*special && is_marker).then_some(*id));
            }
        }
        let pads_first_word = has_step("Strip") || has_step("Metaspace");
        let added = file.added_tokens.into_iter().map(|token| (token.content, token.id)).collect();
        Ok(Self { special_markers, tokens, added, pads_first_word })
    }

    /// Each token's bytes. Unused tokens have none, nor have special ones that are no markers.
    pub fn tokens(&self) -> &[Vec<u8>] {
        &self.tokens
    }

    /// Whether it has bytes only for the sake of masks and parsers.
    pub fn is_special_marker(&self, token: u32) -> bool {
        self.special_markers.contains(&token)
    }

    pub fn added_token(&self, spelling: &str) -> Option<u32> {
        self.added.get(spelling).copied()
    }

    /// Whether a text's first token carries a space that is not part of the text.
    pub fn pads_first_word(&self) -> bool {
        self.pads_first_word
    }
}

/// Byte-level BPE writes a printable byte as itself, and the other 68 as U+0100 onwards, in order.
fn byte_level_bytes(piece: &str) -> Vec<u8> {
    let byte = |c: char| match u32::from(c) {
        code @ ..0x100 => Some(code as u8),
        code @ 0x100..=0x120 => Some((code - 0x100) as u8),
        code @ 0x121..=0x142 => Some((code - 0x121 + 0x7f) as u8),
        0x143 => Some(0xad),
        _ => None,
    };
    let mut bytes = Vec::with_capacity(piece.len());
    let is_bytes = piece.chars().all(|c| byte(c).map(|byte| bytes.push(byte)).is_some());
    if is_bytes { bytes } else { piece.into() }
}

/// SentencePiece writes a space as U+2581, and a raw byte as `<0xAB>`.
fn sentence_piece_bytes(piece: &str) -> Vec<u8> {
    let digits = piece.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>'));
    match digits.and_then(|digits| u8::from_str_radix(digits, 16).ok()) {
        Some(byte) => vec![byte],
        None => piece.replace('\u{2581}', " ").into_bytes(),
    }
}
