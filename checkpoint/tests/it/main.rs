//! Reading checkpoints from folders, and planning their memory.

mod adapters;
mod cache;
mod footprints;

use std::fs;
use std::path::Path;

use rouse_api::Device;
use rouse_checkpoint::{Checkpoint, Config, DecoderLayout, Error, Layout, MemoryPlan, Source, TensorIndex};
use serde_json::{Value, json};

/// The shape of granite-4.0-350m.
fn granite(changes: Value) -> Result<Config, Error> {
    let mut config = json!({
        "architectures": ["GraniteMoeHybridForCausalLM"], "vocab_size": 100352, "hidden_size": 1024, "intermediate_size": 2048,
        "num_hidden_layers": 28, "num_attention_heads": 16, "num_key_value_heads": 4, "max_position_embeddings": 32768,
        "tie_word_embeddings": true, "rope_scaling": null,
    });
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    Config::parse(config.to_string().as_bytes())
}

#[test]
fn a_model_that_cannot_be_served_is_refused_by_name() {
    for (changes, mention) in [
        (json!({"architectures": ["MambaForCausalLM"], "hidden_size": null}), "`MambaForCausalLM` is not supported"),
        (json!({"num_local_experts": 8}), "mixture of experts"),
        (json!({"layer_types": ["attention", "mamba"]}), "`mamba` layers"),
        (json!({"quantization_config": {}}), "quantised"),
        (json!({"quantization_config": {"quant_method": "awq"}}), "`awq`"),
        (json!({"quantization_config": {"quant_method": "fp8", "weight_block_size": [32, 32]}}), "`fp8`"),
        (json!({"quantization_config": {"quant_method": "mxfp4"}}), "this architecture quantised"),
        (json!({"architectures": ["GptOssForCausalLM"]}), "not in MXFP4"),
        (json!({"rope_scaling": {"type": "longrope"}}), "`longrope`"),
        (json!({"rope_scaling": {"type": "yarn"}}), "lacks `factor`"),
        (json!({"hidden_act": "gelu"}), "`gelu`"),
        (json!({"num_attention_heads": 0}), "num_attention_heads"),
        (json!({"num_key_value_heads": 3}), "does not divide"),
        (json!({"head_dim": 63}), "is odd"),
        (json!({"rms_norm_eps": -1}), "rms_norm_eps"),
        (json!({"logits_scaling": 0}), "logits_scaling"),
        (json!({"attention_multiplier": 0}), "attention_multiplier"),
        (json!({"logits_scaling": -4}), "logits_scaling"),
        (json!({"rope_theta": 0, "position_embedding_type": "rope"}), "rope_theta"),
    ] {
        let error = granite(changes).unwrap_err().to_string();
        assert!(error.contains(mention), "{error}");
        assert_eq!(error.contains("not supported"), error.contains("`engine: vllm`"), "{error}");
    }
}

/// Of Qwen3-30B-A3B.
fn qwen3_moe(changes: Value) -> Result<Config, Error> {
    let mut config = json!({
        "architectures": ["Qwen3MoeForCausalLM"], "vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 6144,
        "num_hidden_layers": 48, "num_attention_heads": 32, "head_dim": 128, "tie_word_embeddings": false,
        "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768,
    });
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    granite(config)
}

#[test]
fn experts_that_cannot_be_served_are_refused_by_their_field() {
    for (changes, mention) in [
        (json!({"num_experts": null}), "`num_experts` is 0"),
        (json!({"num_experts": 1366}), "outside 1 to 1365"),
        (json!({"num_experts_per_tok": 17}), "`num_experts_per_tok` is 17, outside 1 to 16"),
        (json!({"num_experts": 4}), "`num_experts_per_tok` is 8, outside 1 to 4"),
        (json!({"moe_intermediate_size": null}), "`moe_intermediate_size`"),
        (json!({"moe_intermediate_size": 100}), "2048 wide outside and 100 inside"),
        (json!({"decoder_sparse_step": 0}), "`decoder_sparse_step`"),
    ] {
        let error = qwen3_moe(changes).unwrap_err().to_string();
        assert!(error.contains(mention), "{error}");
    }
}

