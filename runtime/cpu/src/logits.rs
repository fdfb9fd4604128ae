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
    let stride = out.stride();
    let needs: Vec<_> = specs.iter().map(|spec| needed_panels(spec, stride / LANES)).collect();
    // The rows that need all panels lie first.
    let (whole, narrow): (Vec<usize>, Vec<usize>) = (0..specs.len()).partition(|row| needs[*row].is_none());
    let (of_whole, of_narrow) = out.resize(specs.len()).split_at_mut(whole.len() * stride);
    projection.run(&Vec::from_iter(whole.iter().map(|row| input.row(*row))), packed, of_whole);
    for ((row, panels), out) in narrow.iter().zip(needs.iter().flatten()).zip(of_narrow.chunks_exact_mut(stride)) {
        projection.run_on(panels, input.row(*row), packed, out);
    }
    let mut places = vec![0; specs.len()];
    whole.into_iter().chain(narrow).enumerate().for_each(|(place, row)| places[row] = place);
    out.arrange(places);
}
