//! Logits that are left out, or only bounded, never change a pick.

use rand::SeedableRng;
use rouse_backend::{Adjustment, Format, SampleSpec};

use super::projection::{formats, project};
use super::*;

fn picks(cpu: &Cpu, logits: &[Vec<f32>], specs: &[SampleSpec]) -> Vec<Option<u32>> {
    let mut step = step(cpu, &shape(1, 1, 16), specs.len(), 2);
    cpu.sample(&mut step, &mut upload(cpu, logits), 0.3, specs).unwrap();
    cpu.picks(&mut step).unwrap().into_iter().map(|pick| Some(pick?.token)).collect()
}

fn masked(mask: &[u32]) -> SampleSpec<'_> {
    SampleSpec { mask: Some(mask), ..SampleSpec::GREEDY }
}

/// For each set that has split weights: the picks, and for each row how many of its logits are only bounds.
fn screened(input: &[Vec<f32>], weights: &[Vec<f32>], specs: &[SampleSpec]) -> Vec<(Vec<Option<u32>>, Vec<usize>)> {
    let of_set = |(kernels, format): (Kernels, Format)| {
        let cpu = cpu(kernels, 2);
        let [all, some] = [None, Some(specs)].map(|specs| project(&cpu, input, weights, format, specs));
        assert_eq!(picks(&cpu, &some, specs), picks(&cpu, &all, specs), "{}", kernels.name());
        assert!(!all.concat().iter().zip(some.concat()).any(|(logit, bound)| *logit > bound), "{}", kernels.name());
        let bounds = all.iter().zip(&some).map(|(all, some)| all.iter().zip(some).filter(|(a, b)| a < b).count());
        (picks(&cpu, &some, specs), bounds.collect())
    };
    let all = Vec::from_iter(formats().filter(|(_, format)| *format == Format::SplitInt16).map(of_set));
    assert!(!all.is_empty());
    all
}

#[test]
fn a_narrow_mask_gets_the_same_logits_and_few_others() {
    let mut rng = StdRng::seed_from_u64(2);
    let (weights, input) = (random_rows(&mut rng, 1001, 34), random_rows(&mut rng, 5, 34));
    let (mut narrow, wide) = ([0; 32], [0x0100_0100; 32]);
    [0, 31, 500, 1000].into_iter().for_each(|token| narrow[token / 32] |= 1 << (token % 32));
    let with_logprobs = SampleSpec { logprobs: Some(0), ..masked(&narrow) };
    let specs = [masked(&narrow), SampleSpec::GREEDY, masked(&wide), with_logprobs, masked(&narrow)];
    for (cpu, format) in formats().map(|(kernels, format)| (cpu(kernels, 2), format)) {
        let [all, some] = [None, Some(&specs[..])].map(|specs| project(&cpu, &input, &weights, format, specs));
        assert_eq!(all[1..4], some[1..4]);
        for row in [0, 4] {
            assert!([0, 31, 500, 1000].into_iter().all(|token| all[row][token] == some[row][token]));
        }
        assert!(some[4].iter().filter(|logit| **logit != 0.0).count() <= 64);

        let (mut step, mut out) = (step(&cpu, &shape(1, 1, 16), 5, 34), buffer(&cpu, 5, 1001));
        let matrix = super::projection::matrix(&cpu, &weights, format);
        cpu.project_allowed(&mut step, &upload(&cpu, &input), &matrix, &specs, &mut out).unwrap();
        cpu.sample(&mut step, &mut out, 0.3, &specs).unwrap();
        assert!(cpu.picks(&mut step).unwrap().into_iter().map(|it| Some(it?.token)).eq(picks(&cpu, &all, &specs)));
    }
}

