use super::*;

/// `a` serves, and takes this long over a batch.
fn serving(batch_seconds: f32) -> Pool {
    let mut pool = Pool::new(fleet(8, 1, 1));
    let rates =
        Rates { prefill_tokens_per_second: 1e9, step_seconds: batch_seconds, prompt_tokens: 1.0, output_tokens: 1.0 };
    pool.usages[A.0].rates = Some(rates);
    pool.visit(A, 1);
    pool
}

#[test]
fn steady_demand_adds_replicas_slowly_and_they_go_once_it_has_gone() {
    let mut pool = serving(30.0);
    pool.ask(A, 12);
    pool.at(60.0, "[A]");
    pool.at(75.0, "[A][A]");
    pool.at(600.0, "[A][A]");
    // One replica would be only just within its target.
    pool.ask(A, 7);
    pool.at(1200.0, "[A][A]");
    pool.ask(A, 1);
    pool.at(1240.0, "[A]");
}

#[test]
fn a_model_that_is_told_to_park_does_so_with_all_its_replicas_once_it_has_no_request() {
    for (requests, busy, parked) in [(1, "[A]", "[a]"), (12, "[A][A]", "[a][a]")] {
        let mut pool = serving(30.0);
        pool.ask(A, requests);
        pool.at(75.0, busy);
        pool.demands[A.0].parks = true;
        pool.ask(A, requests);
        pool.at(80.0, busy);
        pool.ask(A, 0);
        pool.is(parked);

        pool.demands[A.0].parks = false;
        pool.visit(A, 1);
        pool.until(130.0);
        assert_eq!(pool.machine.tier(A), Tier::Serving);
    }
}

#[test]
fn the_replica_that_goes_is_an_idle_one() {
    for index in [0, 1] {
        let mut pool = serving(30.0);
        pool.ask(A, 12);
        pool.at(75.0, "[A][A]");
        let busy = *pool.workers.keys().nth(index).unwrap();
        pool.usages[A.0].requests = 1;
        let report = pool.report(busy);
        pool.tell(report);
        pool.ask(A, 1);
        let changed = (76..300).find_map(|second| {
            pool.until(second.into());
            Some(pool.layout()).filter(|layout| layout != "[A][A]")
        });
        assert_eq!(changed.unwrap(), ["[A][a]", "[a][A]"][index]);
    }
}

#[test]
fn a_burst_adds_replicas_at_once_up_to_the_maximum_if_they_would_be_in_time() {
    // A wake takes 4 s.
    for (batch_seconds, layout) in [(30.0, "[A][A][A][A]"), (1.0, "[A]")] {
        let mut pool = serving(batch_seconds);
        pool.ask(A, 64);
        pool.at(8.0, layout);
        pool.ask(A, 1);
        pool.at(50.0, layout);
        pool.at(200.0, "[A]");
    }
}

#[test]
fn a_further_replica_takes_nothing_from_a_busy_model_and_gives_way_to_one_that_waits() {
    let mut pool = Pool::new(fleet(2, 1, 0));
    pool.ask(B, 1);
    pool.ask(A, 60);
    pool.at(100.0, "[B][A]");
    pool.ask(B, 0);
    pool.at(103.0, "[A][A]");
    pool.ask(B, 1);
    pool.until(120.0);
    assert_eq!([A, B].map(|model| pool.machine.replicas(model).count()), [1, 1]);
}

#[test]
fn minimum_replicas_and_spare_workers_are_kept_without_any_request() {
    let mut pool = Pool::new(Fleet { spare_workers: 1, ..fleet(4, 1, 1) });
    pool.is("[]");
    pool.define(A, |spec| spec.scaling.min_replicas = 2);
    pool.at(5000.0, "[A][A][]");
    pool.kill_worker();
    assert_eq!((pool.layout().matches("[A]").count(), pool.workers.len()), (2, 3));
    pool.define(A, |_| {});
    pool.at(6000.0, "[]");
}

#[test]
fn a_model_that_can_never_have_room_keeps_no_other_from_scaling() {
    let mut pool = Pool::new(fleet(2, 2, 0));
    pool.define(B, |spec| spec.scaling.min_replicas = 2);
    pool.resize(C, 2);
    pool.ask(C, 1);
    pool.ask(A, 60);
    pool.at(100.0, "[A B][A B]");
}
