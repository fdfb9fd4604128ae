//! gpt-oss, half of whose layers free their KV, and the other narrow formats beside it.

use futures::future::try_join_all;

use super::batching::{mixed_requests, speculating};
use super::*;

#[tokio::test]
async fn narrow_weights_and_windows_give_the_same_tokens_together_preempted_and_parked() {
    for name in ["gpt-oss", "llama-fp8", "qwen3-moe-fp8"] {
        let (roomy, cramped) =
            (Hosted::new(name, Cpu::usual(), 8192).await, Hosted::new(name, Cpu::usual(), 400).await);
        let mut alone = Vec::new();
        for (index, request) in mixed_requests().into_iter().enumerate() {
            alone.push(bits(&roomy.generate(GenerateRequest { tenant: index.to_string(), ..request }).await.unwrap()));
        }
        for hosted in [&roomy, &cramped, &roomy] {
            let together = try_join_all(mixed_requests().into_iter().map(|it| hosted.generate(speculating(it)))).await;
            assert!(together.unwrap().iter().map(|it| bits(it)).eq(alone.iter().cloned()), "{name}");
            hosted
                .until_usage(|usage| {
                    usage.kv_tokens_in_use == 0 && (usage.preemptions > 0) == std::ptr::eq(hosted, &cramped)
                })
                .await;
            hosted.bring(&[(PLACEMENT, Tier::Parked)]).await;
            hosted.bring(&[(PLACEMENT, Tier::Serving)]).await;
        }
    }
}

#[tokio::test]
async fn a_whole_context_fits_kv_for_half_of_its_layers_and_goes_on_from_the_cache() {
    let (hosted, prompt) =
        (Hosted::new("gpt-oss", Cpu::usual(), 3008).await, Vec::from_iter((0..3000).map(|it| it * 7 % 293)));
    let first = hosted.generate(request(&prompt, 8)).await.unwrap();
    let again = hosted.generate(request(&prompt, 8)).await.unwrap();
    assert_eq!((first.len(), again[0].cached_tokens, bits(&again)), (8, 2992, bits(&first)));
    let roomy = Hosted::new("gpt-oss", Cpu::usual(), 8192).await;
    roomy.generate(request(&prompt, 1)).await.unwrap();
    roomy.bring(&[(PLACEMENT, Tier::Parked)]).await;
    roomy.bring(&[(PLACEMENT, Tier::Serving)]).await;
    let woken = roomy.generate(request(&prompt, 8)).await.unwrap();
    assert!(woken[0].cached_tokens >= 960 && bits(&woken) == bits(&first), "{}", woken[0].cached_tokens);
    // With a draft model, nothing is freed.
    let whole = Hosted::new(Tiny { draft: Some("qwen3"), .."gpt-oss".into() }, Cpu::usual(), 3008).await;
    assert_eq!(bits(&whole.generate(request(&prompt, 8)).await.unwrap()), bits(&first));
}

/// With the plain kernels, for the routers' sake.
#[tokio::test]
async fn on_a_gpu_both_tables_are_found_in_a_graph_of_any_size() {
    let hosted = Hosted::new("gpt-oss", Cuda::all().pop().unwrap(), 4096).await;
    let own = |tenant: &str, (request, max_tokens)| GenerateRequest { max_tokens, tenant: tenant.into(), ..request };
    let requests = || mixed_requests().into_iter().zip(16..20);
    let together = try_join_all(requests().map(|it| hosted.generate(own("a", it)))).await.unwrap();
    for (request, got) in requests().zip(together) {
        assert_eq!(bits(&got), bits(&hosted.generate(own("b", request)).await.unwrap()));
    }
}
