//! Which quantised checkpoints the native engine reads, by their `quantization_config`.

use rouse_api::Format;
use serde_json::Value;

use crate::Error;
use crate::config::VLLM_REMEDY;

/// Of its projections: in FP8 those of attention and the MLPs, and in MXFP4 the experts. Activations are never rounded.
pub fn format_of(method: Option<&Value>) -> Result<Format, Error> {
    let Some(method) = method else { return Ok(Format::Bf16) };
    let is_usual = |block: &Value| block.is_null() || *block == Value::from([Format::Fp8.group(); 2]);
    let is_fp8 = |group: &Value| {
        let weights = &group["weights"];
        weights["type"] == "float" && weights["num_bits"] == 8 && is_usual(&weights["block_structure"])
    };
    let groups = method["config_groups"].as_object().filter(|groups| !groups.is_empty());
    match method["quant_method"].as_str() {
        Some("mxfp4") => Ok(Format::Mxfp4),
        Some("fp8") if is_usual(&method["weight_block_size"]) => Ok(Format::Fp8),
        Some("compressed-tensors") if groups.is_some_and(|all| all.values().all(is_fp8)) => Ok(Format::Fp8),
        name => Err(Error::Unsupported {
            what: format!("a checkpoint quantised by this kind of `{}`", name.unwrap_or("quant_method")),
            remedy: VLLM_REMEDY,
        }),
    }
}
