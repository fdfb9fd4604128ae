//! OpenAI's Responses and Anthropic's Messages, beside the chat that means the same.

use serde_json::{Value, json};

use crate::harness::*;
use crate::tools::{assert_fits, calls, schema, with_tools};

pub const RESPONSES: &str = "/v1/responses";
pub const MESSAGES: &str = "/v1/messages";
const QUESTION: &str = "What is the weather?";

pub fn response(more: Value) -> Value {
    let tools = json!([{"type": "function", "name": "tea.serve", "parameters": schema(), "strict": true}, {"type": "function", "name": "ring"}]);
    with(
        json!({"model": "m", "input": QUESTION, "tools": tools, "temperature": 1, "seed": 0, "max_output_tokens": 1200}),
        more,
    )
}

pub fn message(more: Value) -> Value {
    let tools = json!([{"name": "tea.serve", "input_schema": schema(), "cache_control": {"type": "ephemeral"}}, {"name": "ring"}]);
    with(with_tools(json!({"tools": tools})), more)
}

fn text(value: &Value) -> String {
    value.as_str().unwrap().to_owned()
}

fn list(value: &Value) -> &[Value] {
    value.as_array().unwrap()
}

/// The events of a stream, each of which must be named after its type.
async fn named_events(server: &Server, path: &str, body: &Value) -> Vec<Value> {
    let stream = server.post(path, with(body.clone(), json!({"stream": true}))).await.text().await.unwrap();
    let event = |event: &str| {
        let (name, data) = event.strip_prefix("event: ").and_then(|it| it.split_once("\ndata: ")).expect(event);
        let data: Value = serde_json::from_str(data).unwrap();
        assert_eq!(data["type"], name);
        data
    };
    stream.split_terminator("\n\n").filter(|event| !event.starts_with(':')).map(event).collect()
}

fn without_ids(items: &[Value]) -> Vec<Value> {
    items.iter().map(|item| with(item.clone(), json!({"id": null, "call_id": null}))).collect()
}

fn append(to: &mut Value, more: &Value) {
    *to = (text(to) + &text(more)).into();
}

/// The plain reply, after checking that a client would build the same of a stream.
async fn responded(server: &Server, body: &Value) -> Value {
    let (plain, events) = (server.answer(RESPONSES, body).await, named_events(server, RESPONSES, body).await);
    let mut items = Vec::<Value>::new();
    for (number, event) in events.iter().enumerate() {
        assert_eq!(event["sequence_number"], number);
        match (&text(&event["type"])["response.".len()..], items.last_mut()) {
            ("created" | "in_progress", None) => assert_eq!(event["response"]["status"], "in_progress"),
            ("output_item.added", _) => items.push(event["item"].clone()),
            ("content_part.added", Some(item)) => item["content"] = json!([event["part"]]),
            ("output_text.delta" | "reasoning_text.delta", Some(item)) => {
                append(&mut item["content"][0]["text"], &event["delta"])
            }
            ("function_call_arguments.delta", Some(item)) => append(&mut item["arguments"], &event["delta"]),
            ("output_text.done" | "reasoning_text.done", Some(item)) => {
                assert_eq!(item["content"][0]["text"], event["text"])
            }
            ("content_part.done", Some(item)) => assert_eq!(item["content"][0], event["part"]),
            ("function_call_arguments.done", Some(item)) => {
                assert_fits(&(text(&item["name"]), text(&event["arguments"])))
            }
            ("output_item.done", Some(item)) => {
                item["status"] = event["item"]["status"].clone();
                assert_eq!(*item, event["item"]);
            }
            (status, _) => assert_eq!((status, number + 1), (&*text(&plain["status"]), events.len())),
        }
        assert!(event["output_index"].is_null() || event["output_index"] == items.len() - 1);
        assert!(event["item_id"].is_null() || event["item_id"] == items[items.len() - 1]["id"]);
    }
    let last = &events.last().unwrap()["response"];
    assert_eq!((list(&last["output"]), &last["usage"]["total_tokens"]), (&items[..], &plain["usage"]["total_tokens"]));
    assert_eq!(without_ids(&items), without_ids(list(&plain["output"])));
    plain
}

