use rouse_backend::Backend;

use super::*;

on_every_back_end!(
    a_request_that_would_break_the_engine_is_refused_and_the_next_is_served,
    a_model_that_is_sent_away_first_finishes_what_it_took,
    a_dropped_stream_stops_its_generation_and_frees_its_kv,
    every_tier_gives_the_same_tokens_and_parking_keeps_prefixes_but_not_on_disk,
    a_parked_model_keeps_only_its_hottest_prefixes,
    an_awaited_conversation_outlasts_eviction_and_parking_in_what_host_memory_is_left,
    a_model_is_fetched_straight_into_host_memory_and_parks_without_a_cache,
    a_drain_is_called_off_without_waiting_for_its_requests,
    late_orders_and_those_of_an_earlier_pool_are_ignored,
);

async fn a_request_that_would_break_the_engine_is_refused_and_the_next_is_served<B: Tested>() {
    let hosted = Hosted::<B>::granite(64).await;
    let biased = Sampling { logit_bias: [(341, 1.0)].into(), ..Sampling::neutral() };
    for bad in [
        request(&[], 1),
        request(&[1], 0),
        request(&[341], 1),
        request(&[1; 64], 1),
        GenerateRequest { sampling: Some(biased), ..request(&[1], 1) },
        GenerateRequest { logprobs: Some(513), ..request(&[1], 1) },
        GenerateRequest { grammar: Some("{}".into()), ..request(&[1], 1) },
    ] {
        assert_eq!(hosted.generate(bad.clone()).await.unwrap_err().code(), Code::InvalidArgument, "{bad:?}");
    }
    let tokens = hosted.generate(request(&[1; 63], 9)).await.unwrap();
    assert_eq!(tokens.iter().map(GeneratedToken::finish).collect::<Vec<_>>(), [Finish::Length]);
}

async fn a_model_that_is_sent_away_first_finishes_what_it_took<B: Tested>() {
    let hosted = Hosted::<B>::granite(2048).await;
    let running = hosted.start(request(&[1], 1500)).await;
    hosted.place(&[]).await;
    hosted.until(|resident| resident.is_none_or(|it| it.phase() == Phase::Draining)).await;
    assert_eq!(hosted.generate(request(&[1], 1)).await.unwrap_err().code(), Code::Unavailable);
    assert_eq!(running.try_collect::<Vec<_>>().await.unwrap().len(), 1500);
    hosted.until(|resident| resident.is_none()).await;
}

async fn a_dropped_stream_stops_its_generation_and_frees_its_kv<B: Tested>() {
    // Left to run, it would take hours.
    let hosted = Hosted::<B>::granite(1 << 20).await;
    let running = hosted.start(request(&[1], 1 << 20)).await;
    hosted.until_usage(|usage| usage.kv_tokens_in_use > 0).await;
    drop(running);
    hosted.until_usage(|usage| usage.kv_tokens_in_use == 0).await;
}

#[tokio::test]
async fn an_idle_model_takes_its_kv_floor_from_the_system() {
    let hosted = Hosted::<Cpu>::granite(8192).await;
    let (_, plan) = plan(hosted.source.path(), "granite".into(), Cpu::DEVICE, 8192).await;
    hosted.generate(request(&[1, 2], 8)).await.unwrap();
    hosted.until_usage(|usage| usage.measured_bytes >= plan.weights_bytes + 8192 * plan.kv_bytes_per_token).await;
}

async fn every_tier_gives_the_same_tokens_and_parking_keeps_prefixes_but_not_on_disk<B: Tested>() {
    let hosted = Hosted::<B>::granite(4096).await;
    let prompt: Vec<u32> = (0..100).collect();
    let first = hosted.generate(request(&prompt, 40)).await.unwrap();
    // From here on, nothing may need the source.
    std::fs::remove_dir_all(hosted.source.path()).unwrap();
    let mut entries = Vec::new();
    for (away, from, cached_tokens) in [
        (&[(PLACEMENT, Tier::Parked)][..], Tier::Parked, 96),
        (&[(PLACEMENT, Tier::Parked)], Tier::Parked, 96),
        (&[], Tier::Cached, 0),
    ] {
        hosted.bring(away).await;
        hosted.until(|resident| resident.is_none_or(|it| it.cached)).await;
        assert_eq!(hosted.generate(request(&prompt, 1)).await.unwrap_err().code(), Code::Unavailable);
        let resident = hosted.bring(&[(PLACEMENT, Tier::Serving)]).await.remove(0);
        // Another request first, so that the prefix comes back into other blocks than it left.
        hosted.generate(request(&[5; 40], 1)).await.unwrap();
        let again = hosted.generate(request(&prompt, 40)).await.unwrap();
        assert_eq!((resident.wake.unwrap().from(), again[0].cached_tokens), (from, cached_tokens));
        hosted.assert_same(&request(&prompt, 40), &again, &first).await;
        entries.extend(
            std::fs::read_dir(hosted.cache.path()).unwrap().map(|it| std::fs::read(it.unwrap().path()).unwrap()),
        );
    }
    assert!(entries.len() == 3 && entries.iter().all(|entry| *entry == entries[0]));
}

