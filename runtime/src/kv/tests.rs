use super::*;

/// Computes a prompt to its end, and returns how much of it was cached.
fn run(cache: &mut KvCache, tenant: &str, tokens: &[u32]) -> usize {
    let (mut lease, cached) = cache.acquire(tenant, tokens).unwrap();
    cache.publish(&mut lease, tokens);
    cache.release(lease);
    assert_eq!(cache.held_blocks(), 0);
    cached
}

#[test]
fn a_prefix_is_found_to_the_token_and_only_by_its_own_tenant() {
    let prompt: Vec<u32> = (0..48).collect();
    let changed = |at: usize| prompt.iter().map(|token| token + u32::from(*token as usize == at)).collect::<Vec<_>>();
    for (tenant, tokens, want) in
        [("a", prompt.clone(), 47), ("b", prompt.clone(), 0), ("a", changed(20), 20), ("a", changed(0), 0)]
    {
        let mut cache = KvCache::new(8, InHost::default());
        assert_eq!(run(&mut cache, "a", &prompt), 0);
        assert_eq!(run(&mut cache, tenant, &tokens), want);
    }
}

#[test]
fn the_stalest_prefix_is_evicted_from_its_end() {
    let mut cache = KvCache::new(7, InHost::default());
    let (old, recent) = ([1; 49], [2; 33]);
    run(&mut cache, "", &old);
    run(&mut cache, "", &recent);
    run(&mut cache, "", &[3; 33]);
    assert_eq!([run(&mut cache, "", &recent), run(&mut cache, "", &old)], [32, 32]);
}

#[test]
fn an_awaited_conversation_is_evicted_last_and_then_to_host_memory_until_its_time_is_over() {
    let (now, second) = (Instant::now(), std::time::Duration::from_secs(1));
    for (waited, others, cached, spilled) in [(0, 33, 32, 0), (0, 49, 16, 1), (1, 33, 0, 0)] {
        let mut cache = KvCache::new(5, InHost::default());
        let (mut lease, _) = cache.acquire("", &[1; 33]).unwrap();
        cache.publish(&mut lease, &[1; 33]);
        cache.await_sequel(&lease, now + second);
        cache.release(lease);
        cache.lapse(now + second * waited);
        (2..5).for_each(|token| _ = run(&mut cache, "", &vec![token; others]));
        let spills = cache.take_fills().iter().filter(|(_, fill)| matches!(fill, Fill::ToHost(..))).count();
        assert_eq!((spills, run(&mut cache, "", &[1; 33])), (spilled, cached), "{waited} {others}");
    }
}

#[test]
fn held_blocks_are_shared_but_never_given_away() {
    let mut cache = KvCache::new(4, InHost::default());
    let (mut first, _) = cache.acquire("", &[1; 33]).unwrap();
    cache.publish(&mut first, &[1; 33]);
    assert!(cache.acquire("", &[2; 17]).is_none());
    let (mut second, _) = cache.acquire("", &[1; 33]).unwrap();
    assert_eq!(first.blocks()[..2], second.blocks()[..2]);
    assert!(!cache.grow(&mut second, 49));
    cache.release(first);
    assert!(cache.grow(&mut second, 49));
    cache.release(second);
    assert_eq!(cache.held_blocks(), 0);
}

#[test]
fn shrinking_moves_what_is_held_and_the_freshest_prefixes_down() {
    let mut cache = KvCache::new(12, InHost::default());
    run(&mut cache, "", &[1; 65]);
    run(&mut cache, "", &[2; 33]);
    let (mut lease, _) = cache.acquire("", &[3; 33]).unwrap();
    let before = lease.blocks().to_vec();
    let moves = cache.resize(5, [&mut lease].into_iter());
    assert_eq!(lease.blocks(), before.iter().map(|block| moves[block]).collect::<Vec<_>>());
    assert!(moves.values().all(|to| *to < 5) && !cache.grow(&mut lease, 81));
    cache.release(lease);
    assert_eq!([run(&mut cache, "", &[2; 33]), run(&mut cache, "", &[1; 33])], [32, 0]);
}

