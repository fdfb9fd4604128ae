//! The operations of a mixture of experts. The host never learns a route: every grid depends only on the number of
//! rows, so a graph can repeat it.

use std::sync::Arc;

use rouse_backend::Precision::{Full, Half};
use rouse_backend::{Allocation, ExpertInput, Format, Mixture, Result};
use rouse_conformance::Operation;

use crate::Cuda;
use crate::buffer::Buffer;
use crate::driver::{Address, Addresses, Context, Region};
use crate::kernels::{WARP, launch, spread};
use crate::store::Weights;

/// The outputs of a warp of `project_shares`, the warps of a block, and the rows of a share that is no expert's.
const WARP_OUTPUTS: usize = 16;
const WARPS: usize = 4;
const SHARE_ROWS: usize = 32;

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
    bias: Option<&Weights>,
    out: &mut Buffer,
) -> Result<()> {
    assert!(out.width.is_multiple_of(WARP_OUTPUTS));
    let (input, tokens) = match input {
        ExpertInput::Tokens(input) => (input, routes.at(List::Tokens)),
        ExpertInput::Grouped(input) => (input, 0),
    };
    let shares =
        Shares { count: routes.mixture.experts, starts: routes.at(List::Starts), tokens, rows: routes.choices() };
    shares.project(cuda, input, matrix, bias, out)
}

/// cuBLASLt cannot take a narrow matrix, so that is projected as if it were the only expert.
pub fn project_alone(
    cuda: &Cuda,
    input: &Buffer,
    matrix: &Weights,
    bias: Option<&Weights>,
    out: &mut Buffer,
) -> Result<()> {
    let shares = Shares { count: input.rows.div_ceil(SHARE_ROWS), starts: 0, tokens: 0, rows: input.rows };
    shares.project(cuda, input, matrix, bias, out)
}

/// As `weights.cuh` has them.
struct Shares {
    count: usize,
    starts: Address,
    tokens: Address,
    rows: usize,
}

impl Shares {
    fn project(
        &self,
        cuda: &Cuda,
        input: &Buffer,
        matrix: &Weights,
        bias: Option<&Weights>,
        out: &mut Buffer,
    ) -> Result<()> {
        let (&Self { count, starts, tokens, rows }, kernels) = (self, &cuda.kernels);
        let (kernel, format) = match matrix.format {
            Format::Bf16 | Format::Int16 | Format::SplitInt16 | Format::Int8 => (&kernels.project_bf16, 0usize),
            Format::Fp8 => (&kernels.project_fp8, 1),
            Format::Mxfp4 => (&kernels.project_mxfp4, 2),
        };
        let (columns, outputs, bias) = (input.width, out.width, bias.map_or(0, |bias| bias.address));
        let (input, matrix, out) = (input.address(Half), matrix.address, out.fill(rows, Half));
        if cuda.plain.contains(&Operation::Experts) {
            let (blocks, threads) = spread(outputs);
            return launch!(
                kernels.plain_project_shares, [blocks, count], threads;
                input, tokens, starts, rows, matrix, bias, columns, outputs, out, format,
            );
        }
        let grid = [outputs.div_ceil(WARPS * WARP_OUTPUTS), count];
        launch!(kernel, grid, WARPS * WARP; input, tokens, starts, rows, matrix, bias, columns, outputs, out)
    }
}

pub fn mix(cuda: &Cuda, routes: &Routes, grouped: &Buffer, out: &mut Buffer) -> Result<()> {
    let (width, (blocks, threads)) = (out.width, spread(out.width));
    launch!(
        cuda.kernels.mix_experts, [blocks, routes.rows], threads;
        grouped.address(Half), routes.at(List::Places), routes.at(List::Weights), routes.mixture.active, width,
        out.fill(routes.rows, Half),
    )
}
