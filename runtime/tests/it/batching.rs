use futures::future::try_join_all;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::*;

on_every_back_end!(
    requests_sent_together_get_the_tokens_they_get_alone_even_when_preempted,
    a_stream_goes_on_unchanged_on_another_worker,
    a_repeated_prompt_is_cached_for_its_tenant_alone,
);

const GRAMMAR: &str = r#"{"type": "structural_tag", "format": {"type": "regex", "pattern": "([a-m]{2}[0-9])+!{500}"}}"#;

/// Greedy and seeded, with and without a grammar and penalties, some sharing a prefix.
fn mixed_requests() -> Vec<GenerateRequest> {
    let mut rng = StdRng::seed_from_u64(4);
    let one = |index: u64| {
        let shared = (0..if index % 4 == 1 { 40 } else { 0 })
            .chain((0..rng.random_range(1..90)).map(|_| rng.random_range(0..300)));
        let sampling = Sampling {
            temperature: (index % 2) as f32,
            seed: index,
            frequency_penalty: (index % 3) as f32 / 2.0,
            top_p: 0.9,
            ..Sampling::neutral()
        };
        GenerateRequest {
            sampling: Some(sampling),
            grammar: index.is_multiple_of(5).then(|| GRAMMAR.into()),
            ..request(&shared.collect::<Vec<_>>(), 100)
        }
    };
    (0..16).map(one).collect()
}

async fn requests_sent_together_get_the_tokens_they_get_alone_even_when_preempted<B: Tested>() {
    // The plain kernels know nothing of batches.
    for (roomy, cramped) in B::all().into_iter().zip(B::all()).take(if B::IS_EXACT { usize::MAX } else { 1 }) {
        let (roomy, cramped) = (Hosted::new("granite", roomy, 8192).await, Hosted::new("granite", cramped, 400).await);
        let mut alone = Vec::new();
        for (index, request) in mixed_requests().into_iter().enumerate() {
            alone.push(roomy.generate(GenerateRequest { tenant: index.to_string(), ..request }).await.unwrap());
        }
        assert!(alone.iter().all(|tokens| tokens.len() == 100));
        for hosted in [&roomy, &cramped] {
            let together =
                try_join_all(mixed_requests().into_iter().map(|request| hosted.generate(request))).await.unwrap();
            for ((request, got), want) in mixed_requests().iter().zip(&together).zip(&alone) {
                hosted.assert_same(request, got, want).await;
            }
        }
        cramped.until_usage(|usage| usage.preemptions > 0 && usage.kv_tokens_in_use == 0).await;
    }
}

async fn a_stream_goes_on_unchanged_on_another_worker<B: Tested>() {
    let (first, second) = (Hosted::<B>::granite(1024).await, Hosted::<B>::granite(1024).await);
    for request in mixed_requests().into_iter().take(6) {
        let whole = first.generate(request.clone()).await.unwrap();
        let generated = whole[..37].iter().map(|token| token.token).collect();
        let rest = GenerateRequest { generated, ..request };
        second.assert_same(&rest, &second.generate(rest.clone()).await.unwrap(), &whole[37..]).await;
    }
}

async fn a_repeated_prompt_is_cached_for_its_tenant_alone<B: Tested>() {
    let hosted = Hosted::<B>::granite(4096).await;
    let prompt: Vec<u32> = (0..1000).map(|index| index * 7 % 293).collect();
    let mut outputs = Vec::new();
    for (tenant, cached) in [("a", 0), ("a", 992), ("b", 0)] {
        let tokens = hosted.generate(GenerateRequest { tenant: tenant.into(), ..request(&prompt, 4) }).await.unwrap();
        assert_eq!(tokens[0].cached_tokens, cached);
        outputs.push(tokens);
        hosted.assert_same(&request(&prompt, 4), &outputs[outputs.len() - 1], &outputs[0]).await;
    }
}
