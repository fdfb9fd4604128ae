//! The fields and routes that clients of vLLM use beyond OpenAI's.

use serde_json::{Value, json};

use crate::harness::*;
use crate::tools::{assert_fits, schema};

#[tokio::test]
async fn each_way_to_guide_an_answer_holds_it_in_chat_and_in_completions() {
    let server = Server::tiny(&[]).await;
    type Check = fn(&str) -> bool;
    let is_order: Check = |text| jsonschema::is_valid(&schema(), &serde_json::from_str(text).unwrap());
    let cases: [(&str, Value, Check); 5] = [
        ("json", schema(), is_order),
        ("json", schema().to_string().into(), is_order),
        ("regex", json!(r" \d{3}-[ab]"), |text| {
            text.len() == 6 && text[1..4].parse::<u32>().is_ok() && text.ends_with(['a', 'b'])
        }),
        ("choice", json!(["烏龍茶", "<tool_call> \"x\""]), |text| ["烏龍茶", "<tool_call> \"x\""].contains(&text)),
        ("grammar", json!(r#"root ::= "(" ("x" | "y") ")""#), |text| ["(x)", "(y)"].contains(&text)),
    ];
    for (kind, value, fits) in cases {
        for guide in [json!({format!("guided_{kind}"): value}), json!({"structured_outputs": {kind: value}})] {
            let request = with(chat(json!({"prompt": "a", "max_tokens": 300})), guide);
            let (said, written) = (server.answer(CHAT, &request).await, server.answer(COMPLETIONS, &request).await);
            for text in [&said["choices"][0]["message"]["content"], &written["choices"][0]["text"]] {
                assert!(fits(text.as_str().unwrap()), "{request} {text}");
            }
        }
    }
}

#[tokio::test]
async fn several_choices_are_those_of_successive_seeds_plain_and_streamed() {
    let server = Server::tiny(&[]).await;
    let request = |seed: usize, n: usize| chat(json!({"temperature": 1, "seed": seed, "n": n, "ignore_eos": true}));
    let (all, chunks) = (server.answer(CHAT, &request(5, 3)).await, server.chunks(CHAT, &request(5, 3)).await);
    for index in 0..3 {
        let (alone, choice) = (server.answer(CHAT, &request(5 + index, 1)).await, &all["choices"][index]);
        assert_eq!((&choice["index"], &choice["message"]), (&json!(index), &alone["choices"][0]["message"]));
        let own: Vec<Value> = chunks.iter().filter(|chunk| chunk["choices"][0]["index"] == index).cloned().collect();
        let streamed = ["/delta/role", "/delta/content", "/finish_reason"].map(|field| joined(&own, field));
        assert_eq!(streamed, ["assistant", choice["message"]["content"].as_str().unwrap(), "length"]);
        assert_eq!(
            (&all["usage"]["prompt_tokens"], &all["usage"]["completion_tokens"]),
            (&alone["usage"]["prompt_tokens"], &json!(36))
        );
    }
    assert_ne!(all["choices"][0]["message"], all["choices"][1]["message"]);
}

#[tokio::test]
async fn the_older_functions_form_is_answered_in_that_form() {
    let server = Server::tiny(&[]).await;
    let functions = json!([{"name": "ring"}, {"name": "tea.serve", "parameters": schema()}]);
    let mut request = chat(json!({"functions": functions, "function_call": {"name": "tea.serve"}, "max_tokens": 500}));
    let (reply, chunks) = (server.answer(CHAT, &request).await, server.chunks(CHAT, &request).await);
    let (choice, streamed) =
        (&reply["choices"][0], ["name", "arguments"].map(|it| joined(&chunks, &format!("/delta/function_call/{it}"))));
    assert_eq!((&choice["finish_reason"], choice["message"].get("tool_calls")), (&json!("function_call"), None));
    assert_eq!(choice["message"]["function_call"], json!({"name": streamed[0], "arguments": streamed[1]}));
    assert_fits(&streamed.into());

    let result = json!({"role": "function", "name": "tea.serve", "content": "poured"});
    request["messages"].as_array_mut().unwrap().extend([choice["message"].clone(), result]);
    let mut newer = request.clone();
    newer["messages"][1] =
        json!({"role": "assistant", "tool_calls": [{"function": choice["message"]["function_call"]}]});
    newer["messages"][2]["role"] = "tool".into();
    assert_eq!(server.answer("/tokenize", &request).await, server.answer("/tokenize", &newer).await);
}

#[tokio::test]
async fn tokenize_gives_a_requests_prompt_without_waking_the_model() {
    let server = Server::tiny(&["--max-context", "400"]).await;
    let request = chat(json!({"tools": [{"function": {"name": "ring"}}]}));
    let counted = server.answer("/tokenize", &request).await;
    let long = server.answer("/models/m/tokenize", &json!({"prompt": "<|end|>".repeat(3000)})).await;
    assert_eq!((&long["tokens"], &long["max_model_len"]), (&json!(vec![301; 3000]), &json!(400)));
    server.refuses("/tokenize", json!({"model": "m", "prompt": "<|end|>".repeat(300_000)}), 400, "in parts").await;
    assert!(!server.log().contains("worker started"));
    assert_eq!(server.answer(CHAT, &request).await["usage"]["prompt_tokens"], counted["count"]);
}
