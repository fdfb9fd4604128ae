//! Other families' formats, on the tiny model with their markers as special tokens.

use std::fs;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::harness::*;
use crate::tools::{assert_fits, calls, with_tools};

/// From the id 304 on.
const MARKERS: [&str; 4] = ["[TOOL_CALLS]", "[ARGS]", "<think>", "</think>"];
const TURNS: &str =
    "{% for message in messages %}<|start|>{{ message.role }} {{ message.content }}<|end|>{% endfor %}<|start|>";

fn write_manifest(folder: &TempDir, more: Value) -> String {
    let spec = with(json!({"source": folder.path().join("model")}), more);
    let manifest =
        json!({"apiVersion": "rouse.dev/v1alpha1", "kind": "Model", "metadata": {"name": "m"}, "spec": spec});
    let (draft, path) = (folder.path().join("draft"), folder.path().join("models.json"));
    fs::write(&draft, manifest.to_string()).and_then(|()| fs::rename(draft, &path)).unwrap();
    path.display().to_string()
}

async fn serve(spec: Value) -> (Server, TempDir) {
    let (folder, model) = (tempfile::tempdir().unwrap(), copy_of("granite"));
    let path = model.path().join("tokenizer.json");
    let mut tokenizer: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    let special = tokenizer["added_tokens"][0].clone();
    let added =
        MARKERS.iter().zip(304..).map(|(content, id)| with(special.clone(), json!({"id": id, "content": content})));
    tokenizer["added_tokens"].as_array_mut().unwrap().extend(added);
    fs::write(path, tokenizer.to_string())
        .and_then(|()| fs::rename(model.keep(), folder.path().join("model")))
        .unwrap();
    (Server::start(&["-f", &write_manifest(&folder, spec)], &Vec::new()).await, folder)
}

#[tokio::test]
async fn a_models_format_and_template_can_be_changed_while_it_serves() {
    let (server, folder) = serve(json!({})).await;
    for (spec, format) in [
        (json!({}), "hermes"),
        (json!({"chatTemplate": TURNS}), "generic"),
        (json!({"chatTemplate": format!("{{# [TOOL_CALLS] [ARGS] #}}{TURNS}")}), "mistral"),
        (json!({"chatTemplate": TURNS, "toolFormat": "deepseek-v4"}), "deepseek-v4"),
        (json!({"toolFormat": "qwen3-xml"}), "qwen3-xml"),
    ] {
        write_manifest(&folder, spec);
        server.until_status(|status| status["models"][0]["tool_format"] == format).await;
        let request = with_tools(json!({"tool_choice": {"type": "function", "function": {"name": "tea.serve"}}}));
        let [call] = &calls(&server, &request, "tool_calls").await[..] else { panic!("not one call") };
        assert_fits(call);
    }
    assert_eq!(server.log().matches("worker started").count(), 1);
}

#[tokio::test]
async fn a_special_token_opens_a_call_where_there_are_tools_and_shows_nowhere_else() {
    let (server, _folder) = serve(json!({"chatTemplate": TURNS, "toolFormat": "mistral"})).await;
    let eager = json!({"logit_bias": {"304": 100, "305": 90}, "parallel_tool_calls": false, "logprobs": true});
    let request = with_tools(eager.clone());
    assert_fits(&calls(&server, &request, "tool_calls").await[0]);
    assert_eq!(server.answer(CHAT, &request).await["choices"][0]["logprobs"]["content"][0]["token"], MARKERS[0]);
    let foreign = with_tools(json!({"logit_bias": {"306": 100}, "max_tokens": 5}));
    assert_eq!(server.answer(CHAT, &foreign).await["choices"][0]["message"]["content"], "");
    assert_eq!(server.answer(CHAT, &chat(eager)).await["choices"][0]["message"]["content"], "");
}

#[tokio::test]
async fn reasoning_is_free_and_apart_and_the_masks_begin_after_it() {
    let opening = "{{ reasoning_effort }}<think>{% if enable_thinking is false %}</think>{% endif %}";
    let (server, _folder) = serve(json!({"chatTemplate": format!("{TURNS}{opening}")})).await;
    // The close is likely enough to come soon, but not at once.
    let request =
        with_tools(json!({"tool_choice": "required", "parallel_tool_calls": false, "logit_bias": {"307": 2}}));
    assert_fits(&calls(&server, &request, "tool_calls").await[0]);
    let (reply, chunks) = (server.answer(CHAT, &request).await, server.chunks(CHAT, &request).await);
    let (message, reasoning) = (&reply["choices"][0]["message"], joined(&chunks, "/delta/reasoning_content"));
    assert!(!reasoning.is_empty() && !reasoning.contains("</think>") && message["content"].is_null(), "{message}");
    assert_eq!([&message["reasoning_content"], &message["reasoning"]], [&reasoning; 2]);

    let prompt_tokens = |reply: &Value| reply["usage"]["prompt_tokens"].as_u64().unwrap();
    for (more, thinks) in [
        (json!({"reasoning_effort": "high"}), true),
        (json!({"reasoning_effort": "none"}), false),
        (json!({"chat_template_kwargs": {"enable_thinking": false}}), false),
    ] {
        let other = server.answer(CHAT, &with(request.clone(), more)).await;
        assert!(prompt_tokens(&other) > prompt_tokens(&reply));
        assert_eq!(other["choices"][0]["message"]["reasoning"].is_string(), thinks, "{other}");
    }
}

#[tokio::test]
async fn what_a_template_refuses_is_the_clients_error() {
    let (server, _folder) = serve(json!({"chatTemplate": "{{ raise_exception('only on Sundays') }}"})).await;
    server.refuses(CHAT, chat(json!({})), 400, "only on Sundays").await;
}
