//! The operations of a mixture of experts. The host never learns a route: every grid depends only on the number of
//! rows, so a graph can repeat it.

use std::sync::Arc;

use rouse_backend::Precision::{Full, Half};
use rouse_backend::{Allocation, ExpertInput, Mixture, Result};
use rouse_conformance::Operation;

use crate::Cuda;
use crate::buffer::Buffer;
use crate::driver::{Address, Addresses, Context, Region};
use crate::kernels::{WARP, launch, spread};
use crate::store::Weights;

/// The outputs of a warp of `project_experts`, and the warps of a block.
const WARP_OUTPUTS: usize = 16;
const WARPS: usize = 4;

/// Lists of 4-byte items, which `experts.cu` describes.
pub struct Routes {
    mixture: Mixture,
    region: Region,
    max_choices: usize,
    rows: usize,
}

#[derive(Clone, Copy)]
enum List {
    Experts,
    Weights,
    Places,
    Tokens,
    Starts,
}

impl Allocation for Routes {
    fn measured_bytes(&self) -> u64 {
        self.region.mapped_bytes() as u64
    }
}

impl Routes {
    pub(crate) fn new(context: &Arc<Context>, addresses: &Addresses, mixture: Mixture, rows: usize) -> Result<Self> {
        let max_choices = rows * mixture.active;
        let region = addresses.take_whole(context, 4 * (List::Starts as usize * max_choices + mixture.experts + 1))?;
        Ok(Self { mixture, region, max_choices, rows: 0 })
    }

    fn at(&self, list: List) -> Address {
        self.region.start() + (4 * list as usize * self.max_choices) as u64
    }

    fn choices(&self) -> usize {
        self.rows * self.mixture.active
    }
}

pub fn route(cuda: &Cuda, scores: &Buffer, routes: &mut Routes) -> Result<()> {
    routes.rows = scores.rows;
    assert!(routes.choices() <= routes.max_choices);
    let Mixture { experts, active, normalises } = routes.mixture;
    launch!(
        cuda.kernels.choose_experts, [routes.rows, 1], WARP;
        scores.address(Full), scores.stride(), experts, active, usize::from(normalises),
        routes.at(List::Experts), routes.at(List::Weights),
    )?;
    launch!(
        cuda.kernels.group_choices, [experts, 1], WARP;
        routes.at(List::Experts), routes.choices(), active,
        routes.at(List::Places), routes.at(List::Tokens), routes.at(List::Starts),
    )
}

pub fn project(
    cuda: &Cuda,
    routes: &Routes,
    input: ExpertInput<'_, Cuda>,
    matrix: &Weights,
    out: &mut Buffer,
) -> Result<()> {
    let (input, tokens) = match input {
        ExpertInput::Tokens(input) => (input, routes.at(List::Tokens)),
        ExpertInput::Grouped(input) => (input, 0),
    };
    let outputs = out.width;
    assert!(outputs.is_multiple_of(WARP_OUTPUTS));
    let (kernel, (blocks, threads)) = if cuda.plain.contains(&Operation::Experts) {
        (&cuda.kernels.plain_project_experts, spread(outputs))
    } else {
        (&cuda.kernels.project_experts, (outputs.div_ceil(WARPS * WARP_OUTPUTS), WARPS * WARP))
    };
    launch!(
        kernel, [blocks, routes.mixture.experts], threads;
        input.address(Half), tokens, routes.at(List::Starts), matrix.address, input.width, outputs,
        out.fill(routes.choices(), Half),
    )
}

pub fn mix(cuda: &Cuda, routes: &Routes, grouped: &Buffer, out: &mut Buffer) -> Result<()> {
    let (width, (blocks, threads)) = (out.width, spread(out.width));
    launch!(
        cuda.kernels.mix_experts, [blocks, routes.rows], threads;
        grouped.address(Half), routes.at(List::Places), routes.at(List::Weights), routes.mixture.active, width,
        out.fill(routes.rows, Half),
    )
}
