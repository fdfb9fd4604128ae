//! Int16 weights, with a third fewer multiplications, for CPUs that have adders to spare beside their multipliers.
//!
//! Winograd's inner product (1968) gets two terms from one multiplication: `(a + y)(b + x) = ax + by + ab + xy`. The sums of
//! `ab` and of `xy` each depend on one side alone, so they are subtracted once. In integers that is exact, even where a
//! sum wraps round. A lone tile waits for memory, so it multiplies plainly, and gets the same bits.
//!
//! With all four vector units busy, no time is left to wait for the second cache. So a span of two panels stays in the first
//! while every tile meets it, and whatever comes next is fetched on the way.
#![allow(unsafe_op_in_unsafe_fn, clippy::needless_range_loop)]

use std::mem::MaybeUninit;
use std::ops::Range;

use super::gemm::{Arithmetic, BLOCK_WORDS, GROUP_PANELS, Rows, Task, Tile, block_rows, multiply_in_groups};
use super::int8::{ROUNDING, add_scaled};
use super::int16::{GROUP_PAIRS, Int16, LARGEST_ADDEND, SPAN, SPAN_PAIRS, input_factor};
use super::simd::{Integers, LANES, prefetch, prefetch_to_write, with_constant};

/// Two panels' sums, and three pairs of their weights, leave six registers of 32.
const TILE_ROWS: usize = 10;
const TILE_PANELS: usize = 2;
/// A tile's span has its rows' scales, then their sums of `xy` negated, and then each row.
const HEAD_WORDS: usize = 2;
const SPAN_WORDS: usize = HEAD_WORDS + SPAN_PAIRS;
/// A factor takes a long chain of steps, so several are found side by side.
const SPANS_AT_ONCE: usize = 8;
const LINE_BYTES: usize = 4 * LANES;
const MOST_ROWS: usize = block_rows(SPAN_WORDS * GROUP_PAIRS / SPAN_PAIRS).next_multiple_of(TILE_ROWS);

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

/// Some panels' weights for one span of columns.
#[derive(Clone, Copy)]
struct Span {
    scales: *const u32,
    lines: *const u32,
    panel_stride: usize,
    pairs: usize,
}

impl Span {
    /// From the pair `first` on, of panels that have `pairs`. They need not exist.
    #[inline(always)]
    fn new<S: Integers>(weights: *const u32, panel_stride: usize, first: usize, pairs: usize) -> Self {
        let scales = weights.wrapping_add(Int16::<S>::panel_words(first - first % GROUP_PAIRS));
        let lines = scales.wrapping_add((1 + first % GROUP_PAIRS) * LANES);
        Self { scales, lines, panel_stride, pairs: SPAN_PAIRS.min(pairs - first) }
    }
}

/// A tile's sums over one span, as they go through its pairs.
struct Sums<S: Integers, const ROWS: usize, const PANELS: usize> {
    values: [[S::Vector; PANELS]; ROWS],
    inputs: *const u32,
    lines: *const u32,
    panel_stride: usize,
}

impl<S: Integers, const ROWS: usize, const PANELS: usize> Sums<S, ROWS, PANELS> {
    #[inline(always)]
    unsafe fn new(head: *const u32, &Span { lines, panel_stride, .. }: &Span) -> Self {
        Self { values: [[S::splat(0.0); PANELS]; ROWS], inputs: head.add(HEAD_WORDS * ROWS), lines, panel_stride }
    }

    #[inline(always)]
    unsafe fn weights(&self, pair: usize) -> [S::Vector; PANELS] {
        let mut weights = [S::splat(0.0); PANELS];
        for panel in 0..PANELS {
            weights[panel] = S::load(self.lines.add(panel * self.panel_stride + pair * LANES).cast());
        }
        weights
    }

    #[inline(always)]
    unsafe fn input(&self, row: usize, pair: usize) -> S::Vector {
        S::splat_word(self.inputs.add(row * SPAN_PAIRS + pair).read())
    }

    #[inline(always)]
    unsafe fn add_to_row(&mut self, row: usize, pair: usize, weights: &[S::Vector; PANELS]) {
        let input = self.input(row, pair);
        for panel in 0..PANELS {
            self.values[row][panel] = S::dot(weights[panel], input, self.values[row][panel]);
        }
    }

    #[inline(always)]
    unsafe fn advance(&mut self, pairs: usize) {
        (self.inputs, self.lines) = (self.inputs.add(pairs), self.lines.add(pairs * LANES));
    }

