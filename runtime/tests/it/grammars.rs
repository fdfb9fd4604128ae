//! Grammars that are slow to compile or to follow.

use futures::FutureExt;
use serde_json::{Value, json};

use super::*;

on_every_back_end!(masks_that_are_filled_elsewhere_give_the_same_tokens);

fn guided(format: Value, max_tokens: u32) -> GenerateRequest {
    let grammar = Some(json!({"type": "structural_tag", "format": format}).to_string());
    GenerateRequest { grammar, ..request(&[7; 40], max_tokens) }
}

async fn masks_that_are_filled_elsewhere_give_the_same_tokens<B: Tested>() {
    let hosted = Hosted::<B>::granite(1024).await;
    // One language, written so that the work for a token grows with the square of the output, and so that it does not.
    let trees: String = (0..40).map(|it| format!("t{it} ::= t{it} t{it} | [a-m]\n")).collect();
    let any_tree = (0..40).map(|it| format!("t{it}")).collect::<Vec<_>>().join(" | ");
    let [slow, quick] = [format!("root ::= ({any_tree}) [a-m]{{100}}\n{trees}"), "root ::= [a-m]+ [a-m]{100}".into()]
        .map(|grammar| guided(json!({"type": "grammar", "grammar": grammar}), 48));
    let (got, want) = tokio::join!(hosted.generate(slow), hosted.generate(quick.clone()));
    hosted.assert_same(&quick, &got.unwrap(), &want.unwrap()).await;
}

#[tokio::test]
async fn a_grammar_compiles_beside_its_prefill_and_other_requests_until_it_is_refused() {
    let hosted = Hosted::<Cpu>::granite(1024).await;
    let property = |index| (format!("{index}"), json!({"type": "string", "pattern": format!("^.{{0,100}}{index}$")}));
    let schema = json!({"type": "object", "properties": (0..2000).map(property).collect::<Value>()});
    let slow = guided(json!({"type": "json_schema", "json_schema": schema}), 8);
    let mut waiting = std::pin::pin!(hosted.start(slow.clone()).await);
    hosted.until_usage(|usage| usage.kv_tokens_in_use == 48).await;

    let other = hosted.generate(guided(json!({"type": "regex", "pattern": "[a-m]{50}"}), 8)).await.unwrap();
    assert_eq!((other.len(), other[0].cached_tokens), (8, 32));
    assert!(waiting.next().now_or_never().is_none());

    for status in [waiting.next().await.unwrap().unwrap_err(), hosted.generate(slow).await.unwrap_err()] {
        assert!(status.code() == Code::InvalidArgument && status.message().contains("more than the limit"), "{status}");
    }
    hosted.until_usage(|usage| usage.kv_tokens_in_use == 0).await;
}
