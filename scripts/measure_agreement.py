"""How often Rouse and transformers, in float32, find the same next token likeliest, and how many BFCL calls are right.

The texts are those of make_reference.py, with continuations that transformers samples. Run it through
`scripts/measure agreement`.
"""

import argparse
import itertools
from typing import Any

import torch
import transformers
from bfcl import answered
from make_reference import CASES, NEW_TOKENS
from measure_tools import right, score
from servers import download, serving


def references(name: str) -> list[tuple[list[int], list[int]]]:
    """Each text's tokens, and the likeliest one after each."""
    folder = download(name)
    tokenizer: Any = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    torch.manual_seed(0)
    texts = []
    for case in CASES:
        prompt = tokenizer.apply_chat_template(
            case["messages"], tools=case.get("tools"), add_generation_prompt=True, return_tensors="pt"
        )
        with torch.no_grad():
            tokens = model.generate(**prompt, do_sample=True, max_new_tokens=NEW_TOKENS)
            texts.append((tokens[0].tolist(), model(tokens).logits[0].argmax(-1).tolist()))
    return texts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rouse", required=True, help="a release build of rouse")
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--requests", type=int, default=50, help="of BFCL")
    options = parser.parse_args()
    texts = references(options.model)
    with serving(options.rouse, options.model, {"model": {}}) as server:
        agreed = []
        for tokens, likeliest in texts:
            for end, want in enumerate(likeliest, 1):
                reply, _ = server.complete(
                    prompt=tokens[:end], max_tokens=1, logprobs=0, return_tokens_as_token_ids=True, ignore_eos=True
                )
                agreed.append(reply["choices"][0]["logprobs"]["tokens"] == [f"token_id:{want}"])
        print(f"{sum(agreed)} of {len(agreed)} teacher-forced positions agree", flush=True)
        replies = score(server, "model", list(itertools.islice(answered(0), options.requests)))
        calling = sum(reply["choices"][0]["finish_reason"] == "tool_calls" for reply in replies)
        print(f"BFCL: {calling} replies are calls, and {right(replies)}")


if __name__ == "__main__":
    main()