    #[inline(always)]
    unsafe fn add_pair(&mut self) {
        let weights = self.weights(0);
        for row in 0..ROWS {
            self.add_to_row(row, 0, &weights);
        }
        self.advance(1);
    }

    /// Of three pairs, the first two share a multiplication. That keeps two multipliers and two adders busy. `surplus` gets
    /// the sums of `ab`, if they are to be found.
    #[inline(always)]
    unsafe fn add_trio<const FINDS_SURPLUS: bool>(&mut self, surplus: &mut [S::Vector; PANELS]) {
        let (a, b, third) = (self.weights(0), self.weights(1), self.weights(2));
        unrolled!(row < ROWS, in [0 1 2 3 4 5 6 7 8 9], {
            let (x, y) = (self.input(row, 0), self.input(row, 1));
            for panel in 0..PANELS {
                let (first, second) = (S::add_halves(a[panel], y), S::add_halves(b[panel], x));
                self.values[row][panel] = S::dot(first, second, self.values[row][panel]);
            }
            // That of another row, which does not wait for the product above.
            self.add_to_row((row + ROWS / 2) % ROWS, 2, &third);
        });
        for panel in (0..PANELS).filter(|_| FINDS_SURPLUS) {
            surplus[panel] = S::dot(a[panel], b[panel], surplus[panel]);
        }
        self.advance(3);
    }
}

/// Two streams, of which a line is fetched with each trio. All are in bytes.
#[derive(Clone, Copy)]
struct Streams {
    next: *const u8,
    apart: usize,
    step: usize,
}

impl Streams {
    #[inline(always)]
    fn after(self, trios: usize) -> Self {
        Self { next: self.next.wrapping_add(trios * self.step), ..self }
    }

    #[inline(always)]
    fn fetch(&mut self) {
        prefetch::<true, _>(self.next);
        prefetch::<true, _>(self.next.wrapping_add(self.apart));
        *self = self.after(1);
    }
}

/// One tile's part in a span.
struct Meeting {
    head: *const u32,
    upcoming: [Streams; 2],
    earlier: Option<Rows>,
    out: Rows,
}

#[inline(always)]
unsafe fn meet<S: Integers, const ROWS: usize, const FINDS_SURPLUS: bool>(
    Meeting { head, mut upcoming, earlier, out }: Meeting,
    span: &Span,
    surplus: &mut [S::Vector; TILE_PANELS],
) {
    let (mut sums, trios) = (Sums::<S, ROWS, TILE_PANELS>::new(head, span), span.pairs / 3);
    let mut found = [S::splat(0.0); TILE_PANELS];
    for row in 0..ROWS {
        sums.values[row] = [S::splat_word(head.add(ROWS + row).read()); TILE_PANELS];
    }
    for row in 0..ROWS.min(trios) {
        (0..TILE_PANELS).for_each(|panel| prefetch_to_write(out.row(row).add(panel * LANES)));
        upcoming.iter_mut().for_each(Streams::fetch);
        sums.add_trio::<FINDS_SURPLUS>(&mut found);
    }
    for _ in ROWS..trios {
        upcoming.iter_mut().for_each(Streams::fetch);
        sums.add_trio::<FINDS_SURPLUS>(&mut found);
    }
    for _ in 0..span.pairs % 3 {
        sums.add_pair();
    }
    if FINDS_SURPLUS {
        *surplus = found;
    }
    for row in 0..ROWS {
        for panel in 0..TILE_PANELS {
            sums.values[row][panel] = S::subtract_words(sums.values[row][panel], surplus[panel]);
        }
    }
    add_scaled::<S, ROWS, TILE_PANELS>(&sums.values, head, span.scales, span.panel_stride, earlier, out);
}

