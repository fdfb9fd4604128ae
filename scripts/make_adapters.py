"""Writes the tiny seeded adapters in tests/fixtures/adapters, each with the logits that peft gives on its base.

Run it with the packages of scripts/requirements.txt, after make_fixtures.py.
"""

import shutil
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from make_fixtures import FIXTURES, POSITIONS, VOCAB_SIZE
from safetensors.torch import save_file

# Folder: the base, and what sets the adapter apart.
ADAPTERS: dict[str, tuple[str, dict[str, Any]]] = {
    "granite-all": ("granite", {"r": 4, "lora_alpha": 8, "target_modules": "all-linear"}),
    "granite-some": ("granite", {"r": 16, "lora_alpha": 12, "target_modules": ["q_proj", "v_proj"]}),
    "llama-mixed": (
        "llama",
        {
            "r": 3,
            "lora_alpha": 2,
            "use_rslora": True,
            "target_modules": ["k_proj", "gate_proj", "up_proj", "down_proj"],
            "rank_pattern": {"up_proj": 9, "layers.0.mlp.down_proj": 1},
            "alpha_pattern": {"proj": 50, r"^model\.layers\.1\..*\.(k|up)_proj": 5, "gate_proj": 1},
        },
    ),
}


def adapted(base: Path, settings: dict[str, Any]) -> Any:
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32, attn_implementation="eager")
    model.name_or_path = model.config.name_or_path = base.name
    return peft.get_peft_model(model, peft.LoraConfig(**settings)).eval()


def save_seeded(model: Any, seed: int, spread: float, folder: Path) -> None:
    """Every weight is exact in BF16."""
    torch.manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "lora_" in name:
                parameter.copy_((torch.randn_like(parameter) * spread).bfloat16())
    shutil.rmtree(folder, ignore_errors=True)
    model.save_pretrained(folder, save_embedding_layers=False)
    (folder / "README.md").unlink()


def main() -> None:
    for seed, (name, (base, settings)) in enumerate(ADAPTERS.items()):
        model, folder = adapted(FIXTURES / base, settings), FIXTURES / "adapters" / name
        save_seeded(model, seed, 0.12, folder)
        tokens = torch.randint(VOCAB_SIZE, (1, POSITIONS))
        with torch.no_grad():
            logits = model(tokens, use_cache=False).logits[0]
        save_file({"tokens": tokens[0].int(), "logits": logits.contiguous()}, folder / "expected.bin")


if __name__ == "__main__":
    main()
