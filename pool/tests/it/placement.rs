use super::*;

#[test]
fn a_wake_makes_room_on_a_running_worker_by_evicting_the_model_least_missed() {
    let mut pool = Pool::new(fleet(4, 2, 1));
    pool.visit(A, 9);
    pool.visit(B, 1);
    pool.visit(C, 5);
    pool.is("[A C b]");
    pool.visit(D, 20);
    pool.is("[A D c]");
}

#[test]
fn the_second_model_loads_only_once_the_first_has_really_left() {
    let mut pool = Pool::new(fleet(1, 1, 1));
    pool.visit(A, 1);
    pool.stuck[A.0] = Some(Phase::Draining);
    pool.ask(B, 1);
    pool.at(100.0, "[a?]");
    pool.unstick(A);
    pool.is("[B a]");
}

#[test]
fn two_models_that_are_never_idle_take_turns_of_the_minimum_residency() {
    let mut pool = Pool::new(fleet(1, 1, 2));
    pool.ask(A, 1);
    pool.ask(B, 1);
    assert!(pool.machine.models()[B.0].lacks_room());
    for (second, layout) in [(4.9, "[A]"), (5.0, "[B a]"), (9.9, "[B a]"), (10.0, "[A b]"), (15.0, "[B a]")] {
        pool.at(second, layout);
    }
}

#[test]
fn a_pause_between_two_requests_does_not_lose_a_model_its_turn() {
    let mut pool = Pool::new(fleet(1, 1, 2));
    pool.ask(A, 1);
    pool.ask(B, 1);
    pool.ask(A, 0);
    pool.at(0.05, "[A]");
    pool.ask(A, 1);
    pool.until(1.0);
    pool.ask(A, 0);
    pool.at(1.11, "[B a]");
}

#[test]
fn a_model_that_awaits_the_results_of_tools_is_evicted_after_one_that_is_asked_for_more_often() {
    for (awaited_seconds, layout) in [(0, "[A C b]"), (5, "[A C b]"), (30, "[B C a]")] {
        let mut pool = Pool::new(fleet(1, 2, 1));
        pool.visit(A, 9);
        pool.visit(B, 1);
        pool.call_tools(B, awaited_seconds);
        pool.until(10.0);
        pool.ask(C, 1);
        pool.is(layout);
    }
}

#[test]
fn it_keeps_its_turn_until_the_caller_is_done_or_late_but_only_for_three_residencies() {
    for (awaited_seconds, is_done_early, second) in [(30, false, 15.0), (3, false, 3.0), (30, true, 1.1)] {
        let mut pool = Pool::new(fleet(1, 1, 2));
        pool.ask(A, 1);
        pool.ask(B, 1);
        pool.call_tools(A, awaited_seconds);
        pool.at(1.0, "[A]");
        if is_done_early {
            pool.call_tools(A, 0);
        }
        pool.at(second - 0.05, "[A]");
        pool.at(second + 0.05, "[B a]");
    }
}

#[test]
fn small_models_do_not_keep_a_large_one_out() {
    let mut pool = Pool::new(fleet(1, 2, 8));
    pool.resize(C, 2);
    pool.ask(A, 1);
    pool.until(3.0);
    for model in [B, C, D] {
        pool.ask(model, 1);
    }
    // `d` could have had the room of `a` at 5 s.
    pool.at(7.9, "[A B]");
    pool.at(8.0, "[C a b]");
    pool.at(13.0, "[A D b c]");
}

#[test]
fn higher_priority_and_minimum_replicas_are_never_evicted() {
    let changes: [fn(&mut ModelSpec); 2] = [|spec| spec.priority = 1, |spec| spec.scaling.min_replicas = 1];
    for change in changes {
        let mut pool = Pool::new(fleet(1, 1, 1));
        pool.define(A, change);
        pool.visit(A, 1);
        pool.ask(B, 1);
        pool.at(59.0, "[A]");
        pool.define(A, |_| {});
        pool.is("[B a]");
    }
}

#[test]
fn higher_priority_goes_first_and_keeps_its_host_memory() {
    let mut pool = Pool::new(fleet(1, 1, 1));
    pool.define(C, |spec| spec.priority = 1);
    for model in [A, B, C] {
        pool.ask(model, 1);
    }
    pool.at(5.0, "[C a]");
    [A, C].into_iter().for_each(|model| pool.ask(model, 0));
    pool.at(65.0, "[B c]");
    pool.ask(B, 99);
    pool.ask(B, 0);
    pool.at(125.0, "[c]");
}

#[test]
fn an_exclusive_model_shares_its_device_with_nobody() {
    let mut pool = Pool::new(fleet(1, 4, 4));
    pool.define(B, |spec| spec.exclusive = true);
    for (model, layout) in [(A, "[A]"), (C, "[A C]"), (B, "[B a c]"), (A, "[A b c]")] {
        pool.visit(model, 1);
        pool.is(layout);
    }
}

#[test]
fn a_long_request_has_room_made_for_it() {
    let mut pool = Pool::new(fleet(1, 2, 2));
    pool.ask(A, 1);
    pool.ask(B, 1);
    pool.usages[A.0].needed_bytes = GB + 1;
    pool.hear_workers();
    pool.at(4.9, "[A B]");
    pool.ask(B, 0);
    pool.at(5.0, "[A b]");
}

