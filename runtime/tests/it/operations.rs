use rouse_cuda_standin::Spec;

use super::*;

on_every_back_end!(every_operation_matches_scalar_arithmetic);

fn check<B: Tested>(bed: &Bed<B>, seed: u64) {
    for trial in rouse_conformance::trials(seed) {
        let outcome = trial.compare(&trial.run(&*bed.backend).unwrap(), &trial.expected());
        println!("{}: {:?} {}: {outcome:?}", bed.name, trial.operation, trial.name);
        assert!(outcome.is_ok(), "{}: {:?}: {outcome:?}", bed.name, trial.operation);
    }
}

async fn every_operation_matches_scalar_arithmetic<B: Tested>() {
    B::all().iter().for_each(|bed| check(bed, 2));
}

/// How attention is split depends on the multiprocessors, and where buffers end on the pages.
#[test]
fn the_kernels_are_right_on_gpus_of_other_sizes() {
    for (seed, multiprocessors, granularity) in [(3, 132, 2 << 20), (4, 1, 256)] {
        check(&Bed::on(Spec { multiprocessors, granularity, ..Spec::default() }, false), seed);
    }
}
