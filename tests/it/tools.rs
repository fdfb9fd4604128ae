//! Tool calls and JSON answers. The tiny model's weights are random, so whatever order there is in
//! its output comes from the masks.

use serde_json::{Value, json};

use crate::harness::*;

pub fn schema() -> Value {
    let properties = json!({"tea": {"enum": ["烏龍茶", "a \"}} </tool_call>"]}, "cups": {"type": "integer", "minimum": 1, "maximum": 9}});
    json!({"type": "object", "properties": properties, "required": ["tea", "cups"], "additionalProperties": false})
}

pub fn with_tools(more: Value) -> Value {
    let tools = json!([{"type": "function", "function": {"name": "tea.serve", "parameters": schema()}}, {"type": "function", "function": {"name": "ring"}}]);
    with(chat(json!({"tools": tools, "temperature": 1, "seed": 0, "max_tokens": 1200})), more)
}

/// The name and arguments of each call, after checking that a stream gives the same.
pub async fn calls(server: &Server, request: &Value, finish_reason: &str) -> Vec<(String, String)> {
    let choice = server.answer(CHAT, request).await["choices"][0].take();
    assert_eq!(choice["finish_reason"], finish_reason, "{choice}");
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    let plain = choice["message"]["tool_calls"].as_array().into_iter().flatten();
    let plain: Vec<_> =
        plain.map(|call| (text(&call["function"]["name"]), text(&call["function"]["arguments"]))).collect();

    let (chunks, mut streamed) = (server.chunks(CHAT, request).await, Vec::<(String, String)>::new());
    for call in chunks.iter().filter_map(|chunk| chunk["choices"][0]["delta"]["tool_calls"].as_array()).flatten() {
        if call["id"].is_string() {
            assert_eq!(call["type"], "function");
            streamed.push((text(&call["function"]["name"]), String::new()));
        }
        assert_eq!(call["index"], streamed.len() - 1);
        streamed.last_mut().unwrap().1 += &text(&call["function"]["arguments"]);
    }
    assert_eq!((&streamed, &*joined(&chunks, "/finish_reason")), (&plain, finish_reason));
    let content = joined(&chunks, "/delta/content");
    assert!(content == choice["message"]["content"].as_str().unwrap_or_default() && !content.contains("<tool_call>"));
    plain
}

pub fn assert_fits((name, arguments): &(String, String)) {
    let arguments: Value = serde_json::from_str(arguments).unwrap();
    let fits = if name == "ring" {
        arguments == json!({})
    } else {
        name == "tea.serve" && jsonschema::is_valid(&schema(), &arguments)
    };
    assert!(fits, "{name} {arguments}");
}

#[tokio::test]
async fn required_gives_one_call_or_several_and_each_fits() {
    let server = Server::tiny(&[]).await;
    let mut most = 0;
    for seed in 0..8 {
        let request = with_tools(json!({"tool_choice": "required", "seed": seed}));
        let several = calls(&server, &request, "tool_calls").await;
        several.iter().for_each(assert_fits);
        most = most.max(several.len());
        assert_eq!(
            calls(&server, &with(request, json!({"parallel_tool_calls": false})), "tool_calls").await,
            several[..1]
        );
    }
    assert!(most > 1);
}

#[tokio::test]
async fn a_named_tool_is_the_one_called_and_stop_strings_leave_it_whole() {
    let server = Server::tiny(&[]).await;
    for name in ["ring", "tea.serve"] {
        let request =
            with_tools(json!({"tool_choice": {"type": "function", "function": {"name": name}}, "stop": ["}", "\n"]}));
        let [call] = &calls(&server, &request, "tool_calls").await[..] else { panic!("not one call") };
        assert_eq!(call.0, name);
        assert_fits(call);
        let allowed = json!({"mode": "required", "tools": [request["tool_choice"]]});
        let narrowed = with(request, json!({"tool_choice": {"type": "allowed_tools", "allowed_tools": allowed}}));
        assert!(calls(&server, &narrowed, "tool_calls").await.iter().all(|call| call.0 == name));
    }
}

#[tokio::test]
async fn auto_is_free_until_a_call_opens_and_none_never_opens_one() {
    let server = Server::tiny(&[]).await;
    let shy = with_tools(json!({"logit_bias": {CALL_TOKEN: -100, END_TOKEN: -100}, "max_tokens": 30}));
    assert_eq!(calls(&server, &shy, "length").await, []);
    let eager = with_tools(json!({"logit_bias": {CALL_TOKEN: 100, END_TOKEN: -100}, "parallel_tool_calls": false}));
    assert_fits(&calls(&server, &eager, "tool_calls").await[0]);
    assert_eq!(calls(&server, &with(eager, json!({"tool_choice": "none", "max_tokens": 30})), "length").await, []);
}

#[tokio::test]
async fn a_call_that_is_cut_off_is_not_reported_as_finished() {
    let server = Server::tiny(&[]).await;
    let request =
        with_tools(json!({"tool_choice": {"type": "function", "function": {"name": "tea.serve"}}, "max_tokens": 55}));
    assert!(serde_json::from_str::<Value>(&calls(&server, &request, "length").await[0].1).is_err());
}