/// Likewise.
async fn messaged(server: &Server, body: &Value) -> Value {
    let (plain, events) = (server.answer(MESSAGES, body).await, named_events(server, MESSAGES, body).await);
    let [start, middle @ .., end, stop] = &events[..] else { panic!("{events:?}") };
    assert_eq!([start, end, stop].map(|it| text(&it["type"])), ["message_start", "message_delta", "message_stop"]);
    let (mut blocks, mut input) = (Vec::<Value>::new(), json!(""));
    for event in middle {
        let delta = &event["delta"];
        match (delta["type"].as_str().or(event["type"].as_str()).unwrap(), blocks.last_mut()) {
            ("content_block_start", _) => blocks.push(event["content_block"].clone()),
            ("text_delta", Some(block)) => append(&mut block["text"], &delta["text"]),
            ("thinking_delta", Some(block)) => append(&mut block["thinking"], &delta["thinking"]),
            ("input_json_delta", _) => append(&mut input, &delta["partial_json"]),
            ("content_block_stop", Some(block)) => {
                let whole = serde_json::from_str::<Value>(&text(&std::mem::replace(&mut input, json!(""))));
                whole.into_iter().for_each(|whole| block["input"] = whole);
            }
            _ => panic!("{event}"),
        }
        assert_eq!(event["index"], blocks.len() - 1);
    }
    assert_eq!(middle.iter().filter(|it| it["type"] == "content_block_stop").count(), blocks.len());
    assert_eq!(without_ids(&blocks), without_ids(list(&plain["content"])));
    assert_eq!(end["delta"], json!({"stop_reason": plain["stop_reason"], "stop_sequence": plain["stop_sequence"]}));
    let input = |usage: &Value| ["input_tokens", "cache_read_input_tokens"].map(|it| usage[it].as_u64().unwrap());
    for usage in [&start["message"]["usage"], &end["usage"]] {
        assert_eq!(input(usage).iter().sum::<u64>(), input(&plain["usage"]).iter().sum::<u64>());
        assert_eq!(input(usage)[0], 1, "all the rest of a repeated prompt is cached");
    }
    assert_eq!(end["usage"]["output_tokens"], plain["usage"]["output_tokens"]);
    plain
}

#[tokio::test]
async fn each_choice_of_tools_gives_the_calls_of_a_chat() {
    let (server, mut most) = (Server::tiny(&[]).await, 0);
    let required = |seed| {
        let own = |choice| json!({"tool_choice": choice, "seed": seed});
        [own(json!("required")), own(json!("required")), own(json!({"type": "any"}))]
    };
    let named = [
        json!({"function": {"name": "ring"}}),
        json!({"type": "function", "name": "ring"}),
        json!({"type": "tool", "name": "ring"}),
    ];
    let single = json!({"tool_choice": "required", "parallel_tool_calls": false});
    let single = [single.clone(), single, json!({"tool_choice": {"type": "any", "disable_parallel_tool_use": true}})];
    for [chat, responses, anthropic] in (0..5).map(required).chain([named.map(|it| json!({"tool_choice": it})), single])
    {
        let want = calls(&server, &with_tools(chat), "tool_calls").await;
        most = most.max(want.len());

        let reply = responded(&server, &response(responses.clone())).await;
        let items =
            list(&reply["output"]).iter().filter(|it| it["type"] == "function_call" && it["status"] == "completed");
        assert_eq!(Vec::from_iter(items.map(|it| (text(&it["name"]), text(&it["arguments"])))), want);
        assert_eq!(
            (&reply["tool_choice"], &reply["tools"]),
            (&responses["tool_choice"], &response(json!({}))["tools"])
        );

        let reply = messaged(&server, &message(anthropic)).await;
        let uses = list(&reply["content"]).iter().filter(|it| it["type"] == "tool_use");
        let want = want.into_iter().map(|(name, arguments)| (name, serde_json::from_str::<Value>(&arguments).unwrap()));
        assert_eq!(Vec::from_iter(uses.map(|it| (text(&it["name"]), it["input"].clone()))), Vec::from_iter(want));
        assert_eq!(reply["stop_reason"], "tool_use");
    }
    assert!(most > 1);
}

