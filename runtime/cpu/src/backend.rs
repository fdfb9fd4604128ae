//! The back-end trait over the kernels: each operation is split into tasks for the threads.

use std::num::NonZeroUsize;
use std::ops::{Range, RangeInclusive};

use rouse_backend::{
    AttentionShape, Backend, Batch, Bytes, Device, DeviceError, DeviceReport, ExpertInput, Format, LayerNorm,
    MatrixShape, Mixture, Norm, PackedAdapter, Packing, Precision, Result, Sample, SampleSpec, Sight, StepBudget,
    StepLimits, Token,
};

use crate::adapter::{self, Adapter};
use crate::attention::Attention;
use crate::buffer::Buffer;
use crate::experts::Routes;
use crate::kernels::{Kernels, LANES, Projection, prefetch_to_write};
use crate::kv::Kv;
use crate::matrix::{self, Matrix};
use crate::step::Step;
use crate::threads::Threads;
use crate::{logits, sampler};

/// Rows in a task of the light operations. Fewer would cost more to hand over than to compute.
const ROW_GRAIN: usize = 8;
/// For each thread, in a step of streams and prompts.
const MIXED_ROWS: usize = 60;

pub struct Cpu {
    pub(crate) kernels: Kernels,
    pub(crate) threads: Threads,
}

impl Cpu {
    pub fn new(kernels: Kernels, threads: NonZeroUsize) -> Result<Self> {
        let failed = |error| DeviceError(format!("cannot start {threads} threads: {error}; lower --threads"));
        Ok(Self { kernels, threads: Threads::new(threads.get()).map_err(failed)? })
    }

    /// A mixture of experts keeps its inputs in F32.
    fn kernels_for(&self, step: &Step) -> Kernels {
        if step.has_experts { self.kernels.unrounded() } else { self.kernels }
    }

    /// Int8 rounds its inputs alike in every set.
    fn projection<'a>(&'a self, step: &Step, matrix: &'a Matrix) -> Projection<'a> {
        let kernels = if matrix.shape().format == Format::Int8 { self.kernels } else { self.kernels_for(step) };
        kernels.projection(&self.threads, matrix)
    }
}

impl Backend for Cpu {
    type Addresses = ();
    type Store = ();
    type Matrix = Matrix;
    type Vector = Vec<f32>;
    type Buffer = Buffer;
    type Kv = Kv;
    type Step = Step;
    type Routes = Routes;
    type Adapter = Adapter;

    const DEVICE: Device = Device::Cpu;
    const COPIES_WEIGHTS: bool = false;
    const LOGITS_FOLLOW_MASKS: bool = true;
    const PACKING: &'static str = "cpu-bf16-pairs16";
    const PANEL_ROWS: usize = LANES;

    fn report(&self) -> DeviceReport {
        DeviceReport { name: format!("cpu: {} x {}", self.threads.count(), self.kernels.name()), warnings: Vec::new() }
    }

    /// Mixed steps are just large enough to run at nearly full speed, so that streams keep moving.
    fn budget(&self) -> StepBudget {
        StepBudget {
            prefill: 512,
            mixed: (MIXED_ROWS * self.threads.count().max(2)).min(512),
            free_rows: 4,
            looks_ahead: false,
        }
    }

    fn usual_format(&self) -> Format {
        self.kernels.usual_format()
    }

    fn logits_format(&self) -> Format {
        self.kernels.logits_format()
    }

    fn fault(&self) -> Option<DeviceError> {
        None
    }

    fn pack(shape: MatrixShape, panel: &mut [u8], first_row: usize, rows: &[u8]) {
        matrix::pack(shape, panel, first_row, rows);
    }

    // It computes on the host's copy of the weights, wherever that lies.

    fn pin(&self, packed: &Bytes) -> Result<Bytes> {
        Ok(packed.clone())
    }

    fn store(&self, _: &(), _: usize) -> Result<()> {
        Ok(())
    }

    fn upload(&self, _: &(), _: usize, _: &[u8]) -> Result<()> {
        Ok(())
    }

