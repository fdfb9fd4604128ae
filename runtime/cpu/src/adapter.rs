//! Adapters. Their matrices are too thin to share out, so a thread takes some rows of one sequence through all of a site.

use rouse_backend::{Allocation, Bytes, LowRank, PackedAdapter, Placed, Result};

use crate::Cpu;
use crate::buffer::Buffer;
use crate::kernels::LANES;
use crate::matrix::Matrix;
use crate::pages::resident_bytes;
use crate::step::Step;

/// Whole tiles of every kernel set.
const TASK_ROWS: usize = 24;

struct Site {
    down: Matrix,
    /// With the first output and the scale of each.
    ups: Vec<(Matrix, usize, f32)>,
}

pub struct Adapter {
    weights: Bytes,
    sites: Vec<Option<Site>>,
}

impl Allocation for Adapter {
    fn measured_bytes(&self) -> u64 {
        resident_bytes(&self.weights)
    }
}

impl Adapter {
    pub(crate) fn new(PackedAdapter { weights, sites }: &PackedAdapter) -> Result<Self> {
        let matrix = |Placed { range, shape }: &Placed| Matrix::new(weights.slice(range.clone()), *shape);
        let site = |LowRank { down, ups }: &LowRank| {
            let ups = ups.iter().map(|up| Ok((matrix(&up.matrix)?, up.first_output, up.scale)));
            Ok(Site { down: matrix(down)?, ups: ups.collect::<Result<_>>()? })
        };
        let sites = sites.iter().map(|it| it.as_ref().map(site).transpose()).collect::<Result<_>>()?;
        Ok(Self { weights: weights.clone(), sites })
    }
}

impl Site {
    fn add(&self, cpu: &Cpu, input: &[&[f32]], packed: &mut [u32], out: &mut [f32]) {
        let (rows, stride) = (input.len(), self.down.shape().rows.next_multiple_of(LANES));
        let (mut thin, mut thin_packed) = (vec![0.0; rows * stride], vec![0; rows * stride]);
        cpu.kernels.projection(&cpu.threads, &self.down).add_alone(input, packed, &mut thin, stride);
        let (out_stride, mut ranks) = (out.len() / rows, 0..0);
        for (matrix, first_output, scale) in &self.ups {
            ranks = ranks.end..ranks.end + matrix.shape().columns;
            thin.chunks_mut(stride).flat_map(|row| &mut row[ranks.clone()]).for_each(|value| *value *= scale);
            let input: Vec<&[f32]> = thin.chunks(stride).map(|row| &row[ranks.clone()]).collect();
            let projection = cpu.kernels.projection(&cpu.threads, matrix);
            projection.add_alone(&input, &mut thin_packed, &mut out[*first_output..], out_stride);
        }
    }
}

pub fn adapt(cpu: &Cpu, step: &mut Step, adapters: &[Option<&Adapter>], site: usize, input: &Buffer, out: &mut Buffer) {
    let (has_all, strides) = (input.rows() == step.batch.tokens().len(), [input.stride(), out.stride()]);
    let (mut packed, mut out, mut end) = (&mut step.packed[..], out.resize(input.rows()), 0);
    let mut tasks = Vec::new();
    for (span, adapter) in step.batch.spans().iter().zip(adapters) {
        let start = end;
        end += if has_all { span.rows.len() } else { span.samples };
        for rows in (start..end).step_by(TASK_ROWS).map(|first| first..end.min(first + TASK_ROWS)) {
            let packed = packed.split_off_mut(..rows.len() * strides[0]).expect("a step has room");
            let out = out.split_off_mut(..rows.len() * strides[1]).expect("it has a row for each of the input");
            tasks.extend(adapter.and_then(|it| it.sites[site].as_ref()).map(|site| (site, rows, packed, out)));
        }
    }
    cpu.threads.for_each(tasks.into_iter(), 1, |_, (site, rows, packed, out)| {
        site.add(cpu, &rows.map(|row| input.row(row)).collect::<Vec<_>>(), packed, out);
    });
}
