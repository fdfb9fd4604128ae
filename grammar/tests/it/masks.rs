use rouse_grammar::Occurs::{self, *};
use rouse_grammar::any_order;

use super::*;

fn text(text: &str) -> Value {
    json!({"type": "const_string", "value": text})
}

/// Every run of two to five characters in a text.
pub fn pieces(text: &str) -> Vec<String> {
    let characters: Vec<char> = text.chars().collect();
    (2..=5).flat_map(|length| characters.windows(length).map(String::from_iter)).collect()
}

/// A grammar for [`SAMPLE`], with free text, fixed texts, patterns and members in any order.
pub fn sample_format(name: &str) -> Value {
    let member = |occurs, key: &str, schema: Value| {
        let value = json!({"type": "json_schema", "json_schema": schema, "max_whitespace_cnt": 3});
        (occurs, json!({"type": "sequence", "elements": [text(key), value]}))
    };
    let members = vec![
        member(Once, "tea=", json!({"type": "string"})),
        member(AtMostOnce, "teas=", json!({"type": "array", "items": {"enum": ["烏龍", "烏"]}})),
        member(AtMostOnce, "n=", json!({"type": "integer"})),
    ];
    let free = json!({"type": "any_text", "excludes": ["<c>"]});
    let arguments = any_order([text("("), json!({"type": "regex", "pattern": ", ?"})], members);
    json!({"type": "sequence", "elements": [free, text("<c>"), text(name), arguments, text("}</c>")]})
}

pub const SAMPLE: &str = r#"a <b><c>brew(n=12, teas=["烏", "烏龍"],tea="<c>\" }"}</c>"#;

/// The mask before each byte of [`SAMPLE`], and after the last.
pub fn masks_along(grammar: &rouse_grammar::Grammar) -> Vec<Vec<u32>> {
    let mut matcher = grammar.matcher().unwrap();
    let before = |token| (matcher.mask().unwrap().to_vec(), matcher.accept(token).unwrap()).0;
    SAMPLE.bytes().map(u32::from).chain([END]).map(before).collect()
}

#[test]
fn a_mask_allows_exactly_the_tokens_that_the_parser_takes_whatever_was_compiled_before() {
    let longer = pieces(&format!("{SAMPLE} <c>brewed(tea=1,tea=<c>bre("));
    let (fresh, used) = (compiler(&longer), compiler(&longer));
    used.compile(&grammar(sample_format("brewed"))).unwrap();
    let [fresh, used] = [fresh, used].map(|compiler| compiler.compile(&grammar(sample_format("brew"))).unwrap());
    let masks = masks_along(&fresh);
    assert!(masks == masks_along(&used));
    let mut matcher = fresh.matcher().unwrap();
    for (position, (mask, next)) in masks.iter().zip(SAMPLE.bytes().map(u32::from).chain([END])).enumerate() {
        for token in 0..258 + longer.len() {
            let is_taken = matcher.accept(token as u32).is_ok();
            assert_eq!(mask[token / 32] >> (token % 32) & 1 == 1, is_taken, "token {token} at byte {position}");
            matcher.roll_back(is_taken.into()).unwrap();
        }
        assert!(matcher.mask().unwrap() == mask);
        matcher.accept(next).unwrap();
    }
}

#[test]
fn members_come_in_any_order_and_none_that_is_required_is_left_out() {
    let (few, many_optional, many_required) = ("AbC*", "Abcdef", "hABCDEFGi");
    for (members, written, allowed) in [
        (few, "(A,C", true),
        (few, "(*,C,b,*,A,*", true),
        (few, "(b,A", false),
        (few, "(A,C,A", false),
        (few, "(A,b,C,b", false),
        (few, "(A,C,", false),
        (few, "", false),
        ("ab", "", true),
        ("", "", true),
        (many_optional, "(f,e,A,b,f", true),
        (many_optional, "(f,e", false),
        (many_required, "(h,A,B,C,D,E,F,G,i", true),
        (many_required, "(E,D,C,B,A,i,G,F,h", true),
        (many_required, "(A,B,C,D,E,F", false),
        (many_required, "(G,A,B,C,D,E,F", false),
    ] {
        let occurs = |c: char| -> Occurs {
            match c {
                'A'..='Z' => Once,
                'a'..='z' => AtMostOnce,
                _ => Repeatedly,
            }
        };
        let list = members.chars().map(|c| (occurs(c), text(&c.to_string()))).collect();
        let mut matcher = matcher(any_order([text("("), text(",")], list));
        let is_taken = written.bytes().map(u32::from).chain([END]).all(|token| matcher.accept(token).is_ok());
        assert_eq!(is_taken, allowed, "{written} of {members}");
    }
}

#[test]
fn a_loosened_grammar_has_no_marks_and_allows_all_that_the_strict_one_does() {
    let strict = grammar(sample_format("brew"));
    let loose = rouse_grammar::loosened(serde_json::from_str(&strict).unwrap()).to_string();
    assert!(strict.contains(r#""token""#) && !loose.contains(r#""token""#));
    let [strict, loose] = [strict, loose].map(|text| masks_along(&compiler(&[]).compile(&text).unwrap()).concat());
    assert!(strict != loose && strict.iter().zip(loose).all(|(strict, loose)| strict & !loose == 0));
}
