use futures::future::try_join_all;
use rouse_checkpoint::{Adapter, Checkpoint, Config};

use super::*;
use crate::families::worst_error_of;

on_every_back_end!(
    every_adapter_matches_peft_with_every_kernel_set,
    adapters_share_a_batch_or_take_turns_and_change_no_other_token,
    a_prefix_is_cached_for_its_adapter_alone,
    an_adapter_wakes_from_the_cache_without_its_source,
);

/// Tells the worker of the adapters in these folders, and gives their ids.
async fn offer<B: Tested>(hosted: &mut Hosted<B>, folders: &[&std::path::Path]) -> Vec<String> {
    for folder in folders {
        let (source, access) = (folder.to_str().unwrap().parse().unwrap(), Access::default());
        let revision = Checkpoint::resolve_adapter(&source, &access).await.unwrap().revision().clone();
        hosted.order.adapters.push(AdapterOrder { revision: Some(revision), access: None });
    }
    hosted.bring(&[(PLACEMENT, Tier::Serving)]).await;
    hosted.order.adapters.iter().map(|it| it.revision.clone().unwrap().id).collect()
}

fn adapter(name: &str) -> std::path::PathBuf {
    fixture("adapters").join(name)
}

async fn with_spare<B: Tested>(base: &'static str, bed: Bed<B>, spare: u64) -> Hosted<B> {
    Hosted::empty(base, bed, 512, |plan| plan.total_bytes() + spare).await
}

async fn granite_bytes<B: Tested>(name: &str) -> u64 {
    let source = adapter(name).to_str().unwrap().parse().unwrap();
    let checkpoint = Checkpoint::resolve_adapter(&source, &Access::default()).await.unwrap();
    let base = Config::parse(&std::fs::read(fixture("granite").join("config.json")).unwrap()).unwrap();
    Adapter::read(&checkpoint).await.unwrap().0.fit(&base).unwrap().device_bytes(B::DEVICE)
}

fn through(id: &str, request: GenerateRequest) -> GenerateRequest {
    GenerateRequest { adapter: id.into(), ..request }
}

async fn every_adapter_matches_peft_with_every_kernel_set<B: Tested>() {
    for (base, name) in [("granite", "granite-all"), ("granite", "granite-some"), ("llama", "llama-mixed")] {
        for bed in B::all() {
            let (kernels, tolerance) = (bed.name.clone(), bed.tolerance);
            let mut hosted = with_spare(base, bed, 8 << 20).await;
            let id = offer(&mut hosted, &[&adapter(name)]).await.remove(0);
            let error = worst_error_of(&hosted, &adapter(name), &id).await;
            println!("{name} {kernels}: {error}");
            assert!(error < tolerance, "{name} with {kernels} is off by {error}");
            assert!(kernels != "portable" || worst_error_of(&hosted, &adapter(name), "").await > 1.0);
        }
    }
}

async fn adapters_share_a_batch_or_take_turns_and_change_no_other_token<B: Tested>() {
    let largest = granite_bytes::<B>("granite-all").await.max(granite_bytes::<B>("granite-some").await);
    let mut replies = Vec::new();
    for (spare, is_together) in [(2 * largest, false), (2 * largest, true), (largest, true)] {
        // A GPU's plain kernels, like all of the CPU's, give a row the same bits in any batch.
        let mut hosted = with_spare("granite", B::all().pop().unwrap(), spare).await;
        let ids = offer(&mut hosted, &[&adapter("granite-all"), &adapter("granite-some")]).await;
        let one = |index: usize| {
            let prompt: Vec<u32> = (0..10 + 9 * (index as u32 / 3)).collect();
            let request = GenerateRequest { speculates: is_together, ..request(&prompt, 14) };
            hosted.generate(through(["", &ids[0], &ids[1]][index % 3], request))
        };
        let mut all = Vec::new();
        for indices in Vec::from_iter(0..9).chunks(if is_together { 9 } else { 1 }) {
            all.extend(try_join_all(indices.iter().copied().map(one)).await.unwrap().iter().map(|it| bits(it)));
        }
        let held = if spare == largest { 1 } else { 2 };
        hosted.until(|it| it.is_some_and(|it| it.adapters.len() == held && it.usage.unwrap().requests == 0)).await;
        replies.push(all);
    }
    assert!(replies[0][0] != replies[0][1] && replies[0][1] != replies[0][2]);
    assert_eq!([&replies[1], &replies[2]], [&replies[0]; 2]);
}

