//! Checkpoints of any shape, with random weights that keep activations near 1.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use rouse_backend::bf16;
use rouse_checkpoint::{Config, Layout, Part};
use serde_json::{Map, Value, json};

/// A large tensor is made of runs from a pool of this many values, since drawing each would take minutes.
const POOL_VALUES: usize = 1 << 22;

pub const SHAPE_NAMES: [&str; 2] = ["llama-3.1-8b", "llama-3.2-1b"];

/// The `config.json` of one of [`SHAPE_NAMES`], as far as speed and memory depend on it.
pub fn named_shape(name: &str) -> Option<Vec<u8>> {
    let index = SHAPE_NAMES.iter().position(|known| known.eq_ignore_ascii_case(name))?;
    let (hidden, intermediate, layers, is_tied) = [(4096, 14336, 32, false), (2048, 8192, 16, true)][index];
    let config = json!({
        "architectures": ["LlamaForCausalLM"],
        "vocab_size": 128_256,
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_hidden_layers": layers,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131_072,
        "tie_word_embeddings": is_tied,
    });
    Some(config.to_string().into())
}

/// It blocks.
pub fn write_checkpoint(folder: &Path, config_json: &[u8]) -> anyhow::Result<()> {
    let config = Config::parse(config_json)?;
    anyhow::ensure!(
        !config.stored.is_narrow(),
        "a shape is measured in BF16; give a config without `quantization_config`"
    );
    let layout = Layout::of(&config);
    fs::create_dir_all(folder)?;
    fs::write(folder.join("config.json"), config_json)?;
    let tokenizer = json!({"decoder": {"type": "ByteLevel"}, "model": {"vocab": {}}});
    fs::write(folder.join("tokenizer.json"), tokenizer.to_string())?;

    let (mut entries, mut end) = (Map::new(), 0);
    for Part { name, shape, .. } in layout.parts() {
        let start = end;
        end += 2 * shape.iter().product::<usize>();
        entries.insert(name.clone(), json!({"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}));
    }
    let (header, mut file) = (Value::Object(entries).to_string(), File::create(folder.join("model.safetensors"))?);
    file.write_all(&[&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat())?;

    let (mut rng, mut pools, pool_values) = (StdRng::seed_from_u64(0), HashMap::new(), POOL_VALUES.min(end / 2));
    for (rows, columns) in layout.parts().map(|part| (part.rows(), part.columns())) {
        let reach = (3.0 / columns as f32).sqrt();
        let range = if columns == 1 { 0.5..1.5 } else { -reach..reach };
        let value = |_| bf16::from_f32(rng.random_range(range.clone())).to_le_bytes();
        let pool: &Vec<[u8; 2]> = pools.entry(columns).or_insert_with(|| (0..pool_values).map(value).collect());
        let mut left = rows * columns;
        while left > 0 {
            let start = rng.random_range(0..pool_values / 2);
            let run = &pool[start..pool_values.min(start + left)];
            file.write_all(run.as_flattened())?;
            left -= run.len();
        }
    }
    Ok(())
}
