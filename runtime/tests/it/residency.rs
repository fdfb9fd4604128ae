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
    // Left to run, it would take hours.
    let hosted = Hosted::granite(1 << 20).await;
    let running = hosted.0.generate(Request::new(request(&[1], 1 << 20))).await.unwrap();
    hosted.until_usage(|usage| usage.kv_tokens_in_use > 0).await;
    drop(running);
    hosted.until_usage(|usage| usage.kv_tokens_in_use == 0).await;
}
