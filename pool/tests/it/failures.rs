use rouse_pool::machine::MAX_LOAD_ATTEMPTS;

use super::*;

impl Pool {
    /// The loads of `a` that have failed, and the times that its waiters were.
    fn failures(&self) -> (u64, u64) {
        (self.machine.models()[0].load_failures, self.machine.models()[0].failures)
    }
}

#[test]
fn a_failing_load_is_tried_again_only_for_a_newcomer_and_ever_more_seldom() {
    let mut pool = Pool::new(fleet(1, 1, 1));
    pool.stuck[A.0] = Some(Phase::Failed);
    pool.ask(A, 1);
    pool.at(100.0, "");
    assert_eq!((pool.failures(), pool.machine.models()[0].failure.as_deref()), ((1, 1), Some("bad weights")));

    // Short pauses are waited out.
    for (tries, second) in [(2, 100.0), (3, 100.5), (4, 101.5), (5, 103.5)] {
        pool.ask(A, 1);
        pool.until(second - 0.01);
        assert!(tries == 2 || pool.failures().0 < tries);
        pool.until(second);
        assert_eq!(pool.failures(), (tries, tries));
    }
    // In a long one the answer comes at once.
    pool.ask(A, 1);
    assert_eq!(pool.failures(), (5, 6));

    pool.unstick(A);
    pool.until(107.5);
    pool.visit(A, 1);
    assert_eq!((pool.machine.models()[0].backoff(), &pool.machine.models()[0].failure), (Duration::ZERO, &None));
}

#[test]
fn files_that_cannot_be_read_are_tried_again_unasked() {
    let mut pool = Pool::new(fleet(1, 1, 1));
    pool.tell(Event::Remove(A));
    pool.descriptions[A.0] = Err("no bucket".into());
    pool.define(A, |_| {});
    pool.until(600.0);
    assert!(matches!(pool.failures().0, 8..20), "{:?}", pool.failures());
    pool.descriptions[A.0] = Ok(allowance(1));
    pool.until(680.0);
    assert_eq!(pool.machine.models()[0].failure, None);
}

#[test]
fn a_dead_worker_is_replaced_but_not_for_ever() {
    let mut pool = Pool::new(fleet(1, 1, 1));
    pool.ask(A, 1);
    pool.stuck[A.0] = Some(Phase::Loading);
    for _ in 0..MAX_LOAD_ATTEMPTS {
        pool.kill_worker();
        pool.is("[A?]");
    }
    pool.kill_worker();
    pool.is("");
    assert!(pool.machine.models()[0].failure.as_ref().unwrap().contains("signal 9"));
}

#[test]
fn a_spare_that_cannot_start_is_not_started_in_a_loop() {
    let mut pool = Pool::new(Fleet { spare_workers: 1, ..fleet(1, 1, 1) });
    pool.workers_come_up = false;
    pool.kill_worker();
    pool.kill_worker();
    pool.at(4.9, "");
    pool.at(5.0, "[]");
    pool.kill_worker();
    pool.at(14.9, "");
    pool.at(15.0, "[]");
}

#[test]
fn a_model_that_never_stops_holds_up_the_next_only_until_its_worker_ends() {
    let mut pool = Pool::new(fleet(1, 1, 0));
    pool.visit(A, 1);
    pool.stuck[A.0] = Some(Phase::Draining);
    pool.ask(B, 1);
    pool.at(20.0, "[a?]");
    pool.kill_worker();
    pool.at(22.0, "[B]");
    pool.unstick(A);
    pool.ask(B, 0);
    pool.until(30.0);
    pool.visit(A, 1);
}
