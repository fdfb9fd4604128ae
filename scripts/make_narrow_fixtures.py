"""Writes the tiny quantised checkpoints in tests/fixtures, each in its publisher's tensor layout.

The logits beside each are those of transformers, which has read those very files. It needs another package for Red
Hat's layout, so that one's weights are multiplied out here. Run it with the packages of scripts/requirements.txt.
"""

import json
import shutil
from collections.abc import Callable
from typing import Any

import torch
import transformers
from make_fixtures import FIXTURES, POSITIONS, SHAPE, VOCAB_SIZE, avoid_ties, write_tokenizer
from safetensors.torch import load_file, save_file

Tensors = dict[str, torch.Tensor]
BLOCK, LARGEST = 128, 448.0
YARN: dict[str, Any] = {
    "rope_type": "yarn",
    "rope_theta": 150.0,
    "factor": 32.0,
    "original_max_position_embeddings": 64,
}


def in_blocks(name: str, weight: torch.Tensor) -> Tensors:
    """As Qwen and DeepSeek publish FP8."""
    rows, columns = (-(-size // BLOCK) for size in weight.shape)
    scales = (1 + torch.rand(rows, columns)) * weight.abs().max() / LARGEST
    each = scales.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)[: len(weight), : weight.shape[1]]
    return {name: (weight / each).to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}


def by_rows(name: str, weight: torch.Tensor) -> Tensors:
    """As Red Hat publishes FP8: a scale for each row, or as in older ones, for the whole tensor."""
    largest = weight.abs().amax(1, keepdim=True) if "attn" in name else weight.abs().max().reshape(1)
    scales = (largest.float() / (LARGEST - 8)).bfloat16()
    return {name: (weight / scales.float()).to(torch.float8_e4m3fn), f"{name}_scale": scales}


def in_mxfp4(name: str, weight: torch.Tensor) -> Tensors:
    """Any codes will do. `weight` is transposed."""
    experts, columns, rows = weight.shape
    shape = (experts, rows, columns // 32)
    blocks, scales = torch.randint(256, (*shape, 16)), torch.randint(121, 124, shape)
    return {f"{name}_blocks": blocks.byte(), f"{name}_scales": scales.byte()}


def write(
    seed: int, name: str, shape: dict[str, Any], method: dict[str, Any], narrow: Callable[[str, torch.Tensor], Tensors]
) -> None:
    torch.manual_seed(seed)
    folder, config = FIXTURES / name, transformers.AutoConfig.for_model(**(SHAPE | shape))
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for part, parameter in model.named_parameters():
        spread = 2.0 if "sinks" in part else 1.36 / config.hidden_size**0.5
        parameter.copy_((torch.randn_like(parameter) * spread + ("norm" in part)).bfloat16())
    shutil.rmtree(folder, ignore_errors=True)
    model.bfloat16().save_pretrained(folder)
    (folder / "generation_config.json").unlink(missing_ok=True)
    write_tokenizer(folder)

    tensors: Tensors = {}
    ending = "_proj" if narrow is in_mxfp4 else "_proj.weight"
    for part, weight in load_file(folder / "model.safetensors").items():
        tensors |= narrow(part, weight.float()) if part.endswith(ending) else {part: weight.clone()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    settings = json.loads((folder / "config.json").read_text()) | {"quantization_config": method}
    (folder / "config.json").write_text(json.dumps(settings, indent=2) + "\n")

    if narrow is by_rows:
        for part, parameter in model.named_parameters():
            parameter.copy_(tensors[part].float() * tensors.get(f"{part}_scale", torch.ones(1)).float())
    else:
        reading = (transformers.Mxfp4Config if narrow is in_mxfp4 else transformers.FineGrainedFP8Config)(
            dequantize=True
        )
        model = transformers.AutoModelForCausalLM.from_pretrained(
            folder, quantization_config=reading, dtype=torch.bfloat16, attn_implementation="eager"
        )
    # Rounding the model has rounded the frequencies of its positions too.
    model.model.rotary_emb = type(model.model.rotary_emb)(config)
    model, tokens = model.float().eval(), torch.randint(VOCAB_SIZE, (1, POSITIONS))
    if active := shape.get("num_experts_per_tok"):
        avoid_ties(model, tokens, active)
    logits = model(tokens, use_cache=False).logits[0]
    save_file({"tokens": tokens[0].int(), "logits": logits.contiguous()}, folder / "expected.bin")


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    gpt_oss = {"model_type": "gpt_oss", "num_hidden_layers": 4, "head_dim": 16, "intermediate_size": 32}
    gpt_oss |= {"num_local_experts": 5, "num_experts_per_tok": 2, "sliding_window": 11}
    write(20, "gpt-oss", gpt_oss | {"rope_parameters": YARN | {"truncate": False}}, {"quant_method": "mxfp4"}, in_mxfp4)

    qwen = {"model_type": "qwen3_moe", "hidden_size": 256, "head_dim": 64, "moe_intermediate_size": 128}
    qwen |= {"num_hidden_layers": 1, "num_experts": 3, "num_experts_per_tok": 2, "tie_word_embeddings": True}
    fp8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [BLOCK, BLOCK]}
    write(21, "qwen3-moe-fp8", qwen, fp8, in_blocks)

    groups = {"group_0": {"targets": ["Linear"], "weights": {"type": "float", "num_bits": 8, "strategy": "channel"}}}
    method = {"quant_method": "compressed-tensors", "config_groups": groups, "ignore": ["lm_head"]}
    write(22, "llama-fp8", {"model_type": "llama", "intermediate_size": 136, "rope_parameters": YARN}, method, by_rows)