#[test]
fn greedy_rows_get_bounds_for_most_logits_unless_they_are_many_or_another_needs_all() {
    let mut rng = StdRng::seed_from_u64(6);
    // Past the edges of a span and of a group.
    for (tokens, columns) in [(3001, 34), (1500, 1100)] {
        let weights = random_rows(&mut rng, tokens, columns);
        // Each is near one token's weights, which a mask may forbid.
        let input = Vec::from_iter(weights[100..113].iter().map(|row| Vec::from_iter(row.iter().map(|it| it / 3.0))));
        let wide = Vec::from_iter((0..tokens.div_ceil(32)).map(|word| if word == 3 { !0xa0 } else { rng.random() }));
        // Too few for a pass of their own, but worth a row in one.
        let some = Vec::from_iter((0..wide.len()).map(|word| u32::from(word % 8 == 3) << 5));
        let specs = Vec::from_iter((0..13).map(|row| match row % 4 {
            1 => masked(&some),
            2 => SampleSpec::GREEDY,
            _ => masked(&wide),
        }));
        for rows in [1, 2, 7, 12] {
            for (_, bounds) in screened(&input[..rows], &weights, &specs[..rows]) {
                assert!(bounds.iter().all(|count| *count > tokens / 3), "{rows}: {bounds:?}");
            }
        }
        let biased = vec![Adjustment { token: 5, penalty: 1.0, bias: 1e3 }];
        for others in [
            vec![SampleSpec::GREEDY; 12],
            vec![SampleSpec { temperature: 50.0, draw: 0.5, ..SampleSpec::GREEDY }],
            vec![SampleSpec { logprobs: Some(1), ..SampleSpec::GREEDY }],
            vec![SampleSpec { adjustments: biased, ..SampleSpec::GREEDY }],
        ] {
            let specs = [vec![SampleSpec::GREEDY], others].concat();
            for (_, bounds) in screened(&input[..specs.len()], &weights, &specs) {
                assert_eq!(bounds, vec![0; specs.len()]);
            }
        }
    }
}

#[test]
fn the_first_of_the_best_is_picked_though_its_lower_bytes_hide_all_that_they_can() {
    // The first value sets the scale, so that the others are these integers.
    let row = |rest: [f32; 2]| Vec::from_iter([8192.0].into_iter().chain(rest.repeat(32)).take(64));
    let mut weights = vec![row([-500.0; 2]); 2000];
    // The upper bytes are 0 for 64, and 1 for 65.
    (weights[40], weights[900], weights[1900]) = (row([65.0, 62.0]), row([64.0; 2]), row([64.0; 2]));
    weights[7][3] = f32::NAN;
    let ones = Vec::from_iter((0..64).map(|column| if column == 0 { 0.0 } else { 1.0 }));
    let mut without = vec![u32::MAX; 63];
    without[900 / 32] = 0;
    let specs = [SampleSpec::GREEDY, masked(&without)];
    for (picks, bounds) in screened(&[ones.clone(), ones.clone()], &weights, &specs) {
        assert!(picks == [Some(900), Some(1900)] && bounds.iter().all(|count| *count > 1900), "{picks:?} {bounds:?}");
    }
    // Bounds rule out nothing for zeros, and say nothing of what is no number.
    for (other, pick) in [(0.0, Some(0)), (f32::NAN, None)] {
        for (picks, bounds) in
            screened(&[ones.clone(), vec![other; 64], vec![other; 64]], &weights, &vec![SampleSpec::GREEDY; 3])
        {
            assert_eq!((picks, bounds), (vec![Some(900), pick, pick], vec![0; 3]));
        }
    }
}

#[test]
fn a_bound_just_below_the_best_logit_does_not_tie_with_it_when_both_are_scaled() {
    // Every lower byte of 1,984 is 64, and so the first token's bound is the other's logit without its first weight's excess.
    let mut weights = vec![vec![-1984.0; 256]; 400];
    (weights[20], weights[300]) = (vec![1984.0; 256], vec![1984.0; 256]);
    (weights[20][1], weights[300][0]) = (1920.0, 1992.0);
    for size in [1.0, 1.01, 1.02, 1.03] {
        let row = |first: u8| Vec::from_iter((0..256).map(|at| if at == 0 { f32::from(first) / 4070.0 } else { size }));
        let input = Vec::from_iter((10..22).map(row));
        for (picks, _) in screened(&input, &weights, &vec![SampleSpec::GREEDY; 12]) {
            assert_eq!(picks, [Some(300); 12]);
        }
    }
}
