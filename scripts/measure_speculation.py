"""What speculation saves, and that it changes nothing: one request at a time, to a model with it and to one without.

Both models are in one worker, and which goes first alternates. Run it through `scripts/measure speculation`.
"""

import argparse
import itertools
import json
import statistics
import sys
import tempfile
import time
import urllib.request
from dataclasses import dataclass
from pathlib import Path

from bfcl import cases
from servers import Json, Server, download, manifests, running

TOPICS = ["a lighthouse keeper", "why bread rises", "a day on a canal boat", "how bees find flowers", "an old map"]


@dataclass
class Reply:
    deltas: list[Json]
    tokens: int
    drafted: int
    accepted: int
    seconds: float
    decode_seconds: float


def ask(server: Server, model: str, chat: Json) -> Reply:
    body = chat | {"model": model, "stream": True, "stream_options": {"include_usage": True}}
    sent = time.perf_counter()
    # The headers leave with the first token.
    with urllib.request.urlopen(f"{server.url}/v1/chat/completions", json.dumps(body).encode()) as response:
        first, events = time.perf_counter(), response.read().decode().strip().split("\n\n")
    ended, (*chunks, last) = time.perf_counter(), [json.loads(it[6:]) for it in events if it.startswith("data: {")]
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
    for call in (call for delta in deltas for call in delta.get("tool_calls", [])):
        call.pop("id", None)
    drafted, accepted = (last["speculation"][f"{name}_tokens"] for name in ("drafted", "accepted"))
    return Reply(deltas, last["usage"]["completion_tokens"], drafted, accepted, ended - sent, ended - first)


def compare(server: Server, name: str, chats: list[Json]) -> bool:
    replies: dict[str, list[Reply]] = {"on": [], "off": []}
    for index, chat in enumerate(chats):
        for model in sorted(replies, reverse=index % 2 == 1):
            replies[model].append(ask(server, model, chat))
    on, off = replies.values()
    same = sum((one.deltas, one.tokens) == (other.deltas, other.tokens) for one, other in zip(on, off, strict=True))
    tokens, drafted, accepted = (sum(getattr(it, field) for it in on) for field in ("tokens", "drafted", "accepted"))
    decode = sum(it.decode_seconds for it in off) / sum(it.decode_seconds for it in on)
    whole = statistics.median(it.seconds for it in off) / statistics.median(it.seconds for it in on)
    figures = f"{accepted / max(drafted, 1):.0%} | {tokens / (tokens - accepted):.2f} | {decode:.2f}x | {whole:.2f}x"
    print(f"| {name} | {same} of {len(chats)} | {figures} |", flush=True)
    return same == len(chats)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rouse", required=True, help="a release build of rouse")
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--draft", help="a draft model for it")
    parser.add_argument("--stories", type=int, default=len(TOPICS))
    parser.add_argument("--requests", type=int, default=30, help="greedy ones; half as many are seeded")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    calls, greedy = cases(options.seed), {"temperature": 0, "max_tokens": 128}
    seeded = greedy | {"temperature": 0.8, "seed": options.seed}
    stories = [{"messages": [{"role": "user", "content": f"Write a long text about {it}."}]} for it in TOPICS]
    workloads = {
        "BFCL, greedy": [chat | greedy for chat in itertools.islice(calls, options.requests)],
        "BFCL, seeded": [chat | seeded for chat in itertools.islice(calls, options.requests // 2)],
        "free text, seeded": [chat | seeded for chat in stories[: options.stories]],
    }
    with tempfile.TemporaryDirectory() as home:
        source = str(download(options.model))
        settings: dict[str, Json] = {
            "on": {"draftSource": options.draft and str(download(options.draft))},
            "off": {"enabled": False},
        }
        specs = {name: {"source": source, "speculation": it} for name, it in settings.items()}
        command = [options.rouse, "serve", manifests(Path(home, "models.yaml"), specs), "--listen", "127.0.0.1:PORT"]
        with running(command, Path(home) / "rouse.log") as server:
            warm_up = next(calls) | {"max_tokens": 1}
            for model in ("on", "off"):
                ask(server, model, warm_up)
            print("| | the same reply | drafts accepted | tokens a step | decoding | median reply |")
            print("|---|---|---|---|---|---|")
            outcomes = [compare(server, name, chats) for name, chats in workloads.items() if chats]
    sys.exit(not all(outcomes))


if __name__ == "__main__":
    main()
