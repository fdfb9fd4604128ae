//! From one version of a model to the next. A version is its size here.

use rouse_pool::machine::State;

use super::*;

impl Pool {
    fn serving_versions(&self) -> Vec<u64> {
        let serving = self.machine.replicas(A).filter(|(_, replica)| replica.state == State::Serving);
        serving.map(|(_, replica)| replica.allowance.version).collect()
    }

    /// Why the update has failed, and the times that the waiters were.
    fn setbacks(&self) -> (Option<&str>, u64) {
        let model = &self.machine.models()[A.0];
        (model.update.failure.as_deref(), model.failures)
    }
}

#[test]
fn traffic_moves_once_the_new_version_has_loaded_and_waits_for_a_drain_only_if_both_do_not_fit() {
    for (device, meanwhile) in [(3, vec![2]), (2, vec![])] {
        let mut pool = Pool::new(fleet(1, device, 0));
        pool.ask(A, 1);
        (pool.stuck[A.0], pool.stuck_version) = (Some(Phase::Fetching), Some(2));
        pool.resize(A, 2);
        pool.at(100.0, "[A a?]");
        assert_eq!(pool.serving_versions(), [1]);

        (pool.stuck[A.0], pool.stuck_version) = (Some(Phase::Draining), Some(1));
        pool.hear_workers();
        assert_eq!(pool.serving_versions(), meanwhile);
        pool.unstick(A);
        pool.is("[A]");
        assert_eq!((pool.serving_versions(), pool.setbacks()), (vec![2], (None, 0)));
    }
}

#[test]
fn a_source_that_cannot_be_read_leaves_the_old_one_also_through_sleep_until_it_is_mended() {
    let mut pool = Pool::new(fleet(1, 2, 2));
    pool.visit(A, 1);
    pool.descriptions[A.0] = Err("no bucket".into());
    pool.define(A, |spec| spec.source = "typo".into());
    pool.at(700.0, "");
    pool.ask(A, 1);
    assert_eq!((pool.serving_versions(), pool.setbacks()), (vec![1], (Some("no bucket"), 0)));

    pool.descriptions[A.0] = Ok(allowance(2));
    pool.until(1400.0);
    assert_eq!((pool.serving_versions(), pool.setbacks()), (vec![2], (None, 0)));
}

#[test]
fn a_version_that_does_not_load_leaves_the_old_one_whether_that_was_awake_or_not() {
    for is_awake in [true, false] {
        let mut pool = Pool::new(fleet(1, 2, 2));
        pool.ask(A, is_awake.into());
        (pool.stuck[A.0], pool.stuck_version) = (Some(Phase::Failed), Some(2));
        pool.resize(A, 2);
        pool.ask(A, 1);
        pool.at(3600.0, "[A]");
        assert_eq!((pool.serving_versions(), pool.setbacks()), (vec![1], (Some("bad weights"), 0)));
        assert!(pool.machine.models()[A.0].load_failures < 15);

        pool.define(A, |_| {});
        pool.resize(A, 1);
        assert_eq!((pool.serving_versions(), pool.setbacks()), (vec![1], (None, 0)));
    }
}
