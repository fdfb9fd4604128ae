//! Workers that must go, and those that cannot start.

use rouse_pool::machine::{Condition, Retirement, Stall};

use super::*;

impl Pool {
    fn ids(&self) -> Vec<WorkerId> {
        self.workers.keys().copied().collect()
    }

    fn retire(&mut self, id: WorkerId, retirement: Option<Retirement>) {
        let is_on_leaving_node = retirement == Some(Retirement::OnceReplaced);
        self.tell(Event::Conditions(vec![(id, Condition { retirement, stall: None, is_on_leaving_node })]));
    }

    /// The newest worker finds no device.
    fn stall(&mut self, stall: Stall) -> WorkerId {
        let id = self.ids().into_iter().max_by_key(|id| id.number).unwrap();
        self.tell(Event::Conditions(vec![(id, Condition { stall: Some(stall), ..Condition::default() })]));
        id
    }

    fn come_up(&mut self, id: WorkerId) {
        let report = self.report(id);
        self.tell(report);
    }
}

#[test]
fn outdated_workers_go_one_at_a_time_and_need_no_spare_device() {
    let mut pool = Pool::new(fleet(2, 1, 0));
    pool.ask(A, 1);
    pool.ask(B, 1);
    let old = pool.ids();
    pool.stuck[A.0] = Some(Phase::Loading);
    old.iter().for_each(|id| pool.retire(*id, Some(Retirement::InTurn)));
    pool.at(2.0, "[A?][B]");
    assert_eq!(old.iter().map(|id| pool.workers.contains_key(id)).collect::<Vec<_>>(), [false, true]);
    pool.unstick(A);
    pool.is("[A][B]");
    assert!(pool.ids().iter().all(|id| !old.contains(id)));
}

#[test]
fn a_model_leaves_a_retiring_worker_only_once_it_serves_elsewhere() {
    for (max_workers, retirement) in [(2, Retirement::InTurn), (1, Retirement::OnceReplaced)] {
        let mut pool = Pool::new(fleet(max_workers, 1, 0));
        pool.ask(A, 1);
        pool.workers_come_up = false;
        pool.retire(pool.ids()[0], Some(retirement));
        pool.at(30.0, "[A][]");
        let new = pool.ids()[1];
        pool.come_up(new);
        assert_eq!((pool.layout().as_str(), pool.ids()), ("[A]", vec![new]));
    }
}

#[test]
fn the_old_worker_gives_way_to_a_successor_that_cannot_start_only_if_that_helps() {
    for (retirement, stall, layout) in [
        (Retirement::InTurn, Stall::NoRoom, "[]"),
        (Retirement::InTurn, Stall::Broken, "[A][]"),
        (Retirement::OnceReplaced, Stall::NoRoom, "[A][]"),
    ] {
        let mut pool = Pool::new(fleet(2, 1, 0));
        pool.ask(A, 1);
        pool.workers_come_up = false;
        pool.retire(pool.ids()[0], Some(retirement));
        let new = pool.stall(stall);
        pool.at(50.0, layout);
        pool.come_up(new);
        pool.at(52.0, "[A]");
        assert_eq!(pool.ids(), [new]);
    }
}

#[test]
fn workers_beyond_a_lowered_limit_go() {
    let mut pool = Pool::new(fleet(1, 2, 0));
    pool.ask(A, 1);
    pool.tell(Event::Fleet(fleet(0, 2, 0)));
    pool.is("");
    assert_eq!(pool.machine.homeless(), [A]);
    pool.tell(Event::Fleet(fleet(1, 2, 0)));
    pool.is("[A]");
}

#[test]
fn a_worker_whose_node_is_uncordoned_takes_models_again() {
    let mut pool = Pool::new(fleet(1, 2, 0));
    pool.ask(A, 1);
    let id = pool.ids()[0];
    pool.workers_come_up = false;
    pool.retire(id, Some(Retirement::OnceReplaced));
    pool.stall(Stall::NoRoom);
    pool.ask(B, 1);
    assert_eq!(pool.machine.homeless(), [B]);
    pool.retire(id, None);
    pool.at(100.0, "[A B]");
}

#[test]
fn nobody_waits_for_a_pending_worker_while_another_can_make_room_and_it_stays_while_it_is_wanted() {
    let mut pool = Pool::new(fleet(3, 1, 1));
    pool.ask(A, 1);
    pool.workers_come_up = false;
    pool.ask(B, 1);
    pool.stall(Stall::NoRoom);
    pool.at(6.0, "[B a][]");
    pool.until(600.0);
    assert_eq!(pool.count(|action| matches!(action, Action::StartWorker(_))), 2);
    pool.ask(A, 0);
    pool.at(700.0, "[B a]");
}

#[test]
fn a_wake_goes_on_while_a_node_takes_minutes_to_come() {
    let mut pool = Pool::new(fleet(1, 1, 1));
    pool.workers_come_up = false;
    pool.ask(A, 1);
    let pending = pool.stall(Stall::NoRoom);
    pool.at(280.0, "[]");
    pool.come_up(pending);
    pool.at(282.0, "[A]");
    assert_eq!((pool.ids(), pool.machine.models()[A.0].failures), (vec![pending], 0));
}

#[test]
fn a_worker_that_is_told_to_end_gets_nothing_more() {
    let mut pool = Pool::new(fleet(2, 1, 0));
    pool.ask(A, 1);
    let old = pool.ids()[0];
    pool.workers.get_mut(&old).unwrap().is_ending = true;
    pool.hear_workers();
    pool.is("[A]");
    assert_ne!(pool.ids(), [old]);
}

#[test]
fn the_least_workers_stay_and_are_used() {
    let mut pool = Pool::new(Fleet { min_workers: 1, ..fleet(2, 1, 1) });
    pool.is("[]");
    pool.visit(A, 1);
    pool.is("[A]");
    pool.at(700.0, "[]");
}

#[test]
fn an_outdated_worker_stays_in_use_while_its_successor_is_broken() {
    let mut pool = Pool::new(fleet(2, 2, 0));
    pool.ask(A, 1);
    pool.workers_come_up = false;
    pool.retire(pool.ids()[0], Some(Retirement::InTurn));
    pool.stall(Stall::Broken);
    pool.ask(B, 1);
    pool.is("[A B][]");
}

#[test]
fn a_worker_that_is_evicted_from_a_leaving_node_does_not_hold_up_its_successor() {
    let mut pool = Pool::new(fleet(1, 1, 0));
    pool.ask(A, 1);
    pool.stuck[A.0] = Some(Phase::Draining);
    let evicted = Condition { retirement: Some(Retirement::AtOnce), stall: None, is_on_leaving_node: true };
    pool.tell(Event::Conditions(vec![(pool.ids()[0], evicted)]));
    pool.is("[a?][A]");
}

#[test]
fn a_broken_worker_is_replaced_in_the_end_though_it_is_wanted() {
    let mut pool = Pool::new(fleet(1, 1, 0));
    pool.workers_come_up = false;
    pool.ask(A, 1);
    pool.stall(Stall::Broken);
    pool.workers_come_up = true;
    pool.at(899.0, "[]");
    pool.at(900.0, "[A]");
}

#[test]
fn a_wake_outlasts_the_request_that_began_it() {
    let mut pool = Pool::new(fleet(1, 1, 0));
    pool.workers_come_up = false;
    pool.ask(A, 1);
    pool.ask(A, 0);
    pool.at(100.0, "[]");
    pool.come_up(pool.ids()[0]);
    pool.at(159.0, "[A]");
    pool.at(160.0, "");
}
