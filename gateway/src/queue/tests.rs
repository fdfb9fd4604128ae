use std::sync::Arc;

use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt, poll};

use hyper::StatusCode;
use rouse_api::rpc::{Rates, Route};
use tokio::time::Duration;

use super::lane::MAX_WAITING;
use super::*;

type Waiter = BoxFuture<'static, Result<Ticket, ApiError>>;

fn catalogue(capacity: u32, failures: u64) -> Catalogue {
    let entry = ModelEntry {
        name: "m".into(),
        max_wait_ms: 60_000,
        description: Some(Description::default()),
        routes: (capacity > 0).then(|| Route { capacity, ..Route::default() }).into_iter().collect(),
        failures,
        failure: Some("no bucket".into()),
        ..ModelEntry::default()
    };
    Catalogue { models: vec![entry], workers: Vec::new() }
}

fn asleep() -> Arc<Queues> {
    let queues = Arc::new(Queues::default());
    queues.apply(catalogue(0, 0));
    queues
}

fn key(name: &str, priority: i32) -> Arc<Key> {
    Arc::new(Key { name: name.into(), priority: Some(priority), ..Key::default() })
}

fn ticket_of(queues: &Arc<Queues>, key: &Arc<Key>, model: &str) -> Ticket {
    queues.ticket(&queues.find(model, key).unwrap(), key)
}

fn ticket(queues: &Arc<Queues>) -> Ticket {
    ticket_of(queues, &Arc::default(), "m")
}

async fn wait(queues: &Arc<Queues>, count: usize) -> Vec<Waiter> {
    wait_as(queues, &Arc::default(), "m", count).await
}

async fn wait_as(queues: &Arc<Queues>, key: &Arc<Key>, model: &str, count: usize) -> Vec<Waiter> {
    let mut waiters = Vec::new();
    for _ in 0..count {
        let mut ticket = ticket_of(queues, key, model);
        let mut waiter = async move { ticket.route("", 0).await.map(|_| ticket) }.boxed();
        assert!(poll!(&mut waiter).is_pending());
        waiters.push(waiter);
    }
    waiters
}

#[tokio::test]
async fn a_backlog_is_released_in_order_and_only_as_far_as_there_is_room() {
    let queues = asleep();
    let mut waiters = wait(&queues, 4).await;
    queues.apply(catalogue(1, 0));
    let first = waiters.remove(0).await.unwrap();
    assert!(poll!(&mut waiters[0]).is_pending());
    // The second hangs up while it waits, so the third is next.
    drop(waiters.remove(0));
    drop(first);
    let _third = waiters.remove(0).await.unwrap();
    assert!(poll!(&mut waiters[0]).is_pending());
    assert_eq!(queues.demand().models[0].requests, 2);
}

#[tokio::test]
async fn the_queue_takes_its_limit_and_refuses_one_more() {
    let queues = asleep();
    let _waiters = tokio::task::unconstrained(wait(&queues, MAX_WAITING)).await;
    let error = ticket(&queues).route("", 0).await.unwrap_err();
    assert_eq!((error.status, error.code), (StatusCode::TOO_MANY_REQUESTS, "queue_full"));
    assert!(error.message.contains("still starting"), "{}", error.message);

    // A wake of 3.5 s, then 10.24 s for the prompts, and one batch of 2 s.
    let rates =
        Rates { prefill_tokens_per_second: 16e4, step_seconds: 0.02, prompt_tokens: 100.0, output_tokens: 100.0 };
    let mut measured = catalogue(0, 0);
    (measured.models[0].wake_seconds, measured.models[0].rates) = (3.5, Some(rates));
    queues.apply(measured);
    let error = ticket(&queues).route("", 0).await.unwrap_err();
    assert_eq!(error.retry_after, Some(16));
    wait_as(&queues, &key("other", 0), "m", 1).await;
}

