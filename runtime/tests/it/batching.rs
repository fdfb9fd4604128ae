use futures::future::try_join_all;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::*;

on_every_back_end!(
    requests_sent_together_get_the_tokens_they_get_alone_even_when_preempted,
    a_stream_goes_on_unchanged_on_another_worker,
    a_repeated_prompt_is_cached_for_its_tenant_alone,
    a_prefix_that_arrives_several_times_at_once_is_computed_once,
    drafts_save_steps_and_change_no_token,
    a_draft_model_changes_no_token_and_sleeps_with_its_target,
    a_prompt_goes_on_from_the_very_token_at_which_it_leaves_a_known_one,
    a_stream_bounds_the_prompt_tokens_between_two_of_its_own,
);

const GRAMMAR: &str = r#"{"type": "structural_tag", "format": {"type": "regex", "pattern": "([a-m]{2}[0-9])+!{500}"}}"#;

/// Greedy and seeded, with and without a grammar and penalties, some sharing a prefix.
pub fn mixed_requests() -> Vec<GenerateRequest> {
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

pub fn speculating(request: GenerateRequest) -> GenerateRequest {
    GenerateRequest { speculates: true, ..request }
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
                try_join_all(mixed_requests().into_iter().map(|request| hosted.generate(speculating(request))))
                    .await
                    .unwrap();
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
    for (tenant, cached) in [("a", 0), ("a", 999), ("b", 0)] {
        let tokens = hosted.generate(GenerateRequest { tenant: tenant.into(), ..request(&prompt, 4) }).await.unwrap();
        assert_eq!(tokens[0].cached_tokens, cached);
        outputs.push(tokens);
        hosted.assert_same(&request(&prompt, 4), &outputs[outputs.len() - 1], &outputs[0]).await;
    }
}

async fn a_prefix_that_arrives_several_times_at_once_is_computed_once<B: Tested>() {
    let hosted = Hosted::<B>::granite(4096).await;
    let ending_in = |last| hosted.generate(request(&(0..100).chain([last]).collect::<Vec<_>>(), 1));
    let mut cached: Vec<u32> =
        try_join_all((0..6).map(ending_in)).await.unwrap().iter().map(|it| it[0].cached_tokens).collect();
    cached.sort();
    assert_eq!(cached, [0, 100, 100, 100, 100, 100]);
}

async fn drafts_save_steps_and_change_no_token<B: Tested>() {
    let hosted = Hosted::<B>::granite(1024).await;
    let saved = |tokens: &[GeneratedToken]| tokens.iter().filter(|token| token.follows_draft).count();
    let drafted = |tokens: &[GeneratedToken]| tokens.iter().map(|token| token.drafted_tokens as usize).sum::<usize>();
    let mut wrong = 0;
    for (index, request) in mixed_requests().into_iter().enumerate().take(6) {
        let request = GenerateRequest { tenant: index.to_string(), max_tokens: 60, ..request };
        let want = hosted.generate(request.clone()).await.unwrap();
        assert_eq!(drafted(&want), 0);
        // The second time the tenant's history holds all of it, and the third time that misleads.
        let first = hosted.generate(speculating(request.clone())).await.unwrap();
        let second = hosted.generate(speculating(request.clone())).await.unwrap();
        let penalised = request.sampling.clone().map(|sampling| Sampling { repetition_penalty: 1.3, ..sampling });
        let other = GenerateRequest { sampling: penalised, ..request.clone() };
        let third = hosted.generate(speculating(other.clone())).await.unwrap();
        hosted.assert_same(&request, &first, &want).await;
        hosted.assert_same(&request, &second, &want).await;
        hosted.assert_same(&other, &third, &hosted.generate(other.clone()).await.unwrap()).await;
        assert!(!B::IS_EXACT || saved(&second) >= 20, "request {index} saved {}", saved(&second));
        wrong += drafted(&third) - saved(&third);
    }
    assert!(wrong > 0);

    // Text that nothing else foresees.
    let sampling = Some(Sampling { temperature: 100.0, ..Sampling::neutral() });
    let mut savings = Vec::new();
    for tenant in ["a", "a", "a", "b"] {
        let request = GenerateRequest { tenant: tenant.into(), sampling: sampling.clone(), ..request(&[5], 60) };
        savings.push(saved(&hosted.generate(speculating(request)).await.unwrap()));
    }
    assert!(savings[2] >= 20 && savings[3] <= 2, "{savings:?}");
    hosted.until_usage(|usage| usage.kv_tokens_in_use == 0).await;
}

async fn a_draft_model_changes_no_token_and_sleeps_with_its_target<B: Tested>() {
    // A GPU's plain kernels, like all of the CPU's, give a row the same bits in any batch.
    let bed = || B::all().pop().unwrap();
    let plain = Hosted::new("granite", bed(), 1024).await;
    // Text that no lookup foresees.
    let sampling = Some(Sampling { temperature: 3.0, ..Sampling::neutral() });
    let wild =
        |tenant: &str| GenerateRequest { sampling: sampling.clone(), tenant: tenant.into(), ..request(&[5; 40], 60) };
    let want = plain.generate(wild("")).await.unwrap();
    // The model itself knows every token, and another family's random weights know few.
    for (draft, is_good) in [("granite", true), ("qwen3", false)] {
        let hosted = Hosted::new(Tiny { draft: Some(draft), ..("granite".into()) }, bed(), 400).await;
        for (round, away) in [&[(PLACEMENT, Tier::Parked)][..], &[], &[]].into_iter().enumerate() {
            // Without drafts, so that the history stays empty and only the prefix is known.
            hosted.generate(GenerateRequest { max_tokens: 1, ..wild(&round.to_string()) }).await.unwrap();
            hosted.bring(away).await;
            hosted.bring(&[(PLACEMENT, Tier::Serving)]).await;
            let got = hosted.generate(speculating(wild(&round.to_string()))).await.unwrap();
            hosted.assert_same(&wild(""), &got, &want).await;
            // How much else is drafted follows the clock, but the draft model is always asked at each 16th position.
            let drafted: Vec<bool> = got.iter().map(|token| token.follows_draft).collect();
            let is_foreseen = (8..59).step_by(16).all(|index| drafted[index] || drafted[index + 1]);
            assert!(!is_good || is_foreseen, "{drafted:?} in round {round}");
        }
        let requests = || mixed_requests().into_iter().take(6).map(|it| GenerateRequest { max_tokens: 40, ..it });
        let together = try_join_all(requests().map(|it| hosted.generate(speculating(it)))).await.unwrap();
        for (request, got) in requests().zip(together) {
            hosted.assert_same(&request, &got, &plain.generate(request.clone()).await.unwrap()).await;
        }
    }
}

async fn a_prompt_goes_on_from_the_very_token_at_which_it_leaves_a_known_one<B: Tested>() {
    let (hosted, prompt) = (Hosted::<B>::granite(1024).await, (0..40).collect::<Vec<u32>>());
    let reply = hosted.generate(request(&prompt, 4)).await.unwrap();
    let whole: Vec<u32> = prompt.into_iter().chain(reply.iter().map(|it| it.token)).collect();
    for shared in [43, 21, 3] {
        let next = request(&[&whole[..shared], &[299, 298]].concat(), 8);
        let got = hosted.generate(next.clone()).await.unwrap();
        let want = hosted.generate(GenerateRequest { tenant: shared.to_string(), ..next.clone() }).await.unwrap();
        assert_eq!([got[0].cached_tokens, want[0].cached_tokens], [shared as u32, 0]);
        hosted.assert_same(&next, &got, &want).await;
    }
}

async fn a_stream_bounds_the_prompt_tokens_between_two_of_its_own<B: Tested>() {
    let hosted = Hosted::<B>::granite(8192).await;
    let stream = hosted.start(GenerateRequest { max_prefill_chunk: Some(2), ..request(&[1], 5000) }).await;
    let mut stream = std::pin::pin!(stream);
    stream.next().await.unwrap().unwrap();
    hosted.generate(request(&[7; 600], 1)).await.unwrap();
    // Whatever it was given meanwhile is waiting.
    let mut ready = std::pin::pin!(tokio::task::coop::unconstrained(stream.ready_chunks(5000).into_future()));
    assert!(ready.as_mut().await.0.unwrap().len() >= 299);
}

#[tokio::test]
async fn a_stream_has_drafts_while_a_long_prompt_fills_the_steps() {
    let hosted = Hosted::<Cpu>::granite(16_384).await;
    let sampling = Some(Sampling { temperature: 100.0, ..Sampling::neutral() });
    let known = speculating(GenerateRequest { tenant: "a".into(), sampling, ..request(&[5], 60) });
    let want = hosted.generate(known.clone()).await.unwrap();
    hosted.generate(known.clone()).await.unwrap();
    // Beside a stream, the chunks are so small that the prompt outlasts the reply.
    let pacer = hosted.start(request(&[1], 5000)).await;
    let mut pacer = std::pin::pin!(pacer);
    pacer.next().await.unwrap().unwrap();
    let _prompt = hosted.start(request(&[7; 8000], 1)).await;
    let got = hosted.generate(known.clone()).await.unwrap();
    hosted.assert_same(&known, &got, &want).await;
    assert!(got.iter().filter(|token| token.follows_draft).count() >= 30);
}

#[tokio::test]
async fn int8_and_experts_give_the_same_tokens_in_any_batch_and_from_their_own_cache_entries() {
    for (name, quantization) in
        [("granite", Quantization::Int8), ("granite-moe", Quantization::None), ("qwen3-moe", Quantization::Int8)]
    {
        assert_same_in_any_batch(Tiny { quantization, ..name.into() }).await;
    }
}

async fn assert_same_in_any_batch(tiny: Tiny) {
    let hosted = Hosted::new(tiny, Cpu::usual(), 4096).await;
    let mut alone = Vec::new();
    for request in mixed_requests() {
        alone.push(hosted.generate(request).await.unwrap());
    }
    hosted.bring(&[(PLACEMENT, Tier::Parked)]).await;
    hosted.bring(&[]).await;
    assert_eq!(hosted.bring(&[(PLACEMENT, Tier::Serving)]).await[0].wake.unwrap().from(), Tier::Cached);
    let together = try_join_all(mixed_requests().into_iter().map(|it| hosted.generate(speculating(it)))).await.unwrap();
    for ((request, got), want) in mixed_requests().iter().zip(&together).zip(&alone) {
        hosted.assert_same(request, got, want).await;
    }
}

/// With the plain kernels, since a sum in another order may tip a router, and then changes far more than its own rounding.
#[tokio::test]
async fn on_a_gpu_experts_give_the_same_tokens_in_a_graph_of_any_size() {
    let hosted = Hosted::new("granite-moe", Cuda::all().pop().unwrap(), 4096).await;
    let requests = |tenant: &'static str| {
        mixed_requests().into_iter().zip(8..14).map(move |(it, max_tokens)| GenerateRequest {
            max_tokens,
            tenant: tenant.into(),
            ..it
        })
    };
    let together = try_join_all(requests("a").map(|it| hosted.generate(it))).await.unwrap();
    for (request, got) in requests("b").zip(together) {
        assert_eq!(bits(&got), bits(&hosted.generate(request).await.unwrap()));
    }
}
