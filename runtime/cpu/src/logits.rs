//! Logits for only the tokens that can be picked. Inside a tool's name or a key, a mask leaves a handful. A greedy pick needs
//! only those whose upper bound reaches some allowed logit.

use rouse_backend::SampleSpec;

use crate::buffer::Buffer;
use crate::kernels::{LANES, Projection};
use crate::likeliest::{is_plainly_greedy, likeliest, panels_reaching};

/// A row that needs more than one panel in this many shares the reading of all of them with the other such rows.
const SPARSE: usize = 8;
/// A greedy row that needs more than one in this many is worth a place among rows that are screened anyway.
const SPARSER: usize = 32;
/// Beside the size of a logit, more than a difference that could vanish when logits are scaled.
const MARGIN: f32 = 4.0 * f32::EPSILON;

/// `None` if it needs many.
fn needed_panels(spec: &SampleSpec<'_>, panels: usize) -> Option<Vec<usize>> {
    let mask = spec.mask.filter(|mask| spec.logprobs.is_none() && 2 * mask.len() >= panels)?;
    let mut needed = Vec::new();
    for (index, word) in mask.iter().enumerate().filter(|(_, word)| **word != 0) {
        let has_token = |panel: &usize| *panel < panels && (word >> (panel % 2 * LANES)) as u16 != 0;
        needed.extend((2 * index..2 * index + 2).filter(has_token));
        if needed.len() > panels / SPARSE {
            return None;
        }
    }
    Some(needed)
}

/// Leaves bounds in `out`, but logits wherever a greedy pick could fall. `None` if the bounds rule out too little.
fn screen(
    projection: &Projection<'_>,
    input: &[&[f32]],
    masks: &[&[u32]],
    packed: &mut [u32],
    out: &mut [f32],
) -> Option<()> {
    let (&Projection { kernels, threads, .. }, tokens) = (projection, projection.outputs());
    let (stride, mut panels) = (tokens.next_multiple_of(LANES), vec![Vec::new(); input.len()]);
    projection.bounds().run(input, packed, out);

    let mut favourites = vec![None; input.len()];
    threads.for_each(out.chunks_exact(stride).zip(&mut favourites), 1, |row, (bounds, favourite)| {
        *favourite = likeliest(kernels, &bounds[..tokens], 1.0, masks[row]);
    });
    let favourites: Vec<usize> = favourites.into_iter().collect::<Option<_>>()?;
    panels.iter_mut().zip(&favourites).for_each(|(panels, token)| panels.push(token / LANES));
    projection.run_on(&panels, input, packed, out);

    threads.for_each(out.chunks_exact(stride).zip(&mut panels), 1, |row, (bounds, panels)| {
        let logit = bounds[favourites[row]];
        *panels = panels_reaching(kernels, &bounds[..tokens], logit - logit.abs() * MARGIN, masks[row]);
        panels.retain(|panel| *panel != favourites[row] / LANES);
    });
    let are_few = panels.iter().map(Vec::len).sum::<usize>() <= stride / LANES;
    are_few.then(|| projection.run_on(&panels, input, packed, out))
}

pub fn project(
    projection: &Projection<'_>,
    input: &Buffer,
    specs: &[SampleSpec<'_>],
    packed: &mut [u32],
    out: &mut Buffer,
) {
    let stride = out.stride();
    let mut needs: Vec<_> = specs.iter().map(|spec| needed_panels(spec, stride / LANES)).collect();
    let wide = Vec::from_iter(specs.iter().zip(&needs).filter(|(_, need)| need.is_none()).map(|(spec, _)| spec));
    let screens = (1..=projection.bounded_rows()).contains(&wide.len()) && wide.iter().all(|it| is_plainly_greedy(it));
    if screens {
        let has_many = |need: &Option<Vec<usize>>| need.as_ref().is_some_and(|it| it.len() > stride / LANES / SPARSER);
        let joining = specs.iter().zip(&mut needs).filter(|(spec, need)| is_plainly_greedy(spec) && has_many(need));
        joining.take(projection.bounded_rows() - wide.len()).for_each(|(_, need)| *need = None);
    }
    // The rows that need many panels lie first.
    let (wide, narrow): (Vec<usize>, Vec<usize>) = (0..specs.len()).partition(|row| needs[*row].is_none());
    let (of_wide, of_narrow) = out.resize(specs.len()).split_at_mut(wide.len() * stride);
    let [wide_input, narrow_input] =
        [&wide, &narrow].map(|rows| Vec::from_iter(rows.iter().map(|row| input.row(*row))));

    let masks = Vec::from_iter(wide.iter().map(|row| specs[*row].mask.unwrap_or_default()));
    if !screens || screen(projection, &wide_input, &masks, packed, of_wide).is_none() {
        projection.run(&wide_input, packed, of_wide);
    }
    projection.run_on(&Vec::from_iter(needs.into_iter().flatten()), &narrow_input, packed, of_narrow);

    let mut places = vec![0; specs.len()];
    wide.into_iter().chain(narrow).enumerate().for_each(|(place, row)| places[row] = place);
    out.arrange(places);
}