#[tokio::test]
async fn a_failure_reaches_those_who_waited_through_it_and_nobody_later() {
    let queues = asleep();
    let mut early = wait(&queues, 1).await;
    queues.apply(catalogue(0, 1));
    assert!(early.remove(0).await.err().unwrap().message.contains("no bucket"));
    let mut late = wait(&queues, 1).await;
    queues.apply(catalogue(0, 1));
    assert_eq!(queues.demand().models[0].failures_seen, 1);
    queues.apply(catalogue(1, 1));
    assert!(late.remove(0).await.is_ok());
}

#[tokio::test]
async fn a_request_past_its_deadline_is_told_what_the_model_was_doing() {
    for (lacks_room, stall, mention) in [
        (false, None, "still starting"),
        (true, None, "no room beside"),
        (false, Some("no node"), "no worker (no node)"),
    ] {
        let (queues, stall) = (asleep(), stall.map(str::to_owned));
        let impatient = ModelEntry { max_wait_ms: 1, lacks_room, stall, ..catalogue(0, 0).models.remove(0) };
        queues.apply(Catalogue { models: vec![impatient], workers: Vec::new() });
        let error = ticket(&queues).route("", 0).await.unwrap_err();
        assert!(error.code == "queue_timeout" && error.message.contains(mention), "{error:?}");
        assert_eq!(queues.demand().models[0].requests, 0);
    }
}

#[tokio::test]
async fn tokens_of_one_revision_are_never_sent_to_another() {
    let queues = asleep();
    queues.apply(catalogue(1, 0));
    assert_eq!(ticket(&queues).route("older", 0).await.unwrap(), None);
}

#[tokio::test]
async fn a_prefix_keeps_to_one_replica_until_that_has_more_than_its_share() {
    let (queues, mut two) = (asleep(), catalogue(8, 0));
    two.models[0].routes.push(Route { placement: 1, capacity: 8, ..Route::default() });
    queues.apply(two);
    let send = async |affinity| {
        let mut ticket = self::ticket(&queues);
        (ticket.route("", affinity).await.unwrap().unwrap().placement, ticket)
    };
    let mut homes = Vec::new();
    for affinity in 0..20 {
        let home = send(affinity).await.0;
        assert_eq!(send(affinity).await.0, home);
        homes.push(home);
    }
    assert!(homes.contains(&0) && homes.contains(&1));
    let held = [send(0).await, send(0).await, send(0).await, send(0).await];
    assert_eq!(held.each_ref().map(|(placement, _)| *placement == homes[0]), [true, true, true, false]);
}

#[tokio::test]
async fn a_replica_that_did_not_answer_is_tried_again_only_if_there_is_no_other() {
    let (queues, mut two) = (asleep(), catalogue(8, 0));
    two.models[0].routes.push(Route { placement: 1, capacity: 8, ..Route::default() });
    queues.apply(two);
    let (mut ticket, mut tried) = (ticket(&queues), Vec::new());
    for _ in 0..3 {
        tried.push(ticket.route("", 0).await.unwrap().unwrap().placement);
        ticket.shun(*tried.last().unwrap());
    }
    assert!(tried[0] != tried[1] && tried[0] == tried[2], "{tried:?}");
}

#[tokio::test]
async fn only_a_request_that_has_to_wait_is_urgent_news() {
    let queues = asleep();
    queues.apply(catalogue(1, 0));
    let (news, mut served) = (queues.new_waiters(), ticket(&queues));
    served.description().await.and(served.route("", 0).await).unwrap();
    assert!(!news.has_changed().unwrap());
    let _waiter = wait(&queues, 1).await;
    assert!(news.has_changed().unwrap());
}

#[tokio::test]
async fn keys_take_turns_within_a_priority() {
    let (queues, mut waiters) = (asleep(), Vec::new());
    for (name, priority, count) in [("l", -1, 1), ("a", 0, 4), ("b", 0, 2), ("h", 1, 2)] {
        waiters.extend(wait_as(&queues, &key(name, priority), "m", count).await);
    }
    queues.apply(catalogue(1, 0));
    let served = futures::stream::FuturesUnordered::from_iter(waiters).map(|ticket| ticket.unwrap().key.name.clone());
    assert_eq!(served.collect::<String>().await, "hhababaal");
}

