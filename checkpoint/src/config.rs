//! `config.json`, parsed once into the shape of a decoder, or of an encoder. Families differ only in the values here.

use rouse_api::Format;
use rouse_api::rpc::Quantization;
use serde::Deserialize;
use serde_json::Value;

use crate::Error;
use crate::checkpoint::CONFIG;
use crate::error::parse_json;
use crate::experts::{Experts, RawExperts, Storage};
use crate::narrow;
use crate::rope::RopeParameters;

/// Above any real model's sizes, and low enough that products of them fit 64 bits.
pub(crate) const MAX_DIMENSION: usize = 1 << 20;
pub(crate) const MAX_LAYERS: usize = 1024;
pub(crate) const MAX_HEADS: usize = 1024;

pub(crate) const VLLM_REMEDY: &str = "the native engine lacks it, so set `engine: vllm` (--engine vllm)";
/// An encoder reads a text in one step, and every device has room for this many rows.
pub(crate) const MAX_ENCODER_CONTEXT: u32 = 512;

#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    pub vocab_size: usize,
    pub hidden: usize,
    /// The inner width of an MLP that is no expert.
    pub intermediate: usize,
    pub experts: Option<Experts>,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub max_context: u32,
    /// Per layer, how many positions a token attends to, itself included; `None` is all of them.
    pub windows: Vec<Option<usize>>,
    /// If half of its layers have this window and the others none, each half has blocks of its own, and those that have
    /// left the window are freed.
    pub freed_window: Option<usize>,
    pub norm_epsilon: f32,
    /// Radians per position, for each pair of a head's dimensions.
    pub rope_frequencies: Vec<f32>,
    pub embedding_scale: f32,
    pub attention_scale: f32,
    pub residual_scale: f32,
    pub logit_scale: f32,
    /// Of the matrices once they are loaded. That is the user's choice, and not in the file.
    pub quantization: Quantization,
    /// How the checkpoint has the projections that are quantised, if any are.
    pub stored: Format,
    /// Whether each head has a score of its own beside those of the keys, which takes weight and adds no value.
    pub(crate) has_sinks: bool,
    /// Present if it makes embeddings, and no tokens.
    pub(crate) encoder: Option<Tables>,
    pub(crate) tied_head: bool,
    pub(crate) qkv_bias: bool,
    pub(crate) output_bias: bool,
    pub(crate) mlp_bias: bool,
    pub(crate) qk_norm: bool,
    /// Granite 4 stores gate and up as one tensor, under other names.
    pub(crate) shared_mlp: bool,
}

/// The rows of what an encoder adds to its tokens' embeddings.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Tables {
    pub positions: usize,
    pub token_types: usize,
}

#[derive(Clone, Copy, PartialEq)]
enum Family {
    Bert,
    Llama,
    Mistral,
    Qwen2,
    Qwen3,
    Granite,
    Granite4,
    GptOss,
}

/// What is read first, so that a foreign model is named as such rather than as a damaged file.
#[derive(Deserialize)]
struct Identity {
    architectures: Option<Vec<String>>,
    quantization_config: Option<Value>,
}

#[derive(Deserialize)]
struct Raw {
    vocab_size: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    max_position_embeddings: u32,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    hidden_act: Option<String>,
    rms_norm_eps: Option<f32>,
    layer_norm_eps: Option<f32>,
    type_vocab_size: Option<usize>,
    is_decoder: Option<bool>,
    rope_theta: Option<f64>,
    rope_scaling: Option<RopeParameters>,
    rope_parameters: Option<RopeParameters>,
    position_embedding_type: Option<String>,
    tie_word_embeddings: Option<bool>,
    attention_bias: Option<bool>,
    mlp_bias: Option<bool>,
    layer_types: Option<Vec<String>>,
    sliding_window: Option<usize>,
    use_sliding_window: Option<bool>,
    max_window_layers: Option<usize>,
    shared_intermediate_size: Option<usize>,
    embedding_multiplier: Option<f32>,
    attention_multiplier: Option<f32>,
    residual_multiplier: Option<f32>,
    logits_scaling: Option<f32>,
}

fn unsupported(what: String) -> Error {
    Error::Unsupported { what, remedy: VLLM_REMEDY }
}

pub(crate) fn bounded(name: &str, value: usize, max: usize) -> Result<usize, Error> {
    match value {
        1.. if value <= max => Ok(value),
        _ => Err(Error::damaged(CONFIG, format!("`{name}` is {value}, outside 1 to {max}"))),
    }
}

