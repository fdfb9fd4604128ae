"""Writes tests/e2e/reference.json: what transformers, in float32, makes of the real model.

Each case is a conversation, its prompt's tokens, a continuation sampled at temperature 1, and the
likeliest next token at every position. embeddings.json has the first values of some embeddings.
Run it with the packages of scripts/requirements.txt.
"""

import json
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import model_info

MODEL = "ibm-granite/granite-4.0-350m"
OUTPUT = Path(__file__).parent.parent / "tests" / "e2e" / "reference.json"
NEW_TOKENS = 120
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = ["When can I sail from Tromsø?", "hello", "A hash table maps keys to buckets, and grows when it fills. " * 15]

TIDES = {
    "type": "function",
    "function": {
        "name": "get_tides",
        "description": "High & low water for a harbour's <next> days.",
        "parameters": {
            "type": "object",
            "properties": {"harbour": {"type": "string"}, "min_height": {"type": "number", "default": 1e-05}},
            "required": ["harbour"],
        },
    },
}
CALL = {"id": "call_1", "type": "function", "function": {"name": "get_tides", "arguments": {"harbour": "Tromsø"}}}
CASES: list[dict[str, Any]] = [
    {"messages": [{"role": "user", "content": "Write a short story about a lighthouse keeper who collects maps."}]},
    {
        "messages": [
            {"role": "system", "content": "Réponds en français."},
            {"role": "user", "content": "Explain how a hash table works, with 12345 keys and some Python code."},
        ]
    },
    {
        "tools": [TIDES],
        "messages": [
            {"role": "user", "content": "When can I sail from Tromsø?"},
            {"role": "assistant", "content": "", "tool_calls": [CALL]},
            {"role": "tool", "tool_call_id": "call_1", "content": '{"high": ["06:12", "18:40"], "low": ["12:25"]}'},
        ],
    },
]


def main() -> None:
    commit = model_info(MODEL).sha
    # The generic class takes tokenizer.json as it stands; a family's class may rebuild parts of it.
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(MODEL, revision=commit)
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(MODEL, revision=commit, dtype=torch.float32)
    torch.manual_seed(0)
    cases = []
    for case in CASES:
        text = tokenizer.apply_chat_template(
            case["messages"], tools=case.get("tools"), add_generation_prompt=True, tokenize=False
        )
        prompt = tokenizer.encode(text, add_special_tokens=False)
        tokens = list(prompt)
        with torch.no_grad():
            while len(tokens) < len(prompt) + NEW_TOKENS and tokens[-1] != tokenizer.eos_token_id:
                logits = model(torch.tensor([tokens]), use_cache=False, logits_to_keep=1).logits[0, -1]
                tokens.append(int(torch.multinomial(logits.softmax(-1), 1)))
            likeliest = model(torch.tensor([tokens]), use_cache=False).logits[0].argmax(-1).tolist()
        cases.append({"request": case, "prompt_length": len(prompt), "tokens": tokens, "likeliest": likeliest})
    reference = {"model": MODEL, "commit": commit, "transformers": transformers.__version__, "cases": cases}
    OUTPUT.write_text(json.dumps(reference, ensure_ascii=False) + "\n")


def write_embeddings() -> None:
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(EMBEDDER)
    model: Any = transformers.AutoModel.from_pretrained(EMBEDDER)
    expected = {}
    for text in TEXTS:
        mean = model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0].mean(0)
        expected[text] = [round(value, 5) for value in (mean / mean.norm()).tolist()[:32]]
    OUTPUT.with_name("embeddings.json").write_text(json.dumps(expected, ensure_ascii=False) + "\n")


if __name__ == "__main__":
    main()
    write_embeddings()