#[tokio::test]
async fn a_flood_leaves_a_place_only_while_another_key_is_expected() {
    tokio::time::pause();
    let (queues, flooder) = (asleep(), key("a", 0));
    drop(wait_as(&queues, &key("b", 0), "m", 1).await);
    let _flood = wait_as(&queues, &flooder, "m", 20).await;
    queues.apply(catalogue(8, 0));
    assert_eq!(queues.status().0[0].running, 7);
    assert!(ticket_of(&queues, &key("b", 0), "m").route("", 0).now_or_never().is_some());
    tokio::time::advance(Duration::from_secs(61)).await;
    let _next = wait_as(&queues, &flooder, "m", 1).await;
    assert_eq!(queues.status().0[0].running, 8);
}

#[tokio::test]
async fn a_request_that_would_wait_too_long_is_refused_but_not_for_another_key_s_flood() {
    let (queues, mut measured, flooder) = (asleep(), catalogue(1, 0), key("a", 0));
    // A request takes a second, and may wait for 60.
    measured.models[0].rates = Some(Rates::UNMEASURED);
    queues.apply(measured);
    let mut running = ticket_of(&queues, &flooder, "m");
    running.route("", 0).await.unwrap();
    let _flood = wait_as(&queues, &flooder, "m", 30).await;
    let mut more = [0, 1].map(|_| ticket_of(&queues, &flooder, "m"));
    let outcomes = more.each_mut().map(|it| it.route("", 0).now_or_never().map(|it| it.unwrap_err().code));
    assert_eq!(outcomes[1], Some("queue_full"));
    wait_as(&queues, &key("b", 0), "m", 1).await;
}

#[tokio::test]
async fn only_a_tenant_s_oldest_sleeping_model_does_not_yield() {
    let (queues, mut three, mut waiters) = (asleep(), catalogue(0, 0), Vec::new());
    three.models = ["m", "n", "o"].map(|name| ModelEntry { name: name.into(), ..three.models[0].clone() }).into();
    queues.apply(three);
    for (name, model) in [("a", "n"), ("a", "m"), ("a", "o"), ("b", "o")] {
        waiters.push(wait_as(&queues, &key(name, 0), model, 1).await);
    }
    let yielding = || queues.demand().models.iter().map(|it| it.yields).collect::<Vec<_>>();
    assert_eq!(yielding(), [true, false, false]);
    waiters.remove(0);
    assert_eq!(yielding(), [false; 3]);
}

#[tokio::test(start_paused = true)]
async fn a_caller_is_awaited_until_its_own_next_turn_has_ended_and_that_goes_to_its_replica() {
    let (queues, mut two, own) = (asleep(), catalogue(8, 0), key("a", 0));
    two.models[0].routes.push(Route { placement: 1, capacity: 8, ..Route::default() });
    queues.apply(two);
    ticket(&queues).route("", 0).await.unwrap();
    let awaited_ms = || queues.demand().models[0].awaited_ms;
    for placement in [0, 1] {
        let stem = crate::agent::Stem::random();
        queues.expect(&own, stem, "m".into(), placement, Duration::from_secs(30));
        tokio::time::advance(Duration::from_secs(2)).await;
        assert!(queues.take_return(&key("b", 0), stem).is_none());
        let (back, mut next) = (queues.take_return(&own, stem).unwrap(), ticket(&queues));
        assert_eq!((back.away, awaited_ms(), back.home("other")), (Duration::from_secs(2), 28_000, None));
        next.home = back.home("m");
        assert_eq!(next.route("", 0).await.unwrap().unwrap().placement, placement);
        drop(back);
        assert!(awaited_ms() == 0 && queues.take_return(&own, stem).is_none());
    }
}
