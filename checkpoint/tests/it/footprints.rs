//! The estimates for vLLM, on the shapes of large models.

use rouse_api::Device;
use rouse_checkpoint::{Footprint, Source, Survey, VllmPlan, reserved_bytes};
use serde_json::{Value, json};

fn h100() -> u64 {
    (81_559 << 20) - reserved_bytes(Device::Cuda)
}

fn config([vocabulary, hidden, layers, heads, kv_heads]: [u32; 5], mut more: Value) -> Value {
    let sizes = json!({
        "vocab_size": vocabulary, "hidden_size": hidden, "num_hidden_layers": layers, "num_attention_heads": heads,
        "num_key_value_heads": kv_heads, "max_position_embeddings": 131072,
    });
    more.as_object_mut().unwrap().extend(sizes.as_object().unwrap().clone());
    more
}

fn plan(config: &Value) -> VllmPlan {
    let footprint = Footprint::parse(config.to_string().as_bytes()).unwrap();
    VllmPlan { footprint, gpus: None, max_context: None, max_batch: 64 }
}

fn llama_70b() -> Value {
    config([128256, 8192, 80, 64, 8], json!({"intermediate_size": 28672}))
}

fn gpt_oss_20b() -> Value {
    let more = json!({
        "head_dim": 64, "intermediate_size": 2880, "num_local_experts": 32, "sliding_window": 128,
        "layer_types": (["sliding_attention", "full_attention"].repeat(12)),
    });
    config([201088, 2880, 24, 64, 8], more)
}

fn qwen3_5_27b() -> Value {
    let more = json!({
        "head_dim": 256, "intermediate_size": 17408, "attn_output_gate": true, "linear_num_key_heads": 16,
        "linear_key_head_dim": 128, "linear_num_value_heads": 48, "linear_value_head_dim": 128,
        "layer_types": (["linear_attention", "linear_attention", "linear_attention", "full_attention"].repeat(16)),
    });
    json!({"text_config": config([248320, 5120, 64, 24, 4], more), "vision_config": {"hidden_size": 1152}})
}

fn deepseek_v3() -> Value {
    let more = json!({
        "intermediate_size": 18432, "first_k_dense_replace": 3, "moe_intermediate_size": 2048, "n_routed_experts": 256,
        "n_shared_experts": 1, "q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64,
        "v_head_dim": 128,
    });
    config([129280, 7168, 61, 128, 128], more)
}

fn deepseek_v4_flash() -> Value {
    let more = json!({
        "head_dim": 512, "moe_intermediate_size": 2048, "n_routed_experts": 256, "n_shared_experts": 1, "q_lora_rank": 1024,
        "o_lora_rank": 1024, "o_groups": 8, "index_n_heads": 64, "index_head_dim": 128, "sliding_window": 128,
        "compress_ratios": ([vec![0, 0], [4, 128].repeat(20), vec![4]].concat()),
    });
    config([129280, 4096, 43, 64, 1], more)
}

fn quantised(mut config: Value, method: Value) -> VllmPlan {
    config["quantization_config"] = method;
    plan(&config)
}

#[test]
fn the_weights_are_as_many_as_their_publishers_count_and_each_kind_of_layer_keeps_its_own() {
    for (config, billions, per_token, per_request) in [
        (llama_70b(), 70.6, 327_680, 0),
        (gpt_oss_20b(), 20.9, 12 * 2048, 12 * 128 * 2048),
        (qwen3_5_27b(), 26.9, 16 * 4096, 48 * (3 << 20)),
        (deepseek_v3(), 671.0, 61 * 576 * 2, 0),
        (deepseek_v4_flash(), 284.0, 3851, 43 * 128 * 584),
    ] {
        let shards = plan(&config).shards(Device::Cuda, 1);
        let ratio = shards.weights_bytes as f64 / 2e9 / billions;
        assert!((0.997..1.003).contains(&ratio), "{billions}: {ratio}");
        assert_eq!((shards.kv_bytes_per_token, shards.state_bytes_per_request), (per_token, per_request));
    }
}

