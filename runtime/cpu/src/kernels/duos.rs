//! Int16 weights by [Winograd's product](super::winograd), for a set with few registers and no fused dot product.
//!
//! There a *duo* of pairs takes as many instructions as a plain product, but only one in four needs a multiplier, and so fewer
//! wait. A span of weights stays in the first cache while every tile meets it.
#![allow(unsafe_op_in_unsafe_fn, clippy::needless_range_loop)]

use std::mem::MaybeUninit;
use std::ops::Range;

use super::gemm::{
    Arithmetic, BLOCK_PAIRS, BLOCK_WORDS, GROUP_PANELS, MAX_TILE_ROWS, Rows, Task, Tile, block_rows, multiply_in_groups,
};
use super::int8::add_scaled;
use super::int16::{Int16, RUN_PAIRS, SPAN_PAIRS};
use super::simd::{Integers, LANES, prefetch, with_constant};
use super::winograd::Span;

/// Their sums, a duo's weights and its inputs take all 16 registers.
const TILE_ROWS: usize = 4;
/// Fewer rows wait for memory, so they multiply plainly, and get the same bits.
const LEAST_ROWS: usize = 16;
/// A tile's span starts with its rows' scales, and their sums of `xy` negated.
const HEAD_WORDS: usize = 2;
const SPAN_WORDS: usize = HEAD_WORDS + SPAN_PAIRS;
/// Of the input that meets every panel in turn. These CPUs have a smaller second cache.
const INPUT_WORDS: usize = BLOCK_WORDS / 2;
const LINE_BYTES: usize = 4 * LANES;
const MOST_ROWS: usize = block_rows(SPAN_WORDS * BLOCK_PAIRS / SPAN_PAIRS) + MAX_TILE_ROWS;

type Plain<S> = Int16<S, HEAD_WORDS>;

