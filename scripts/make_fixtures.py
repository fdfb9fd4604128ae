"""Writes the tiny seeded checkpoints in tests/fixtures, each with the logits or embeddings that transformers gives.

Run it with the packages of scripts/requirements.txt. Every weight is exact in BF16, F16 and F32
alike, so a checkpoint's type changes only how it is read.
"""

import json
import shutil
import string
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

FIXTURES = Path(__file__).parent.parent / "tests" / "fixtures"
# Not a multiple of any vector width, and larger than the tokenizers, as real vocabularies are.
VOCAB_SIZE = 341
POSITIONS = 50
TEXT = 'What is the weather in the north? The tool answers with {"name": "city", "arguments": true}.'
TEMPLATE = """\
{% if tools %}<|start|>system
Call with <tool_call>: {{ tools | tojson }}<|end|>
{% endif %}
{% for message in messages %}
{% if message.role == 'system' and not loop.first %}{{ raise_exception('system comes first') }}{% endif %}
<|start|>{{ message.role }}
{{ message.content.strip() }}
{%- for call in message.tool_calls or [] %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}<|start|>assistant
{% endif %}
"""

SHAPE: dict[str, Any] = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 88,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
GRANITE_SCALES: dict[str, Any] = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.125,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.5,
    "tie_word_embeddings": True,
}
LLAMA3_ROPE: dict[str, Any] = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
# Folder: the model type, the stored type, and what sets the family apart.
FAMILIES: dict[str, tuple[str, torch.dtype, dict[str, Any]]] = {
    "granite": (
        "granitemoehybrid",
        torch.bfloat16,
        GRANITE_SCALES
        | {
            "layer_types": ["attention"] * 2,
            "num_local_experts": 0,
            "num_experts_per_tok": 0,
            "shared_intermediate_size": 96,
            "position_embedding_type": "rope",
        },
    ),
    "granite3": ("granite", torch.bfloat16, GRANITE_SCALES | {"attention_bias": True, "mlp_bias": True}),
    "llama": ("llama", torch.float32, {"rope_parameters": LLAMA3_ROPE, "num_key_value_heads": 4}),
    "mistral": ("mistral", torch.bfloat16, {"sliding_window": 21, "num_key_value_heads": 1}),
    "qwen2": ("qwen2", torch.float16, {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
    "qwen3": ("qwen3", torch.bfloat16, {"head_dim": 32, "tie_word_embeddings": True}),
    "granite-moe": (
        "granitemoe",
        torch.bfloat16,
        GRANITE_SCALES | {"num_local_experts": 6, "num_experts_per_tok": 3, "intermediate_size": 24},
    ),
    "qwen3-moe": (
        "qwen3_moe",
        torch.bfloat16,
        {
            "num_experts": 5,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 40,
            "norm_topk_prob": False,
            "num_hidden_layers": 3,
            "mlp_only_layers": [1],
        },
    ),
}
# Between the scores of the last expert that a token meets and of the next. Rounding may swap two that are nearer.
ROUTER_MARGIN = 0.15


def byte_level_tokenizer() -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(vocab_size=300, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    tokenizer.train_from_iterator([TEXT], trainer)
    return tokenizer


def sentence_piece_tokenizer() -> Tokenizer:
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("▁", "a")]
    pieces = [f"<0x{byte:02X}>" for byte in range(256)] + list("▁abcdefghijklmnopqrstuvwxyz")
    pieces += ["".join(merge) for merge in merges]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges, byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


def write_tokenizer(folder: Path) -> None:
    """Mistral's is SentencePiece, and has its template where older checkpoints do."""
    is_older = folder.name == "mistral"
    tokenizer = sentence_piece_tokenizer() if is_older else byte_level_tokenizer()
    tokenizer.add_special_tokens(["<|start|>", "<|end|>"])
    tokenizer.add_tokens([AddedToken(text, normalized=is_older) for text in ("<tool_call>", "</tool_call>")])
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    settings = {"eos_token": "<|end|>"}
    if is_older:
        settings["chat_template"] = TEMPLATE.replace("tool_call>", "call>")
    else:
        (folder / "chat_template.jinja").write_text(TEMPLATE)
    (folder / "tokenizer_config.json").write_text(json.dumps(settings) + "\n")


def avoid_ties(model: Any, tokens: torch.Tensor, active: int) -> None:
    """Draws each token again until no router is nearly undecided about it."""
    margins: list[float] = []

    def note(router: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        scores = torch.nn.functional.linear(inputs[0][-1], *router.parameters()).topk(active + 1).values
        margins.append(float(scores[-2] - scores[-1]))

    for name, module in model.named_modules():
        if name.endswith((".router", ".gate")):
            module.register_forward_pre_hook(note)
    for position in range(POSITIONS):
        while True:
            margins.clear()
            model(tokens[:, : position + 1], use_cache=False)
            if min(margins) > ROUTER_MARGIN:
                break
            tokens[0, position] = torch.randint(VOCAB_SIZE, ())


def write_family(seed: int, name: str) -> None:
    model_type, dtype, overrides = FAMILIES[name]
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(model_type, **(SHAPE | overrides))
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").float().eval()
    with torch.no_grad():
        for parameter_name, parameter in model.named_parameters():
            values = torch.randn_like(parameter) * 0.17 + (1.0 if "norm" in parameter_name else 0.0)
            parameter.copy_(values.bfloat16().half().float())
        tokens = torch.randint(VOCAB_SIZE, (1, POSITIONS))
        if active := overrides.get("num_experts_per_tok"):
            avoid_ties(model, tokens, active)
        logits = model(tokens, use_cache=False).logits[0]

    folder = FIXTURES / name
    shutil.rmtree(folder, ignore_errors=True)
    model.to(dtype).save_pretrained(folder, max_shard_size="150KB" if name == "llama" else "1GB")
    (folder / "generation_config.json").unlink(missing_ok=True)
    write_tokenizer(folder)
    save_file({"tokens": tokens[0].int(), "logits": logits.contiguous()}, folder / "expected.bin")


def write_bert() -> None:
    torch.manual_seed(6)
    letters = [prefix + letter for prefix in ("", "##") for letter in string.ascii_lowercase]
    pieces = ["[UNK]", "[CLS]", "[SEP]", *letters, *":?.", "the", "weather", "what", "is"]
    tokenizer = Tokenizer(models.WordPiece({piece: i for i, piece in enumerate(pieces)}, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    tokenizer.decoder = decoders.WordPiece()
    tokenizer.add_special_tokens(pieces[:3])
    shape = {name: SHAPE[name] for name in ("hidden_size", "intermediate_size", "num_hidden_layers")}
    config = transformers.BertConfig(vocab_size=len(pieces), num_attention_heads=4, max_position_embeddings=90, **shape)
    model = transformers.BertModel(config, add_pooling_layer=False).eval()
    expected = []
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.copy_((torch.randn_like(parameter) * 0.17 + name.endswith("Norm.weight")).bfloat16())
        for text in ["", "What is the weather?", "Ring the bell twice", TEXT]:
            tokens = tokenizer.encode(text).ids
            states = model(torch.tensor([tokens])).last_hidden_state[0]
            pooled = {"mean": states.mean(0), "first": states[0]}
            rounded = {how: [round(value, 6) for value in (it / it.norm()).tolist()] for how, it in pooled.items()}
            expected.append({"text": text, "tokens": tokens} | rounded)

    folder = FIXTURES / "bert"
    shutil.rmtree(folder, ignore_errors=True)
    model.save_pretrained(folder)
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    for seed, name in enumerate(FAMILIES):
        write_family(seed, name)
    write_bert()
