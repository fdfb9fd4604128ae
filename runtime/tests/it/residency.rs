use tonic::Code;

use super::*;

#[tokio::test]
async fn a_request_that_would_break_the_engine_is_refused_and_the_next_is_served() {
    let hosted = Hosted::granite(64).await;
    let biased = Sampling { logit_bias: [(341, 1.0)].into(), ..Sampling::neutral() };
    for bad in [
        request(&[], 1),
        request(&[1], 0),
        request(&[341], 1),
        request(&[1; 64], 1),
        GenerateRequest { sampling: Some(biased), ..request(&[1], 1) },
        GenerateRequest { grammar: Some("{}".into()), ..request(&[1], 1) },
    ] {
        assert_eq!(hosted.generate(bad.clone()).await.unwrap_err().code(), Code::InvalidArgument, "{bad:?}");
    }
    let tokens = hosted.generate(request(&[1; 63], 9)).await.unwrap();
    assert_eq!(tokens.iter().map(GeneratedToken::finish).collect::<Vec<_>>(), [Finish::Length]);
}

#[tokio::test]
async fn a_model_that_is_sent_away_first_finishes_what_it_took() {
    let hosted = Hosted::granite(2048).await;
    let running = hosted.0.generate(Request::new(request(&[1], 1500))).await.unwrap().into_inner();
    let away = PlaceRequest { placement: PLACEMENT, tier: Tier::Remote.into(), ..Default::default() };
    hosted.0.place(Request::new(away)).await.unwrap();
    hosted.until(|resident| resident.is_none_or(|it| it.phase() == Phase::Draining)).await;
    assert_eq!(hosted.generate(request(&[1], 1)).await.unwrap_err().code(), Code::Unavailable);
    assert_eq!(running.try_collect::<Vec<_>>().await.unwrap().len(), 1500);
    hosted.until(|resident| resident.is_none()).await;
}

#[tokio::test]
async fn a_dropped_stream_stops_its_generation_and_frees_its_kv() {
    let hosted = Hosted::granite(2048).await;
    let memory = |resident: Option<Resident>| resident.unwrap().usage.unwrap().memory_bytes;
    let before = memory(hosted.until(|it| it.is_some_and(|it| it.usage.is_some())).await);
    let mut running = hosted.0.generate(Request::new(request(&[1], 2047))).await.unwrap().into_inner();
    running.next().await.unwrap().unwrap();
    drop(running);
    let is_freed = |usage: Usage| usage.memory_bytes > before && usage.kv_tokens_in_use == 0;
    let after = memory(hosted.until(|it| it.and_then(|it| it.usage).is_some_and(is_freed)).await);
    // Run to its end, it would have written all 2,048 tokens of KV, at 256 bytes each.
    assert!(after - before < 2048 * 256, "{}", after - before);
}
