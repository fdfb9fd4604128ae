//! The bytes that a weight takes in a quantised checkpoint, scales included.

use serde_json::Value;

const UNQUANTISED: f64 = 2.0;
/// Four bits, and a byte of scale for 32 values.
const FP4: f64 = 0.5 + 1.0 / 32.0;
/// A scale and a zero point for each 128 values, as AWQ and GPTQ mostly have.
const GROUP_OVERHEAD: f64 = 2.5 / 128.0;

#[derive(Clone, Debug, PartialEq)]
pub struct Storage {
    /// Of a projection that is no expert's.
    pub bytes: f64,
    pub expert_bytes: f64,
    /// Whether its experts are padded as they are loaded.
    pub has_tiles: bool,
}

impl Storage {
    /// A method that it does not know counts as none.
    pub fn read(config: &Value) -> Self {
        let method = &config["quantization_config"];
        let groups = method["config_groups"].as_object().into_iter().flat_map(|groups| groups.values());
        let bits = method["bits"].as_f64().or(groups.filter_map(|it| it["weights"]["num_bits"].as_f64()).next());
        let bytes = match (method["quant_method"].as_str(), bits) {
            (Some("fp8"), _) => {
                let side = |index: usize| method["weight_block_size"][index].as_f64().filter(|it| *it >= 1.0);
                let scale = if method["scale_fmt"] == "ue8m0" { 1.0 } else { 4.0 };
                1.0 + side(0).zip(side(1)).map_or(0.0, |(rows, columns)| scale / (rows * columns))
            }
            (_, Some(bits @ 1.0..16.0)) => bits / 8.0 + GROUP_OVERHEAD,
            _ => UNQUANTISED,
        };
        let has_tiles =
            method["quant_method"] == "mxfp4" || [config, method].iter().any(|it| it["expert_dtype"] == "fp4");
        Self { bytes, expert_bytes: if has_tiles { FP4 } else { bytes }, has_tiles }
    }
}
