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
