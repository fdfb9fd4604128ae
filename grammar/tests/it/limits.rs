use std::time::Duration;

use rouse_grammar::{Allowance, Refusal, limited};

use super::masks::{SAMPLE, masks_along, pieces, sample_format};
use super::*;

const AMPLE: Allowance = Allowance { time: Duration::from_secs(600), mebibytes: 1024 };

#[test]
fn a_compile_that_is_stopped_anywhere_leaves_the_compiler_sound() {
    let (longer, text) = (pieces(SAMPLE), grammar(sample_format("brew")));
    let want = masks_along(&compiler(&longer).compile(&text).unwrap());
    let mut stops = 0;
    for step in 0.. {
        let compiler = compiler(&longer);
        let allowance = Allowance { time: Duration::from_micros(50 * step), ..AMPLE };
        let outcome = allowance.bound(|| compiler.compile(&text));
        assert!(masks_along(&compiler.compile(&text).unwrap()) == want, "after a stop at {:?}", allowance.time);
        let Err(refusal) = outcome else { break };
        assert_eq!(refusal, Refusal::TooSlow(allowance.time));
        stops += 1;
    }
    assert!(stops > 0);
}

#[test]
fn a_stop_in_the_middle_of_an_error_is_still_only_a_stop() {
    let broken = grammar(json!({"type": "grammar", "grammar": "root ::= a-rule-that-nothing-defines"}));
    // With no time at all, it stops after a fixed number of allocations. Each lead moves that place.
    for lead in 0..400 {
        let lead =
            grammar(json!({"type": "const_string", "value": "a", "unused": vec!["long enough to be allocated"; lead]}));
        let work = || [&lead].into_iter().chain([&broken; 200]).for_each(|text| drop(check(text)));
        assert_eq!(Allowance { time: Duration::ZERO, ..AMPLE }.bound(work), Err(Refusal::TooSlow(Duration::ZERO)));
    }
}

#[test]
fn a_grammar_that_takes_too_much_memory_is_refused_and_one_that_takes_less_is_not() {
    let within = |mebibytes, count: usize| {
        let elements: Value = (0..count).map(|it| json!({"type": "const_string", "value": it.to_string()})).collect();
        let text = grammar(json!({"type": "or", "elements": elements}));
        Allowance { mebibytes, ..AMPLE }.bound(|| check(&text).unwrap_or_default())
    };
    assert_eq!([within(1, 10_000), within(1, 10), within(64, 10_000)], [Err(Refusal::TooLarge(1)), Ok(()), Ok(())]);
}

#[test]
fn matching_is_stopped_too_though_it_may_allocate_nothing() {
    let mut matcher = matcher(json!({"type": "grammar", "grammar": "root ::= tree\ntree ::= tree tree | \"a\""}));
    let time = Duration::from_millis(20);
    let endless = || while matcher.accept(b'a'.into()).is_ok() {};
    assert_eq!(Allowance { time, ..AMPLE }.bound(endless), Err(Refusal::TooSlow(time)));
}

#[test]
fn work_that_is_not_quick_starts_again_on_another_thread() {
    let (own, text) = (std::thread::current().id(), grammar(sample_format("brew")));
    let ends_here = |is_slow_here: bool| {
        let text = text.clone();
        limited(move || {
            let is_here = std::thread::current().id() == own;
            while check(&text).is_ok() && is_here && is_slow_here {}
            is_here
        })
    };
    assert_eq!([false, true].map(ends_here), [Ok(true), Ok(false)]);
}

#[test]
fn a_refusal_does_not_wait_for_the_work_to_clear_up() {
    let (own, text) = (std::thread::current().id(), grammar(sample_format("brew")));
    let (refused, waits) = std::sync::mpsc::channel();
    let outcome = limited(move || {
        while check(&text).is_ok() {}
        if std::thread::current().id() != own {
            waits.recv_timeout(Duration::from_secs(60)).ok();
        }
    });
    assert_eq!((outcome, refused.send(())), (Err(Refusal::TooSlow(Duration::from_secs(5))), Ok(())));
}

#[test]
#[should_panic(expected = "in the slow lane")]
fn a_panic_in_the_slow_lane_reaches_the_caller() {
    let (own, text) = (std::thread::current().id(), grammar(sample_format("brew")));
    let work = move || {
        assert!(std::thread::current().id() == own, "in the slow lane");
        while check(&text).is_ok() {}
    };
    limited(work).ok();
}