    fn upload_all(&self, _: &(), _: &Bytes) -> Result<()> {
        Ok(())
    }

    fn await_uploads(&self, _: &()) -> Result<()> {
        Ok(())
    }

    fn matrix(&self, weights: &Packing<'_, Self>, range: Range<usize>, shape: MatrixShape) -> Result<Matrix> {
        Matrix::new(weights.host.slice(range), shape)
    }

    fn vector(&self, weights: &Packing<'_, Self>, range: Range<usize>) -> Vec<f32> {
        weights.host[range].as_chunks().0.iter().map(|bytes| f32::from_le_bytes(*bytes)).collect()
    }

    fn buffer(&self, _: &(), [max_rows, width]: [usize; 2], _: Precision) -> Result<Buffer> {
        Buffer::new(max_rows, width)
    }

    /// A block takes memory only once it is written or warmed.
    fn kv(&self, _: &(), shape: &AttentionShape, blocks: RangeInclusive<usize>) -> Result<Kv> {
        Kv::new(shape, blocks)
    }

    fn step(&self, _: &(), shape: &AttentionShape, limits: StepLimits) -> Result<Step> {
        Step::new(shape, limits)
    }

    fn routes(&self, _: &(), mixture: Mixture, _: usize) -> Result<Routes> {
        Ok(Routes::new(mixture))
    }

    fn resize_kv(&self, kv: &mut Kv, blocks: usize) -> Result<()> {
        kv.trim(blocks)
    }

    fn warm_kv(&self, kv: &mut Kv) -> bool {
        kv.warm(&self.threads)
    }

    fn copy_block(&self, kv: &mut Kv, from: u32, to: u32) -> Result<()> {
        kv.write_block(to, &kv.read_block(from));
        Ok(())
    }

    fn read_block(&self, kv: &Kv, block: u32) -> Result<Vec<u8>> {
        Ok(kv.read_block(block))
    }

    fn write_block(&self, kv: &mut Kv, block: u32, content: &[u8]) -> Result<()> {
        kv.write_block(block, content);
        Ok(())
    }

    fn adapter(&self, packed: &PackedAdapter) -> Result<Adapter> {
        Adapter::new(packed)
    }

    fn write_rows(&self, buffer: &mut Buffer, values: &[f32]) -> Result<()> {
        let rows = values.chunks_exact(buffer.width());
        buffer.rows_mut(rows.len()).zip(rows).for_each(|(to, from)| to.copy_from_slice(from));
        Ok(())
    }

    fn read_rows(&self, buffer: &Buffer) -> Result<Vec<f32>> {
        Ok((0..buffer.rows()).flat_map(|row| buffer.row(row)).copied().collect())
    }

    fn stage(&self, step: &mut Step, batch: &Batch) -> Result<()> {
        step.stage(batch);
        Ok(())
    }

    fn pass(&self, step: &mut Step, mut operations: impl FnMut(&mut Step) -> Result<()>) -> Result<()> {
        operations(step)
    }

    fn embed(&self, step: &Step, table: &Matrix, scale: f32, out: &mut Buffer) -> Result<()> {
        let tokens = step.batch.tokens();
        self.threads.for_each(out.rows_mut(tokens.len()), ROW_GRAIN, |row, out| {
            let token = match tokens[row] {
                Token::Known(token) => token,
                Token::Picked(row) => step.picks[row as usize].as_ref().map_or(0, |pick| pick.token),
            };
            table.read_row(token as usize, scale, out)
        });
        Ok(())
    }

    fn add_norm(
        &self,
        residual: &mut Buffer,
        branch: Option<(&Buffer, f32)>,
        norm: Norm<'_, Self>,
        out: &mut Buffer,
    ) -> Result<()> {
        let rows = residual.rows();
        self.threads.for_each(residual.rows_mut(rows).zip(out.rows_mut(rows)), ROW_GRAIN, |row, (residual, out)| {
            let branch = branch.map(|(branch, scale)| (branch.row(row), scale));
            self.kernels.add_norm(residual, branch, norm.weight, norm.epsilon, out);
        });
        Ok(())
    }

