//! The products of one tile and one span, which stay in registers.

use super::HEAD_WORDS;
use crate::kernels::gemm::Arithmetic;
use crate::kernels::int16::{GROUP_PAIRS, Int16, SPAN_PAIRS};
use crate::kernels::simd::{Integers, LANES};

/// A loop whose body is too long for the compiler to unroll, which would leave the sums in memory.
macro_rules! unrolled {
    ($name:ident < $count:expr, in [$($value:literal)*], $body:expr) => {
        $(if $value < $count {
            let $name: usize = $value;
            $body
        })*
    };
}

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

impl<S: Integers, const ROWS: usize, const PANELS: usize> Sums<S, ROWS, PANELS> {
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
    pub unsafe fn add_pair(&mut self) {
        let weights = self.weights(0);
        for row in 0..ROWS {
            self.add_to_row(row, 0, &weights);
        }
        self.advance(1);
    }

    /// Of three pairs, the first two share a multiplication. That keeps two multipliers and two adders busy. `surplus` gets
    /// the sums of `ab`, if they are to be found.
    #[inline(always)]
    pub unsafe fn add_trio<const FINDS_SURPLUS: bool>(&mut self, surplus: &mut [S::Vector; PANELS]) {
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
