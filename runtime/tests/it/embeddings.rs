use futures::future::try_join_all;
use serde_json::Value;

use super::*;

on_every_back_end!(
    embeddings_match_transformers_alone_in_a_crowd_and_after_parking,
    a_model_either_embeds_or_generates_and_a_text_may_fill_the_context,
);

fn text(tokens: &[u32], pooling: Pooling) -> GenerateRequest {
    GenerateRequest { pooling: pooling.into(), ..request(tokens, 1) }
}

fn cases() -> Vec<(GenerateRequest, Vec<f32>)> {
    let expected = std::fs::read(fixture("bert").join("expected.json")).unwrap();
    let mut cases = Vec::new();
    for case in serde_json::from_slice::<Vec<Value>>(&expected).unwrap() {
        let tokens: Vec<u32> = serde_json::from_value(case["tokens"].clone()).unwrap();
        for (name, pooling) in [("mean", Pooling::Mean), ("first", Pooling::First)] {
            cases.push((text(&tokens, pooling), serde_json::from_value(case[name].clone()).unwrap()));
        }
    }
    cases
}

async fn embeddings_match_transformers_alone_in_a_crowd_and_after_parking<B: Tested>() {
    let cases = cases();
    for bed in B::all() {
        let tolerance = if B::IS_EXACT && !bed.name.contains("bf16") { 5e-4 } else { 1e-2 };
        let hosted = Hosted::<B>::new("bert", bed, 90).await;
        let mut alone = Vec::new();
        for (request, _) in &cases {
            alone.push(hosted.generate(request.clone()).await.unwrap());
        }
        hosted.bring(&[(PLACEMENT, Tier::Parked)]).await;
        hosted.bring(&[(PLACEMENT, Tier::Serving)]).await;
        // On a CPU they are more than one step holds.
        let crowd = cases.iter().cycle().take(cases.len() * if B::IS_EXACT { 4 } else { 1 });
        let together = try_join_all(crowd.map(|(request, _)| hosted.generate(request.clone()))).await.unwrap();
        for (replies, (_, want)) in alone.iter().chain(&together).zip(cases.iter().cycle()) {
            let [GeneratedToken { embedding, .. }] = &replies[..] else { panic!("{replies:?}") };
            let error = embedding.iter().zip(want).map(|(got, want)| (got - want).abs()).max_by(f32::total_cmp);
            assert!(embedding.len() == want.len() && error.unwrap() < tolerance, "{}: {error:?}", hosted.bed.name);
        }
        assert!(!B::IS_EXACT || together.iter().zip(alone.iter().cycle()).all(|(one, other)| one == other));
    }
}

async fn a_model_either_embeds_or_generates_and_a_text_may_fill_the_context<B: Tested>() {
    let (bert, granite) = (Hosted::<B>::new("bert", B::usual(), 90).await, Hosted::<B>::granite(64).await);
    bert.generate(text(&[5; 90], Pooling::Mean)).await.unwrap();
    for (hosted, request) in [
        (&bert, text(&[5; 91], Pooling::Mean)),
        (&bert, text(&[500], Pooling::Mean)),
        (&bert, text(&[5], Pooling::None)),
        (&granite, text(&[5], Pooling::Mean)),
    ] {
        assert_eq!(hosted.generate(request).await.unwrap_err().code(), Code::InvalidArgument);
    }
}