    fn project(
        &self,
        step: &mut Step,
        input: &Buffer,
        matrix: &Matrix,
        bias: Option<&Vec<f32>>,
        out: &mut Buffer,
    ) -> Result<()> {
        let rows: Vec<&[f32]> = (0..input.rows()).map(|row| input.row(row)).collect();
        self.projection(step, matrix).run(&rows, &mut step.packed, out.resize(rows.len()));
        if let Some(bias) = bias {
            self.threads
                .for_each(out.rows_mut(input.rows()), ROW_GRAIN, |_, out| self.kernels.add_scaled(out, bias, 1.0));
        }
        Ok(())
    }

    fn adapt(
        &self,
        step: &mut Step,
        adapters: &[Option<&Adapter>],
        site: usize,
        input: &Buffer,
        out: &mut Buffer,
    ) -> Result<()> {
        adapter::adapt(self, step, adapters, site, input, out);
        Ok(())
    }

    fn project_allowed(
        &self,
        step: &mut Step,
        input: &Buffer,
        matrix: &Matrix,
        specs: &[SampleSpec<'_>],
        out: &mut Buffer,
    ) -> Result<()> {
        logits::project(&self.projection(step, matrix), input, specs, &mut step.packed, out);
        Ok(())
    }

    fn rope_and_store(
        &self,
        step: &Step,
        qkv: &mut Buffer,
        qk_norm: Option<[Norm<'_, Self>; 2]>,
        kv: &mut Kv,
        layer: usize,
    ) -> Result<()> {
        let AttentionShape { layers, heads, kv_heads, head_dim, .. } = step.shape;
        let (rows, kernels) = (qkv.rows_mut(qkv.rows()).enumerate(), self.kernels_for(step));
        let narrow = |(row, qkv): &mut (usize, &mut [f32]), narrowed: &mut [u16]| {
            // Of the next row, which other cores have had.
            qkv.iter().step_by(LANES).for_each(|value| prefetch_to_write((&raw const *value).wrapping_add(qkv.len())));
            for (head, values) in qkv.chunks_exact_mut(head_dim).take(heads + kv_heads).enumerate() {
                if let Some(norm) = qk_norm.as_ref().map(|norms| &norms[usize::from(head >= heads)]) {
                    self.kernels.norm(values, norm.weight, norm.epsilon);
                }
                self.kernels.rotate(values, &step.rotations[*row * head_dim..][..head_dim]);
            }
            kernels.narrow_kv(&mut qkv[heads * head_dim..], head_dim, narrowed);
        };
        kv.store(&self.threads, &step.slots[layer / layers], layer % layers, rows, kernels.layout().format, narrow);
        Ok(())
    }

    fn attend(&self, step: &Step, qkv: &Buffer, kv: &Kv, sight: Sight<'_, Self>, out: &mut Buffer) -> Result<()> {
        Attention { kernels: self.kernels_for(step), step, qkv, kv, sight }.run(&self.threads, out);
        Ok(())
    }

    fn gate(&self, gate_up: &Buffer, out: &mut Buffer) -> Result<()> {
        self.threads
            .for_each(out.rows_mut(gate_up.rows()), ROW_GRAIN, |row, out| self.kernels.gate(gate_up.row(row), out));
        Ok(())
    }

    fn project_gated(
        &self,
        step: &mut Step,
        input: &Buffer,
        matrix: &Matrix,
        gate_up: &mut Buffer,
        out: &mut Buffer,
    ) -> Result<()> {
        if !out.width().is_multiple_of(LANES) {
            self.project(step, input, matrix, None, gate_up)?;
            return self.gate(gate_up, out);
        }
        let rows: Vec<&[f32]> = (0..input.rows()).map(|row| input.row(row)).collect();
        self.projection(step, matrix).run_gated(&rows, &mut step.packed, out.resize(rows.len()));
        Ok(())
    }

    fn gate_limited(&self, gate_up: &Buffer, limit: f32, out: &mut Buffer) -> Result<()> {
        let gate = |row, out: &mut [f32]| self.kernels.gate_limited(gate_up.row(row), limit, out);
        self.threads.for_each(out.rows_mut(gate_up.rows()), ROW_GRAIN, gate);
        Ok(())
    }

    fn route(&self, scores: &Buffer, routes: &mut Routes) -> Result<()> {
        routes.route(scores);
        Ok(())
    }

    fn project_experts(
        &self,
        step: &mut Step,
        routes: &Routes,
        input: ExpertInput<'_, Self>,
        matrix: &Matrix,
        bias: Option<&Vec<f32>>,
        out: &mut Buffer,
    ) -> Result<()> {
        let (projection, rows) = (self.projection(step, matrix), routes.grouped(input));
        projection.run_groups(routes.counts(), &rows, &mut step.packed, out.resize(rows.len()));
        if let Some(bias) = bias {
            let biases =
                bias.chunks(out.width()).zip(routes.counts()).flat_map(|(own, rows)| std::iter::repeat_n(own, *rows));
            out.rows_mut(rows.len()).zip(biases).for_each(|(row, bias)| self.kernels.add_scaled(row, bias, 1.0));
        }
        Ok(())
    }

    fn mix(&self, routes: &Routes, grouped: &Buffer, out: &mut Buffer) -> Result<()> {
        let tokens = routes.of_tokens();
        self.threads.for_each(out.rows_mut(tokens.len()).zip(tokens), ROW_GRAIN, |_, (out, choices)| {
            out.fill(0.0);
            choices.iter().for_each(|it| self.kernels.add_scaled(out, grouped.row(it.place), it.weight));
        });
        Ok(())
    }

    fn add_positions(&self, step: &Step, positions: &Matrix, token_types: &Matrix, out: &mut Buffer) -> Result<()> {
        let (mut first_type, mut own) = (vec![0.0; out.width()], vec![0.0; out.width()]);
        token_types.read_row(0, 1.0, &mut first_type);
        let places = step.batch.spans().iter().flat_map(|span| span.position..span.position + span.rows.len());
        for (row, position) in out.rows_mut(step.batch.tokens().len()).zip(places) {
            positions.read_row(position, 1.0, &mut own);
            [&first_type, &own].into_iter().for_each(|added| self.kernels.add_scaled(row, added, 1.0));
        }
        Ok(())
    }

    fn add_layer_norm(
        &self,
        residual: &mut Buffer,
        branch: Option<&Buffer>,
        norm: LayerNorm<'_, Self>,
        out: &mut Buffer,
    ) -> Result<()> {
        let rows = residual.rows();
        self.threads.for_each(residual.rows_mut(rows).zip(out.rows_mut(rows)), ROW_GRAIN, |row, (residual, out)| {
            branch.iter().for_each(|branch| self.kernels.add_scaled(residual, branch.row(row), 1.0));
            self.kernels.centre(residual);
            self.kernels.norm(residual, norm.weight, norm.epsilon);
            self.kernels.add_scaled(residual, norm.bias, 1.0);
            out.copy_from_slice(residual);
        });
        Ok(())
    }

    fn gelu(&self, values: &mut Buffer) -> Result<()> {
        self.threads.for_each(values.rows_mut(values.rows()), ROW_GRAIN, |_, row| self.kernels.gelu(row));
        Ok(())
    }

    fn keep_sampled(&self, step: &Step, buffer: &mut Buffer) -> Result<()> {
        buffer.keep(step.batch.sampled_rows());
        Ok(())
    }

    fn sample(&self, step: &mut Step, logits: &mut Buffer, scale: f32, specs: &[SampleSpec<'_>]) -> Result<()> {
        assert_eq!(logits.rows(), specs.len());
        step.picks.resize(specs.len(), None);
        self.threads.for_each(logits.arranged_mut().into_iter().zip(&mut step.picks), 1, |row, (logits, pick)| {
            *pick = sampler::sample(self.kernels, logits, scale, &specs[row]);
        });
        Ok(())
    }

    fn picks(&self, step: &mut Step) -> Result<Vec<Option<Sample>>> {
        Ok(std::mem::take(&mut step.picks))
    }
}
