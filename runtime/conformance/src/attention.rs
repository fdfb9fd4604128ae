//! Trials of rope, the KV and attention: a ragged batch, on scattered blocks whose other slots hold no numbers.

use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use rouse_backend::Precision::Half;
use rouse_backend::{AttentionShape, BLOCK_TOKENS, Backend, Batch, Norm, Result, Sight, StepLimits, Token};

use crate::rig::{EPSILON, Rig, SMALLEST, dot, normed, values, widened};
use crate::{Case, Operation, Trial};

/// Not the first, so that a wrong stride shows.
const LAYER: usize = 1;
/// A kernel may read this far before a window, from an aligned position.
const READ_BEHIND: usize = 64;

/// Tokens whose KV is stored, and tokens in the step.
type Lengths = (usize, usize);
/// With the query heads, the KV heads and their size; the window; and the sequences.
type Outline = (Operation, [usize; 3], Option<usize>, &'static [Lengths]);

pub fn trials(rng: &mut StdRng) -> Vec<Trial> {
    use Operation::{Blocks, Decode, Prefill, Rope};
    let edges: &[Lengths] = &[(0, 1), (14, 1), (15, 1), (16, 1), (31, 2), (63, 1), (64, 1)];
    let cases: [Outline; 15] = [
        (Decode, [8, 2, 128], None, edges),
        (Decode, [6, 2, 64], Some(17), edges),
        (Decode, [4, 1, 128], None, &[(530, 1), (3, 1), (95, 1)]),
        (Decode, [2, 2, 64], Some(40), &[(300, 1)]),
        (Decode, [20, 1, 80], None, &[(70, 1), (0, 1)]),
        (Prefill, [4, 1, 128], None, &[(0, 33), (9, 1), (15, 17), (32, 16)]),
        (Prefill, [7, 1, 64], None, &[(0, 65), (48, 3), (60, 10)]),
        (Prefill, [2, 2, 64], Some(21), &[(0, 130), (100, 17)]),
        (Prefill, [4, 2, 128], None, &[(600, 11)]),
        (Prefill, [3, 1, 64], Some(90), &[(1100, 7), (0, 6)]),
        (Prefill, [2, 1, 16], None, &[(5, 40)]),
        (Rope, [4, 2, 128], Some(5), &[(0, 18), (200_000, 2)]),
        (Rope, [3, 3, 64], None, &[(13, 5), (40, 1)]),
        (Rope, [2, 1, 48], None, &[(0, 17)]),
        (Blocks, [2, 2, 64], None, &[(40, 1)]),
    ];
    let trial = |(index, (operation, [heads, kv_heads, head_dim], window, lengths)): (usize, Outline)| {
        let frequency =
            |pair: usize| if operation == Rope { 1e4f32.powf(-2.0 * pair as f32 / head_dim as f32) } else { 0.0 };
        let rope_frequencies = (0..head_dim / 2).map(frequency).collect();
        // Scores spread over about ±4, so that single keys matter.
        let scale = 4.0 / (head_dim as f32).sqrt();
        // Those with a window have sinks, and the second of two tables.
        let (tables, sinks) = (1 + usize::from(window.is_some()), window.map(|_| values(rng, heads)));
        let shape = AttentionShape { layers: LAYER + 2, tables, heads, kv_heads, head_dim, scale, rope_frequencies };
        let norms = (operation == Rope && index % 2 == 1).then(|| [(); 2].map(|()| values(rng, head_dim)));
        let sinks = sinks.map(|all| all.iter().map(|sink| 4.0 + 2.0 * sink).collect());
        let case = Attention { sinks, ..Attention::new(rng, shape, window, lengths, norms, operation == Blocks) };
        Trial {
            operation,
            name: format!(
                "{heads} heads of {head_dim} on {kv_heads}, window {window:?}, after and with {lengths:?} tokens"
            ),
            // Rotated queries and keys are rounded too.
            tolerance: if operation == Rope { 0.04 } else { 0.01 },
            case: Case::Attention(case),
        }
    };
    cases.into_iter().enumerate().map(trial).collect()
}

struct Sequence {
    /// The first position that has a row in `qkv`, and the first in the step.
    first: usize,
    stored: usize,
    end: usize,
    qkv: Vec<f32>,
    blocks: Vec<u32>,
}

pub struct Attention {
    shape: AttentionShape,
    window: Option<usize>,
    sinks: Option<Vec<f32>>,
    norms: Option<[Vec<f32>; 2]>,
    sequences: Vec<Sequence>,
    blocks: usize,
    /// Whether the first two blocks are copied elsewhere before the step.
    moves: bool,
}

impl Attention {
    fn new(
        rng: &mut StdRng,
        shape: AttentionShape,
        window: Option<usize>,
        lengths: &[Lengths],
        norms: Option<[Vec<f32>; 2]>,
        moves: bool,
    ) -> Self {
        let first = |stored: usize| stored.saturating_sub(window.unwrap_or(stored)) / READ_BEHIND * READ_BEHIND;
        let needed = |(stored, new): &Lengths| (stored + new - first(*stored)).div_ceil(BLOCK_TOKENS);
        let mut free: Vec<u32> = (0..lengths.iter().map(needed).sum::<usize>() as u32).collect();
        free.shuffle(rng);
        let (blocks, width) = (free.len(), (shape.heads + 2 * shape.kv_heads) * shape.head_dim);
        let sequence = |lengths @ &(stored, new): &Lengths| {
            let (first, end, own) = (first(stored), stored + new, free.split_off(free.len() - needed(lengths)));
            let blocks = [vec![own[0]; first / BLOCK_TOKENS], own].concat();
            Sequence { first, stored, end, qkv: values(rng, (end - first) * width), blocks }
        };
        Self { sequences: lengths.iter().map(sequence).collect(), shape, window, sinks: None, norms, blocks, moves }
    }

    fn width(&self) -> usize {
        (self.shape.heads + 2 * self.shape.kv_heads) * self.shape.head_dim
    }

    /// The blocks are in the last table.
    fn push(&self, batch: &mut Batch, positions: std::ops::Range<usize>, blocks: &[u32], samples: usize) {
        let (tokens, decoy) = (positions.clone().map(|_| Token::Known(0)), vec![0; blocks.len()]);
        batch.push(tokens, positions.start, if self.shape.tables == 1 { blocks } else { &decoy }, samples);
        if self.shape.tables == 2 {
            batch.push_second_table(blocks.iter().copied());
        }
    }

    /// Each sequence's stored tokens, or else those of the step, on the blocks that `place` gives.
    fn batch(&self, is_stored: bool, place: impl Fn(u32) -> u32) -> (Batch, Vec<f32>) {
        let (mut batch, mut qkv) = (Batch::default(), Vec::new());
        for Sequence { first, stored, end, qkv: rows, blocks } in &self.sequences {
            let positions = if is_stored { *first..*stored } else { *stored..*end };
            qkv.extend(&rows[(positions.start - first) * self.width()..][..positions.len() * self.width()]);
            if !positions.is_empty() {
                let blocks: Vec<u32> = blocks.iter().copied().map(&place).collect();
                self.push(&mut batch, positions, &blocks, usize::from(!is_stored));
            }
        }
        (batch, qkv)
    }

    pub fn run<B: Backend>(&self, rig: &Rig<'_, B>) -> Result<Vec<f32>> {
        let (backend, blocks) = (rig.backend, self.blocks as u32);
        let (rows, longest) = (self.blocks * BLOCK_TOKENS, self.sequences.iter().map(|it| it.end).max());
        let limits =
            StepLimits { rows, sequences: self.sequences.len(), context: rows.max(longest.unwrap_or(0)), ..SMALLEST };
        let most = self.blocks + if self.moves { 2 } else { 0 };
        let mut kv = backend.kv(&rig.addresses, &self.shape, self.blocks..=most)?;
        let mut step = backend.step(&rig.addresses, &self.shape, limits)?;
        let weights = self.norms.iter().flatten().map(|weight| rig.vector(weight)).collect::<Result<Vec<_>>>()?;
        let layer = (self.shape.tables - 1) * self.shape.layers + LAYER;
        let sinks = self.sinks.as_ref().map(|sinks| rig.vector(sinks)).transpose()?;
        let mut store = |kv: &mut B::Kv, (batch, rows): (Batch, Vec<f32>)| {
            let norms =
                weights.first_chunk().map(|both| both.each_ref().map(|weight| Norm { weight, epsilon: EPSILON }));
            let mut qkv = rig.filled(&rows, self.width(), Half)?;
            backend.stage(&mut step, &batch)?;
            backend.rope_and_store(&step, &mut qkv, norms, kv, layer).map(|()| (qkv, batch.tokens().len()))
        };

        let mut everywhere = Batch::default();
        self.push(&mut everywhere, 0..rows, &(0..blocks).collect::<Vec<_>>(), 0);
        store(&mut kv, (everywhere, vec![f32::NAN; rows * self.width()]))?;
        if self.sequences.iter().any(|it| it.stored > 0) {
            store(&mut kv, self.batch(true, |block| block))?;
        }
        if self.moves {
            backend.resize_kv(&mut kv, most)?;
            backend.copy_block(&mut kv, 0, blocks)?;
            let content = backend.read_block(&kv, 1)?;
            backend.write_block(&mut kv, blocks + 1, &content)?;
            (0..2).try_for_each(|block| backend.write_block(&mut kv, block, &vec![0; content.len()]))?;
        }
        let (qkv, rows) =
            store(&mut kv, self.batch(false, |block| if self.moves && block < 2 { block + blocks } else { block }))?;
        let mut out = rig.empty(rows, self.shape.heads * self.shape.head_dim, Half)?;
        let sight = Sight { layer, window: self.window, sinks: sinks.as_ref(), is_last: false };
        backend.attend(&step, &qkv, &kv, sight, &mut out)?;
        backend.read_rows(&out)
    }

    /// A row's heads, with the queries and keys normed and rotated.
    fn heads(&self, row: &[f32], position: usize) -> Vec<Vec<f64>> {
        let AttentionShape { heads, kv_heads, head_dim, .. } = self.shape;
        let mut all: Vec<Vec<f64>> = row.chunks(head_dim).map(widened).collect();
        for (index, head) in all.iter_mut().take(heads + kv_heads).enumerate() {
            if let Some(norms) = &self.norms {
                *head = normed(head, &norms[usize::from(index >= heads)]);
            }
            for (pair, frequency) in self.shape.rope_frequencies.iter().enumerate() {
                let (sine, cosine) = f64::from(position as f32 * frequency).sin_cos();
                let (x, y) = (head[pair], head[pair + head_dim / 2]);
                (head[pair], head[pair + head_dim / 2]) = (x * cosine - y * sine, y * cosine + x * sine);
            }
        }
        all
    }

    pub fn expected(&self) -> Vec<f64> {
        let (AttentionShape { heads, kv_heads, head_dim, scale, .. }, mut out) = (self.shape.clone(), Vec::new());
        for Sequence { first, stored, end, qkv, .. } in &self.sequences {
            let rows: Vec<_> = qkv.chunks(self.width()).zip(*first..).map(|(row, at)| self.heads(row, at)).collect();
            for (own, head) in (stored - first..end - first).flat_map(|own| (0..heads).map(move |head| (own, head))) {
                let key = heads + head / (heads / kv_heads);
                let seen = &rows[(own + 1).saturating_sub(self.window.unwrap_or(usize::MAX))..=own];
                let weight = |row: &Vec<Vec<f64>>| (dot(&rows[own][head], &row[key]) * f64::from(scale)).exp();
                let weights: Vec<f64> = seen.iter().map(weight).collect();
                let total =
                    weights.iter().sum::<f64>() + self.sinks.as_ref().map_or(0.0, |all| f64::from(all[head]).exp());
                let mix =
                    |dim: usize| seen.iter().zip(&weights).map(|(row, w)| w * row[key + kv_heads][dim]).sum::<f64>();
                out.extend((0..head_dim).map(|dim| mix(dim) / total));
            }
        }
        out
    }
}
