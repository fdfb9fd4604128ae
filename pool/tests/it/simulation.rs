//! Random fleets under random faults. `SEEDS=10000` runs more of them, and `SEEDS=7..8` one.

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use rouse_pool::sim::{Faults, Outcome, Profile, Request, World};

use super::*;

const STORM: Duration = Duration::from_secs(120);
/// By then the last late message has come, and the longest back-off has passed.
const CALM: Duration = Duration::from_secs(200);
const LAST_REQUEST: Duration = Duration::from_secs(260);
const LENGTH: Duration = Duration::from_secs(1500);

fn simulate(seed: u64, tamper: fn(&mut Event)) -> Result<Outcome, String> {
    let mut rng = StdRng::seed_from_u64(seed);
    let mut up_to = |seconds: f64| Duration::from_secs_f64(seconds * rng.random::<f64>().powi(2));
    let [max_delay, max_calm, min_residency, park_after, release_after] = [1.0, 40.0, 5.0, 30.0, 100.0].map(&mut up_to);
    let faults = Faults {
        until: STORM,
        max_delay,
        repeat_chance: rng.random_range(0.0..0.5),
        load_failure_chance: rng.random_range(0.0..0.3),
        growth_chance: rng.random_range(0.0..0.1),
        max_calm: max_calm + Duration::from_secs(2),
        stall_chance: rng.random_range(0.0..0.2),
        restart_chance: 0.3,
        update_chance: 0.3,
        tamper,
    };
    let fleet = Fleet {
        spare_workers: rng.random_range(0..2),
        workers_per_node: rng.random_range(1..3),
        // A turn must outlast the news of it, or nobody would be served.
        min_residency: min_residency + max_delay,
        ..fleet(rng.random_range(1..6), rng.random_range(3..7), rng.random_range(0..9))
    };
    // One model may be pinned, if that leaves a worker for the others.
    let pinned = u32::from(fleet.max_workers > 1 && rng.random());
    let profile = |index: usize| {
        let mut spec =
            ModelSpec { priority: rng.random_range(0..2), exclusive: rng.random_bool(0.1), ..spec(ModelId(index)) };
        (spec.scaling.park_after, spec.scaling.release_after) = (park_after, release_after);
        spec.scaling.min_replicas = if index == 0 { pinned } else { 0 };
        spec.scaling.target_concurrency = rng.random_range(1..5).try_into().unwrap();
        spec.max_batch = rng.random_range(4..20).try_into().unwrap();
        Profile {
            spec,
            allowance: allowance(rng.random_range(1..4)),
            prefill_tokens_per_second: 1e4,
            step_seconds: 0.01,
        }
    };
    let profiles: Vec<Profile> = (0..2 + seed as usize % 7).map(profile).collect();
    let (mut requests, mut at) = (Vec::new(), Duration::ZERO);
    while at < LAST_REQUEST {
        let (model, output_tokens) = (rng.random_range(0..profiles.len()), rng.random_range(1..400));
        requests.extend((0..rng.random_range(1..3u32).pow(rng.random_range(1..6))).map(|_| Request {
            at,
            model,
            input_tokens: 200,
            output_tokens,
        }));
        at += Duration::from_secs_f64(rng.random_range(0.0..5.0));
    }

    let count = requests.len() as u64;
    let outcome = World::new(fleet, &profiles, LENGTH, faults, seed).run(requests.into_iter()).map_err(|it| it.0)?;
    let idle_workers = (pinned as usize + fleet.spare_workers).min(fleet.max_workers);
    let complaint = if outcome.answered + outcome.failed + outcome.timed_out != count {
        "a request did not end exactly once"
    } else if outcome.timed_out > 0 {
        "a waiter was forgotten"
    } else if outcome.last_failure > CALM {
        "a request failed long after the last fault"
    } else if outcome.workers_left != idle_workers {
        "the idle fleet has the wrong size"
    } else {
        return Ok(outcome);
    };
    Err(format!("{complaint}: {} timed out, {} workers left, {fleet:?}", outcome.timed_out, outcome.workers_left))
}

#[test]
fn no_request_is_lost_and_no_device_overcommitted_under_faults() {
    let seeds = std::env::var("SEEDS").unwrap_or("400".into());
    let (first, end) = seeds.split_once("..").unwrap_or(("0", &seeds));
    let (mut answered, mut failed, mut wakes) = (0, 0, [0; 3]);
    for seed in first.parse().unwrap()..end.parse().unwrap() {
        let outcome = simulate(seed, |_| {}).unwrap_or_else(|complaint| panic!("seed {seed}: {complaint}"));
        (answered, failed) = (answered + outcome.answered, failed + outcome.failed);
        wakes = std::array::from_fn(|tier| wakes[tier] + outcome.wakes[tier]);
    }
    println!("{answered} answered, {failed} failed with a cause; wakes from remote, cached and parked: {wakes:?}");
    assert!(answered > 2 * failed);
}

#[test]
fn a_seed_gives_the_same_run_each_time() {
    let [first, second] = [(); 2].map(|()| simulate(3, |_| {}).unwrap());
    assert_eq!((first.device_time, first.wakes, first.failed), (second.device_time, second.wakes, second.failed));
}

#[test]
fn planted_faults_are_caught() {
    fn reports(event: &mut Event) -> impl Iterator<Item = &mut WorkerState> {
        if let Event::Report(_, state) = event { Some(state) } else { None }.into_iter()
    }
    type Tamper = fn(&mut Event);
    let faults: [(Tamper, &str); 3] = [
        // A pool that takes a draining model's memory for free.
        (
            |event| reports(event).for_each(|state| state.residents.retain(|it| it.phase() != Phase::Draining)),
            "overcommitted",
        ),
        // One that believes a report which has not seen its latest orders.
        (|event| reports(event).for_each(|state| state.sequence = u64::MAX), "overcommitted"),
        // One that misses a death.
        (
            |event| {
                if matches!(event, Event::Exited(..)) {
                    *event = Event::Tick
                }
            },
            "forgotten",
        ),
    ];
    for (index, (tamper, mention)) in faults.into_iter().enumerate() {
        assert!((0..200).any(|seed| simulate(seed, tamper).is_err_and(|it| it.contains(mention))), "fault {index}");
    }
}
