use rouse_backend::{Adjustment, Sample, SampleSpec};

use super::*;

const PROBABILITIES: [f32; 4] = [0.1, 0.4, 0.2, 0.3];
const PLAIN: SampleSpec = SampleSpec {
    adjustments: Vec::new(),
    mask: None,
    temperature: 1.0,
    min_p: 0.0,
    top_k: 0,
    top_p: 1.0,
    draw: 0.0,
    logprobs: None,
};

fn sample(kernels: Kernels, specs: &[SampleSpec]) -> Vec<Option<Sample>> {
    let cpu = cpu(kernels, 1);
    let logits = vec![PROBABILITIES.map(|p| 2.0 * p.ln()).to_vec(); specs.len()];
    let mut step = step(&cpu, &shape(1, 1, 16), specs.len(), 2);
    cpu.sample(&mut step, &mut upload(&cpu, &logits), 0.5, specs).unwrap();
    cpu.picks(&mut step).unwrap()
}

#[test]
fn evenly_spread_draws_give_each_token_its_share() {
    let adjust = |token, penalty, bias| vec![Adjustment { token, penalty, bias }];
    for (spec, shares) in [
        (PLAIN, [1, 4, 2, 3]),
        (SampleSpec { temperature: 0.0, ..PLAIN }, [0, 1, 0, 0]),
        (SampleSpec { temperature: 0.5, ..PLAIN }, [1, 16, 4, 9]),
        (SampleSpec { top_k: 2, ..PLAIN }, [0, 4, 0, 3]),
        (SampleSpec { top_p: 0.75, ..PLAIN }, [0, 4, 2, 3]),
        (SampleSpec { top_p: 0.0, ..PLAIN }, [0, 1, 0, 0]),
        (SampleSpec { top_k: 3, top_p: 0.75, ..PLAIN }, [0, 4, 0, 3]),
        (SampleSpec { min_p: 0.6, ..PLAIN }, [0, 4, 0, 3]),
        (SampleSpec { mask: Some(&[0b0101]), top_k: 1, ..PLAIN }, [0, 0, 1, 0]),
        (SampleSpec { adjustments: adjust(0, 1.0, 5f32.ln()), ..PLAIN }, [5, 4, 2, 3]),
        (SampleSpec { adjustments: adjust(1, 2.0, 0.0), ..PLAIN }, [10, 16, 20, 30]),
    ] {
        let draws = 2 * shares.iter().sum::<usize>();
        let specs: Vec<_> =
            (0..draws).map(|i| SampleSpec { draw: (i as f64 + 0.5) / draws as f64, ..spec.clone() }).collect();
        for kernels in Kernels::available() {
            let mut counts = [0; 4];
            sample(kernels, &specs).into_iter().for_each(|sample| counts[sample.unwrap().token as usize] += 1);
            assert_eq!(counts, shares.map(|share| 2 * share), "{} {spec:?}", kernels.name());
        }
    }
}

#[test]
fn a_greedy_pick_is_the_first_of_the_best_that_its_mask_allows() {
    const TOKENS: usize = 5001;
    let mut logits = vec![-3.0; TOKENS];
    for (token, logit) in [(7, f32::NAN), (1023, 2.0), (2048, 5.0), (3000, 5.0), (4100, 5.0), (5000, -1.0)] {
        logits[token] = logit;
    }
    let only = |tokens: &[usize]| {
        let mut mask = vec![0; TOKENS.div_ceil(32)];
        tokens.iter().for_each(|token| mask[token / 32] |= 1 << (token % 32));
        mask
    };
    let masks =
        [vec![], only(&[1023, 4100]), only(&[7, 9, 1500]), only(&[0, 5000]), only(&[7]), only(&[]), vec![0; 65]];
    let specs = Vec::from_iter(masks.iter().map(|mask| SampleSpec { mask: Some(mask), ..SampleSpec::GREEDY }));
    for cpu in Kernels::available().map(|kernels| cpu(kernels, 2)) {
        let mut step = step(&cpu, &shape(1, 1, 16), specs.len(), 2);
        cpu.sample(&mut step, &mut upload(&cpu, &vec![logits.clone(); specs.len()]), 0.5, &specs).unwrap();
        let picks = Vec::from_iter(cpu.picks(&mut step).unwrap().into_iter().map(|pick| Some(pick?.token)));
        assert_eq!(picks, [Some(2048), Some(4100), Some(9), Some(5000), None, None, Some(3000)]);
    }
}

#[test]
fn logprobs_are_the_models_own_and_an_empty_mask_picks_nothing() {
    for kernels in Kernels::available() {
        let masked = SampleSpec { mask: Some(&[0b0001]), temperature: 0.3, logprobs: Some(2), ..PLAIN };
        let samples = sample(kernels, &[masked, SampleSpec { mask: Some(&[0]), ..PLAIN }]);
        let logprobs = samples[0].clone().unwrap().logprobs.unwrap();
        let percent = |logprob: f32| (logprob.exp() * 100.0).round();
        assert_eq!(percent(logprobs.chosen), 10.0);
        assert_eq!(
            logprobs.top.iter().map(|(token, logprob)| (*token, percent(*logprob))).collect::<Vec<_>>(),
            [(1, 40.0), (3, 30.0)]
        );
        assert_eq!(samples[1], None);
    }
}
