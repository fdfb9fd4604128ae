//! XGrammar through the bridge, on small vocabularies.

mod limits;
mod masks;

use rouse_grammar::{Compiler, Matcher, check};
use serde_json::{Value, json};

const END: u32 = 256;
const SPECIAL: u32 = 257;

fn grammar(format: Value) -> String {
    json!({"type": "structural_tag", "format": format}).to_string()
}

/// A token for each byte, the two above, and then `longer`.
fn compiler(longer: &[String]) -> Compiler {
    let bytes: Vec<u8> = (0..=255).chain(longer.concat().bytes()).collect();
    let lengths: Vec<u32> = [1; 256].into_iter().chain([0, 0]).chain(longer.iter().map(|it| it.len() as u32)).collect();
    Compiler::new(&bytes, &lengths, &[END]).unwrap()
}

fn matcher(format: Value) -> Matcher {
    compiler(&[]).compile(&grammar(format)).unwrap().matcher().unwrap()
}

fn allowed_after(matcher: &mut Matcher, text: &str) -> Vec<u32> {
    text.bytes().for_each(|byte| matcher.accept(byte.into()).unwrap());
    let mask = matcher.mask().unwrap();
    (0..=SPECIAL).filter(|token| mask[*token as usize / 32] >> (token % 32) & 1 == 1).collect()
}

#[test]
fn text_is_free_until_the_trigger_and_masked_after_it() {
    let tag =
        json!({"begin": "<c>", "content": {"type": "json_schema", "json_schema": {"type": "boolean"}}, "end": "</c>"});
    let mut matcher = matcher(json!({"type": "triggered_tags", "triggers": ["<c>"], "tags": [tag]}));
    let free = allowed_after(&mut matcher, "any text");
    assert!(free.contains(&END) && free.contains(&b'x'.into()) && !free.contains(&SPECIAL));
    assert_eq!(allowed_after(&mut matcher, "<c>"), [u32::from(b'f'), b't'.into()]);
    assert!(allowed_after(&mut matcher, "true</c>").contains(&END));
}

#[test]
fn a_forbidden_token_is_an_error_that_leaves_the_matcher_as_it_was() {
    let mut matcher = matcher(json!({"type": "const_string", "value": "ab"}));
    for token in [b'b'.into(), END, SPECIAL, 9999] {
        assert!(matcher.accept(token).is_err(), "{token}");
    }
    assert_eq!(allowed_after(&mut matcher, "ab"), [END]);
}

#[test]
fn a_bad_grammar_is_an_error_that_names_its_cause() {
    let of_schema = |schema: Value| grammar(json!({"type": "json_schema", "json_schema": schema}));
    assert!(check(&of_schema(json!({"type": "integer"}))).is_ok());
    for (grammar, cause) in [
        (of_schema(json!({"type": "wholenumber"})), "wholenumber"),
        (of_schema(json!({"type": "integer", "minimum": 2, "maximum": 1})), "minimum"),
        ("{".to_owned(), "JSON"),
    ] {
        let error = check(&grammar).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}
