//! Splits a batch's attention into tasks. Each takes a few tokens of one sequence and all the query
//! heads of one KV head, so that keys and values are read once for the group.

use std::cell::RefCell;

use rouse_backend::{AttentionShape, BLOCK_TOKENS, Sight, Span};

use crate::Cpu;
use crate::buffer::Buffer;
use crate::kernels::{Asker, AttentionTask, BLOCKS_AHEAD, Kernels, LANES, prefetch, prefetch_to_write};
use crate::kv::Kv;
use crate::step::Step;
use crate::threads::Threads;

thread_local! {
    static SCRATCH: RefCell<Vec<f32>> = const { RefCell::new(Vec::new()) };
}

#[derive(Clone, Copy)]
struct Task<'a> {
    span: &'a Span,
    first_row: usize,
    tokens: usize,
    kv_head: usize,
}

impl Task<'_> {
    fn position(&self) -> usize {
        self.span.position + self.first_row - self.span.rows.start
    }
}

pub struct Attention<'a> {
    pub kernels: Kernels,
    pub step: &'a Step,
    pub qkv: &'a Buffer,
    pub kv: &'a Kv,
    pub sight: Sight<'a, Cpu>,
}

impl Attention<'_> {
    pub fn run(&self, threads: &Threads, out: &mut Buffer) {
        let AttentionShape { heads, kv_heads, head_dim, .. } = self.step.shape;
        let group = heads / kv_heads;
        let task_tokens = (self.kernels.layout().queries / group).max(1);
        let mut rows = out.rows_mut(self.qkv.rows());
        // For each token of each task, the outputs of the group's heads.
        let (mut tasks, mut outputs) = (Vec::new(), Vec::with_capacity(rows.len() * kv_heads));
        for span in self.step.batch.spans() {
            let start = if self.sight.is_last { span.rows.end - span.samples } else { span.rows.start };
            let own = rows.by_ref().take(span.rows.len()).skip(start - span.rows.start);
            let mut own: Vec<_> = own.map(|row| row.chunks_exact_mut(group * head_dim)).collect();
            // Neighbouring tasks then read the same tiles, and the longest go first.
            for kv_head in 0..kv_heads {
                for (index, rows) in own.chunks_mut(task_tokens).enumerate().rev() {
                    tasks.push(Task { span, first_row: start + index * task_tokens, tokens: rows.len(), kv_head });
                    outputs.extend(rows.iter_mut().flat_map(Iterator::next));
                }
            }
        }
        let mut rest = &mut outputs[..];
        let outputs = tasks.iter().map(|task| rest.split_off_mut(..task.tokens).expect("each token has its outputs"));
        threads.for_each(outputs, 1, |index, out| {
            SCRATCH.with_borrow_mut(|scratch| self.task(&tasks[index], tasks.get(index + 1), out, scratch))
        });
    }

    fn window(&self) -> usize {
        self.sight.window.unwrap_or(usize::MAX)
    }

    fn first_seen_block(&self, task: &Task<'_>) -> usize {
        (task.position() + 1).saturating_sub(self.window()) / BLOCK_TOKENS
    }

    fn first_block(&self, task: &Task<'_>) -> usize {
        let seen = self.first_seen_block(task);
        seen - seen % self.kernels.layout().aligned_blocks
    }

    /// The first block that is seen stands in for any before it, which may have been given back.
    fn tiles(&self, task: &Task<'_>) -> impl ExactSizeIterator<Item = &[u16]> {
        let (layers, layer, kv_head) = (self.step.shape.layers, self.sight.layer, task.kv_head);
        let (blocks, seen) =
            (&self.step.batch.blocks(layer / layers)[task.span.blocks.clone()], self.first_seen_block(task));
        (self.first_block(task)..(task.position() + task.tokens).div_ceil(BLOCK_TOKENS))
            .map(move |index| self.kv.tile(blocks[index.max(seen)], layer % layers, kv_head))
    }

    fn tokens(&self, &Task { first_row, tokens, kv_head, .. }: &Task<'_>) -> impl Iterator<Item = Asker<'_>> {
        let AttentionShape { heads, kv_heads, head_dim, .. } = self.step.shape;
        let width = heads / kv_heads * head_dim;
        (first_row..first_row + tokens).map(|row| self.qkv.row(row)).map(move |row| Asker {
            queries: &row[kv_head * width..][..width],
            key: &row[(heads + kv_head) * head_dim..][..head_dim],
        })
    }

    fn task(&self, task: &Task<'_>, next: Option<&Task<'_>>, outputs: &mut [&mut [f32]], scratch: &mut Vec<f32>) {
        let AttentionShape { heads, kv_heads, head_dim, scale, .. } = self.step.shape;
        let group = heads / kv_heads;
        let mut all = Vec::with_capacity(self.tiles(task).len() + BLOCKS_AHEAD);
        all.extend(self.tiles(task).chain(next.into_iter().flat_map(|next| self.tiles(next).take(BLOCKS_AHEAD))));
        let (tiles, next_tiles) = all.split_at(self.tiles(task).len());

        // Other cores hold the next task's queries, and the lines of these outputs.
        for Asker { queries, key } in next.into_iter().flat_map(|next| self.tokens(next)) {
            [queries, key]
                .iter()
                .for_each(|values| values.iter().step_by(LANES).for_each(|it| prefetch::<false, _>(it)));
        }
        outputs.iter().flat_map(|out| out.iter().step_by(LANES)).for_each(|value| prefetch_to_write(value));
        self.kernels.attend(AttentionTask {
            tokens: &Vec::from_iter(self.tokens(task)),
            tiles,
            next_tiles,
            head_dim,
            group,
            position: task.position() - self.first_block(task) * BLOCK_TOKENS,
            window: self.window(),
            sinks: self.sight.sinks.map(|all| &all[task.kv_head * group..][..group]),
            scale,
            scratch,
            out: outputs,
        });
    }
}