/// Each block holds the tokens up to each of its slots, as KV depends on them all.
#[test]
fn whatever_is_found_holds_the_prompts_own_kv() {
    use rand::{Rng, SeedableRng};
    let mut rng = rand::rngs::StdRng::seed_from_u64(1);
    let (mut cache, mut memory) = (KvCache::new(9, InHost::default()), vec![vec![Vec::new(); BLOCK_TOKENS]; 9]);
    let mut within_blocks = 0;
    for _ in 0..2000 {
        let prompts: [Vec<u32>; 3] =
            std::array::from_fn(|_| (0..rng.random_range(1..48)).map(|_| u32::from(rng.random_bool(0.05))).collect());
        let leases = prompts.each_ref().map(|prompt| cache.acquire("", prompt).unwrap());
        for (to, fill) in cache.take_fills() {
            let Fill::FromBlock(from) = fill else { unreachable!() };
            memory[to as usize] = memory[from as usize].clone();
        }
        for (prompt, (mut lease, cached)) in prompts.iter().zip(leases) {
            for position in 0..prompt.len() {
                let slot = &mut memory[lease.blocks()[position / BLOCK_TOKENS] as usize][position % BLOCK_TOKENS];
                assert!(position >= cached || *slot == prompt[..=position]);
                *slot = prompt[..=position].to_vec();
            }
            within_blocks += cached % BLOCK_TOKENS;
            cache.publish(&mut lease, prompt);
            cache.publish_rest(&mut lease, prompt);
            cache.release(lease);
        }
    }
    assert!(within_blocks > 10_000);
}

/// As above, with prompts that are computed in steps, side by side, and in little room.
#[test]
fn a_window_holds_few_blocks_and_all_that_it_sees_is_the_prompts_own() {
    use rand::{Rng, SeedableRng};
    const WINDOW: usize = 21;
    let (mut rng, mut memory) = (rand::rngs::StdRng::seed_from_u64(2), vec![vec![(0, Vec::new()); BLOCK_TOKENS]; 36]);
    let mut cache = KvCache::new(36, InHost::default());
    cache.window = Some(Window { tokens: WINDOW, ahead: 20 });
    assert_eq!(cache.blocks_for(220), 14 + 4);
    let mut found = 0;
    for _ in 0..300 {
        let mut both = [(); 2].map(|()| {
            let prompt: Vec<u32> = (0..rng.random_range(1..=220)).map(|_| u32::from(rng.random_bool(0.005))).collect();
            let (lease, cached) = cache.acquire("", &prompt).unwrap();
            found += cached;
            (prompt, lease, cached)
        });
        for turn in 0..2 * 220 {
            let (prompt, lease, computed) = &mut both[turn % 2];
            let end = prompt.len().min(*computed + rng.random_range(1..=20));
            assert!(cache.grow(lease, prompt.len()));
            let tables = [lease.blocks().to_vec(), lease.second_table().unwrap().collect()];
            for (table, reach) in [(0, usize::MAX), (1, WINDOW)].into_iter().filter(|_| end > *computed) {
                for position in (*computed + 1).saturating_sub(reach)..end {
                    let slot = &mut memory[tables[table][position / BLOCK_TOKENS] as usize][position % BLOCK_TOKENS];
                    assert!(position >= *computed || (slot.0, &slot.1[..]) == (table, &prompt[..=position]));
                    *slot = (table, prompt[..=position].to_vec());
                }
            }
            cache.publish(lease, &prompt[..end]);
            *computed = end;
        }
        both.into_iter().for_each(|(_, lease, _)| cache.release(lease));
        assert_eq!(cache.held_blocks(), 0);
    }
    assert!(found > 5000, "{found}");
}
