//! The machine on made-up time.

use std::time::{Duration, Instant};

use rouse_api::DEMAND_LIFETIME;
use rouse_api::rpc::{ModelDemand, Phase, Resident};
use rouse_pool::machine::Action::*;
use rouse_pool::machine::{Action, Event, GatewayId, MAX_LOAD_ATTEMPTS, Machine, ModelId, WorkerId};

const A: ModelId = ModelId(0);
const B: ModelId = ModelId(1);
const RELEASE_AFTER: u64 = 10;

struct Pool {
    machine: Machine,
    start: Instant,
}

fn demand_of(model: ModelId, demand: ModelDemand) -> Event {
    Event::Demand(GatewayId(model.0 as u64), [(model, demand)].into())
}

fn demand(model: ModelId, requests: u32, queued_total: u64) -> Event {
    demand_of(model, ModelDemand { requests, queued_total, ..Default::default() })
}

fn report(worker: u64, residents: &[(u64, Phase)]) -> Event {
    let resident = |&(placement, phase): &(u64, Phase)| Resident {
        placement,
        phase: phase.into(),
        failure: "bad weights".into(),
        usage: None,
    };
    Event::Report(WorkerId(worker), residents.iter().map(resident).collect())
}

fn exited(worker: u64) -> Event {
    Event::Exited(WorkerId(worker), "signal 9".into())
}

impl Pool {
    fn asleep() -> Self {
        let start = Instant::now();
        let (machine, actions) = Machine::new(start, [Duration::from_secs(RELEASE_AFTER); 2]);
        assert_eq!(actions, [Describe(A), Describe(B)]);
        let mut pool = Self { machine, start };
        pool.check(0, Event::Described(A, Ok(())), &[]);
        pool.check(0, Event::Described(B, Ok(())), &[]);
        pool
    }

    /// With one request waiting for A.
    fn loading() -> Self {
        let mut pool = Self::asleep();
        pool.check(0, demand(A, 1, 1), &[StartWorker(WorkerId(1))]);
        pool.check(0, report(1, &[]), &[Load { model: A, placement: 1 }]);
        pool
    }

    fn serving() -> Self {
        let mut pool = Self::loading();
        pool.check(0, report(1, &[(1, Phase::Serving)]), &[]);
        pool
    }

    #[track_caller]
    fn check(&mut self, second: u64, event: Event, want: &[Action]) {
        assert_eq!(self.machine.handle(self.start + Duration::from_secs(second), event), want);
    }
}

#[test]
fn a_burst_causes_one_load_and_a_question_about_a_model_causes_none() {
    let mut pool = Pool::loading();
    pool.check(1, demand(A, 100, 100), &[]);
    pool.check(1, demand_of(B, ModelDemand { describing: 1, ..Default::default() }), &[]);
}

#[test]
fn the_idle_clock_starts_when_the_last_request_ends() {
    let mut pool = Pool::serving();
    pool.check(15, demand(A, 1, 1), &[]);
    pool.check(30, demand(A, 0, 1), &[]);
    pool.check(35, demand(A, 0, 1), &[]);
    assert_eq!(pool.machine.next_deadline(), Some(pool.start + Duration::from_secs(40)));
    pool.check(39, Event::Tick, &[]);
    pool.check(40, Event::Tick, &[Unload { placement: 1 }]);
    pool.check(40, report(1, &[(1, Phase::Draining)]), &[]);
    pool.check(40, report(1, &[]), &[StopWorker]);
}

#[test]
fn a_request_that_came_and_went_between_two_reports_counts() {
    let mut pool = Pool::serving();
    pool.check(0, demand(A, 0, 1), &[]);
    pool.check(9, demand(A, 0, 2), &[]);
    pool.check(18, Event::Tick, &[]);
    pool.check(19, Event::Tick, &[Unload { placement: 1 }]);
}

#[test]
fn loading_is_not_idling() {
    let mut pool = Pool::loading();
    pool.check(1, demand(A, 0, 1), &[]);
    pool.check(500, report(1, &[(1, Phase::Serving)]), &[]);
    pool.check(500 + RELEASE_AFTER, Event::Tick, &[Unload { placement: 1 }]);
}

#[test]
fn a_request_during_a_release_wakes_the_model_once_the_memory_is_free() {
    let releasing = || {
        let mut pool = Pool::serving();
        pool.check(0, demand(A, 0, 1), &[]);
        pool.check(10, Event::Tick, &[Unload { placement: 1 }]);
        pool
    };
    let mut pool = releasing();
    pool.check(10, demand(A, 1, 2), &[]);
    pool.check(10, report(1, &[]), &[Load { model: A, placement: 2 }]);

    let mut pool = releasing();
    pool.check(10, report(1, &[]), &[StopWorker]);
    pool.check(10, demand(A, 1, 2), &[]);
    pool.check(10, report(1, &[]), &[]);
    pool.check(11, exited(1), &[StartWorker(WorkerId(2))]);
    pool.check(11, exited(1), &[]);
}

#[test]
fn the_worker_stays_while_any_model_needs_it() {
    let mut pool = Pool::serving();
    pool.check(0, demand(A, 0, 1), &[]);
    pool.check(5, demand(B, 1, 1), &[Load { model: B, placement: 2 }]);
    pool.check(10, Event::Tick, &[Unload { placement: 1 }]);
    pool.check(10, report(1, &[(2, Phase::Serving)]), &[]);
}

#[test]
fn demand_from_a_silent_gateway_expires() {
    let mut pool = Pool::serving();
    assert_eq!(pool.machine.next_deadline(), Some(pool.start + DEMAND_LIFETIME));
    pool.check(DEMAND_LIFETIME.as_secs(), Event::Tick, &[]);
    pool.check(DEMAND_LIFETIME.as_secs() + RELEASE_AFTER, Event::Tick, &[Unload { placement: 1 }]);
}

#[test]
fn a_failed_load_is_tried_again_only_for_someone_who_came_after_it() {
    let mut pool = Pool::loading();
    pool.check(1, report(1, &[(1, Phase::Failed)]), &[Unload { placement: 1 }, StopWorker]);
    assert_eq!(pool.machine.models()[0].failure.as_deref(), Some("bad weights"));
    pool.check(1, exited(1), &[]);
    pool.check(1, demand(A, 2, 2), &[]);
    pool.check(2, demand_of(A, ModelDemand { describing: 1, failures_seen: 1, ..Default::default() }), &[Describe(A)]);
}

#[test]
fn a_dead_worker_is_replaced_but_not_for_ever() {
    let mut pool = Pool::serving();
    for worker in 1..=u64::from(MAX_LOAD_ATTEMPTS) {
        pool.check(1, exited(worker), &[StartWorker(WorkerId(worker + 1))]);
    }
    pool.check(1, exited(u64::from(MAX_LOAD_ATTEMPTS) + 1), &[]);
    assert!(pool.machine.models()[0].failure.as_ref().unwrap().contains("signal 9"));
}