async fn a_parked_model_keeps_only_its_hottest_prefixes<B: Tested>() {
    let hosted = Hosted::<B>::granite(4096).await;
    let prompts = [1, 2, 3].map(|token| request(&[token; 801], 1));
    for prompt in &prompts {
        hosted.generate(prompt.clone()).await.unwrap();
    }
    hosted.bring(&[(PLACEMENT, Tier::Parked)]).await;
    hosted.bring(&[(PLACEMENT, Tier::Serving)]).await;
    for (prompt, cached) in prompts.into_iter().zip([2048 - 1600, 800, 800]) {
        assert_eq!(hosted.generate(prompt).await.unwrap()[0].cached_tokens, cached);
    }
}

async fn a_model_is_fetched_straight_into_host_memory_and_parks_without_a_cache<B: Tested>() {
    let hosted = Hosted::<B>::empty("llama", B::usual(), 64, MemoryPlan::total_bytes).await;
    std::fs::remove_dir(hosted.cache.path()).and_then(|()| std::fs::write(hosted.cache.path(), "in the way")).unwrap();
    assert!(!hosted.bring(&[(PLACEMENT, Tier::Parked)]).await[0].cached);
    std::fs::remove_dir_all(hosted.source.path()).and_then(|()| std::fs::remove_file(hosted.cache.path())).unwrap();
    hosted.bring(&[(PLACEMENT, Tier::Serving)]).await;
    assert_eq!(hosted.generate(request(&[1], 5)).await.unwrap().len(), 5);
}

async fn a_drain_is_called_off_without_waiting_for_its_requests<B: Tested>() {
    let hosted = Hosted::<B>::granite(1 << 20).await;
    let _endless = hosted.start(request(&[1], 1 << 20)).await;
    hosted.place(&[(PLACEMENT, Tier::Parked)]).await;
    hosted.until(|resident| resident.unwrap().phase() == Phase::Draining).await;
    hosted.bring(&[(PLACEMENT, Tier::Serving)]).await;
    assert_eq!(hosted.generate(request(&[1], 5)).await.unwrap().len(), 5);
}

async fn late_orders_and_those_of_an_earlier_pool_are_ignored<B: Tested>() {
    let hosted = Hosted::<B>::granite(64).await;
    let late = hosted.orders(&[]);
    hosted.place(&[(PLACEMENT, Tier::Serving)]).await;
    hosted.worker.place(Request::new(late)).await.unwrap();
    hosted.worker.watch(Request::new(WatchRequest { epoch: 1 })).await.map(drop).unwrap();
    hosted.place(&[]).await;
    assert_eq!(hosted.generate(request(&[1], 1)).await.unwrap().len(), 1);
    hosted.worker.place(Request::new(Orders { epoch: 1, sequence: 1, orders: Vec::new() })).await.unwrap();
    hosted.until(|resident| resident.is_none()).await;
}

async fn an_awaited_conversation_outlasts_eviction_and_parking_in_what_host_memory_is_left<B: Tested>() {
    let hosted = Hosted::<B>::granite(96).await;
    let turn = |first: u32, sign: &str| GenerateRequest {
        sequel: Some(Sequel { signs: vec![sign.into()], within_ms: 600_000 }),
        ..request(&Vec::from_iter(first..first + 70), 8)
    };
    // Every output has the empty text, and each turn needs nearly all of the KV.
    let (turns, mut firsts) = ([turn(0, ""), turn(100, "no output has this"), turn(200, "")], Vec::new());
    for turn in &turns {
        firsts.push(hosted.generate(turn.clone()).await.unwrap());
    }
    hosted.bring(&[(PLACEMENT, Tier::Parked)]).await;
    hosted.bring(&[(PLACEMENT, Tier::Serving)]).await;
    for (index, cached_tokens) in [(1, 0), (0, 64), (2, 64)] {
        let again = hosted.generate(turns[index].clone()).await.unwrap();
        assert_eq!(again[0].cached_tokens, cached_tokens, "turn {index}");
        hosted.assert_same(&turns[index], &again, &firsts[index]).await;
    }
}

#[tokio::test]
async fn sets_of_kernels_share_a_cached_model_only_if_they_pack_it_alike() {
    for (name, has_experts) in [("llama", false), ("granite-moe", true)] {
        let empty = async |bed| Hosted::<Cpu>::empty(name, bed, 64, MemoryPlan::total_bytes).await;
        let (first, mut formats) = (empty(Cpu::usual()).await, Vec::new());
        // Backwards too, so that each packing is met by the other's kernels.
        for bed in Cpu::all().into_iter().rev().chain(Cpu::all()) {
            let format = (!has_experts).then(|| bed.backend.logits_format());
            let mut hosted = empty(bed).await;
            hosted.order = first.order.clone();
            std::fs::remove_dir(hosted.cache.path()).unwrap();
            std::os::unix::fs::symlink(first.cache.path(), hosted.cache.path()).unwrap();
            let from = hosted.bring(&[(PLACEMENT, Tier::Serving)]).await.remove(0).wake.unwrap().from();
            assert_eq!(from, if formats.contains(&format) { Tier::Cached } else { Tier::Remote }, "{name} {format:?}");
            hosted.bring(&[(PLACEMENT, Tier::Parked)]).await;
            hosted.until(|resident| resident.unwrap().cached).await;
            formats.push(format);
        }
    }
}