#[test]
fn a_long_request_gets_its_turn_before_the_neighbour_that_made_way_takes_the_room_back() {
    let mut pool = Pool::new(fleet(1, 2, 2));
    pool.ask(A, 1);
    pool.ask(B, 1);
    pool.until(20.0);
    (pool.usages[A.0].needed_bytes, pool.stuck[B.0]) = (GB + 1, Some(Phase::Draining));
    pool.hear_workers();
    pool.at(40.0, "[A b?]");
    pool.unstick(B);
    pool.at(44.9, "[A b]");
    pool.usages[A.0].needed_bytes = 0;
    pool.hear_workers();
    pool.is("[A B]");
}

#[test]
fn a_claim_that_a_neighbour_has_outgrown_is_made_again() {
    let mut pool = Pool::new(fleet(1, 2, 4));
    pool.ask(A, 1);
    pool.visit(B, 1);
    pool.stuck[B.0] = Some(Phase::Draining);
    pool.ask(C, 1);
    pool.usages[A.0].needed_bytes = GB + 1;
    pool.hear_workers();
    pool.unstick(B);
    pool.at(4.9, "[A b]");
    pool.until(5.0);
    assert_eq!(pool.machine.tier(C), Tier::Serving);
}

#[test]
fn of_two_long_requests_the_one_of_higher_priority_gets_the_room() {
    let mut pool = Pool::new(fleet(1, 2, 2));
    pool.define(A, |spec| spec.priority = 1);
    pool.ask(A, 1);
    pool.ask(B, 1);
    (pool.usages[A.0].needed_bytes, pool.usages[B.0].needed_bytes) = (GB + 1, GB + 2);
    pool.hear_workers();
    pool.at(60.0, "[A b]");
}

#[test]
fn a_model_wakes_in_its_nearest_tier_and_a_busy_one_is_not_evicted_while_a_worker_can_start() {
    let mut pool = Pool::new(fleet(3, 1, 2));
    pool.ask(A, 1);
    pool.ask(B, 1);
    pool.is("[A][B]");
    [A, B].into_iter().for_each(|model| pool.ask(model, 0));
    pool.until(1.0);
    pool.tell(Event::Cached { model: C, node: 1, is_cached: true });
    pool.visit(C, 9);
    pool.is("[A][C b]");
    pool.visit(B, 1);
    pool.is("[A][B c]");
}

#[test]
fn lightly_used_models_are_gathered_and_serve_throughout() {
    let mut pool = Pool::new(fleet(2, 2, 4));
    for model in [A, B, C] {
        pool.ask(model, 1);
    }
    pool.is("[A B][C]");
    [A, B].into_iter().for_each(|model| pool.ask(model, 0));
    pool.at(59.0, "[A B][C]");
    pool.stuck[C.0] = Some(Phase::Loading);
    pool.until(100.0);
    assert_eq!(
        (pool.layout().starts_with("[C? a b]["), pool.machine.tier(C)),
        (true, Tier::Serving),
        "{}",
        pool.layout()
    );
    pool.unstick(C);
    pool.is("[C a b]");
}

#[test]
fn parked_models_move_too_so_that_their_device_goes_back() {
    let mut pool = Pool::new(fleet(2, 1, 4));
    pool.ask(A, 1);
    pool.visit(B, 1);
    pool.at(59.0, "[A][B]");
    pool.at(70.0, "[A b]");
}

#[test]
fn models_that_slow_each_other_move_apart_and_stay_so() {
    let mut pool = Pool::new(fleet(2, 4, 4));
    for model in [A, B, C] {
        pool.ask(model, 1);
    }
    pool.at(40.0, "[A B C]");
    pool.at(60.0, "[A C][B]");
    pool.at(3000.0, "[A C][B]");
    assert_eq!(pool.count(|action| matches!(action, Action::StartWorker(_))), 2);
}

#[test]
fn models_that_keep_taking_turns_get_another_worker_though_each_turn_is_nearer() {
    let slow = Speeds { worker_start: Duration::from_secs(20), ..fleet(1, 1, 1).speeds };
    let mut pool = Pool::new(Fleet { speeds: slow, ..fleet(2, 1, 1) });
    pool.visit(A, 1);
    pool.visit(B, 1);
    pool.ask(A, 1);
    pool.ask(B, 1);
    pool.until(15.0);
    assert_eq!(pool.workers.len(), 1);
    pool.until(90.0);
    assert_eq!([A, B].map(|model| pool.machine.tier(model)), [Tier::Serving; 2]);
}

#[test]
fn a_tenant_that_wakes_many_models_has_one_place_in_line() {
    let mut pool = Pool::new(fleet(1, 1, 0));
    pool.ask(A, 1);
    pool.ask(B, 1);
    pool.demands[C.0].yields = true;
    pool.ask(C, 1);
    pool.until(1.0);
    // Another tenant's.
    pool.ask(D, 1);
    let mut order = Vec::new();
    for second in 2..200 {
        pool.until(second.into());
        let serving = [A, B, C, D].into_iter().find(|model| pool.machine.tier(*model) == Tier::Serving);
        let Some(model) = serving.filter(|model| !order.contains(model)) else { continue };
        order.push(model);
        pool.demands[C.0].yields &= model != B;
        pool.ask(C, pool.demands[C.0].requests);
        pool.ask(model, 0);
    }
    assert_eq!(order, [A, B, D, C]);
}
