use rouse_api::DEMAND_LIFETIME;

use super::*;

#[test]
fn a_burst_causes_one_load_however_long_it_takes_and_a_question_causes_none() {
    let mut pool = Pool::new(fleet(4, 2, 2));
    pool.tell(Event::Demand(GatewayId(1), B, ModelDemand { describing: 1, ..Default::default() }));
    pool.stuck[A.0] = Some(Phase::Loading);
    pool.ask(A, 100);
    pool.at(900.0, "[A?]");
    assert_eq!(pool.count(|action| matches!(action, Action::Place { .. })), 1);
}

#[test]
fn a_model_is_parked_and_then_released_counting_from_the_end_of_its_last_request() {
    let mut pool = Pool::new(fleet(1, 1, 1));
    pool.ask(A, 1);
    pool.at(1000.0, "[A]");
    pool.ask(A, 0);
    for (second, layout) in [(1059.9, "[A]"), (1060.0, "[a]"), (1599.9, "[a]"), (1600.0, "")] {
        pool.at(second, layout);
    }
    assert_eq!(pool.machine.tier(A), Tier::Remote);
    pool.tell(Event::Cached { model: A, node: 0, is_cached: true });
    assert_eq!(pool.machine.tier(A), Tier::Cached);
}

#[test]
fn a_model_skips_parking_if_its_release_comes_first_or_host_memory_is_too_small() {
    for (parked, release_after) in [(1, 30), (0, 600)] {
        let mut pool = Pool::new(fleet(1, 1, parked));
        pool.define(A, |spec| spec.scaling.release_after = Duration::from_secs(release_after));
        pool.visit(A, 1);
        pool.at(release_after.min(60) as f64 - 0.1, "[A]");
        pool.at(release_after.min(60) as f64, "");
    }
}

#[test]
fn a_request_that_came_and_went_between_two_reports_counts() {
    let mut pool = Pool::new(fleet(1, 1, 1));
    pool.visit(A, 1);
    pool.until(50.0);
    pool.demands[A.0].queued_total += 1;
    pool.ask(A, 0);
    pool.at(109.9, "[A]");
    pool.at(110.0, "[a]");
}

#[test]
fn loading_is_not_idling() {
    let mut pool = Pool::new(fleet(1, 1, 1));
    pool.stuck[A.0] = Some(Phase::Loading);
    pool.ask(A, 1);
    pool.ask(A, 0);
    pool.at(5000.0, "[A?]");
    pool.unstick(A);
    pool.at(5059.9, "[A]");
    pool.at(5060.0, "[a]");
}

#[test]
fn a_request_calls_a_park_off_but_waits_out_a_release() {
    for (parked, meanwhile) in [(1, "[A]"), (0, "[a?]")] {
        let mut pool = Pool::new(fleet(1, 1, parked));
        pool.visit(A, 1);
        pool.stuck[A.0] = Some(Phase::Draining);
        pool.at(60.0, "[a?]");
        pool.ask(A, 1);
        pool.at(70.0, meanwhile);
        pool.unstick(A);
        pool.is("[A]");
    }
}

#[test]
fn demand_from_a_silent_gateway_expires() {
    let mut pool = Pool::new(fleet(1, 1, 1));
    pool.ask(A, 1);
    pool.is_gateway_silent = true;
    pool.at(DEMAND_LIFETIME.as_secs_f64() + 59.9, "[A]");
    pool.at(DEMAND_LIFETIME.as_secs_f64() + 60.0, "[a]");
}

#[test]
fn a_removed_model_leaves() {
    let mut pool = Pool::new(fleet(1, 2, 2));
    pool.ask(A, 1);
    pool.tell(Event::Remove(A));
    pool.is("");
    pool.define(A, |_| {});
    pool.is("");
}

#[test]
fn a_new_pool_takes_over_what_it_finds_and_lets_it_go_idle() {
    let mut pool = Pool::new(fleet(2, 1, 1));
    pool.visit(A, 1);
    pool.visit(B, 1);
    let found: Vec<WorkerId> = pool.workers.keys().copied().collect();
    pool.machine = Machine::new(pool.now, fleet(2, 1, 1), 1, &found);
    [A, B].into_iter().for_each(|model| pool.define(model, |_| {}));
    // What the worker told the old pool is not for this one.
    pool.hear_workers();
    assert_eq!(pool.machine.tier(B), Tier::Remote);
    pool.workers.values_mut().for_each(|state| (state.epoch, state.sequence) = (1, 0));
    pool.hear_workers();
    assert_eq!([A, B].map(|model| pool.machine.tier(model)), [Tier::Parked, Tier::Serving]);
    pool.at(61.9, "[B a]");
    pool.at(602.0, "");
}
