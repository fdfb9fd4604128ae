//! The products of one tile and one span, which stay in registers.

use super::HEAD_WORDS;
use crate::kernels::gemm::Arithmetic;
use crate::kernels::int16::{GROUP_PAIRS, Int16, SPAN_PAIRS};
use crate::kernels::simd::{Integers, LANES, Vnni, unrolled};

/// Some panels' weights for one span of columns.
#[derive(Clone, Copy)]
pub struct Span {
    pub scales: *const u32,
    pub lines: *const u32,
    pub panel_stride: usize,
    pub pairs: usize,
}

impl Span {
    /// From the pair `first` on, of panels that have `pairs`. They need not exist.
    #[inline(always)]
    pub fn new<S: Integers>(weights: *const u32, panel_stride: usize, first: usize, pairs: usize) -> Self {
        let scales = weights.wrapping_add(Int16::<S>::panel_words(first - first % GROUP_PAIRS));
        let lines = scales.wrapping_add((1 + first % GROUP_PAIRS) * LANES);
        Self { scales, lines, panel_stride, pairs: SPAN_PAIRS.min(pairs - first) }
    }
}

/// A tile's sums over one span, as they go through its pairs.
pub struct Sums<S: Integers, const ROWS: usize, const PANELS: usize> {
    pub values: [[S::Vector; PANELS]; ROWS],
    inputs: *const u32,
    pub lines: *const u32,
    panel_stride: usize,
}

impl<S: Vnni, const ROWS: usize, const PANELS: usize> Sums<S, ROWS, PANELS> {
    #[inline(always)]
    pub unsafe fn new(head: *const u32, &Span { lines, panel_stride, .. }: &Span) -> Self {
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
    unsafe fn advance(&mut self, pairs: usize) {
        (self.inputs, self.lines) = (self.inputs.add(pairs), self.lines.add(pairs * LANES));
    }

    #[inline(always)]
    pub unsafe fn add_pair(&mut self) {
        let weights = self.weights(0);
        add_pair::<S, ROWS, PANELS>(&mut self.values, &weights, self.inputs, SPAN_PAIRS);
        self.advance(1);
    }

    /// `surplus` gets the sums of `ab`, if they are to be found.
    #[inline(always)]
    pub unsafe fn add_trio<const FINDS_SURPLUS: bool>(&mut self, surplus: &mut [S::Vector; PANELS]) {
        if !S::TRADES {
            unrolled!(_pair < 3, in [0 1 2], self.add_pair());
            return;
        }
        let trio = [self.weights(0), self.weights(1), self.weights(2)];
        add_trio::<S, ROWS, PANELS>(&mut self.values, &trio, self.inputs, [SPAN_PAIRS, 1]);
        for panel in (0..PANELS).filter(|_| FINDS_SURPLUS) {
            surplus[panel] = S::dot(trio[0][panel], trio[1][panel], surplus[panel]);
        }
        self.advance(3);
    }
}

#[inline(always)]
unsafe fn add_to_row<S: Integers, const PANELS: usize>(
    sums: &mut [S::Vector; PANELS],
    weights: &[S::Vector; PANELS],
    input: *const u32,
) {
    let input = input.read();
    for panel in 0..PANELS {
        sums[panel] = S::dot_integers(weights[panel], input, sums[panel]);
    }
}

#[inline(always)]
pub unsafe fn add_pair<S: Integers, const ROWS: usize, const PANELS: usize>(
    sums: &mut [[S::Vector; PANELS]; ROWS],
    weights: &[S::Vector; PANELS],
    inputs: *const u32,
    row_stride: usize,
) {
    for row in 0..ROWS {
        add_to_row::<S, PANELS>(&mut sums[row], weights, inputs.add(row * row_stride));
    }
}

/// Of three pairs, the first two share a multiplication. That keeps two multipliers and two adders busy.
#[inline(always)]
pub unsafe fn add_trio<S: Integers, const ROWS: usize, const PANELS: usize>(
    sums: &mut [[S::Vector; PANELS]; ROWS],
    [a, b, third]: &[[S::Vector; PANELS]; 3],
    inputs: *const u32,
    [row_stride, pair_stride]: [usize; 2],
) {
    let input = |row: usize, pair: usize| inputs.add(row * row_stride + pair * pair_stride);
    unrolled!(row < ROWS, in [0 1 2 3 4 5 6 7 8 9], {
        let (x, y) = (S::splat_word(input(row, 0).read()), S::splat_word(input(row, 1).read()));
        for panel in 0..PANELS {
            sums[row][panel] = S::dot(S::add_halves(a[panel], y), S::add_halves(b[panel], x), sums[row][panel]);
        }
        // That of another row, which does not wait for the product above.
        let other = (row + ROWS / 2) % ROWS;
        add_to_row::<S, PANELS>(&mut sums[other], third, input(other, 2));
    });
}
