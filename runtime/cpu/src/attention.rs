//! Splits a batch's attention into tasks. Each takes a few tokens of one sequence and all the query
//! heads of one KV head, so that keys and values are read once for the group.

use std::cell::RefCell;

use rouse_backend::{AttentionShape, BLOCK_TOKENS, Sight, Span};

use crate::Cpu;
use crate::buffer::Buffer;
use crate::kernels::{AttentionTask, Kernels};
use crate::kv::Kv;
use crate::step::Step;
use crate::threads::Threads;

/// Queries in a task: enough to reuse a block while it is in the first cache, and few enough that
/// the scores of a long context stay in the second.
const TASK_QUERIES: usize = 24;

thread_local! {
    static SCRATCH: RefCell<Vec<f32>> = const { RefCell::new(Vec::new()) };
}

struct Task<'a> {
    span: &'a Span,
    first_row: usize,
    kv_head: usize,
    /// For each token, the outputs of the group's heads.
    out: Vec<&'a mut [f32]>,
}

pub struct Attention<'a> {
    pub step: &'a Step,
    pub qkv: &'a Buffer,
    pub kv: &'a Kv,
    pub sight: Sight<'a, Cpu>,
}

impl Attention<'_> {
    pub fn run(&self, kernels: Kernels, threads: &Threads, out: &mut Buffer) {
        let AttentionShape { heads, kv_heads, head_dim, .. } = self.step.shape;
        let group = heads / kv_heads;
        let task_tokens = (TASK_QUERIES / group).max(1);
        let mut rows = out.rows_mut(self.qkv.rows());
        let mut tasks = Vec::new();
        for span in self.step.batch.spans() {
            let start = if self.sight.is_last { span.rows.end - span.samples } else { span.rows.start };
            rows.by_ref().take(start - span.rows.start).for_each(drop);
            for first_row in (start..span.rows.end).step_by(task_tokens) {
                let first_task = tasks.len();
                tasks.extend((0..kv_heads).map(|kv_head| Task { span, first_row, kv_head, out: Vec::new() }));
                for row in rows.by_ref().take(task_tokens.min(span.rows.end - first_row)) {
                    let parts = row.chunks_exact_mut(group * head_dim);
                    tasks[first_task..].iter_mut().zip(parts).for_each(|(task, part)| task.out.push(part));
                }
            }
        }
        // Neighbouring tasks then read the same tiles, and the longest go first.
        tasks.sort_by_key(|task| (task.span.rows.start, task.kv_head, std::cmp::Reverse(task.first_row)));
        threads.for_each(tasks.into_iter(), 1, |_, task| {
            SCRATCH.with_borrow_mut(|scratch| self.task(kernels, task, scratch))
        });
    }

    fn task(&self, kernels: Kernels, mut task: Task<'_>, scratch: &mut Vec<f32>) {
        let AttentionShape { layers, heads, kv_heads, head_dim, scale, .. } = self.step.shape;
        let group = heads / kv_heads;
        let (tokens, width) = (task.out.len(), group * head_dim);
        let position = task.span.position + task.first_row - task.span.rows.start;
        let Sight { layer, window, sinks, .. } = self.sight;
        let (window, sinks) = (window.unwrap_or(usize::MAX), sinks.map(|all| &all[task.kv_head * group..][..group]));
        let first_block = (position + 1).saturating_sub(window) / BLOCK_TOKENS;
        let blocks = &self.step.batch.blocks(layer / layers)[task.span.blocks.clone()]
            [first_block..(position + tokens).div_ceil(BLOCK_TOKENS)];
        let tiles: Vec<&[u16]> =
            blocks.iter().map(|block| self.kv.tile(*block, layer % layers, task.kv_head)).collect();

        // Aligned to a cache line, so that no vector straddles two.
        let needed = 2 * tokens * width + tokens * group * tiles.len() * BLOCK_TOKENS;
        scratch.resize(scratch.len().max(needed + 16), 0.0);
        let aligned = scratch.as_ptr().align_offset(64).min(16);
        let (queries, rest) = scratch[aligned..][..needed].split_at_mut(tokens * width);
        let (out, scores) = rest.split_at_mut(tokens * width);
        for (token, query) in queries.chunks_exact_mut(width).enumerate() {
            query.copy_from_slice(&self.qkv.row(task.first_row + token)[task.kv_head * width..][..width]);
        }
        let position = position - first_block * BLOCK_TOKENS;
        kernels.attend(AttentionTask {
            queries,
            tiles: &tiles,
            head_dim,
            group,
            position,
            window,
            sinks,
            scale,
            scores,
            out,
        });
        task.out.iter_mut().zip(out.chunks_exact(width)).for_each(|(row, values)| row.copy_from_slice(values));
    }
}