#[tokio::test]
async fn a_whole_conversation_gives_the_prompt_of_its_chat_and_is_counted_without_a_wake() {
    let server = Server::tiny(&[]).await;
    let call =
        |id, name, arguments| json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}});
    let chat = with_tools(json!({"max_tokens": 1, "messages": [
        {"role": "system", "content": "Be brief"},
        {"role": "user", "content": "Tea,\nplease"},
        {"role": "assistant", "content": "Yes", "reasoning_content": "Hm", "tool_calls": [call("a", "tea.serve", r#"{"cups": 2}"#), call("b", "ring", "{}")]},
        {"role": "tool", "tool_call_id": "a", "content": "Served"},
        {"role": "tool", "tool_call_id": "b", "content": "Error: no bell"},
        {"role": "user", "content": "Thanks"},
    ]}));
    let parts = |kind| json!([{"type": kind, "text": "Tea,"}, {"type": kind, "text": "please"}]);
    let responses = response(json!({"max_output_tokens": 1, "instructions": "Be brief", "input": [
        {"role": "user", "content": parts("input_text")},
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm"}]},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Yes"}]},
        {"type": "function_call", "call_id": "a", "name": "tea.serve", "arguments": r#"{"cups": 2}"#},
        {"type": "function_call", "call_id": "b", "name": "ring", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "b", "output": "Error: no bell"},
        {"type": "function_call_output", "call_id": "a", "output": [{"type": "input_text", "text": "Served"}]},
        {"role": "user", "content": "Thanks"},
    ]}));
    let system = ["x-anthropic-billing-header: cch=1f", "Be brief"].map(|it| json!({"type": "text", "text": it}));
    let anthropic = message(json!({"max_tokens": 1, "system": system, "messages": [
        {"role": "user", "content": parts("text")},
        {"role": "assistant", "content": [
            {"type": "thinking", "thinking": "Hm", "signature": ""},
            {"type": "text", "text": "Yes"},
            {"type": "tool_use", "id": "a", "name": "tea.serve", "input": {"cups": 2}},
            {"type": "tool_use", "id": "b", "name": "ring", "input": {}},
        ]},
        {"role": "user", "content": [
            {"type": "text", "text": "Thanks"},
            {"type": "tool_result", "tool_use_id": "b", "content": "no bell", "is_error": true},
            {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "text", "text": "Served"}]},
        ]},
    ]}));
    let count = server.answer("/tokenize", &chat).await["count"].as_u64().unwrap();
    assert_eq!(server.answer("/v1/responses/input_tokens", &responses).await["input_tokens"], count);
    assert_eq!(
        server.answer("/models/m/v1/messages/count_tokens?beta=true", &anthropic).await,
        json!({"input_tokens": count})
    );
    assert_eq!(server.worker().await, None);

    // The prefix cache finds a prompt only if each token is the same.
    server.answer(CHAT, &chat).await;
    assert_eq!(server.answer(RESPONSES, &responses).await["usage"]["input_tokens_details"]["cached_tokens"], count - 1);
    assert_eq!(server.answer(MESSAGES, &anthropic).await["usage"]["cache_read_input_tokens"], count - 1);
}

#[tokio::test]
async fn a_reply_says_why_it_has_ended_and_a_call_that_is_cut_off_is_not_done() {
    let server = Server::tiny(&[]).await;
    let cut = response(json!({"tool_choice": {"type": "function", "name": "tea.serve"}, "max_output_tokens": 55}));
    let reply = responded(&server, &cut).await;
    assert_eq!(
        (&reply["incomplete_details"]["reason"], &reply["output"][0]["status"]),
        (&json!("max_output_tokens"), &json!("incomplete"))
    );
    let reply =
        messaged(&server, &message(json!({"tool_choice": {"type": "tool", "name": "tea.serve"}, "max_tokens": 55})))
            .await;
    assert_eq!((&reply["stop_reason"], &reply["content"][0]["input"]), (&json!("max_tokens"), &json!({})));

    let free = json!({"tools": [], "logit_bias": {"7": 100}, "max_tokens": 9});
    let said = text(&messaged(&server, &message(free.clone())).await["content"][0]["text"]);
    let reply = messaged(&server, &message(with(free, json!({"stop_sequences": ["never", &said[..2]]})))).await;
    assert_eq!((&reply["stop_reason"], &reply["stop_sequence"]), (&json!("stop_sequence"), &json!(said[..2])));

    let format = json!({"format": {"type": "json_schema", "schema": schema()}});
    let reply = responded(&server, &response(json!({"tools": null, "text": format}))).await;
    assert_fits(&("tea.serve".into(), text(&reply["output"][0]["content"][0]["text"])));
    let reply = messaged(&server, &message(json!({"tools": null, "output_config": format}))).await;
    assert_fits(&("tea.serve".into(), text(&reply["content"][0]["text"])));
    assert_eq!(reply["stop_reason"], "end_turn");
}

#[tokio::test]
async fn reasoning_is_a_block_of_its_own_and_messages_must_ask_for_it() {
    let folder = copy_of("granite");
    let template = "{{ messages[-1].content }}{{ '<think>' if enable_thinking is not false else '<think></think>' }}";
    std::fs::write(folder.path().join("chat_template.jinja"), template).unwrap();
    let server = Server::start(&[&format!("m={}", folder.path().display())], &Vec::new()).await;
    let short = json!({"tools": null, "logit_bias": {"7": 100}, "max_tokens": 6, "max_output_tokens": 6});
    for (effort, thinking, item, block, tokens) in
        [("low", "enabled", "reasoning", "thinking", 6), ("none", "disabled", "message", "text", 0)]
    {
        let reply = responded(&server, &response(with(short.clone(), json!({"reasoning": {"effort": effort}})))).await;
        assert_eq!(reply["output"][0]["type"], item);
        assert_eq!(reply["usage"]["output_tokens_details"]["reasoning_tokens"], tokens);
        let reply = messaged(&server, &message(with(short.clone(), json!({"thinking": {"type": thinking}})))).await;
        assert_eq!(reply["content"][0]["type"], block);
    }
    for (more, block) in [(json!({}), "text"), (json!({"output_config": {"effort": "max"}}), "thinking")] {
        assert_eq!(server.answer(MESSAGES, &message(with(short.clone(), more))).await["content"][0]["type"], block);
    }
}

