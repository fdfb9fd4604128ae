//! The operations on the KV: which kernel does each, and on what grid.

use rouse_backend::Precision::Half;
use rouse_backend::{AttentionShape, Norm, Result, Sight};
use rouse_conformance::Operation;

use crate::Cuda;
use crate::buffer::Buffer;
use crate::kernels::{WARP, launch, spread};
use crate::kv::Kv;
use crate::step::{Step, Tiles, View};
use crate::tiles::{DECODE, MAX_HEAD_DIM, PREFILL};

/// Longer than any context, and far from overflowing an `int`.
const NO_WINDOW: usize = 1 << 30;
const MERGE_THREADS: usize = 128;
/// The dimensions that a thread of the plain kernel takes.
const PLAIN_SLICE: usize = 64;

fn is_plain(cuda: &Cuda, operation: Operation, step: &Step) -> bool {
    cuda.plain.contains(&operation) || step.shape.head_dim > MAX_HEAD_DIM
}

pub fn rope_and_store(
    cuda: &Cuda,
    step: &Step,
    qkv: &mut Buffer,
    qk_norm: Option<[Norm<'_, Cuda>; 2]>,
    kv: &mut Kv,
    layer: usize,
) -> Result<()> {
    let AttentionShape { layers, heads, kv_heads, head_dim, .. } = &step.shape;
    let (View { rows, .. }, frequencies) = (step.staged.views[layer / layers], step.staged.frequencies);
    let (kernel, (blocks, threads)) = if is_plain(cuda, Operation::Rope, step) {
        (&cuda.kernels.plain_rope_store, spread(heads + 2 * kv_heads))
    } else {
        (&cuda.kernels.rope_store, spread((heads + 2 * kv_heads) * WARP))
    };
    let (query_weight, key_weight, epsilon) =
        qk_norm.map(|[query, key]| (query.weight.address, key.weight.address, key.epsilon)).unwrap_or_default();
    let (kv, block_stride) = kv.layer(layer % layers);
    launch!(
        kernel, [blocks, qkv.rows], threads;
        rows.address, qkv.address(Half), *heads, *kv_heads, *head_dim, frequencies.address, query_weight, key_weight,
        epsilon, kv, block_stride,
    )
}

pub fn attend(
    cuda: &Cuda,
    step: &Step,
    qkv: &Buffer,
    kv: &Kv,
    Sight { layer, window, sinks, .. }: Sight<'_, Cuda>,
    out: &mut Buffer,
) -> Result<()> {
    let (AttentionShape { layers, heads, kv_heads, head_dim, scale, .. }, kernels) = (&step.shape, &cuda.kernels);
    let (view, sinks) = (step.staged.views[layer / layers], sinks.map_or(0, |sinks| sinks.address));
    let (heads, kv_heads, head_dim, rows) = (*heads, *kv_heads, *head_dim, qkv.rows);
    let (qkv, out, partials) = (qkv.address(Half), out.fill(rows, Half), cuda.partials.start());
    let ((kv, block_stride), tables) = (kv.layer(layer % layers), step.staged.tables.address);
    let window = window.unwrap_or(NO_WINDOW).min(NO_WINDOW);
    let kinds = [
        (Operation::Prefill, PREFILL, view.prefill, [&kernels.prefill_64, &kernels.prefill_128]),
        (Operation::Decode, DECODE, view.decode, [&kernels.decode_64, &kernels.decode_128]),
    ];
    if kinds.iter().any(|(operation, _, tiles, _)| tiles.list.length > 0 && is_plain(cuda, *operation, step)) {
        let (blocks, threads) = spread(heads * head_dim.div_ceil(PLAIN_SLICE));
        launch!(
            kernels.plain_attend, [blocks, rows], threads;
            view.rows.address, tables, qkv, heads, kv_heads, head_dim, kv, block_stride, window, sinks, *scale, out,
        )?;
    }
    for (_, kind, Tiles { list, may_be_split }, by_size) in kinds.into_iter().filter(|it| !is_plain(cuda, it.0, step)) {
        let (grid, scale) = ([kv_heads, list.length], scale * std::f32::consts::LOG2_E);
        launch!(
            by_size[usize::from(head_dim > 64)], grid, kind.lines / 16 * WARP;
            list.address, tables, qkv, heads, head_dim, kv, block_stride, window, sinks, scale, partials, out,
        )?;
        if may_be_split {
            launch!(kernels.merge_attention, grid, MERGE_THREADS; list.address, kind.lines, heads, head_dim, partials, out)?;
        }
    }
    Ok(())
}