/// All rows times two panels, over some spans. Between those, the sums lie close together in `between`. `after` is what the
/// thread reads next.
#[inline(always)]
unsafe fn sweep<S: Integers>(task: &Task, panel: usize, spans: Range<usize>, between: Rows, after: Span) {
    let (height, row_words) = (Winograd::<S>::height(task.rows), Winograd::<S>::input_words(task.pairs));
    let (tiles, panel_stride) = (task.rows.div_ceil(height), after.panel_stride);
    let own = |index: usize| {
        Span::new::<S>(task.weights.add(panel * panel_stride), panel_stride, index * SPAN_PAIRS, task.pairs)
    };
    let head = |row: usize, index| task.input.add(row * row_words + height.min(task.rows - row) * index * SPAN_WORDS);
    let out = Rows { first: task.out.add(panel * LANES), stride: task.out_stride };
    for index in spans.clone() {
        let (span, is_last) = (own(index), index + 1 == spans.end);
        let (next, next_index) = if is_last { (after, spans.start) } else { (own(index + 1), index + 1) };
        // From a line early, where a group's first span has the scales. Few tiles are too short for one line with each trio,
        // so they fetch two, and no input.
        let (trios, lines) = ((span.pairs / 3).max(1), next.pairs + 1);
        let is_hurried = lines > tiles * trios;
        let step = (lines * LINE_BYTES).div_ceil(tiles * trios).min(2 * LINE_BYTES);
        let weights = Streams { next: next.lines.wrapping_sub(LANES).cast(), apart: 4 * panel_stride, step };
        let earlier = if index == spans.start { (task.adds || index > 0).then_some(out) } else { Some(between) };
        let mut surplus = [S::splat(0.0); TILE_PANELS];
        for (tile, row) in (0..tiles).map(|tile| (tile, tile * height)) {
            let weights = weights.after(tile * trios);
            let others = if is_hurried {
                Streams { next: weights.next.wrapping_add(LINE_BYTES), ..weights }
            } else {
                let next = if tile + 1 < tiles { head(row + height, index) } else { head(0, next_index) };
                Streams { next: next.cast(), apart: LINE_BYTES, step: 2 * LINE_BYTES }
            };
            let meeting = Meeting {
                head: head(row, index),
                upcoming: [weights, others],
                earlier: earlier.map(|rows| rows.from(row)),
                out: if is_last { out } else { between }.from(row),
            };
            with_constant!(ROWS = height.min(task.rows - row), up to TILE_ROWS, in [1 2 3 4 5 6 7 8 9 10], {
                match const { 2 * ROWS > TILE_ROWS } && tile == 0 {
                    true => meet::<S, ROWS, true>(meeting, &span, &mut surplus),
                    false => meet::<S, ROWS, false>(meeting, &span, &mut surplus),
                }
            });
        }
    }
}

/// All ones for the first pair of each trio in so many pairs.
const fn firsts(pairs: usize) -> [u32; SPAN_PAIRS] {
    let (mut mask, mut pair) = ([0; SPAN_PAIRS], 0);
    while pair + 3 <= pairs {
        (mask[pair], pair) = (u32::MAX, pair + 3);
    }
    mask
}

/// Of the first values.
#[inline(always)]
unsafe fn fixed_line<S: Integers>(values: &[f32], factor: f32) -> S::Vector {
    let (low, high) = values[..2 * LANES].split_at(LANES);
    let low = S::multiply_add(S::load(low.as_ptr()), S::splat(factor), S::splat(ROUNDING));
    S::low_halves(low, S::multiply_add(S::load(high.as_ptr()), S::splat(factor), S::splat(ROUNDING)))
}

/// It reads nothing that it has written, since a store may wait for another core to give up its line.
#[inline(always)]
unsafe fn pack_span<S: Integers>(
    values: &[f32; SPAN],
    factor: f32,
    firsts: &[u32; SPAN_PAIRS],
    [row, rows]: [usize; 2],
    out: &mut [u32],
) {
    let (head, all) = out.split_at_mut(HEAD_WORDS * rows);
    let own = &mut all.as_chunks_mut::<SPAN_PAIRS>().0[row];
    let (mut current, mut sums, mut lanes) = (fixed_line::<S>(values, factor), S::splat(0.0), [0u32; LANES]);
    for pair in (0..SPAN_PAIRS).step_by(LANES) {
        let after =
            if pair + LANES < SPAN_PAIRS { fixed_line::<S>(&values[2 * (pair + LANES)..], factor) } else { current };
        S::store(own[pair..].as_mut_ptr().cast(), current);
        sums = S::dot(S::mask(current, S::load(firsts[pair..].as_ptr().cast())), S::next_lanes(current, after), sums);
        current = after;
    }
    S::store(lanes.as_mut_ptr().cast(), sums);
    (head[row], head[rows + row]) = (factor.recip().to_bits(), lanes.into_iter().fold(0, u32::wrapping_sub));
}

impl<S: Integers> Arithmetic for Winograd<S> {
    type Simd = S;

    const TILE_ROWS: usize = TILE_ROWS;
    const STREAMS_LONE_ROW: bool = true;

    /// Equal tiles fetch the upcoming weights at an even pace.
    #[inline(always)]
    fn height(rows: usize) -> usize {
        rows.div_ceil(rows.div_ceil(TILE_ROWS))
    }