#[tokio::test]
async fn output_that_breaks_a_keyword_beyond_the_masks_is_an_error() {
    let server = Server::tiny(&[]).await;
    let twins = json!({"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2, "uniqueItems": true});
    let schema = json!({"type": "object", "properties": {"ids": twins}, "required": ["ids"]});
    let call =
        with_tools(json!({"tools": [{"function": {"name": "f", "parameters": schema}}], "tool_choice": "required"}));
    server.refuses(CHAT, &call, 502, "a call to `f` that does not fit its schema: at /ids").await;
    let chunks = server.chunks(CHAT, &call).await;
    assert_eq!(
        (&chunks.last().unwrap()["error"]["code"], &*joined(&chunks, "/finish_reason")),
        (&json!("invalid_model_output"), "")
    );
    assert!(chunks.iter().all(|chunk| chunk["choices"][0]["delta"]["tool_calls"].is_null()));
    let answer =
        chat(json!({"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}, "max_tokens": 500}));
    server.refuses(CHAT, answer, 502, "non-unique elements, 3 times").await;
    server.until_metric(r#"rouse_structured_outputs_total{model="m",valid="never"} 3"#).await;
}

#[tokio::test]
async fn arguments_that_break_such_a_keyword_are_sampled_again_unseen() {
    let server = Server::tiny(&[]).await;
    let pair =
        json!({"type": "array", "items": {"enum": [1, 2, 3]}, "minItems": 2, "maxItems": 2, "uniqueItems": true});
    let schema = json!({"type": "object", "properties": {"ids": pair}, "required": ["ids"]});
    let tools = json!([{"function": {"name": "f", "parameters": schema}}]);
    let mut answered = 0;
    for seed in 0..12 {
        let request = with_tools(
            json!({"tools": tools, "tool_choice": {"function": {"name": "f"}}, "seed": seed, "logprobs": true}),
        );
        let reply: Value = server.post(CHAT, &request).await.json().await.unwrap();
        if reply["error"]["code"] != "invalid_model_output" {
            let [(_, arguments)] = &calls(&server, &request, "tool_calls").await[..] else { panic!("not one call") };
            assert!(jsonschema::is_valid(&schema, &serde_json::from_str(arguments).unwrap()), "{arguments}");
            let scored = reply["choices"][0]["logprobs"]["content"].as_array().unwrap();
            assert_eq!(reply["usage"]["completion_tokens"], scored.len());
            answered += 1;
        }
    }
    let metrics = server.get("/metrics").await.text().await.unwrap();
    assert!(
        answered >= 8 && ["first", "later"].iter().all(|it| metrics.contains(&format!("valid=\"{it}\""))),
        "{metrics}"
    );
}

#[tokio::test]
async fn response_format_holds_the_answer_to_its_schema_with_either_kind_of_tokenizer() {
    for family in ["granite", "mistral"] {
        let server = Server::start(&[&format!("m={}", fixture(family).display())], &Vec::new()).await;
        let format = json!({"type": "json_schema", "json_schema": {"name": "order", "schema": schema()}});
        let reply =
            server.answer(CHAT, &chat(json!({"response_format": format, "max_tokens": 500, "stop": "\""}))).await;
        assert_fits(&("tea.serve".into(), reply["choices"][0]["message"]["content"].as_str().unwrap().into()));
        let reply = server.answer(CHAT, &chat(json!({"guided_choice": [" a"]}))).await;
        assert_eq!(reply["choices"][0]["message"]["content"], " a");
        let reply = server.answer(CHAT, &chat(json!({"response_format": {"type": "json_object"}}))).await;
        assert!(reply["choices"][0]["message"]["content"].as_str().unwrap().starts_with('{'), "{reply}");
    }
}

#[tokio::test]
async fn a_schema_past_the_limits_is_refused_without_a_wake_while_others_are_answered() {
    let server = Server::tiny(&[]).await;
    let property = |index: u32| (index.to_string(), json!({"type": "integer", "multipleOf": 1 + index % 1000}));
    let schema = json!({"type": "object", "properties": (0..3000).map(property).collect::<Value>()});
    let [before, after] = ["e", "g"].map(|name| json!({"function": {"name": name}}));
    let slow = chat(json!({"tools": [before, {"function": {"name": "f", "parameters": schema}}, after]}));
    let refused = async || server.refuses(CHAT, &slow, 400, "; simplify the tool `f`, at which").await;
    refused().await;
    assert_eq!(server.worker().await, None);
    let ordinary = with_tools(json!({"tool_choice": "required", "parallel_tool_calls": false}));
    tokio::select! {
        () = refused() => panic!("the ordinary request has waited for the slow one"),
        made = calls(&server, &ordinary, "tool_calls") => assert_fits(&made[0]),
    }
    server.until_metric(r#"rouse_grammar_compile_seconds_count{model="m"} 2"#).await;
}
