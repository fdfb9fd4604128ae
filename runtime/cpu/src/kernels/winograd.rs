//! Int16 weights, with a third fewer multiplications, for CPUs that have adders to spare beside their multipliers.
//!
//! Winograd's inner product (1968) gets two terms from one multiplication: `(a + y)(b + x) = ax + by + ab + xy`. The sums of
//! `ab` and of `xy` each depend on one side alone, so a tile subtracts them once. In integers that is exact, even where a
//! sum wraps round. A tile that is too small to gain multiplies plainly, and gets the same bits.
#![allow(unsafe_op_in_unsafe_fn, clippy::needless_range_loop)]

use super::gemm::{Arithmetic, Tile};
use super::int8::add_scaled;
use super::int16::{GROUP_PAIRS, Int16, LARGEST_ADDEND, SPAN, SPAN_PAIRS, fix_input};
use super::simd::{Integers, LANES, prefetch};

/// Packed input has this many pairs of one row side by side.
const RUN_PAIRS: usize = LANES;
/// Of three pairs, the first two share a multiplication. That keeps two multipliers and two adders busy.
const TRIOS: usize = RUN_PAIRS / 3;
/// Before a span's runs come its rows' scales, and then their sums of `xy`.
const HEAD_WORDS: usize = 2;
const LEAST_ROWS: usize = 7;
const LINE_BYTES: usize = 4 * LANES;

/// A loop whose body is too long for the compiler to unroll, which would leave the sums in memory.
macro_rules! unrolled {
    ($name:ident < $count:expr, in [$($value:literal)*], $body:expr) => {
        $(if $value < $count {
            let $name: usize = $value;
            $body
        })*
    };
}

pub struct Winograd<S>(std::marker::PhantomData<S>);

/// A tile's sums over one span of columns.
struct Span<'a, S: Integers, const ROWS: usize, const PANELS: usize> {
    tile: &'a Tile,
    sums: [[S::Vector; PANELS]; ROWS],
    /// Where the next run begins.
    inputs: *const u32,
    lines: *const u32,
}

impl<S: Integers, const ROWS: usize, const PANELS: usize> Span<'_, S, ROWS, PANELS> {
    #[inline(always)]
    unsafe fn weights(&self, pair: usize) -> [S::Vector; PANELS] {
        let mut weights = [S::splat(0.0); PANELS];
        for panel in 0..PANELS {
            weights[panel] = S::load(self.lines.add(panel * self.tile.panel_stride + pair * LANES).cast());
        }
        weights
    }

    #[inline(always)]
    unsafe fn input(&self, row: usize, pair: usize) -> S::Vector {
        S::splat_word(self.inputs.add(row * RUN_PAIRS + pair).read())
    }

    #[inline(always)]
    unsafe fn add_to_row(&mut self, row: usize, pair: usize, weights: &[S::Vector; PANELS]) {
        let input = self.input(row, pair);
        for panel in 0..PANELS {
            self.sums[row][panel] = S::dot(weights[panel], input, self.sums[row][panel]);
        }
    }

    #[inline(always)]
    unsafe fn add_plainly(&mut self, pair: usize) {
        let weights = self.weights(pair);
        for row in 0..ROWS {
            self.add_to_row(row, pair, &weights);
        }
    }

    /// `surplus` gets the sums of `ab`.
    #[inline(always)]
    unsafe fn add_trio(&mut self, pair: usize, surplus: &mut [S::Vector; PANELS]) {
        let (a, b, third) = (self.weights(pair), self.weights(pair + 1), self.weights(pair + 2));
        unrolled!(row < ROWS, in [0 1 2 3 4 5 6 7 8 9], {
            let (x, y) = (self.input(row, pair), self.input(row, pair + 1));
            for panel in 0..PANELS {
                let (first, second) = (S::add_halves(a[panel], y), S::add_halves(b[panel], x));
                self.sums[row][panel] = S::dot(first, second, self.sums[row][panel]);
            }
            // That of another row, which does not wait for the product above.
            self.add_to_row((row + ROWS / 2) % ROWS, pair + 2, &third);
        });
        for panel in 0..PANELS {
            surplus[panel] = S::dot(a[panel], b[panel], surplus[panel]);
        }
    }

    #[inline(always)]
    unsafe fn advance(&mut self) {
        (self.inputs, self.lines) = (self.inputs.add(ROWS * RUN_PAIRS), self.lines.add(RUN_PAIRS * LANES));
    }

    /// Of the tile's part of the upcoming weights, a line in each panel.
    #[inline(always)]
    fn fetch_upcoming(&self, offset: usize) {
        let Tile { upcoming, panel_stride, .. } = *self.tile;
        for panel in 0..PANELS {
            prefetch::<false, _>(upcoming.wrapping_add(4 * panel * panel_stride + offset));
        }
    }

    #[inline(always)]
    unsafe fn add_runs_in_trios(&mut self, first: usize, runs: usize, input_surplus: *const u32) {
        let mut surplus = [S::splat(0.0); PANELS];
        let step = self.tile.upcoming_step;
        for start in (0..runs).map(|run| first + run * RUN_PAIRS) {
            let mut due = start * step;
            unrolled!(trio < TRIOS, in [0 1 2 3 4], {
                while due < (start + 3 * trio + 4) * step {
                    self.fetch_upcoming(due);
                    due += LINE_BYTES;
                }
                self.add_trio(3 * trio, &mut surplus);
            });
            self.add_plainly(3 * TRIOS);
            self.advance();
        }
        for row in 0..ROWS {
            let of_input = S::splat_word(input_surplus.add(row).read());
            for panel in 0..PANELS {
                let sum = &mut self.sums[row][panel];
                *sum = S::subtract_words(S::subtract_words(*sum, surplus[panel]), of_input);
            }
        }
    }

    /// Of one run.
    #[inline(always)]
    unsafe fn add_streaming(&mut self, start: usize, pairs: usize) {
        let ahead = S::STREAMED_LINES / if ROWS == 1 { PANELS } else { 4 };
        for pair in 0..pairs {
            for panel in 0..PANELS {
                prefetch::<true, _>(self.lines.wrapping_add(panel * self.tile.panel_stride + (pair + ahead) * LANES));
            }
            if !self.tile.is_alone {
                self.fetch_upcoming((start + pair) * self.tile.upcoming_step);
            }
            self.add_plainly(pair);
        }
    }
}