#[test]
fn only_the_layers_that_the_config_names_have_experts() {
    for (changes, want) in [
        (json!({"num_hidden_layers": 4}), [true; 4]),
        (json!({"num_hidden_layers": 4, "decoder_sparse_step": 2}), [false, true, false, true]),
        (json!({"num_hidden_layers": 4, "mlp_only_layers": [0, 3]}), [false, true, true, false]),
        (json!({"num_hidden_layers": 4, "decoder_sparse_step": 5}), [false; 4]),
    ] {
        let layout = DecoderLayout::of(&qwen3_moe(changes).unwrap()).unwrap();
        assert_eq!(layout.layers.iter().map(|it| it.mlp.router.is_some()).collect::<Vec<_>>(), want);
    }
}

#[test]
fn the_plan_of_experts_agrees_with_what_vllm_logs_on_a_gpu() {
    let plan = MemoryPlan::new(&qwen3_moe(json!({})).unwrap().into(), Device::Cuda, None, 64);
    let ratio = plan.weights_bytes as f64 / f64::from(1 << 30) / 56.88;
    assert!((0.999..1.001).contains(&ratio), "{ratio}");
    assert_eq!(plan.kv_bytes_per_token, 98_304);
}

#[test]
fn narrow_weights_are_planned_as_they_are_stored_and_a_window_keeps_no_kv() {
    let gpt_oss = granite(json!({
        "architectures": ["GptOssForCausalLM"], "vocab_size": 201088, "hidden_size": 2880, "intermediate_size": 2880,
        "num_hidden_layers": 24, "num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64, "sliding_window": 128,
        "layer_types": (["sliding_attention", "full_attention"].repeat(12)), "tie_word_embeddings": false,
        "num_local_experts": 32, "num_experts_per_tok": 4, "quantization_config": {"quant_method": "mxfp4"},
    }));
    let fp8 = qwen3_moe(json!({"quantization_config": {"quant_method": "fp8"}}));
    // Billions of weights: the narrow ones with their bytes, and the others.
    for (config, billions, kv_bytes) in
        [(gpt_oss, 19.11 * 17.0 / 32.0 + 1.81 * 2.0, 24_576), (fp8, 29.90 * 33.0 / 32.0 + 0.635 * 2.0, 98_304)]
    {
        let plan = MemoryPlan::new(&config.unwrap().into(), Device::Cuda, None, 64);
        let ratio = plan.weights_bytes as f64 / 1e9 / billions;
        assert!((0.998..1.002).contains(&ratio) && plan.kv_bytes_per_token == kv_bytes, "{ratio} {plan:?}");
    }
}

#[test]
fn the_plan_counts_every_weight_and_never_grants_more_than_there_is() {
    let config = granite(json!({})).unwrap();
    let plan = MemoryPlan::new(&config.clone().into(), Device::Cpu, None, 64);
    // 352,379,904 parameters, of which the 57 norms are kept in F32. Each 1,024 of the rest may have a scale.
    assert_eq!((plan.weights_bytes, plan.kv_bytes_per_token), (352_379_904 * 2 + 57 * 1024 * 2 + 344_064 * 4, 28_672));

    let least = plan.total_bytes();
    assert_eq!((plan.usable_tokens(least), plan.fit("", least).unwrap().max_context), (8192, 8192));
    let refusal = plan.fit("", least - 1).unwrap_err().to_string();
    for mention in ["--max-context 8176", &format!("{least} bytes"), &format!("{} bytes", least - 1)] {
        assert!(refusal.contains(mention), "{refusal}");
    }
    assert_eq!(
        MemoryPlan::new(&config.clone().into(), Device::Cpu, Some(8176), 64).fit("", least - 1).unwrap().max_context,
        8176
    );
    assert_eq!(plan.usable_tokens(u64::MAX), 64 * 32768);
}

