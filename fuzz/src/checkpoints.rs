//! A checkpoint's config and tensor index, and the cache's entries.

use std::fs;
use std::path::PathBuf;
use std::sync::LazyLock;

use rouse_api::Device;
use rouse_api::rpc::Access;
use rouse_checkpoint::{Cache, Checkpoint, Config, Layout, MemoryPlan, Part, Source, TensorIndex};
use serde_json::{Map, Value, json};
use tokio::runtime::{Builder, Runtime};

const MAX_DATA_BYTES: u64 = 1 << 20;

pub fn tensor_seeds() -> Vec<Vec<u8>> {
    let rope = json!({
        "rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4,
        "original_max_position_embeddings": 64,
    });
    let seed = |(family, dtype, width): (&str, &str, usize)| {
        let mut config = json!({
            "architectures": [format!("{family}ForCausalLM")], "vocab_size": 8, "hidden_size": 4, "head_dim": 2,
            "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1,
            "max_position_embeddings": 256, "rope_theta": 500, "rope_scaling": rope, "sliding_window": 8,
            "layer_types": ["sliding_attention"], "rms_norm_eps": 1e-5, "logits_scaling": 4, "attention_multiplier": 0.5,
        });
        if family.ends_with("Moe") {
            let more = [
                ("hidden_size", 16),
                ("intermediate_size", 8),
                ("moe_intermediate_size", 8),
                ("num_experts", 2),
                ("num_experts_per_tok", 1),
            ];
            more.into_iter().for_each(|(field, value)| config[field] = value.into());
        }
        let layout = Layout::of(&Config::parse(config.to_string().as_bytes()).expect("it is valid"));
        let (mut header, mut end) = (Map::new(), 0);
        for Part { name, shape, .. } in layout.parts() {
            let start = end;
            end += shape.iter().product::<usize>() * width;
            header.insert(name.clone(), json!({"dtype": dtype, "shape": shape, "data_offsets": [start, end]}));
        }
        json!([config, header, end, 0]).to_string().into()
    };
    [
        ("Llama", "BF16", 2),
        ("Qwen3", "F16", 2),
        ("Granite", "F32", 4),
        ("GraniteMoe", "BF16", 2),
        ("Qwen3Moe", "BF16", 2),
    ]
    .map(seed)
    .into()
}

/// The input is a list of a config, a shard's header, the length of its data, and by how much it misstates the header's.
/// Anything else is a shard as it stands.
pub fn tensors(input: &[u8]) -> bool {
    static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Builder::new_current_thread().enable_all().build().unwrap());
    let (config, shard) = match serde_json::from_slice::<(Value, Value, u64, i64)>(input) {
        Ok((config, header, data, error)) => {
            let (header, data) = (header.to_string().into_bytes(), vec![0; data.min(MAX_DATA_BYTES) as usize]);
            let length = (header.len() as u64).wrapping_add_signed(error).to_le_bytes();
            (config.to_string().into_bytes(), [&length[..], &header, &data].concat())
        }
        Err(_) => (input.into(), input.into()),
    };
    let folder = tempfile::tempdir().unwrap();
    for (name, content) in [("config.json", &config[..]), ("tokenizer.json", b""), ("model.safetensors", &shard)] {
        fs::write(folder.path().join(name), content).unwrap();
    }
    let index = RUNTIME.block_on(async {
        TensorIndex::read(&Checkpoint::resolve(&Source::Folder(folder.path().into()), &Access::default()).await?).await
    });
    let Ok(config) = Config::parse(&config) else { return false };
    let Config { norm_epsilon, embedding_scale, attention_scale, residual_scale, logit_scale, .. } = config;
    let scales = [norm_epsilon, embedding_scale, attention_scale, residual_scale, logit_scale];
    assert!(scales.iter().chain(&config.rope_frequencies).all(|it| it.is_finite()), "{config:?}");
    assert!(norm_epsilon >= 0.0 && 2 * config.rope_frequencies.len() == config.head_dim, "{config:?}");
    for device in [Device::Cpu, Device::Cuda] {
        let plan = MemoryPlan::new(&config.clone().into(), device, None, 512);
        assert!(plan.fit("", plan.total_bytes()).is_ok() && plan.fit("", plan.total_bytes() - 1).is_err());
    }
    let (Ok(index), layout) = (index, Layout::of(&config)) else { return false };
    layout.parts().all(|part| {
        let Ok(tensor) = index.tensor(part) else { return false };
        let stored = &shard[tensor.start as usize..][..part.rows() * tensor.row_bytes as usize];
        let is_narrow = part.format.is_some_and(|format| format.is_narrow());
        assert!(is_narrow || tensor.to_f32(stored).len() == part.rows() * part.columns());
        true
    })
}

/// A new cache with one entry, and that entry's file.
fn published(folder: &tempfile::TempDir, weights: &[u8], notes: &[u8]) -> (Cache, PathBuf) {
    let cache = Cache { folder: folder.path().into(), max_bytes: u64::MAX };
    cache.publish("revision", "packing", weights, notes).unwrap();
    (cache, fs::read_dir(folder).unwrap().next().unwrap().unwrap().path())
}

pub fn entry_seeds() -> Vec<Vec<u8>> {
    let seed = |(weights, notes): (&str, &str)| {
        fs::read(published(&tempfile::tempdir().unwrap(), weights.as_bytes(), notes.as_bytes()).1).unwrap()
    };
    [("", ""), ("weights", ""), ("some more weights", "and notes")].map(seed).into()
}

/// The input is an entry's file. Either it is just what Rouse writes, or it is deleted.
pub fn entries(input: &[u8]) -> bool {
    let folder = tempfile::tempdir().unwrap();
    let (cache, path) = published(&folder, b"", b"");
    fs::write(&path, input).unwrap();
    let Some(entry) = cache.open("revision", "packing") else {
        assert!(!path.exists());
        return false;
    };
    assert_eq!(fs::read(published(&folder, &entry.weights(), entry.notes()).1).unwrap(), input);
    true
}
