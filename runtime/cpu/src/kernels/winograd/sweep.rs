//! The order in which several tiles meet the weights.
//!
//! With all four vector units busy, no time is left to wait for the second cache. So a span of two panels stays in the first
//! while every tile meets it, and whatever comes next is fetched on the way.

use std::mem::MaybeUninit;
use std::ops::Range;

use super::split::{Joined, join_span};
use super::sums::{Span, Sums};
use super::{LONE_ROWS, SPAN_WORDS, TILE_PANELS, TILE_ROWS, Winograd};
use crate::kernels::gemm::{Arithmetic, BLOCK_PAIRS, BLOCK_WORDS, Rows, Task, block_rows, multiply_in_groups};
use crate::kernels::int8::add_scaled;
use crate::kernels::int16::SPAN_PAIRS;
use crate::kernels::simd::{LANES, Vnni, prefetch, prefetch_to_write, with_constant};

const LINE_BYTES: usize = 4 * LANES;
const MOST_ROWS: usize = block_rows(SPAN_WORDS * BLOCK_PAIRS / SPAN_PAIRS).next_multiple_of(TILE_ROWS);

#[repr(align(64))]
struct Between(#[expect(dead_code, reason = "it is read by its address")] [[f32; TILE_PANELS * LANES]; MOST_ROWS]);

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
unsafe fn meet<S: Vnni, const ROWS: usize, const FINDS_SURPLUS: bool>(
    Meeting { head, mut upcoming, earlier, out }: Meeting,
    span: &Span,
    surplus: &mut [S::Vector; TILE_PANELS],
) {
    let (mut sums, trios) = (Sums::<S, ROWS, TILE_PANELS>::new(head, span), span.pairs / 3);
    let mut found = [S::splat(0.0); TILE_PANELS];
    for row in (0..ROWS).filter(|_| S::TRADES) {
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
    for row in (0..ROWS).filter(|_| S::TRADES) {
        for panel in 0..TILE_PANELS {
            sums.values[row][panel] = S::subtract_words(sums.values[row][panel], surplus[panel]);
        }
    }
    add_scaled::<S, ROWS, TILE_PANELS>(&sums.values, head, span.scales, span.panel_stride, earlier, out);
}

/// All rows times two panels, over some spans. Between those, the sums lie close together in `between`. `after` is what the
/// thread reads next.
#[inline(always)]
unsafe fn sweep<S: Vnni, const IS_SPLIT: bool>(
    task: &Task,
    panel: usize,
    spans: Range<usize>,
    between: Rows,
    after: Span,
) {
    let mut room = MaybeUninit::<Joined>::uninit();
    let (height, row_words) = (Winograd::<S>::height(task.rows), Winograd::<S>::input_words(task.pairs));
    let (tiles, panel_stride) = (task.rows.div_ceil(height), after.panel_stride);
    assert!(2 * height > LONE_ROWS, "only so high a tile has code to find the surplus");
    let own = |index: usize| {
        Span::new::<S>(task.weights.add(panel * panel_stride), panel_stride, index * SPAN_PAIRS, task.pairs)
    };
    let head = |row: usize, index| task.input.add(row * row_words + height.min(task.rows - row) * index * SPAN_WORDS);
    let out = Rows { first: task.out.add(panel * LANES), stride: task.out_stride };
    for index in spans.clone() {
        let span = if IS_SPLIT { join_span::<S>(&own(index), room.as_mut_ptr()) } else { own(index) };
        let is_last = index + 1 == spans.end;
        let (next, next_index) = if is_last { (after, spans.start) } else { (own(index + 1), index + 1) };
        // From a line early, where a group's first span has the scales. With few tiles there are fewer trios than lines,
        // so each fetches two of a panel, and no input.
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
                match const { S::TRADES && 2 * ROWS > LONE_ROWS } && tile == 0 {
                    true => meet::<S, ROWS, true>(meeting, &span, &mut surplus),
                    false => meet::<S, ROWS, false>(meeting, &span, &mut surplus),
                }
            });
        }
    }
}

/// `A`'s own tiles take an odd last panel, and a task of up to `lone_rows`.
#[inline(always)]
pub unsafe fn multiply<S: Vnni, A: Arithmetic, const IS_SPLIT: bool>(task: &Task, lone_rows: usize) {
    let (spans, panel_stride) = (task.pairs.div_ceil(SPAN_PAIRS), A::panel_words(task.pairs));
    let panels = if task.rows > lone_rows { task.panels - task.panels % TILE_PANELS } else { 0 };
    if panels < task.panels {
        let (weights, out) = (task.weights.add(panels * panel_stride), task.out.add(panels * LANES));
        multiply_in_groups::<A>(&Task { weights, panels: task.panels - panels, out, ..*task });
    }
    if panels == 0 {
        return;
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
            sweep::<S, IS_SPLIT>(task, panel, first..end, between, after);
        }
    }
}
