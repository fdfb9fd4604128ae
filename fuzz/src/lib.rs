//! What must hold of Rouse's own parsers for any input. `cargo test` tries each on seeded changes of valid inputs, and
//! `scripts/fuzz` hands it to libFuzzer.

mod checkpoints;
mod manifests;
mod mutate;

use std::sync::LazyLock;

use serde_json::{Value, json};

pub use mutate::mutate;

pub struct Target {
    /// Panics if a property does not hold, and says whether the input was accepted.
    pub check: fn(&[u8]) -> bool,
    /// Valid inputs.
    pub seeds: LazyLock<Vec<Vec<u8>>>,
}

pub static CACHE_ENTRIES: Target =
    Target { check: checkpoints::entries, seeds: LazyLock::new(checkpoints::entry_seeds) };
pub static DIALECTS: Target = Target { check: rouse_gateway::fuzz::dialects, seeds: LazyLock::new(replies) };
pub static MANIFESTS: Target = Target { check: manifests::check, seeds: LazyLock::new(manifests::seeds) };
pub static REQUESTS: Target = Target { check: rouse_gateway::fuzz::requests, seeds: LazyLock::new(requests) };
pub static TENSORS: Target = Target { check: checkpoints::tensors, seeds: LazyLock::new(checkpoints::tensor_seeds) };

fn replies() -> Vec<Vec<u8>> {
    let call = b"Hi\x80\n{\"name\": \"f\", \"arguments\": {\"text\": \"a\x81\", \"count\": 7}}\n\x82";
    (0..13).map(|format| [&[format, format + 1][..], call].concat()).collect()
}

fn requests() -> Vec<Vec<u8>> {
    let cases = include_str!("../../tests/e2e/contract-cases.jsonl").lines();
    let cases = cases.map(|line| serde_json::from_str::<Value>(line).expect("it is JSON")["request"].take());
    let schema = json!({
        "type": "object",
        "properties": {
            "a": {"type": "string", "pattern": "^[a-z]{2,9}$", "format": "date", "minLength": 1, "maxLength": 9},
            "b": {"type": "number", "exclusiveMinimum": 0, "maximum": 7.5, "multipleOf": 2},
            "c": {"prefixItems": [{"const": 1}], "items": {"$ref": "#"}, "minItems": 1, "maxItems": 3},
            "d": {"oneOf": [{"enum": [1, "b"]}, {"allOf": [{"not": {}}]}]},
        },
        "patternProperties": {"^x": true},
    });
    let user = json!([{"role": "user", "content": "Hi"}]);
    let own = [
        json!({"prompt": "Hi", "stop": ["a"], "logprobs": 2, "logit_bias": {"7": -3}, "seed": 1, "top_k": 5, "top_p": 0.5}),
        json!({"prompt": [1, 2], "guided_regex": "(a|[b-d]+){2,3}\\d?", "n": 2, "presence_penalty": 1}),
        json!({"messages": user, "guided_choice": ["a", "b"], "reasoning_effort": "low"}),
        json!({"messages": user, "guided_grammar": "root ::= \"a\" b{1,2}\nb ::= [0-9]+ | root"}),
        json!({"messages": user, "functions": [{"name": "f", "parameters": schema}], "chat_template_kwargs": {"a": 1}}),
        json!({
            "instructions": "Be brief",
            "input": [
                {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
                {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hm"}]},
                {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
                {"type": "function_call_output", "call_id": "1", "output": "7"},
            ],
            "tools": [{"type": "function", "name": "f", "parameters": {}}],
            "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "f"}]},
            "text": {"format": {"type": "json_schema", "schema": {"type": "object"}}},
        }),
        json!({
            "system": [{"type": "text", "text": "Be brief"}],
            "messages": [
                user[0],
                {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm"}, {"type": "tool_use", "id": "1", "name": "f", "input": {}}]},
                {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "7", "is_error": true}]},
            ],
            "tools": [{"name": "f", "input_schema": {}}],
            "tool_choice": {"type": "tool", "name": "f"},
            "thinking": {"type": "disabled"},
            "stop_sequences": ["a"],
        }),
    ];
    cases.chain(own).map(|request| request.to_string().into()).collect()
}

/// The whole of a program for libFuzzer. Half of its changes are libFuzzer's own, and half know of JSON and the seeds.
#[macro_export]
macro_rules! fuzz {
    ($target:ident) => {
        libfuzzer_sys::fuzz_target!(|input: &[u8]| {
            ($crate::$target.check)(input);
        });

        libfuzzer_sys::fuzz_mutator!(|buffer: &mut [u8], size: usize, most: usize, seed: u32| {
            if seed.is_multiple_of(2) {
                return libfuzzer_sys::fuzzer_mutate(buffer, size, most);
            }
            let new = $crate::mutate(&buffer[..size], &$crate::$target.seeds, seed.into());
            let size = new.len().min(most);
            buffer[..size].copy_from_slice(&new[..size]);
            size
        });
    };
}

#[cfg(test)]
mod tests {
    use super::*;

    fn holds_for_changed_seeds(Target { check, seeds }: &'static Target, rounds: usize) {
        let run = move || {
            let changed = |round: usize| {
                let change = |input: Vec<u8>, step: usize| mutate(&input, seeds, (4 * round + step) as u64);
                (0..=round % 3).fold(seeds[round % seeds.len()].clone(), change)
            };
            (0..rounds).filter(|round| check(&changed(*round))).count()
        };
        let thread = std::thread::Builder::new().stack_size(rouse_gateway::THREAD_STACK_BYTES).spawn(run);
        let accepted = thread.unwrap().join().unwrap();
        assert!((rounds / 100..rounds).contains(&accepted), "{accepted} of {rounds} were accepted");
    }

    #[test]
    fn a_changed_cache_entry_is_never_opened() {
        holds_for_changed_seeds(&CACHE_ENTRIES, 2000);
    }

    #[test]
    fn any_reply_parses_to_pieces_in_order() {
        holds_for_changed_seeds(&DIALECTS, 500);
    }

    #[test]
    fn any_manifest_or_key_file_is_refused_or_usable() {
        holds_for_changed_seeds(&MANIFESTS, 3000);
    }

    #[test]
    fn any_request_is_refused_as_the_client_s_fault_or_fits_the_model() {
        holds_for_changed_seeds(&REQUESTS, 1000);
    }

    #[test]
    fn any_header_is_refused_or_has_its_tensors_within_the_file() {
        holds_for_changed_seeds(&TENSORS, 1000);
    }
}
