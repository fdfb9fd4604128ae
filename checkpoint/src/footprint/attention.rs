//! What each kind of layer has in weights, and what it keeps of a request.

use super::Split;
use super::shape::Shape;

/// The heads of compressed attention are kept in FP8, but for their rotary part, and with their scales.
const PACKED_HEAD_BYTES: f64 = 584.0;
/// A layer that compresses more than this attends to all that is left, and needs no index.
const MAX_INDEXED_RATIO: f64 = 4.0;

#[derive(Clone, Copy)]
enum Kind {
    Full,
    Sliding(f64),
    Latent,
    /// With the tokens that make one entry of its own, if it has any.
    Compressed(Option<f64>),
    DeltaRule,
    Mamba,
}

/// On one GPU.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Kept {
    pub per_token: f64,
    /// Windows and recurrent states, which do not grow with a request.
    pub per_request: f64,
    /// Of the layers with windows, for each token that is being computed.
    pub in_flight: f64,
}

fn kinds(shape: &Shape) -> impl Iterator<Item = Kind> {
    (0..shape.num_hidden_layers as usize).map(|layer| {
        let is_source = shape.kv_source_layer_ids.as_ref().is_none_or(|sources| sources.contains(&layer));
        match (shape.layer_types.as_ref().and_then(|all| all.get(layer)).map(String::as_str), &shape.compress_ratios) {
            (_, Some(ratios)) => Kind::Compressed(ratios.get(layer).copied().filter(|it| *it >= 1.0 && is_source)),
            _ if shape.kv_lora_rank.is_some() => Kind::Latent,
            (Some("sliding_attention"), _) => shape.sliding_window.map_or(Kind::Full, Kind::Sliding),
            (Some("linear_attention"), _) if shape.linear_num_value_heads.is_some() => Kind::DeltaRule,
            (Some("mamba" | "linear_attention"), _) => Kind::Mamba,
            _ => Kind::Full,
        }
    })
}

fn product<const N: usize>(sizes: [Option<f64>; N]) -> f64 {
    sizes.into_iter().map(Option::unwrap_or_default).product()
}

/// `bytes` are those of one weight.
pub fn weights(shape: &Shape, bytes: f64) -> Split {
    let (hidden, heads, size) = (shape.hidden_size, shape.num_attention_heads, Option::<f64>::unwrap_or_default);
    let (queries, query_rank) = (heads * shape.head_dim(), size(shape.q_lora_rank));
    let counts = kinds(shape).map(|kind| match kind {
        Kind::Full | Kind::Sliding(_) => {
            let gate = if shape.attn_output_gate == Some(true) { queries } else { 0.0 };
            (hidden * (2.0 * queries + gate + 2.0 * shape.kv_heads() * shape.head_dim()), 0.0)
        }
        Kind::Latent => {
            let [rank, plain, rotary, value] =
                [shape.kv_lora_rank, shape.qk_nope_head_dim, shape.qk_rope_head_dim, shape.v_head_dim].map(size);
            let of_head = shape.q_lora_rank.unwrap_or(hidden) * (plain + rotary) + rank * (plain + value);
            (heads * (of_head + value * hidden), hidden * (query_rank + rank + rotary))
        }
        Kind::Compressed(ratio) => {
            let output = size(shape.o_lora_rank) * (queries + size(shape.o_groups) * hidden);
            let index = query_rank * product([shape.index_n_heads, shape.index_head_dim]);
            let compressor =
                |ratio| 4.0 * hidden * shape.head_dim() + if ratio > MAX_INDEXED_RATIO { 0.0 } else { index };
            (query_rank * queries + output, hidden * (query_rank + shape.head_dim()) + ratio.map_or(0.0, compressor))
        }
        Kind::DeltaRule => {
            let keys = product([shape.linear_num_key_heads, shape.linear_key_head_dim]);
            (hidden * (2.0 * keys + 3.0 * product([shape.linear_num_value_heads, shape.linear_value_head_dim])), 0.0)
        }
        Kind::Mamba => (3.0 * hidden * hidden * shape.mamba_expand.unwrap_or(2.0), 0.0),
    });
    counts.fold(Split::default(), |sum, (shared, copied)| Split {
        shared: sum.shared + shared * bytes,
        copied: sum.copied + copied * bytes,
    })
}

/// A GPU has at least one KV head, and so a whole copy of what all heads share.
pub fn kept(shape: &Shape, gpus: u32) -> Kept {
    let (gpus, size) = (f64::from(gpus), Option::<f64>::unwrap_or_default);
    let full = 2.0 * (shape.kv_heads() / gpus).max(1.0) * shape.head_dim() * 2.0;
    let layers = kinds(shape).map(|kind| match kind {
        Kind::Full => [full, 0.0, 0.0],
        Kind::Sliding(window) => [0.0, window * full, full],
        Kind::Latent => [(size(shape.kv_lora_rank) + size(shape.qk_rope_head_dim)) * 2.0, 0.0, 0.0],
        Kind::Compressed(ratio) => {
            let index = |ratio| if ratio > MAX_INDEXED_RATIO { 0.0 } else { size(shape.index_head_dim) + 4.0 };
            let own = ratio.map_or(0.0, |ratio| (PACKED_HEAD_BYTES + index(ratio)) / ratio);
            [own, size(shape.sliding_window) * PACKED_HEAD_BYTES, PACKED_HEAD_BYTES]
        }
        Kind::DeltaRule => {
            let state = [shape.linear_num_value_heads, shape.linear_value_head_dim, shape.linear_key_head_dim];
            [0.0, product(state) * 4.0 / gpus, 0.0]
        }
        Kind::Mamba => {
            [0.0, shape.hidden_size * shape.mamba_expand.unwrap_or(2.0) * size(shape.mamba_d_state) * 4.0 / gpus, 0.0]
        }
    });
    layers.fold(Kept::default(), |sum, [per_token, per_request, in_flight]| Kept {
        per_token: sum.per_token + per_token,
        per_request: sum.per_request + per_request,
        in_flight: sum.in_flight + in_flight,
    })
}
