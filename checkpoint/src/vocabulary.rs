//! The bytes that each token stands for. Masks and detokenizing both use this table, so the text
//! that a grammar allowed is the text that the client gets.

use std::collections::HashMap;

use serde::Deserialize;
use serde_json::Value;

use crate::Error;
use crate::checkpoint::TOKENIZER;
use crate::error::parse_json;

pub struct Vocabulary {
    tokens: Vec<Vec<u8>>,
    added: HashMap<String, u32>,
    pads_first_word: bool,
}

#[derive(Deserialize)]
struct TokenizerFile {
    #[serde(default)]
    added_tokens: Vec<AddedToken>,
    #[serde(default)]
    decoder: Value,
    model: Model,
}

#[derive(Deserialize)]
struct AddedToken {
    id: u32,
    content: String,
    special: bool,
}

#[derive(Deserialize)]
struct Model {
    vocab: HashMap<String, u32>,
}

impl Vocabulary {
    /// `size` is the model's vocabulary, which is often padded beyond the tokenizer's.
    pub fn parse(tokenizer_json: &[u8], size: usize) -> Result<Self, Error> {
        let file: TokenizerFile = parse_json(TOKENIZER, tokenizer_json)?;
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
        for (piece, id) in &file.model.vocab {
            if let Some(bytes) = tokens.get_mut(*id as usize) {
                *bytes = if byte_level { byte_level_bytes(piece) } else { sentence_piece_bytes(piece) };
            }
        }
        for token in &file.added_tokens {
            if let Some(bytes) = tokens.get_mut(token.id as usize) {
                *bytes = if token.special { Vec::new() } else { token.content.clone().into_bytes() };
            }
        }
        let pads_first_word = has_step("Strip") || has_step("Metaspace");
        let added = file.added_tokens.into_iter().map(|token| (token.content, token.id)).collect();
        Ok(Self { tokens, added, pads_first_word })
    }

    /// Each token's bytes. Special and unused tokens have none.
    pub fn tokens(&self) -> &[Vec<u8>] {
        &self.tokens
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
    piece.chars().map(byte).collect::<Option<_>>().unwrap_or_else(|| piece.into())
}

/// SentencePiece writes a space as U+2581, and a raw byte as `<0xAB>`.
fn sentence_piece_bytes(piece: &str) -> Vec<u8> {
    let digits = piece.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>'));
    match digits.and_then(|digits| u8::from_str_radix(digits, 16).ok()) {
        Some(byte) => vec![byte],
        None => piece.replace('\u{2581}', " ").into_bytes(),
    }
}