impl Identity {
    /// And how it stores its experts, if it has any.
    fn family(&self) -> Result<(Family, Option<Storage>), Error> {
        match self.architectures.iter().flatten().next().map(String::as_str) {
            Some("BertModel") => Ok((Family::Bert, None)),
            Some("LlamaForCausalLM") => Ok((Family::Llama, None)),
            Some("MistralForCausalLM") => Ok((Family::Mistral, None)),
            Some("Qwen2ForCausalLM") => Ok((Family::Qwen2, None)),
            Some("Qwen3ForCausalLM") => Ok((Family::Qwen3, None)),
            Some("Qwen3MoeForCausalLM") => Ok((Family::Qwen3, Some(Storage::Apart))),
            Some("GraniteMoeForCausalLM") => Ok((Family::Granite, Some(Storage::Stacked))),
            Some("GraniteForCausalLM") => Ok((Family::Granite, None)),
            Some("GraniteMoeHybridForCausalLM") => Ok((Family::Granite4, None)),
            Some("GptOssForCausalLM") => Ok((Family::GptOss, Some(Storage::Blocks))),
            Some(other) => Err(unsupported(format!("the architecture `{other}`"))),
            None => Err(Error::damaged(CONFIG, "it names no architecture")),
        }
    }

    fn stored(&self, family: Family) -> Result<Format, Error> {
        match (family, narrow::format_of(self.quantization_config.as_ref())?) {
            (Family::GptOss, Format::Mxfp4) => Ok(Format::Mxfp4),
            (Family::GptOss, _) => Err(unsupported("a gpt-oss whose experts are not in MXFP4".to_owned())),
            (_, Format::Mxfp4) | (Family::Bert, Format::Fp8) => {
                Err(unsupported("this architecture quantised".to_owned()))
            }
            (_, format) => Ok(format),
        }
    }
}

impl Raw {
    fn windows(&self, family: Family, has_experts: bool) -> Result<Vec<Option<usize>>, Error> {
        let first_sliding = match family {
            Family::Mistral => 0,
            Family::GptOss if self.layer_types.is_none() => {
                return Err(Error::damaged(CONFIG, "it lacks `layer_types`"));
            }
            Family::Qwen3 if has_experts && self.use_sliding_window == Some(true) => 0,
            Family::Qwen2 | Family::Qwen3 if self.use_sliding_window == Some(true) => {
                self.max_window_layers.unwrap_or(28)
            }
            _ => usize::MAX,
        };
        let window = self.sliding_window.filter(|window| *window > 0);
        let of_layer = |layer: usize| match self.layer_types.as_ref().map(|types| types.get(layer).map(String::as_str))
        {
            None => Ok(window.filter(|_| layer >= first_sliding)),
            Some(Some("attention" | "full_attention")) => Ok(None),
            Some(Some("sliding_attention")) => Ok(window),
            Some(Some(other)) => Err(unsupported(format!("a model with `{other}` layers"))),
            Some(None) => Err(Error::damaged(CONFIG, "`layer_types` is shorter than `num_hidden_layers`")),
        };
        (0..self.num_hidden_layers).map(of_layer).collect()
    }
}

impl Config {
    pub fn is_encoder(&self) -> bool {
        self.encoder.is_some()
    }

    /// The layers that a block of KV holds. An encoder holds one layer's at a time.
    pub fn block_layers(&self) -> usize {
        if self.is_encoder() { 1 } else { self.layers() / self.freed_window.map_or(1, |_| 2) }
    }

    /// As the back end counts them: those that keep all their KV come first.
    pub fn kv_layer(&self, layer: usize) -> usize {
        let is_freed = |layer: usize| self.freed_window.is_some() && self.windows[layer].is_some();
        let earlier = (0..layer).filter(|other| is_freed(*other) == is_freed(layer)).count();
        earlier + usize::from(is_freed(layer)) * self.block_layers()
    }

    /// Without the KV that is freed. Keys and values have 16 bits on every device.
    pub fn kv_bytes_per_token(&self) -> usize {
        self.block_layers() * 2 * self.kv_heads * self.head_dim * 2
    }

