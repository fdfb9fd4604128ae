"""How long a stream waits for each token while a long prompt is read beside it.

Run it through `scripts/measure gaps`.
"""

import argparse
import itertools
import json
import random
import statistics
import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from servers import Server, download, running

QUIET_TOKENS = 100


def measure(server: Server, prompt: list[int]) -> str:
    # With log probabilities, every token has a chunk of its own.
    body = {"model": "model", "prompt": "Once upon a time", "max_tokens": 8000, "ignore_eos": True, "stream": True}
    request = json.dumps(body | {"logprobs": 0}).encode()
    with urllib.request.urlopen(f"{server.url}/v1/completions", request) as stream, ThreadPoolExecutor() as pool:
        arrivals = (time.perf_counter() for line in stream if line.startswith(b"data:"))
        gaps = (later - earlier for earlier, later in itertools.pairwise(arrivals))
        usual = statistics.median(itertools.islice(gaps, QUIET_TOKENS))
        reading, beside = pool.submit(lambda: server.complete(prompt=prompt, max_tokens=1)), []
        while not reading.done():
            beside.append(next(gaps))
        reading.result()
    p99 = statistics.quantiles(beside, n=100, method="inclusive")[-1]
    return f"{usual * 1e3:.0f} ms | {p99 * 1e3:.0f} ms | {p99 / usual:.1f} | {sum(beside):.1f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rouse", required=True, help="a release build of rouse")
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--chunks", nargs="+", default=["8", "default"], help="values of --max-prefill-chunk")
    parser.add_argument("--tokens", type=int, default=4000)
    options = parser.parse_args()
    prompt = random.Random(0).choices(range(10_000, 20_000), k=options.tokens)
    serve = [
        options.rouse,
        "serve",
        f"model={download(options.model)}",
        "--listen",
        "127.0.0.1:PORT",
        "--no-speculation",
    ]
    print("| chunk | usual gap | p99 beside the prompt | times the usual | the prompt took |\n|---|---|---|---|---|")
    for chunk in options.chunks:
        flags = [] if chunk == "default" else ["--max-prefill-chunk", chunk]
        with tempfile.TemporaryDirectory() as home, running([*serve, *flags], Path(home) / "rouse.log") as server:
            print(f"| {chunk} | {measure(server, prompt)} |", flush=True)


if __name__ == "__main__":
    main()