#[test]
fn quantised_weights_count_with_their_scales_and_padding() {
    let gib = |plan: VllmPlan| plan.shards(Device::Cuda, 1).weights_bytes as f64 / f64::from(1 << 30);
    // From users' public logs.
    let ratio = gib(quantised(gpt_oss_20b(), json!({"quant_method": "mxfp4"}))) / 13.72;
    assert!((0.99..1.01).contains(&ratio), "{ratio}");
    // 68.45 billion weights are in projections, and 2.10 in the two tables.
    for (method, bytes) in [
        (json!({"quant_method": "fp8", "weight_block_size": [128, 128]}), 1.0),
        (json!({"quant_method": "awq", "bits": 4}), 0.52),
        (json!({"quant_method": "compressed-tensors", "config_groups": {"a": {"weights": {"num_bits": 8}}}}), 1.02),
        (json!({"quant_method": "unheard-of"}), 2.0),
    ] {
        let ratio = gib(quantised(llama_70b(), method)) * 1.0737 / (68.45 * bytes + 4.2);
        assert!((0.997..1.003).contains(&ratio), "{bytes}: {ratio}");
    }
}

#[test]
fn a_model_gets_the_fewest_gpus_that_leave_it_its_context() {
    let (llama, fp8) = (plan(&llama_70b()), json!({"quant_method": "fp8"}));
    for (plan, gpus) in [
        (llama.clone(), 4),
        (VllmPlan { max_context: Some(8192), ..llama.clone() }, 2),
        (VllmPlan { gpus: Some(8), ..llama.clone() }, 8),
        (quantised(llama_70b(), fp8.clone()), 2),
        (quantised(deepseek_v3(), fp8), 16),
    ] {
        assert_eq!(plan.choose(Device::Cuda, h100()).gpus, gpus);
        let (allowance, _) = plan.fit("", Device::Cuda, gpus, h100()).unwrap();
        assert_eq!(allowance.device_bytes, u64::from(gpus) * h100());
    }
    // A KV head is on at least one GPU, and a latent on all.
    let per_token = |config: Value| [8, 16].map(|gpus| plan(&config).shards(Device::Cuda, gpus).kv_bytes_per_token);
    assert_eq!([per_token(llama_70b()), per_token(deepseek_v3())], [[40_960; 2], [70_272; 2]]);
    for (asked, given, mention) in
        [(Some(1), 1, "raise `gpus`"), (Some(3), 3, "dealt out to 3"), (None, 2, "needs 4 GPUs")]
    {
        let error = VllmPlan { gpus: asked, ..llama.clone() }.fit("", Device::Cuda, given, h100()).unwrap_err();
        assert!(error.to_string().contains(mention), "{error}");
    }
}

#[test]
fn a_context_that_memory_limits_leaves_vllm_its_own_blocks() {
    let plan = plan(&gpt_oss_20b());
    let (allowance, kv_bytes) = plan.fit("", Device::Cpu, 1, plan.shards(Device::Cpu, 1).total_bytes()).unwrap();
    // Its windows hold two steps too, which is more than this context.
    assert!(allowance.max_context == 8192 && kv_bytes >= 2 * (8192 + 256) * 24_576, "{kv_bytes}");
}

#[test]
fn a_config_with_any_sizes_gets_a_plan_or_a_refusal() {
    for config in [llama_70b(), gpt_oss_20b(), deepseek_v3(), deepseek_v4_flash()] {
        for (field, value) in
            config.as_object().unwrap().keys().flat_map(|it| [0.0, -1.0, 1e300].map(|value| (it, value)))
        {
            let mut spoilt = config.clone();
            spoilt[field] = value.into();
            let footprint = Footprint::parse(spoilt.to_string().as_bytes());
            let plan = footprint.map(|footprint| VllmPlan { footprint, ..plan(&config) });
            let fit = plan.and_then(|it| it.fit("", Device::Cuda, it.choose(Device::Cuda, h100()).gpus, h100()));
            assert!(fit.ok().is_none_or(|(it, _)| it.max_context > 0 && it.weights_bytes < it.device_bytes), "{field}");
        }
    }
}

#[tokio::test]
async fn headers_and_configs_give_the_same_weights() {
    for name in ["llama", "qwen3", "granite-moe", "qwen3-moe"] {
        let folder = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures").join(name);
        let weights =
            async |path| Survey::of(&Source::Folder(path)).await.unwrap().footprint().await.unwrap().weights_bytes(1);
        let ratio = weights(folder.join("config.json")).await as f64 / weights(folder).await as f64;
        assert!((0.98..1.02).contains(&ratio), "{name}: {ratio}");
    }
}