    pub fn parse(json: &[u8]) -> Result<Self, Error> {
        let identity: Identity = parse_json(CONFIG, json)?;
        let (family, storage) = identity.family()?;
        let stored = identity.stored(family)?;
        let mut raw: Raw = parse_json(CONFIG, json)?;
        let experts: RawExperts = parse_json(CONFIG, json)?;
        if storage.is_none() && experts.count() > 0 {
            return Err(unsupported("a mixture of experts in this architecture".to_owned()));
        }
        let is_bert = family == Family::Bert;
        let known = if is_bert { "gelu" } else { "silu" };
        if let Some(activation) = raw.hidden_act.as_deref().filter(|name| *name != known) {
            return Err(unsupported(format!("the activation `{activation}`")));
        }
        let is_absolute = raw.position_embedding_type.as_deref().is_none_or(|kind| kind == "absolute");
        if is_bert && (!is_absolute || raw.is_decoder == Some(true)) {
            return Err(unsupported("a BERT that is causal, or has relative positions".to_owned()));
        }
        bounded("num_hidden_layers", raw.num_hidden_layers, MAX_LAYERS)?;
        let heads = bounded("num_attention_heads", raw.num_attention_heads, MAX_HEADS)?;
        let kv_heads = bounded("num_key_value_heads", raw.num_key_value_heads.unwrap_or(heads), heads)?;
        if heads % kv_heads != 0 {
            return Err(Error::damaged(CONFIG, "`num_key_value_heads` does not divide `num_attention_heads`"));
        }
        let hidden = bounded("hidden_size", raw.hidden_size, MAX_DIMENSION)?;
        let head_dim = bounded("head_dim", raw.head_dim.unwrap_or(hidden / heads), MAX_HEADS)?;
        let shared_mlp = family == Family::Granite4;
        let intermediate = raw.shared_intermediate_size.filter(|_| shared_mlp).unwrap_or(raw.intermediate_size);

        let rope = raw.rope_parameters.take().or(raw.rope_scaling.take()).unwrap_or_default();
        let mut rope_frequencies = rope.frequencies(raw.rope_theta, head_dim)?;
        if is_bert || family == Family::Granite4 && raw.position_embedding_type.as_deref() != Some("rope") {
            rope_frequencies.fill(0.0);
        }
        let is_granite = matches!(family, Family::Granite | Family::Granite4);
        let granite_scale = |value: Option<f32>| value.filter(|_| is_granite).unwrap_or(1.0);
        let attention_bias = raw.attention_bias.unwrap_or(family == Family::GptOss)
            && !matches!(family, Family::Mistral | Family::Qwen2);
        let positions = bounded("max_position_embeddings", raw.max_position_embeddings as usize, 1 << 24)?;
        let token_types = bounded("type_vocab_size", raw.type_vocab_size.unwrap_or(2), MAX_DIMENSION)?;
        let windows = raw.windows(family, storage.is_some())?;
        let is_half = 2 * windows.iter().flatten().count() == windows.len();
        let config = Self {
            stored,
            has_sinks: family == Family::GptOss,
            freed_window: windows.iter().find_map(|it| *it).filter(|_| is_half && !is_bert),
            encoder: is_bert.then_some(Tables { positions, token_types }),
            quantization: Quantization::None,
            vocab_size: bounded("vocab_size", raw.vocab_size, MAX_DIMENSION)?,
            hidden,
            intermediate: bounded("intermediate_size", intermediate, MAX_DIMENSION)?,
            experts: storage.map(|storage| experts.check(storage)).transpose()?.flatten(),
            heads,
            kv_heads,
            head_dim,
            max_context: (positions as u32).min(if is_bert { MAX_ENCODER_CONTEXT } else { u32::MAX }),
            windows,
            norm_epsilon: if is_bert { raw.layer_norm_eps.unwrap_or(1e-12) } else { raw.rms_norm_eps.unwrap_or(1e-6) },
            rope_frequencies,
            embedding_scale: granite_scale(raw.embedding_multiplier),
            attention_scale: rope.score_scale()
                * if is_granite { granite_scale(raw.attention_multiplier) } else { (head_dim as f32).powf(-0.5) },
            residual_scale: granite_scale(raw.residual_multiplier),
            logit_scale: granite_scale(raw.logits_scaling).recip(),
            tied_head: raw.tie_word_embeddings == Some(true),
            qkv_bias: attention_bias || family == Family::Qwen2,
            output_bias: attention_bias,
            mlp_bias: raw.mlp_bias == Some(true) && matches!(family, Family::Llama | Family::Granite),
            qk_norm: family == Family::Qwen3,
            shared_mlp,
        };
        config.check_numbers().map(|()| config)
    }

    /// With any of these wrong, every logit would be NaN, or their order lost.
    fn check_numbers(&self) -> Result<(), Error> {
        let scales = [self.embedding_scale, self.attention_scale, self.residual_scale, self.logit_scale];
        let cause = if !self.head_dim.is_multiple_of(2) {
            "`head_dim` is odd"
        } else if !(0.0..f32::INFINITY).contains(&self.norm_epsilon) {
            "`rms_norm_eps` or `layer_norm_eps` is negative or too large"
        } else if !scales.iter().all(|scale| scale.is_finite()) || self.attention_scale.min(self.logit_scale) <= 0.0 {
            "a multiplier is too large, or `attention_multiplier` or `logits_scaling` is not positive"
        } else if !self.rope_frequencies.iter().all(|frequency| frequency.is_finite()) {
            "`rope_theta` and its scaling give no finite frequencies"
        } else {
            return Ok(());
        };
        Err(Error::damaged(CONFIG, cause))
    }

    pub fn layers(&self) -> usize {
        self.windows.len()
    }

    /// `None` if every layer has experts.
    pub fn dense_width(&self) -> Option<usize> {
        self.experts.as_ref().is_none_or(|it| it.layers.contains(&false)).then_some(self.intermediate)
    }

    /// The most values that a token brings to one projection. Each of its experts takes a copy, in whole vectors.
    pub fn widest_input(&self) -> usize {
        let for_experts = |it: &Experts| it.active * self.hidden.max(it.intermediate.next_multiple_of(16));
        let for_mlps = self.dense_width().max(self.experts.as_ref().map(for_experts)).unwrap_or_default();
        for_mlps.max(self.hidden).max(self.heads * self.head_dim)
    }

    /// The width of one token's queries, keys and values together.
    pub fn qkv_width(&self) -> usize {
        (self.heads + 2 * self.kv_heads) * self.head_dim
    }
}
