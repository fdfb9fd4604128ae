"""What grammars cost: BFCL requests whose tools are new to the server, beside the same tokens without a grammar.

Each request is sent as a chat, and its prompt's tokens as a completion of the same length. Which goes first
alternates, and each has a key of its own, so that neither finds the other's prompt cached. Drafts are off, since a
grammar makes them better. It then times the compiling of new and of known tools.
Run it through `scripts/measure grammars`.
"""

import argparse
import json
import random
import re
import statistics
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bfcl import cases
from servers import Json, Server, download, running

MIX = 10


@dataclass
class Client:
    server: Server
    key: str

    def post(self, path: str, body: Json) -> Any:
        data, headers = json.dumps({"model": "model"} | body).encode(), {"Authorization": f"Bearer {self.key}"}
        return urllib.request.urlopen(urllib.request.Request(self.server.url + path, data, headers))

    def stream(self, path: str, body: Json) -> tuple[float, float, int]:
        """Seconds to the first token, with which the headers leave, and for each later one; and how many there were."""
        sent = time.perf_counter()
        with self.post(
            path, body | {"temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
        ) as it:
            first, events = time.perf_counter(), it.read().decode().strip().split("\n\n")
        elapsed, tokens = time.perf_counter() - first, json.loads(events[-2][6:])["usage"]["completion_tokens"]
        return first - sent, elapsed / max(1, tokens - 1), tokens

    @contextmanager
    def costs(self) -> Iterator[dict[str, float]]:
        """What the grammar histograms' sums and counts grow by."""

        def read() -> dict[str, float]:
            request = urllib.request.Request(
                f"{self.server.url}/metrics", None, {"Authorization": f"Bearer {self.key}"}
            )
            with urllib.request.urlopen(request) as response:
                found = re.findall(r"rouse_grammar_(\w+)_seconds_(sum|count)\S* (\S+)", response.read().decode())
            return {f"{name} {part}": float(value) for name, part, value in found}

        before, growth = read(), dict[str, float]()
        yield growth
        growth.update({name: value - before[name] for name, value in read().items()})


def compare(guided: Client, free: Client, chats: list[Json], max_tokens: int) -> None:
    pairs = []
    with guided.costs() as costs:
        for index, chat in enumerate(chats):
            prompt = json.load(free.post("/tokenize", chat))["tokens"]
            completion = {"prompt": prompt, "ignore_eos": True, "max_tokens": max_tokens}
            before = free.stream("/v1/completions", completion) if index % 2 else None
            with_grammar = guided.stream("/v1/chat/completions", chat | {"max_tokens": max_tokens})
            pairs.append((with_grammar, before or free.stream("/v1/completions", completion)))
    print("| median | with a grammar | without | added | median of each pair's own |\n|---|---|---|---|---|")
    for column, name in enumerate(["time to first token", "time per token"]):
        ours, plain = (statistics.median(pair[side][column] for pair in pairs) * 1e3 for side in (0, 1))
        own = statistics.median(one[column] / other[column] - 1 for one, other in pairs)
        print(f"| {name} | {ours:.2f} ms | {plain:.2f} ms | {ours / plain - 1:+.1%} | {own:+.1%} |")
    tools = sum(len(chat["tools"]) for chat in chats)
    print(f"\nBeside the prefill, {tools} new tools compiled in {costs['compile sum'] / tools * 1e3:.2f} ms each.")
    print(f"{costs['mask count']:.0f} masks took {costs['mask sum'] / costs['mask count'] * 1e3:.3f} ms each.")


def compile_mixes(client: Client, tools: list[Json], seed: int) -> None:
    for kind in ("new", "known"):
        random.Random(f"{seed}{kind}").shuffle(tools)
        with client.costs() as costs:
            for start in range(0, len(tools), MIX):
                chat = {"messages": [{"role": "user", "content": "Hi"}], "tools": tools[start : start + MIX]}
                client.stream("/v1/chat/completions", chat | {"max_tokens": 1})
        print(f"In new mixes of {MIX}, {kind} tools compiled in {costs['compile sum'] / len(tools) * 1e3:.2f} ms each.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rouse", required=True, help="a release build of rouse")
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--requests", type=int, default=60)
    parser.add_argument("--max-tokens", type=int, default=24, help="few calls are shorter, so both write as many")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as home:
        create = [options.rouse, "keys", "create", "--file", f"{home}/keys.yaml"]
        keys = [subprocess.check_output([*create, name], text=True).strip() for name in ("guided", "free")]
        serve = [options.rouse, "serve", f"model={download(options.model)}", "--listen", "127.0.0.1:PORT"]
        with running(
            [*serve, "--no-speculation", "--api-keys", f"{home}/keys.yaml"], Path(home) / "rouse.log"
        ) as server:
            (guided, free), chats = (Client(server, key) for key in keys), cases(options.seed)
            # A model's first grammar also sorts its vocabulary, and computes the masks that all share.
            first = next(chats)
            for client in (guided, free):
                client.stream("/v1/chat/completions", first | {"max_tokens": 2})
            compare(guided, free, [next(chats) for _ in range(options.requests)], options.max_tokens)
            compile_mixes(guided, [next(chats)["tools"][0] for _ in range(3 * MIX)], options.seed)


if __name__ == "__main__":
    main()
