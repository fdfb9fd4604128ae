use std::collections::HashMap;

use rouse_checkpoint::{Adapter, Sites};
use safetensors::Dtype;
use safetensors::tensor::TensorView;

use super::*;

const Q: &str = "model.layers.0.self_attn.q_proj";

/// The two tensors of a module: its rank, inputs and outputs.
fn pair(module: &str, [rank, inputs, outputs]: [usize; 3]) -> Vec<(String, Vec<usize>)> {
    let name = |half| format!("base_model.model.{module}.lora_{half}.weight");
    vec![(name("A"), vec![rank, inputs]), (name("B"), vec![outputs, rank])]
}

async fn fit(settings: Value, tensors: Vec<(String, Vec<usize>)>, base: &Config) -> Result<Sites, Error> {
    let (folder, zeros) = (tempfile::tempdir().unwrap(), vec![0; 1 << 20]);
    let mut config = json!({"peft_type": "LORA", "lora_alpha": 32, "use_dora": false, "layer_replication": null});
    config.as_object_mut().unwrap().extend(settings.as_object().unwrap().clone());
    fs::write(folder.path().join("adapter_config.json"), format!("\u{feff}{config:#}").replace('\n', "\r\n")).unwrap();
    let view =
        |shape: Vec<usize>| TensorView::new(Dtype::BF16, shape.clone(), &zeros[..2 * shape.iter().product::<usize>()]);
    let views: HashMap<_, _> = tensors.into_iter().map(|(name, shape)| (name, view(shape).unwrap())).collect();
    fs::write(folder.path().join("adapter_model.safetensors"), safetensors::serialize(views, None).unwrap()).unwrap();
    let checkpoint = Checkpoint::resolve_adapter(&Source::Folder(folder.path().into()), &Default::default()).await?;
    Adapter::read(&checkpoint).await?.0.fit(base)
}

#[tokio::test]
async fn an_adapter_that_does_not_fit_is_refused_by_its_tensor_or_setting() {
    let (base, good) = (granite(json!({})).unwrap(), || pair(Q, [8, 1024, 1024]));
    let extra = |name: &str| [good(), vec![(format!("base_model.model.{name}"), vec![1024])]].concat();
    for (settings, tensors, mention) in [
        (
            json!({}),
            pair(Q, [8, 512, 1024]),
            "q_proj.lora_A.weight has the shape [8, 512], but the base calls for [8, 1024]",
        ),
        (json!({}), pair(Q, [8, 1024, 256]), "q_proj.lora_B.weight has the shape [256, 8]"),
        (
            json!({}),
            pair("model.layers.28.self_attn.q_proj", [8, 1024, 1024]),
            "28.self_attn.q_proj.lora_A.weight is for a module",
        ),
        (json!({}), pair("lm_head", [1, 1024, 100352]), "lm_head.lora_A.weight in an adapter is not supported"),
        (json!({}), pair(Q, [257, 1024, 1024]), "the rank 257 of"),
        (json!({}), pair(Q, [0, 1024, 1024]), "not one of a pair"),
        (json!({}), good()[1..].to_vec(), "q_proj.lora_B.weight is not one of a pair"),
        (json!({}), [&good()[..1], &pair(Q, [4, 1024, 1024])[1..]].concat(), "lora_B.weight has the shape [1024, 4]"),
        (json!({}), extra("model.norm.weight"), "model.norm.weight in an adapter is not supported"),
        (json!({}), Vec::new(), "it has 0 tensors"),
        (json!({"use_dora": true}), good(), "`use_dora`"),
        (json!({"alora_invocation_tokens": [1]}), good(), "`alora_invocation_tokens`"),
        (json!({"init_lora_weights": "pissa_niter_4"}), good(), "`pissa_niter_4`"),
        (json!({"newer_config": {"rank": 1}}), good(), "`newer_config`"),
        (json!({"peft_type": "IA3"}), good(), "`IA3`"),
        (json!({"alpha_pattern": {"(": 1}}), good(), "`alpha_pattern` for `(`"),
        (json!({"lora_alpha": 1e300}), good(), "out of range"),
    ] {
        let error = fit(settings, tensors, &base).await.err().expect(mention).to_string();
        assert!(error.contains(mention), "{error}");
    }
    let of_expert = pair("model.layers.0.mlp.experts.0.up_proj", [8, 2048, 768]);
    let error = fit(json!({}), of_expert, &qwen3_moe(json!({})).unwrap()).await.err().unwrap().to_string();
    assert!(error.contains("experts.0.up_proj.lora_A.weight in an adapter is not supported"), "{error}");
    assert!(fit(json!({}), pair(Q, [256, 1024, 1024]), &base).await.is_ok());
}

#[tokio::test]
async fn an_adapter_is_planned_with_its_padding() {
    let tensors = [pair(Q, [3, 1024, 1024]), pair("model.layers.0.self_attn.v_proj", [12, 1024, 256])].concat();
    let sites = fit(json!({}), tensors, &granite(json!({})).unwrap()).await.unwrap();
    assert_eq!(sites.device_bytes(Device::Cpu), 2 * (32 * 1024 + 1024 * 8 + 256 * 16));
}
