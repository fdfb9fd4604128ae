//! Int16 weights, with a third fewer multiplications, for CPUs that have adders to spare beside their multipliers.
//!
//! Winograd's inner product (1968) gets two terms from one multiplication: `(a + y)(b + x) = ax + by + ab + xy`. The sums of
//! `ab` and of `xy` each depend on one side alone, so they are subtracted once. In integers that is exact, even where a
//! sum wraps round. A lone tile waits for memory, so it multiplies plainly, and gets the same bits. So does every tile of
//! a set that has [no adders to spare](Vnni::TRADES), which still gains from the [order](sweep) of the work.
#![allow(unsafe_op_in_unsafe_fn, clippy::needless_range_loop)]

mod pack;
mod split;
mod sums;
mod sweep;

pub use split::{BOUNDED_ROWS, LOWER_BITS, Split, join, split};
use sums::Sums;
pub use sums::{Span, add_pair, add_trio};

use super::gemm::{Arithmetic, GROUP_PANELS, Task, Tile};
use super::int8::add_scaled;
use super::int16::{Int16, SPAN_PAIRS};
use super::simd::{LANES, Vnni, prefetch};

/// Two panels' sums, and three pairs of their weights, leave six registers of 32.
const TILE_ROWS: usize = 10;
const TILE_PANELS: usize = 2;
/// So many rows can meet four panels at once. A step of more rows is faster as two tiles, which fetch a span ahead.
const LONE_ROWS: usize = 6;
/// A tile's span has its rows' scales, then their sums of `xy` negated, and then each row.
const HEAD_WORDS: usize = 2;
const SPAN_WORDS: usize = HEAD_WORDS + SPAN_PAIRS;

pub struct Winograd<S>(std::marker::PhantomData<S>);

impl<S: Vnni> Arithmetic for Winograd<S> {
    type Simd = S;

    const TILE_ROWS: usize = TILE_ROWS;
    const STREAMS_LONE_ROW: bool = true;

    /// Equal tiles fetch the upcoming weights at an even pace.
    #[inline(always)]
    fn height(rows: usize) -> usize {
        rows.div_ceil(rows.div_ceil(TILE_ROWS).max(if rows > LONE_ROWS { 2 } else { 1 }))
    }

    #[inline(always)]
    fn group(rows: usize) -> usize {
        if rows > LONE_ROWS { TILE_PANELS } else { GROUP_PANELS }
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
        pack::pack_row::<S>(values, row, rows, out);
    }

    #[inline(always)]
    unsafe fn multiply(task: &Task) {
        sweep::multiply::<S, Self, false>(task, LONE_ROWS);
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
