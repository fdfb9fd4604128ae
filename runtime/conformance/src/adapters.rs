//! Trials of adapters: several in one batch, on all of its rows and on those that are sampled.

use rand::rngs::StdRng;
use rouse_backend::Precision::Half;
use rouse_backend::{Backend, Batch, LowRank, MAX_RANK, PackedAdapter, Placed, Result, StepLimits, Token, Up};

use crate::rig::{Rig, SMALLEST, dot, packed, values, widened};
use crate::{Case, Operation, Trial};

/// Two roundings to BF16.
const TOLERANCE: f32 = 0.015;
const SCALE: f32 = 0.75;
/// Each span's rows, how many of them are sampled, and its adapter.
const SPANS: [(usize, usize, Option<usize>); 4] = [(27, 1, Some(0)), (2, 1, None), (3, 0, Some(0)), (2, 2, Some(1))];

/// Each up's first output, outputs and rank.
type Shape = [usize; 3];

pub fn trials(rng: &mut StdRng) -> Vec<Trial> {
    // Ups that overlap, leave a gap and pass the end; the highest rank; and outputs that several blocks share.
    let shapes: [(usize, usize, [&[Shape]; 2]); 2] = [
        (264, 88, [&[[0, 32, 8], [16, 32, 24], [64, 32, 8]], &[[32, 16, MAX_RANK]]]),
        (8, 1040, [&[[0, 1040, 16]], &[[1024, 16, 8]]]),
    ];
    let trial = |(columns, width, adapters): (usize, usize, [&[Shape]; 2])| {
        let mut small = |count| values(rng, count).iter().map(|value| value / 8.0).collect::<Vec<_>>();
        let adapters = adapters.map(|ups| {
            let change = |&[first_output, outputs, rank]: &Shape| Change {
                down: small(rank * columns),
                up: small(outputs * rank),
                first_output,
                rank,
            };
            ups.iter().map(change).collect()
        });
        let rows: usize = SPANS.iter().map(|(rows, ..)| rows).sum();
        let case =
            Adapters { adapters, input: values(rng, rows * columns), out: values(rng, rows * width), columns, width };
        Trial {
            operation: Operation::Adapters,
            name: format!("{columns} to {width}"),
            tolerance: TOLERANCE,
            case: Case::Adapters(case),
        }
    };
    shapes.map(trial).into()
}

struct Change {
    down: Vec<f32>,
    up: Vec<f32>,
    first_output: usize,
    rank: usize,
}

pub struct Adapters {
    adapters: [Vec<Change>; 2],
    input: Vec<f32>,
    out: Vec<f32>,
    columns: usize,
    width: usize,
}

impl Adapters {
    /// It changes the second of two matrices.
    fn pack<B: Backend>(&self, changes: &[Change]) -> PackedAdapter {
        let mut weights = Vec::new();
        let mut place = |values: &[f32], columns| {
            let ((bytes, shape), start) = (packed::<B>(values, columns), weights.len());
            weights.extend_from_slice(&bytes);
            Placed { range: start..weights.len(), shape }
        };
        let down = place(&changes.iter().flat_map(|it| it.down.clone()).collect::<Vec<_>>(), self.columns);
        let up = |it: &Change| Up { matrix: place(&it.up, it.rank), first_output: it.first_output, scale: SCALE };
        let ups = changes.iter().map(up).collect();
        PackedAdapter { weights: weights.into(), sites: vec![None, Some(LowRank { down, ups })] }
    }

    pub fn run<B: Backend>(&self, rig: &Rig<'_, B>) -> Result<Vec<f32>> {
        let (backend, mut batch) = (rig.backend, Batch::default());
        SPANS.iter().for_each(|&(rows, samples, _)| batch.push(vec![Token::Known(0); rows], 0, &[0, 1], samples));
        let limits = StepLimits {
            rows: batch.tokens().len(),
            sequences: 4,
            context: 32,
            widest_input: self.columns,
            ..SMALLEST
        };
        let loaded = [
            backend.adapter(&self.pack::<B>(&self.adapters[0]))?,
            backend.adapter(&self.pack::<B>(&self.adapters[1]))?,
        ];
        let (step, adapters) = (&mut rig.step(limits)?, SPANS.map(|(.., adapter)| Some(&loaded[adapter?])));
        backend.stage_adapted(step, &batch, &adapters)?;
        let mut results = Vec::new();
        for keeps_all in [true, false] {
            let (mut input, mut out) =
                (rig.filled(&self.input, self.columns, Half)?, rig.filled(&self.out, self.width, Half)?);
            if !keeps_all {
                backend.keep_sampled(step, &mut input)?;
                backend.keep_sampled(step, &mut out)?;
            }
            (0..2).try_for_each(|site| backend.adapt(step, &adapters, site, &input, &mut out))?;
            results.extend(backend.read_rows(&out)?);
        }
        Ok(results)
    }

    pub fn expected(&self) -> Vec<f64> {
        let owners =
            SPANS.iter().flat_map(|&(rows, samples, it)| (0..rows).map(move |row| (row >= rows - samples, it)));
        let (mut all, mut sampled) = (Vec::new(), Vec::new());
        for ((is_sampled, adapter), (input, out)) in
            owners.zip(self.input.chunks(self.columns).zip(self.out.chunks(self.width)))
        {
            let (input, mut out) = (widened(input), widened(out));
            for Change { down, up, first_output, rank } in adapter.iter().flat_map(|index| &self.adapters[*index]) {
                let thin: Vec<f64> = widened(down).chunks(self.columns).map(|row| dot(row, &input)).collect();
                for (sum, row) in out[*first_output..].iter_mut().zip(widened(up).chunks(*rank)) {
                    *sum += f64::from(SCALE) * dot(row, &thin);
                }
            }
            sampled.extend(out.iter().filter(|_| is_sampled));
            all.extend(out);
        }
        [all, sampled].concat()
    }
}