#[inline(always)]
unsafe fn pack_span<S: Integers>(values: &[f32], row: usize, rows: usize, out: &mut [u32]) {
    let mut runs = [[0u32; RUN_PAIRS]; SPAN_PAIRS / RUN_PAIRS];
    out[row] = fix_input::<S>(values, LARGEST_ADDEND, bytemuck::cast_slice_mut(&mut runs)).to_bits();
    let (mut with_next, mut lanes) = (S::splat(0.0), [0u32; LANES]);
    for run in &runs[..values.len() / (2 * RUN_PAIRS)] {
        let run = S::load(run.as_ptr().cast());
        with_next = S::dot(run, S::next_lanes(run), with_next);
    }
    S::store(lanes.as_mut_ptr().cast(), with_next);
    out[rows + row] = (0..TRIOS).fold(0, |sum, trio| lanes[3 * trio].wrapping_add(sum));
    let lines = out[HEAD_WORDS * rows..].as_chunks_mut::<RUN_PAIRS>().0;
    for run in 0..values.len().div_ceil(2 * RUN_PAIRS) {
        lines[run * rows + row] = runs[run];
    }
}

impl<S: Integers> Arithmetic for Winograd<S> {
    type Simd = S;

    /// Two panels' sums and surplus, and three pairs of their weights, leave four registers of 32.
    const TILE_ROWS: usize = 10;
    const STREAMS_LONE_ROW: bool = true;

    /// Equal tiles fetch the upcoming weights at an even pace.
    #[inline(always)]
    fn height(rows: usize) -> usize {
        rows.div_ceil(rows.div_ceil(Self::TILE_ROWS))
    }

    #[inline(always)]
    fn input_words(pairs: usize) -> usize {
        pairs.next_multiple_of(RUN_PAIRS) + HEAD_WORDS * pairs.div_ceil(SPAN_PAIRS)
    }

    #[inline(always)]
    fn panel_words(pairs: usize) -> usize {
        Int16::<S>::panel_words(pairs)
    }

    #[inline(always)]
    unsafe fn pack_row(values: &[f32], row: usize, rows: usize, out: &mut [u32]) {
        let ((whole, rest), mut spans) = (values.as_chunks::<SPAN>(), out.chunks_mut(rows * (HEAD_WORDS + SPAN_PAIRS)));
        // Whole spans have code of their own, without loops.
        for (values, out) in whole.iter().zip(&mut spans) {
            pack_span::<S>(values, row, rows, out);
        }
        if !rest.is_empty() {
            pack_span::<S>(rest, row, rows, spans.next().expect("a tile has room for its rows"));
        }
    }

    #[inline(always)]
    unsafe fn multiply_tile<const ROWS: usize, const PANELS: usize>(tile: Tile) {
        for first in (0..tile.pairs).step_by(SPAN_PAIRS) {
            let head = tile.input.add(ROWS * Self::input_words(first));
            let scales = tile.weights.add(Self::panel_words(first - first % GROUP_PAIRS));
            let (inputs, lines) = (head.add(HEAD_WORDS * ROWS), scales.add((1 + first % GROUP_PAIRS) * LANES));
            let mut span =
                Span::<S, ROWS, PANELS> { tile: &tile, sums: [[S::splat(0.0); PANELS]; ROWS], inputs, lines };
            let pairs = SPAN_PAIRS.min(tile.pairs - first);
            if const { ROWS >= LEAST_ROWS && PANELS == 2 } && !tile.is_alone {
                span.add_runs_in_trios(first, pairs / RUN_PAIRS, head.add(ROWS));
            } else {
                for run in 0..pairs / RUN_PAIRS {
                    span.add_streaming(first + run * RUN_PAIRS, RUN_PAIRS);
                    span.advance();
                }
            }
            span.add_streaming(first + pairs - pairs % RUN_PAIRS, pairs % RUN_PAIRS);
            add_scaled::<S, ROWS, PANELS>(&tile, &span.sums, head, scales, tile.resumes || first > 0);
        }
    }
}
