//! The back-end trait over the kernels: each operation is split into tasks for the threads.

use std::num::NonZeroUsize;

use half::f16;
use rouse_backend::{AttentionShape, Backend, Batch, Bytes, DeviceError, Norm, Result, Sample, SampleSpec, StepBudget};

use crate::attention::Attention;
use crate::buffer::Buffer;
use crate::kernels::{Kernels, LANES};
use crate::kv::{Kv, narrow};
use crate::matrix::{self, Matrix};
use crate::sampler;
use crate::step::Step;
use crate::threads::Threads;

/// Rows in a task of the light operations. Fewer would cost more to hand over than to compute.
const ROW_GRAIN: usize = 8;

pub struct Cpu {
    kernels: Kernels,
    threads: Threads,
}

impl Cpu {
    pub fn new(kernels: Kernels, threads: NonZeroUsize) -> Result<Self> {
        let failed = |error| DeviceError(format!("cannot start {threads} threads: {error}; lower --threads"));
        Ok(Self { kernels, threads: Threads::new(threads.get()).map_err(failed)? })
    }
}

impl Backend for Cpu {
    type Matrix = Matrix;
    type Vector = Vec<f32>;
    type Buffer = Buffer;
    type Kv = Kv;
    type Step = Step;

    const PACKING: &'static str = "cpu-bf16-pairs16";
    const PANEL_ROWS: usize = LANES;

    /// Some tens of rows already hide the reading of the weights behind arithmetic. Mixed steps stay
    /// near that size, so streams keep moving and ride on a prompt's pass over the weights.
    fn budget(&self) -> StepBudget {
        StepBudget { prefill: 512, mixed: 48.max(12 * self.threads.count()) }
    }

    fn pack(panel: &mut [u8], first_row: usize, rows: &[u8]) {
        matrix::pack(panel, first_row, rows);
    }

    fn matrix(&self, packed: Bytes, rows: usize, columns: usize) -> Result<Matrix> {
        Matrix::new(packed, rows, columns)
    }

    fn vector(&self, values: &[f32]) -> Result<Vec<f32>> {
        Ok(values.to_vec())
    }

    fn buffer(&self, max_rows: usize, width: usize) -> Result<Buffer> {
        Buffer::new(max_rows, width)
    }

    fn kv(&self, shape: &AttentionShape, blocks: usize) -> Result<Kv> {
        Kv::new(shape, blocks)
    }

    fn step(&self, shape: &AttentionShape, max_rows: usize, widest_input: usize) -> Result<Step> {
        Step::new(shape, max_rows, widest_input)
    }

    fn trim_kv(&self, kv: &mut Kv, blocks: usize) -> Result<()> {
        kv.trim(blocks)
    }

    fn read_block(&self, kv: &Kv, block: u32) -> Result<Vec<u8>> {
        Ok(kv.read_block(block))
    }

    fn write_block(&self, kv: &mut Kv, block: u32, content: &[u8]) -> Result<()> {
        kv.write_block(block, content);
        Ok(())
    }

    fn stage(&self, step: &mut Step, batch: &Batch) -> Result<()> {
        step.stage(batch);
        Ok(())
    }

    fn embed(&self, step: &Step, table: &Matrix, scale: f32, out: &mut Buffer) -> Result<()> {
        let tokens = step.batch.tokens();
        self.threads.for_each(out.rows_mut(tokens.len()), ROW_GRAIN, |row, out| {
            table.read_row(tokens[row] as usize, scale, out)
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
            if let Some((branch, scale)) = branch {
                self.kernels.add_scaled(residual, branch.row(row), scale);
            }
            out.copy_from_slice(residual);
            self.kernels.norm(out, norm.weight, norm.epsilon);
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
        self.kernels.project(&self.threads, input, &mut step.packed, matrix, out);
        if let Some(bias) = bias {
            self.threads
                .for_each(out.rows_mut(input.rows()), ROW_GRAIN, |_, out| self.kernels.add_scaled(out, bias, 1.0));
        }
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
        let AttentionShape { heads, kv_heads, head_dim, .. } = step.shape;
        let (rows, kv_width) = (qkv.rows(), 2 * kv_heads * head_dim);
        let mut narrowed = vec![f16::ZERO; rows * kv_width];
        self.threads.for_each(
            qkv.rows_mut(rows).zip(narrowed.chunks_exact_mut(kv_width)),
            ROW_GRAIN,
            |row, (qkv, narrowed)| {
                for (head, values) in qkv.chunks_exact_mut(head_dim).take(heads + kv_heads).enumerate() {
                    if let Some(norm) = qk_norm.as_ref().map(|norms| &norms[usize::from(head >= heads)]) {
                        self.kernels.norm(values, norm.weight, norm.epsilon);
                    }
                    self.kernels.rotate(values, &step.rotations[row * head_dim..][..head_dim]);
                }
                narrow(&mut qkv[heads * head_dim..], narrowed);
            },
        );
        for (&(block, slot), keys_values) in step.slots.iter().zip(narrowed.chunks_exact(kv_width)) {
            kv.store(block, slot, layer, keys_values);
        }
        Ok(())
    }

    fn attend(
        &self,
        step: &Step,
        qkv: &Buffer,
        kv: &Kv,
        layer: usize,
        window: Option<usize>,
        out: &mut Buffer,
    ) -> Result<()> {
        Attention { step, qkv, kv, layer, window }.run(self.kernels, &self.threads, out);
        Ok(())
    }

    fn gate(&self, gate_up: &Buffer, out: &mut Buffer) -> Result<()> {
        self.threads
            .for_each(out.rows_mut(gate_up.rows()), ROW_GRAIN, |row, out| self.kernels.gate(gate_up.row(row), out));
        Ok(())
    }

    fn gather(&self, step: &Step, input: &Buffer, out: &mut Buffer) -> Result<()> {
        let sampling = step.batch.spans().iter().filter(|span| span.samples);
        for (out, span) in out.rows_mut(sampling.clone().count()).zip(sampling) {
            out.copy_from_slice(input.row(span.rows.end - 1));
        }
        Ok(())
    }

    fn sample(&self, logits: &mut Buffer, scale: f32, specs: &[SampleSpec<'_>]) -> Result<Vec<Option<Sample>>> {
        assert_eq!(logits.rows(), specs.len());
        let mut samples = vec![None; specs.len()];
        self.threads.for_each(logits.rows_mut(specs.len()).zip(&mut samples), 1, |row, (logits, sample)| {
            *sample = sampler::sample(self.kernels, logits, scale, &specs[row]);
        });
        Ok(samples)
    }
}
