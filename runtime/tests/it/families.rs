use safetensors::SafeTensors;

use super::*;

on_every_back_end!(every_family_matches_transformers_with_every_kernel_set,);

const FAMILIES: [&str; 8] = ["granite", "granite3", "granite-moe", "llama", "mistral", "qwen2", "qwen3", "qwen3-moe"];
/// Those whose checkpoints are quantised. Their references are what `transformers` makes of those same files.
const NARROW: [&str; 3] = ["gpt-oss", "llama-fp8", "qwen3-moe-fp8"];

async fn worst_error<B: Tested>(tiny: Tiny, bed: Bed<B>) -> f32 {
    worst_error_of(&Hosted::<B>::new(tiny, bed, 256).await, &fixture(tiny.name), "").await
}

/// The largest error in any log probability at any position, with the next token forced each time.
pub async fn worst_error_of<B: Tested>(hosted: &Hosted<B>, fixture: &std::path::Path, adapter: &str) -> f32 {
    let file = std::fs::read(fixture.join("expected.bin")).unwrap();
    let expected = SafeTensors::deserialize(&file).unwrap();
    let words = |name: &str| expected.tensor(name).unwrap().data().as_chunks::<4>().0.to_vec();
    let tokens: Vec<u32> = words("tokens").into_iter().map(u32::from_le_bytes).collect();
    let logits: Vec<f32> = words("logits").into_iter().map(f32::from_le_bytes).collect();
    let vocabulary = logits.len() / tokens.len();

    let mut worst: f32 = 0.0;
    for (position, logits) in logits.chunks(vocabulary).enumerate() {
        let forced = GenerateRequest {
            logprobs: Some(vocabulary as u32),
            adapter: adapter.into(),
            ..request(&tokens[..=position], 1)
        };
        let alternatives = hosted.generate(forced).await.unwrap().remove(0).alternatives;
        assert_eq!(alternatives.len(), vocabulary);
        let log_total = logits.iter().map(|logit| logit.exp()).sum::<f32>().ln();
        let errors = alternatives.iter().map(|it| (logits[it.token as usize] - log_total - it.logprob).abs());
        worst = errors.chain([worst]).max_by(f32::total_cmp).unwrap();
    }
    worst
}

async fn every_family_matches_transformers_with_every_kernel_set<B: Tested>() {
    for family in FAMILIES.into_iter().chain(NARROW) {
        for bed in B::all() {
            // This one magnifies inputs that are rounded to BF16 twice as much as any other.
            let is_touchy = family == "llama-fp8" && bed.tolerance > UNROUNDED_TOLERANCE;
            let (name, tolerance) = (bed.name.clone(), if is_touchy { bed.tolerance.max(0.2) } else { bed.tolerance });
            let error = worst_error(family.into(), bed).await;
            println!("{family} {name}: {error}");
            assert!(error < tolerance, "{family} with {name} is off by {error}");
        }
    }
}

#[tokio::test]
async fn no_kernel_set_rounds_the_inputs_of_a_mixture_of_experts() {
    for family in ["granite-moe", "qwen3-moe", "gpt-oss"] {
        for bed in Cpu::all() {
            let name = bed.name.clone();
            let error = worst_error(family.into(), bed).await;
            assert!(error < crate::devices::UNROUNDED_TOLERANCE, "{family} with {name} is off by {error}");
        }
    }
}

#[tokio::test]
async fn every_family_is_near_transformers_in_int8_but_not_as_near() {
    for name in FAMILIES {
        let error = worst_error(Tiny { quantization: Quantization::Int8, ..name.into() }, Cpu::usual()).await;
        println!("{name}: {error}");
        assert!((0.015..0.6).contains(&error), "{name} is off by {error}");
    }
}
