use futures::future::BoxFuture;
use futures::{FutureExt, poll};

use rouse_api::rpc::Rates;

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

async fn wait(queues: &Arc<Queues>, count: usize) -> Vec<Waiter> {
    let mut waiters = Vec::new();
    for _ in 0..count {
        let mut ticket = queues.ticket(&queues.find("m").unwrap());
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
    let error = queues.ticket(&queues.find("m").unwrap()).route("", 0).await.unwrap_err();
    assert_eq!((error.status, error.code), (StatusCode::TOO_MANY_REQUESTS, "queue_full"));
    assert!(error.message.contains("still starting"), "{}", error.message);

    // A wake of 3.5 s, then 10 ms for each prompt, and one batch of 2 s.
    let rates =
        Rates { prefill_tokens_per_second: 1e4, step_seconds: 0.02, prompt_tokens: 100.0, output_tokens: 100.0 };
    let mut measured = catalogue(0, 0);
    (measured.models[0].wake_seconds, measured.models[0].rates) = (3.5, Some(rates));
    queues.apply(measured);
    let error = queues.ticket(&queues.find("m").unwrap()).route("", 0).await.unwrap_err();
    assert_eq!(error.retry_after, Some(16));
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
    let queues = asleep();
    let impatient = ModelEntry { max_wait_ms: 1, ..queues.find("m").unwrap() };
    let error = queues.ticket(&impatient).route("", 0).await.unwrap_err();
    assert!(error.code == "queue_timeout" && error.message.contains("still starting"), "{error:?}");
    assert_eq!(queues.demand().models[0].requests, 0);
}

#[tokio::test]
async fn tokens_of_one_revision_are_never_sent_to_another() {
    let queues = asleep();
    queues.apply(catalogue(1, 0));
    assert_eq!(queues.ticket(&queues.find("m").unwrap()).route("older", 0).await.unwrap(), None);
}

#[tokio::test]
async fn a_prefix_keeps_to_one_replica_until_that_has_more_than_its_share() {
    let (queues, mut two) = (asleep(), catalogue(8, 0));
    two.models[0].routes.push(Route { placement: 1, capacity: 8, ..Route::default() });
    queues.apply(two);
    let send = async |affinity| {
        let mut ticket = queues.ticket(&queues.find("m").unwrap());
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
    let (mut ticket, mut tried) = (queues.ticket(&queues.find("m").unwrap()), Vec::new());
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
    let (news, mut served) = (queues.new_waiters(), queues.ticket(&queues.find("m").unwrap()));
    served.description().await.and(served.route("", 0).await).unwrap();
    assert!(!news.has_changed().unwrap());
    let _waiter = wait(&queues, 1).await;
    assert!(news.has_changed().unwrap());
}