#[tokio::test]
async fn a_refusal_is_in_the_words_of_its_api_and_wakes_nothing() {
    let server = Server::tiny(&[]).await;
    let said = |role, content: Value| json!([{"role": role, "content": content}]);
    let broken = json!({"type": "object", "properties": {"a": {"$ref": "#/none"}}});
    for (path, more, param) in [
        (RESPONSES, json!({"previous_response_id": "resp_1"}), "previous_response_id"),
        (RESPONSES, json!({"background": true}), "background"),
        (RESPONSES, json!({"input": null}), "input"),
        (RESPONSES, json!({"input": []}), "input"),
        (RESPONSES, json!({"input": "x".repeat(9000)}), "input"),
        (RESPONSES, json!({"input": [7]}), "input[0]"),
        (RESPONSES, json!({"input": [{"type": "item_reference", "id": "1"}]}), "input[0]"),
        (RESPONSES, json!({"input": [{"type": "function_call_output", "output": ""}]}), "input[0].call_id"),
        (RESPONSES, json!({"input": said("user", json!([{"type": "input_image"}]))}), "input[0].content[0].type"),
        (RESPONSES, json!({"tools": [{"type": "web_search"}]}), "tools[0].type"),
        (RESPONSES, json!({"tools": [{"type": "function", "name": "f", "parameters": broken}]}), "tools[0].parameters"),
        (RESPONSES, json!({"text": {"format": {"type": "json_schema", "schema": broken}}}), "text.format.schema"),
        (RESPONSES, json!({"max_output_tokens": 0}), "max_output_tokens"),
        (RESPONSES, json!({"n": 2}), "n"),
        (MESSAGES, json!({"messages": said("assistant", json!("It is"))}), "messages"),
        (MESSAGES, json!({"messages": said("tool", json!(""))}), "messages[0].role"),
        (MESSAGES, json!({"messages": said("user", json!([{"type": "image"}]))}), "messages[0].content[0].type"),
        (MESSAGES, json!({"tools": [{"type": "bash_20250124", "name": "bash"}]}), "tools[0].type"),
        (MESSAGES, json!({"tools": [{"name": "f", "input_schema": broken}]}), "tools[0].input_schema"),
        (MESSAGES, json!({"tools": vec![json!({"name": "f"}); 513]}), "tools"),
        (MESSAGES, json!({"tool_choice": "auto"}), "tool_choice"),
        (MESSAGES, json!({"stop_sequences": [7]}), "stop_sequences[0]"),
    ] {
        let refusal = server.post(path, if path == MESSAGES { message(more) } else { response(more) }).await;
        let (status, reply): (_, Value) = (refusal.status().as_u16(), refusal.json().await.unwrap());
        assert_eq!(
            (status, &reply["error"]["param"], reply["type"] == "error"),
            (400, &json!(param), path == MESSAGES),
            "{reply}"
        );
        assert!(
            ["`response_format", "`stop`", "`max_tokens`"]
                .iter()
                .all(|inner| !text(&reply["error"]["message"]).contains(inner))
        );
    }
    let refusal = server.post(MESSAGES, message(json!({"model": "claude"}))).await;
    assert_eq!(refusal.headers()["request-id"], refusal.headers()["x-request-id"]);
    let reply: Value = refusal.json().await.unwrap();
    assert_eq!((&reply["error"]["type"], server.worker().await), (&json!("not_found_error"), None));
}

#[tokio::test]
async fn a_stream_that_fails_ends_with_an_error_and_no_call() {
    let server = Server::tiny(&[]).await;
    let twins = json!({"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2, "uniqueItems": true});
    let schema = json!({"type": "object", "properties": {"ids": twins}, "required": ["ids"]});
    let responses = response(
        json!({"tools": [{"type": "function", "name": "f", "parameters": schema}], "tool_choice": "required"}),
    );
    let anthropic = message(json!({"tools": [{"name": "f", "input_schema": schema}], "tool_choice": {"type": "any"}}));
    for (path, body, want) in [
        (RESPONSES, responses, &["response.created", "response.in_progress", "error", "response.failed"][..]),
        (MESSAGES, anthropic, &["message_start", "error"]),
    ] {
        let events = named_events(&server, path, &body).await;
        assert_eq!(Vec::from_iter(events.iter().map(|it| text(&it["type"]))), want);
        assert!(events.iter().any(|it| it["error"]["code"] == "invalid_model_output"));
    }
}
