use rand::SeedableRng;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rouse_api::ToolFormat::*;
use serde_json::json;

use super::trial::*;
use super::*;
use crate::schema::Schemas;
use crate::schema::tests::allows;

/// The pieces, which must be the same in one go, at every split in two, and character by character.
fn parse(syntax: &Arc<Syntax>, output: &str) -> Vec<Piece> {
    let run = |parts: &mut dyn Iterator<Item = &str>| {
        let (mut parser, mut pieces) = (Parser::new(syntax.clone()), Vec::new());
        for part in parts {
            // As a stream does, it starts a new list each time.
            let mut new = Vec::new();
            parser.push(part, &mut new);
            new.into_iter().for_each(|piece| append(&mut pieces, piece));
        }
        parser.finish(&mut pieces);
        pieces
    };
    let whole = run(&mut output.split_inclusive(|_| true));
    for (split, _) in output.char_indices() {
        assert_eq!(run(&mut [&output[..split], &output[split..]].into_iter()), whole, "{output:?} split at {split}");
    }
    whole
}

#[test]
fn whatever_a_grammar_allows_parses_to_the_same_valid_calls_however_it_is_split() {
    let rng = &mut StdRng::seed_from_u64(6);
    for format in FORMATS {
        let (mut all_calls, mut with_markers) = (0, 0);
        for round in 0..48 {
            let trial = Trial::new(format, round);
            // Markers are likely wherever they are allowed. Bytes beyond ASCII come only where nothing else goes on, or
            // they would seldom add up to characters.
            let choose = |allowed: &[usize]| {
                let weight = |token: &usize| match *token {
                    END => 12,
                    257.. => 10,
                    128.. if allowed.len() > 100 => 0,
                    byte if b"\"}]".contains(&(byte as u8)) => 40,
                    _ => 1,
                };
                allowed.choose_weighted(rng, weight).ok().copied()
            };
            let Some(output) = trial.walk(choose) else { continue };
            let (pieces, markers) = (parse(&trial.syntax, &output), markers(&trial.syntax));
            trial.check(&output, &pieces);
            for (_, arguments) in calls(&pieces) {
                with_markers += usize::from(markers.iter().any(|it| it.len() > 4 && arguments.contains(it)));
                all_calls += 1;
            }
        }
        assert!(all_calls >= 12 && with_markers >= 2, "{format:?} made {all_calls} calls, {with_markers} with markers");
    }
}

#[test]
fn calls_with_markers_in_their_strings_come_back_as_they_were_written() {
    for format in FORMATS {
        let syntax = syntax(format, auto(), Some(true));
        let (dialect, close) = (syntax.dialect, syntax.thinking.unwrap().markers.close);
        let all = markers(&syntax).concat() + "\"}} \\ \n烏";
        // A bare string cannot hold the one marker that ends it, but a string inside JSON can.
        let bare = dialect.tags.as_ref().map_or(all.clone(), |tags| all.replace(tags.close, ""));
        let written = [
            ("f", json!({"text": bare, "count": 7, "tea": "true", "note": null, "tree": {"leaf": all, "more": {}}})),
            ("f.g", json!({})),
            ("f", json!({"text": "7", "tea": 7, "note": " \"x\" "})),
            ("any", json!({"a": [1, {"b": "c"}], "d": "e"})),
        ];
        for some in written.chunks(if dialect.separator.is_some() { 4 } else { 1 }) {
            let block = dialect.write(some.iter().map(|(name, arguments)| (*name, arguments)));
            let output = format!("\nI {} think \n{close}\n\n{block}", dialect.opens[0]);
            assert!(allows(&syntax.format().unwrap(), &output), "{format:?} {output}");
            let pieces = parse(&syntax, &output);
            let read =
                calls(&pieces).into_iter().map(|(name, text)| (name, serde_json::from_str::<Value>(text).unwrap()));
            assert_eq!(read.collect::<Vec<_>>(), some, "{format:?}");
            assert_eq!(
                (&pieces[0], pieces.len()),
                (&Piece::Reasoning(format!("I {} think", dialect.opens[0])), 1 + 3 * some.len())
            );
        }
    }
}