/// The sums of one panel over its earlier spans.
#[repr(align(64))]
struct Between(#[expect(dead_code, reason = "it is read by its address")] [[f32; LANES]; MOST_ROWS]);

/// What a tile fetches with each run: a line of input, and so many bytes of weights.
struct Upcoming {
    input: *const u32,
    weights: *const u8,
    step: usize,
}

/// The sums of `ab`.
#[inline(always)]
unsafe fn surplus<S: Integers>(span: &Span) -> S::Vector {
    let mut sums = S::splat(0.0);
    for duo in 0..span.pairs.next_multiple_of(RUN_PAIRS) / 2 {
        let lines = span.lines.add(2 * duo * LANES).cast::<f32>();
        sums = S::dot(S::load(lines), S::load(lines.add(LANES)), sums);
    }
    sums
}

#[inline(always)]
unsafe fn meet<S: Integers, const ROWS: usize>(
    head: *const u32,
    span: &Span,
    surplus: *const S::Vector,
    mut upcoming: Upcoming,
) -> [[S::Vector; 1]; ROWS] {
    let mut sums = [[S::splat(0.0)]; ROWS];
    for row in 0..ROWS {
        // Read anew, since no register is left to keep it.
        sums[row][0] = S::subtract_words(S::splat_word(head.add(ROWS + row).read()), surplus.read_volatile());
    }
    let (mut inputs, mut lines) = (head.add(HEAD_WORDS * ROWS), span.lines);
    for _ in 0..span.pairs.div_ceil(RUN_PAIRS) {
        prefetch::<true, _>(upcoming.input);
        prefetch::<false, _>(upcoming.weights);
        for pair in (0..RUN_PAIRS).step_by(2) {
            let weights = [S::load(lines.add(pair * LANES).cast()), S::load(lines.add((pair + 1) * LANES).cast())];
            for row in 0..ROWS {
                sums[row][0] = S::dot_duo(weights, inputs.add(row * RUN_PAIRS + pair), sums[row][0]);
            }
        }
        (inputs, lines) = (inputs.add(ROWS * RUN_PAIRS), lines.add(RUN_PAIRS * LANES));
        upcoming.input = upcoming.input.wrapping_add(LANES);
        upcoming.weights = upcoming.weights.wrapping_add(upcoming.step);
    }
    sums
}

/// All rows times one panel, over some spans. `after` is what the thread reads next.
#[inline(always)]
unsafe fn sweep<S: Integers>(task: &Task, panel: usize, spans: Range<usize>, between: Rows, after: Span) {
    let (row_words, stride) = (Plain::<S>::input_words(task.pairs), after.panel_stride);
    let own = |index: usize| Span::new::<S>(task.weights.add(panel * stride), stride, index * SPAN_PAIRS, task.pairs);
    let head =
        |row: usize, index| task.input.add(row * row_words + TILE_ROWS.min(task.rows - row) * index * SPAN_WORDS);
    let out = Rows { first: task.out.add(panel * LANES), stride: task.out_stride };
    for index in spans.clone() {
        let (span, is_last) = (own(index), index + 1 == spans.end);
        let (next, next_index) = if is_last { (after, spans.start) } else { (own(index + 1), index + 1) };
        let (runs, surplus) = (span.pairs.div_ceil(RUN_PAIRS), surplus::<S>(&span));
        // From a line early, where a group's first span has the scales.
        let first_line = next.lines.wrapping_sub(LANES).cast::<u8>();
        let step = ((next.pairs + 1) * LINE_BYTES).div_ceil(task.rows.div_ceil(TILE_ROWS) * runs).min(LINE_BYTES);
        let earlier = if index == spans.start { (task.adds || index > 0).then_some(out) } else { Some(between) };
        let out = if is_last { out } else { between };
        for row in (0..task.rows).step_by(TILE_ROWS) {
            let input = if row + TILE_ROWS < task.rows { head(row + TILE_ROWS, index) } else { head(0, next_index) };
            let upcoming = Upcoming { input, weights: first_line.wrapping_add(row / TILE_ROWS * runs * step), step };
            let (head, earlier) = (head(row, index), earlier.map(|rows| rows.from(row)));
            with_constant!(ROWS = TILE_ROWS.min(task.rows - row), up to TILE_ROWS, in [1 2 3 4], {
                let sums = meet::<S, ROWS>(head, &span, &surplus, upcoming);
                add_scaled::<S, ROWS, 1>(&sums, head, span.scales, stride, earlier, out.from(row));
            });
        }
    }
}

pub struct Duos<S>(std::marker::PhantomData<S>);

impl<S: Integers> Arithmetic for Duos<S> {
    type Simd = S;

    const STREAMS_LONE_ROW: bool = Plain::<S>::STREAMS_LONE_ROW;
    const FETCHES_IN_STREAMS: bool = Plain::<S>::FETCHES_IN_STREAMS;

    #[inline(always)]
    fn height(rows: usize) -> usize {
        if rows < LEAST_ROWS { Self::TILE_ROWS } else { TILE_ROWS }
    }

    #[inline(always)]
    fn group(rows: usize) -> usize {
        if rows < LEAST_ROWS { GROUP_PANELS } else { 1 }
    }

    #[inline(always)]
    fn input_words(pairs: usize) -> usize {
        Plain::<S>::input_words(pairs)
    }

    #[inline(always)]
    fn panel_words(pairs: usize) -> usize {
        Plain::<S>::panel_words(pairs)
    }

    #[inline(always)]
    unsafe fn pack_row(values: &[f32], row: usize, rows: usize, out: &mut [u32]) {
        Plain::<S>::pack_row(values, row, rows, out);
    }

    #[inline(always)]
    unsafe fn multiply(task: &Task) {
        if task.rows < LEAST_ROWS {
            return multiply_in_groups::<Self>(task);
        }
        assert!(task.rows <= MOST_ROWS);
        let (spans, stride) = (task.pairs.div_ceil(SPAN_PAIRS), Self::panel_words(task.pairs));
        let mut room = MaybeUninit::<Between>::uninit();
        let between = Rows { first: room.as_mut_ptr().cast(), stride: LANES };
        let at_once = spans.div_ceil(spans.div_ceil(INPUT_WORDS / (task.rows * SPAN_WORDS)));
        for first in (0..spans).step_by(at_once) {
            let end = spans.min(first + at_once);
            for panel in 0..task.panels {
                let next = task.after(panel..panel + 1, first * SPAN_PAIRS..end * SPAN_PAIRS, stride);
                // What is there already costs nothing to fetch.
                let (weights, pair) = next.unwrap_or((task.weights.add(panel * stride), (end - 1) * SPAN_PAIRS));
                sweep::<S>(task, panel, first..end, between, Span::new::<S>(weights, stride, pair, task.pairs));
            }
        }
    }

    #[inline(always)]
    unsafe fn multiply_tile<const ROWS: usize, const PANELS: usize>(tile: Tile) {
        Plain::<S>::multiply_tile::<ROWS, PANELS>(tile);
    }
}