async fn a_prefix_is_cached_for_its_adapter_alone<B: Tested>() {
    let mut hosted = with_spare("granite", B::usual(), 8 << 20).await;
    let ids = offer(&mut hosted, &[&adapter("granite-all"), &adapter("granite-some")]).await;
    for (id, cached) in [("", 0), (&*ids[0], 0), (&ids[1], 0), (&ids[0], 39), ("", 39)] {
        assert_eq!(hosted.generate(through(id, request(&[7; 40], 1))).await.unwrap()[0].cached_tokens, cached);
    }
}

async fn an_adapter_wakes_from_the_cache_without_its_source<B: Tested>() {
    let (mut hosted, folder) = (with_spare("granite", B::usual(), 8 << 20).await, endless("adapters/granite-all"));
    let id = offer(&mut hosted, &[folder.path()]).await.remove(0);
    let want = hosted.generate(through(&id, request(&[7; 9], 8))).await.unwrap();
    drop(folder);
    assert!(hosted.bring(&[(PLACEMENT, Tier::Parked)]).await[0].adapters.is_empty());
    hosted.bring(&[(PLACEMENT, Tier::Serving)]).await;
    let again = GenerateRequest { tenant: "another".into(), ..through(&id, request(&[7; 9], 8)) };
    assert_eq!(bits(&hosted.generate(again).await.unwrap()), bits(&want));
}

#[tokio::test]
async fn an_adapter_that_is_unknown_unreadable_or_without_room_fails_only_its_own_requests() {
    let needed = granite_bytes::<Cpu>("granite-all").await;
    let (mut hosted, gone) = (with_spare("granite", Cpu::usual(), needed - 1).await, endless("adapters/granite-some"));
    let ids = offer(&mut hosted, &[&adapter("granite-all"), gone.path(), &adapter("llama-mixed")]).await;
    drop(gone);
    for (id, code, mention) in [
        ("unknown", Code::Unavailable, "has not told"),
        (&*ids[0], Code::DeadlineExceeded, "no room for its adapter"),
        (&ids[1], Code::FailedPrecondition, "adapter_"),
        (&ids[2], Code::FailedPrecondition, "does not fit its base"),
    ] {
        let status =
            hosted.generate(GenerateRequest { max_wait_ms: 100, ..through(id, request(&[7], 1)) }).await.unwrap_err();
        assert!(status.code() == code && status.message().contains(mention), "{status}");
    }
    hosted.until(|it| it.is_some_and(|it| it.adapter_failures.len() == 2)).await;

    let _waiting = hosted.start(through(&ids[0], request(&[7], 1))).await;
    let planned = hosted.order.allowance.unwrap().device_bytes;
    hosted.until_usage(|usage| usage.needed_bytes == planned + needed).await;
    assert_eq!(hosted.generate(request(&[7], 3)).await.unwrap().len(), 3);
}

#[tokio::test]
async fn idle_adapters_stay_while_there_is_room_also_beyond_a_slab() {
    let count = (17 << 20) / granite_bytes::<Cpu>("granite-all").await as usize;
    let mut hosted = with_spare("granite", Cpu::usual(), 64 << 20).await;
    let copies = Vec::from_iter((0..count).map(|_| endless("adapters/granite-all")));
    for id in offer(&mut hosted, &Vec::from_iter(copies.iter().map(|it| it.path()))).await {
        hosted.generate(through(&id, request(&[7], 1))).await.unwrap();
    }
    hosted.until(|it| it.is_some_and(|it| it.adapters.len() == count)).await;
}
