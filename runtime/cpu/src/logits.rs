//! Logits for only the tokens that can be picked. Inside a tool's name or a key, a mask leaves a handful.

use rouse_backend::SampleSpec;

use crate::buffer::Buffer;
use crate::kernels::{LANES, Projection};

/// A row that needs more than one panel in this many shares the reading of all of them with the other such rows.
const SPARSE: usize = 8;

/// `None` if it needs many.
fn needed_panels(spec: &SampleSpec<'_>, panels: usize) -> Option<Vec<usize>> {
    let mask = spec.mask.filter(|mask| spec.logprobs.is_none() && 2 * mask.len() >= panels)?;
    let has_token = |panel: &usize| (mask[panel / 2] >> (panel % 2 * LANES)) as u16 != 0;
    let needed: Vec<_> = (0..panels).filter(has_token).take(panels / SPARSE + 1).collect();
    (needed.len() <= panels / SPARSE).then_some(needed)
}

pub fn project(
    projection: &Projection<'_>,
    input: &Buffer,
    specs: &[SampleSpec<'_>],
    packed: &mut [u32],
    out: &mut Buffer,
) {
    let (stride, out) = (out.stride(), out.resize(specs.len()));
    let needs: Vec<_> = specs.iter().map(|spec| needed_panels(spec, stride / LANES)).collect();
    let whole: Vec<usize> = (0..specs.len()).filter(|row| needs[*row].is_none()).collect();
    let rows: Vec<&[f32]> = whole.iter().map(|row| input.row(*row)).collect();
    projection.run(&rows, packed, &mut out[..whole.len() * stride]);
    for (from, to) in whole.into_iter().enumerate().rev().filter(|(from, to)| from != to) {
        out.copy_within(from * stride..(from + 1) * stride, to * stride);
    }
    for (row, (panels, out)) in needs.iter().zip(out.chunks_exact_mut(stride)).enumerate() {
        if let Some(panels) = panels {
            projection.run_on(panels, input.row(row), packed, out);
        }
    }
}