/// Each family's own spelling, written out here so that a slip in the table shows.
#[test]
fn each_family_is_read_as_its_publisher_writes() {
    let dsml = |space: &str, block: &str| {
        let tag = |name: &str| format!("｜DSML｜{space}{name}");
        let (block, invoke, parameter) = (tag(block), tag("invoke"), tag("parameter"));
        format!(
            "Hi\n\n<{block}>\n<{invoke} name=\"f\">\n<{parameter} name=\"text\" string=\"true\">a</{parameter}>\n</{invoke}>\n</{block}>"
        )
    };
    for (format, output) in [
        (Hermes, "Hi\n<tool_call>\n{\"name\": \"f\", \"arguments\": {\"text\": \"a\"}}\n</tool_call>\n"),
        (Qwen3Xml, "Hi\n\n<tool_call>\n<function=f>\n<parameter=text>\na\n</parameter>\n</function>\n</tool_call>"),
        (Granite3, r#"Hi<|tool_call|>[{"name": "f", "arguments": {"text": "a"}}]"#),
        (Granite3, r#"<tool_call>[{"name": "f", "arguments": {"text": "a"}}]"#),
        (Llama3, r#"<|python_tag|>{"name": "f", "parameters": {"text": "a"}}"#),
        (Mistral, r#"Hi[TOOL_CALLS]f[ARGS]{"text": "a"}"#),
        (MistralId, r#"Hi[TOOL_CALLS]f[CALL_ID]a1B2c3D4e[ARGS]{"text": "a"}"#),
        (MistralList, r#"Hi[TOOL_CALLS][{"name": "f", "arguments": {"text": "a"}, "id": "a1B2c3D4e"}]"#),
        (Internlm2, "Hi<|action_start|><|plugin|>\n{\"name\": \"f\", \"parameters\": {\"text\": \"a\"}}<|action_end|>"),
        (Harmony, r#"<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"text": "a"}"#),
        (Harmony, r#" to=functions.f<|channel|>commentary json<|message|>{"text": "a"}"#),
        (
            DeepseekV31,
            r#"Hi<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>f<｜tool▁sep｜>{"text": "a"}<｜tool▁call▁end｜><｜tool▁calls▁end｜>"#,
        ),
        (DeepseekV32, &dsml("", "function_calls")),
        (DeepseekV4, &dsml("", "tool_calls")),
        (DeepseekV41, &dsml(" ", "calls")),
    ] {
        let syntax = syntax(format, auto(), Some(false));
        assert!(allows(&syntax.format().unwrap(), output), "{output}");
        let call = [Piece::CallStart { name: "f".into() }, Piece::Arguments(r#"{"text": "a"}"#.into()), Piece::CallEnd];
        let text = output.starts_with("Hi").then(|| Piece::Text("Hi".into()));
        assert_eq!(parse(&syntax, output), text.into_iter().chain(call).collect::<Vec<_>>(), "{output}");
    }
}

#[test]
fn text_and_reasoning_stay_whole_and_apart() {
    let (free, json) = (Rules::default, || answering(json!({"type": "object"})));
    let harmony = "<|channel|>analysis<|message|>r<|end|><|start|>assistant<|channel|>final<|message|>";
    for (format, rules, is_open, output, reasoning, text) in [
        (Hermes, auto(), None, " a <tool b <\n", "", " a <tool b <\n"),
        (Hermes, free(), None, "<think>a <tool_call> ", "", "<think>a <tool_call> "),
        (Hermes, free(), Some(false), "<think>\nr </thi\n</think>\n\nt <think>", "r </thi", "t <think>"),
        (Hermes, free(), Some(false), " <thin", "", " <thin"),
        (Hermes, free(), Some(true), "cut off </th", "cut off </th", ""),
        (Hermes, json(), Some(true), "r</think>\n\n{\"a\": \"<tool_call>\"}", "r", "{\"a\": \"<tool_call>\"}"),
        (Granite3, free(), Some(false), "<think>r</think><response>t</response>", "r", "t"),
        (Mistral, auto(), Some(false), "[THINK]r[/THINK][t", "r", "[t"),
        (
            Llama3,
            auto(),
            None,
            "It is {\"name\": \"f\", \"parameters\": {}}",
            "",
            "It is {\"name\": \"f\", \"parameters\": {}}",
        ),
        (Llama3, auto(), None, "{\"na", "", "{\"na"),
        (Llama3, json(), None, "{\"name\": \"Ada\"}", "", "{\"name\": \"Ada\"}"),
        (Harmony, free(), Some(false), &format!("{harmony}t"), "r", "t"),
        (Harmony, json(), Some(false), &format!("{harmony}{{}}"), "r", "{}"),
    ] {
        let (syntax, mut want) = (syntax(format, rules, is_open), Vec::new());
        assert!(syntax.format().is_none_or(|grammar| allows(&grammar, output)), "{output}");
        [Piece::Reasoning(reasoning.into()), Piece::Text(text.into())].into_iter().for_each(|it| append(&mut want, it));
        assert_eq!(parse(&syntax, output), want);
    }
}

#[test]
fn every_grammar_forbids_what_the_rules_forbid() {
    for format in FORMATS {
        let (dialect, none) = (Dialect::of(format), json!({}));
        let write = |calls: &[&str]| dialect.write(calls.iter().map(|name| (*name, &none)));
        let text = format!("{}text", dialect.text_open);
        for (rules, output, allowed) in [
            (auto(), write(&["f.g"]), true),
            (auto(), text.clone(), true),
            (auto(), write(&["f"]), false),
            (auto(), write(&["other"]), false),
            (Rules { tools: Vec::new(), ..auto() }, text.clone(), true),
            (Rules { tools: Vec::new(), ..auto() }, write(&["f.g"]), false),
            (Rules { must_call: true, ..auto() }, text, false),
            (Rules { must_call: true, ..auto() }, String::new(), false),
            (Rules { parallel: false, ..auto() }, write(&["f.g", "f.g"]), false),
        ] {
            assert_eq!(allows(&syntax(format, rules, None).format().unwrap(), &output), allowed, "{format:?} {output}");
        }
    }
}

#[test]
fn a_grammar_of_tags_stays_small_and_says_where_it_has_gaps() {
    let object = |properties: Value, more: Value| {
        let mut schema = json!({"type": "object", "properties": properties});
        schema.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        schema
    };
    let many = |reference: &str| (0..800).map(|index| (index.to_string(), json!({"$ref": reference}))).collect();
    let looping = json!({
        "$schema": "http://json-schema.org/draft-07/schema#",
        "$ref": "#/x",
        "x": {"$ref": "#/y", "additionalProperties": [{"$ref": "#"}]},
        "y": {"$ref": "#/x"},
    });
    for (schema, has_gaps) in [
        (object(many("#/$defs/d"), json!({"$defs": {"d": {"type": "integer"}}})), false),
        (object(many("#"), json!({})), true),
        (object(json!({"a": {"type": ["string", "null"]}}), json!({})), false),
        (object(json!({"a": {"type": ["string", "integer"], "minimum": 5}}), json!({})), true),
        (object(json!({"a": {"type": "integer"}}), json!({"additionalProperties": true})), true),
        (looping, true),
    ] {
        let tool = Tool { name: "f".into(), parameters: Schemas::new().check(&schema).unwrap() };
        let syntax = syntax(Qwen3Xml, Rules { tools: vec![tool.clone()], ..auto() }, None);
        assert!(syntax.format().unwrap().to_string().len() < 2 << 20);
        assert_eq!(syntax.has_gaps(&tool), has_gaps, "{:.200}", schema.to_string());
    }
}

#[test]
fn a_long_run_of_white_space_is_not_held_back() {
    for is_open in [None, Some(false), Some(true)] {
        let (mut parser, mut pieces) = (Parser::new(syntax(Hermes, auto(), is_open)), Vec::new());
        parser.push(&format!("{0}a{0}", " ".repeat(1000)), &mut pieces);
        let [Piece::Text(text) | Piece::Reasoning(text)] = &pieces[..] else { panic!("{pieces:?}") };
        assert!(text.len() - text.find('a').unwrap() > 700);
    }
}

#[test]
fn arguments_come_in_any_order_but_whole_and_only_once() {
    for format in FORMATS {
        let (dialect, grammar) = (Dialect::of(format), syntax(format, auto(), None).format().unwrap());
        let call = |arguments: Value| dialect.write([("f", &arguments)].into_iter());
        let nested = json!({"more": {"more": {}, "leaf": "b"}, "leaf": "c"});
        let tree = if dialect.tags.is_some() { json!({"leaf": "c"}) } else { nested };
        assert!(allows(&grammar, &call(json!({"tree": tree, "tea": 7, "text": "a", "count": 1}))), "{format:?}");
        assert!(!allows(&grammar, &call(json!({"tea": 7, "count": 1}))), "{format:?}");
        let twice = call(json!({"count": 1, "text": "a", "again": 2})).replace("again", "count");
        assert!(!allows(&grammar, &twice), "{format:?}");
    }
}
