//! Log probabilities, for which chat and completions have different shapes.

use serde_json::{Map, Value, json};

use crate::output::{Logprobs, ScoredToken};

pub fn chat(tokens: &[Logprobs]) -> Value {
    let scored = |token: &ScoredToken| json!({"token": token.name, "logprob": token.logprob, "bytes": token.bytes});
    let content = tokens.iter().map(|token| {
        let mut entry = scored(&token.chosen);
        entry["top_logprobs"] = token.alternatives.iter().map(scored).collect();
        entry
    });
    json!({"content": content.collect::<Value>()})
}

/// `offset` counts the characters generated before these tokens, and is moved past them.
pub fn completion(tokens: &[Logprobs], offset: &mut usize) -> Value {
    let column = |field: &mut dyn FnMut(&Logprobs) -> Value| tokens.iter().map(field).collect::<Value>();
    let top = |token: &Logprobs| {
        let mut top = Map::new();
        // Parts of characters share one name, and the likeliest keeps it.
        for scored in token.alternatives.iter().chain([&token.chosen]) {
            top.entry(&scored.name).or_insert(scored.logprob.into());
        }
        top
    };
    let characters = |token: &Logprobs| token.chosen.bytes.iter().filter(|byte| *byte & 0xc0 != 0x80).count();
    json!({
        "tokens": column(&mut |token| token.chosen.name.as_str().into()),
        "token_logprobs": column(&mut |token| token.chosen.logprob.into()),
        "top_logprobs": column(&mut |token| top(token).into()),
        "text_offset": column(&mut |token| std::mem::replace(offset, *offset + characters(token)).into()),
    })
}
