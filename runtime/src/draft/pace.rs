//! What another row costs a step, and so how likely a draft token must be to earn one.
//!
//! A step of few rows takes as long as reading the weights, and one of many as long as its arithmetic. Its time is taken
//! to be in proportion to `hypot(free_rows, rows)`, and `free_rows` is measured.

use std::time::Duration;

use crate::meter::Ratio;

/// A step of no more rows than this shows the time to read the weights, and a larger one the time for a row.
const FEW_ROWS: usize = 2;
/// How far the measure may lie from the back end's own estimate. Too low a one would never be corrected.
const MAX_FACTOR: f32 = 2.5;

#[derive(Default)]
pub struct Pace {
    reading: Ratio,
    row: Ratio,
    /// The seconds of any step, and of a draft model's pass.
    step: Ratio,
    proposal: Ratio,
}

#[derive(Clone, Copy)]
pub struct Price {
    free_rows: f32,
}

impl Pace {
    /// Of a step that only decodes.
    pub fn step(&mut self, rows: usize, took: Duration) {
        let seconds = took.as_secs_f32();
        self.step.add(seconds, 1.0);
        if rows <= FEW_ROWS {
            self.reading.add(seconds, 1.0);
        } else if let Some(reading) = self.reading.get() {
            self.row.add((seconds * seconds - reading * reading).max(0.0).sqrt(), rows as f32);
        }
    }

    pub fn proposal(&mut self, took: Duration) {
        self.proposal.add(took.as_secs_f32(), 1.0);
    }

    /// How much longer a pass of the draft model makes a step. It is free until it has been measured.
    pub fn proposal_share(&self) -> f32 {
        self.proposal.get().zip(self.step.get()).map_or(0.0, |(proposal, step)| proposal / step.max(f32::MIN_POSITIVE))
    }

    pub fn price(&self, estimate: usize) -> Price {
        let (estimate, both) = (estimate as f32, self.reading.get().zip(self.row.get()));
        let measured = both.map_or(estimate, |(reading, row)| reading / row.max(f32::MIN_POSITIVE));
        Price { free_rows: measured.clamp(estimate / MAX_FACTOR, estimate * MAX_FACTOR) }
    }
}

impl Price {
    /// The chance above which one more row raises the tokens a second, in a step of `rows` that should give `tokens`.
    pub fn least_chance(self, rows: usize, tokens: f32) -> f32 {
        let time = |rows: usize| self.free_rows.hypot(rows as f32);
        tokens * (time(rows + 1) / time(rows) - 1.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_row_is_cheap_in_a_small_step_and_costs_a_whole_token_in_a_full_one() {
        let chances =
            |pace: &Pace| [1, 8, 200].map(|rows| (pace.price(4).least_chance(rows, rows as f32) * 100.0) as u32);
        let mut pace = Pace::default();
        assert_eq!(chances(&pace), [8, 80, 99]);
        // The weights take as long as eight rows.
        pace.step(1, Duration::from_millis(8));
        pace.step(6, Duration::from_millis(10));
        assert_eq!(chances(&pace), [2, 51, 99]);
    }
}