#[test]
fn the_plan_agrees_with_what_vllm_logs_on_a_gpu() {
    // The shapes of Llama-3.1-8B, Qwen2.5-7B, Mistral-7B and Qwen3-0.6B. The figures are from users' public logs.
    for (family, [vocabulary, hidden, intermediate, layers, heads, kv_heads], tied, weights_gib, kv_bytes) in [
        ("Llama", [128256, 4096, 14336, 32, 32, 8], false, 14.99, Some(131_072)),
        ("Qwen2", [152064, 3584, 18944, 28, 28, 4], false, 14.25, Some(57_344)),
        ("Mistral", [32768, 4096, 14336, 32, 32, 8], false, 13.51, None),
        ("Qwen3", [151936, 1024, 3072, 28, 16, 8], true, 1.12, None),
    ] {
        let config = granite(json!({
            "architectures": [format!("{family}ForCausalLM")], "vocab_size": vocabulary, "hidden_size": hidden, "head_dim": 128,
            "intermediate_size": intermediate, "num_hidden_layers": layers, "num_attention_heads": heads,
            "num_key_value_heads": kv_heads, "tie_word_embeddings": tied,
        }));
        let plan = MemoryPlan::new(&config.unwrap().into(), Device::Cpu, None, 64);
        let ratio = plan.weights_bytes as f64 / f64::from(1 << 30) / weights_gib;
        assert!((0.99..1.01).contains(&ratio), "{family}: {ratio}");
        assert!(kv_bytes.is_none_or(|bytes| bytes == plan.kv_bytes_per_token), "{family}");
    }
}

/// Reads the first row of every matrix of the sharded fixture, after `spoil` has had its way before
/// the files are pinned, and `replace` after.
async fn read_spoilt(spoil: impl FnOnce(&Path), replace: impl FnOnce(&Path)) -> Result<(), Error> {
    let folder = tempfile::tempdir().unwrap();
    for file in fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/fixtures/llama")).unwrap().flatten() {
        fs::copy(file.path(), folder.path().join(file.file_name())).unwrap();
    }
    let shard = folder.path().join("model-00002-of-00004.safetensors");
    spoil(&shard);
    let checkpoint = Checkpoint::resolve(&Source::Folder(folder.path().into()), &Default::default()).await?;
    replace(&shard);
    let index = TensorIndex::read(&checkpoint).await?;
    for matrix in Layout::of(&checkpoint.config().await?).matrices {
        for part in matrix.parts {
            let tensor = index.tensor(&part)?;
            checkpoint.stream(&tensor.file, tensor.start..tensor.start + tensor.row_bytes, |_| {}).await?;
        }
    }
    Ok(())
}

#[tokio::test]
async fn each_kind_of_damage_is_named_with_its_file() {
    fn cut(path: &Path, length: impl Fn(u64) -> u64) {
        fs::File::options().write(true).open(path).unwrap().set_len(length(fs::metadata(path).unwrap().len())).unwrap();
    }
    fn edit_config(shard: &Path, edit: impl Fn(String) -> String) {
        let path = shard.with_file_name("config.json");
        fs::write(&path, edit(fs::read_to_string(&path).unwrap())).unwrap();
    }
    type Spoil = fn(&Path);
    let cases: [(Spoil, &str); 8] = [
        (|shard| cut(shard, |length| length - 1), "00004.safetensors is damaged: it is truncated"),
        (|shard| cut(shard, |_| 20), "truncated"),
        (|shard| cut(shard, |_| 0), "truncated"),
        (|shard| fs::write(shard, "version https://git-lfs.github.com/spec/v1").unwrap(), "Git LFS pointer"),
        (|shard| fs::remove_file(shard).unwrap(), "has no model-00002-of-00004.safetensors"),
        (|shard| fs::remove_file(shard.with_file_name("tokenizer.json")).unwrap(), "has no tokenizer.json"),
        (|shard| edit_config(shard, |text| text.replace(": 88", ": 90")), "the config calls for [90, 64]"),
        (|shard| edit_config(shard, |text| text.replace("layers\": 2", "layers\": 3")), "model.layers.2."),
    ];
    for (spoil, mention) in cases {
        let error = read_spoilt(spoil, |_| {}).await.unwrap_err().to_string();
        assert!(error.contains(mention), "{error}");
    }
    assert!(matches!(read_spoilt(|_| {}, |shard| cut(shard, |length| length + 1)).await, Err(Error::Changed { .. })));
    read_spoilt(|shard| edit_config(shard, |text| format!("\u{feff}{}", text.replace('\n', "\r\n"))), |_| {})
        .await
        .unwrap();
}