    #[inline(always)]
    fn group(rows: usize) -> usize {
        if rows > TILE_ROWS { TILE_PANELS } else { GROUP_PANELS }
    }

    #[inline(always)]
    fn input_words(pairs: usize) -> usize {
        SPAN_WORDS * pairs.div_ceil(SPAN_PAIRS)
    }

    #[inline(always)]
    fn panel_words(pairs: usize) -> usize {
        Int16::<S>::panel_words(pairs)
    }

    #[inline(always)]
    unsafe fn pack_row(values: &[f32], row: usize, rows: usize, out: &mut [u32]) {
        let ((whole, rest), mut spans) = (values.as_chunks::<SPAN>(), out.chunks_mut(rows * SPAN_WORDS));
        // Whole spans have code of their own, without loops.
        for some in whole.chunks(SPANS_AT_ONCE) {
            let mut factors = [0.0; SPANS_AT_ONCE];
            for (factor, values) in factors.iter_mut().zip(some) {
                *factor = input_factor::<S>(values, LARGEST_ADDEND);
            }
            for ((values, factor), out) in some.iter().zip(factors).zip(&mut spans) {
                pack_span::<S>(values, factor, &const { firsts(SPAN_PAIRS) }, [row, rows], out);
            }
        }
        if !rest.is_empty() {
            let out = spans.next().expect("a tile has room for its rows");
            let (factor, mut padded) = (input_factor::<S>(rest, LARGEST_ADDEND), [0.0; SPAN]);
            padded[..rest.len()].copy_from_slice(rest);
            pack_span::<S>(&padded, factor, &firsts(rest.len() / 2), [row, rows], out);
        }
    }

    #[inline(always)]
    unsafe fn multiply(task: &Task) {
        #[repr(align(64))]
        struct Between(
            #[expect(dead_code, reason = "it is read by its address")] [[f32; TILE_PANELS * LANES]; MOST_ROWS],
        );

        let (spans, panel_stride) = (task.pairs.div_ceil(SPAN_PAIRS), Self::panel_words(task.pairs));
        let panels = if task.rows > TILE_ROWS { task.panels - task.panels % TILE_PANELS } else { 0 };
        if panels < task.panels {
            let (weights, out) = (task.weights.add(panels * panel_stride), task.out.add(panels * LANES));
            multiply_in_groups::<Self>(&Task { weights, panels: task.panels - panels, out, ..*task });
        }
        assert!(task.rows <= MOST_ROWS);
        let mut room = MaybeUninit::<Between>::uninit();
        let between = Rows { first: room.as_mut_ptr().cast(), stride: TILE_PANELS * LANES };
        let at_once = spans.div_ceil(spans.div_ceil(BLOCK_WORDS / (task.rows * SPAN_WORDS)));
        for first in (0..spans).step_by(at_once) {
            let end = spans.min(first + at_once);
            for panel in (0..panels).step_by(TILE_PANELS) {
                let next = task.after(panel..panel + TILE_PANELS, first * SPAN_PAIRS..end * SPAN_PAIRS, panel_stride);
                // What is there already costs nothing to fetch.
                let (weights, pair) = next.unwrap_or((task.weights.add(panel * panel_stride), (end - 1) * SPAN_PAIRS));
                let after = Span::new::<S>(weights, panel_stride, pair, task.pairs);
                sweep::<S>(task, panel, first..end, between, after);
            }
        }
    }

    /// A lone tile, or an odd last panel.
    #[inline(always)]
    unsafe fn multiply_tile<const ROWS: usize, const PANELS: usize>(tile: Tile) {
        let ahead = S::STREAMED_LINES / if ROWS == 1 { PANELS } else { 4 };
        for first in (0..tile.pairs).step_by(SPAN_PAIRS) {
            let head = tile.input.add(ROWS * Self::input_words(first));
            let span = Span::new::<S>(tile.weights, tile.panel_stride, first, tile.pairs);
            let mut sums = Sums::<S, ROWS, PANELS>::new(head, &span);
            for _ in 0..span.pairs {
                for panel in 0..PANELS {
                    prefetch::<true, _>(sums.lines.wrapping_add(panel * tile.panel_stride + ahead * LANES));
                }
                sums.add_pair();
            }
            let (earlier, out) = tile.rows(first);
            add_scaled::<S, ROWS, PANELS>(&sums.values, head, span.scales, tile.panel_stride, earlier, out);
        }
    }
}
