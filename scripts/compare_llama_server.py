"""Measures Rouse beside llama-server at BF16, on this machine, in one run.

Both get the same threads, the same requests and the same client, `rouse bench`. They take turns
within each round, freshly started, so only one runs at a time and neither has seen a prompt.
llama-server is measured with flash attention on and off, and each figure takes its better one.
Run it through `scripts/measure speed`, which sets everything up.
"""

import argparse
import os
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from peers import SLOTS, bench, llama_server
from servers import Json, download, running


@dataclass
class Measure:
    name: str
    flags: str
    figure: Callable[[Json], float]


def measures(bfcl_requests: int) -> list[Measure]:
    return [
        Measure(
            "prefill of 512 tokens, tokens/s",
            "--random 512 --max-tokens 1 --concurrency 1 --requests 5",
            lambda report: 512_000 / report["e2e_ms"]["median"],
        ),
        Measure(
            "single-stream decode, tokens/s",
            "--random 16 --max-tokens 128 --concurrency 1 --requests 3",
            lambda report: 1000 / report["tpot_ms"]["median"],
        ),
        Measure(
            "BFCL at concurrency 8, requests/s",
            f"--concurrency {SLOTS} --requests {bfcl_requests}",
            lambda report: report["requests_per_second"],
        ),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rouse", required=True, help="a release build of rouse")
    parser.add_argument("--llama", required=True, type=Path, help="the folder that build-llama-server filled")
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--bfcl-requests", type=int, default=24)
    options = parser.parse_args()

    threads = options.threads
    llama = [*llama_server(options.llama, options.model, threads), "--flash-attn"]
    rouse = [options.rouse, "serve", f"model={download(options.model)}", "--listen", "127.0.0.1:PORT"]
    servers = {
        "rouse": [*rouse, "--threads", str(threads)],
        "llama-fa-on": [*llama, "on"],
        "llama-fa-off": [*llama, "off"],
    }

    wanted = measures(options.bfcl_requests)
    figures: dict[tuple[str, str], list[float]] = {}
    for seed in range(options.rounds):
        names = list(servers)
        for name in names[seed % len(names) :] + names[: seed % len(names)]:
            with running(servers[name], options.llama / f"{name}.log") as server:
                url = server.url
                bench(options.rouse, url, "--random 64 --max-tokens 8 --requests 2", seed + 1000)
                bench(options.rouse, url, "--requests 1", seed + 1000)
                for index, measure in enumerate(wanted):
                    report = bench(options.rouse, url, measure.flags, seed * len(wanted) + index)
                    figures.setdefault((measure.name, name), []).append(measure.figure(report))
                    keys = ("failed", "prompt_tokens", "cached_tokens", "output_tokens")
                    counts = " ".join(f"{key}={report[key]}" for key in keys)
                    print(f"round {seed + 1} {name}: {measure.name}: {measure.figure(report):.3f} {counts}", flush=True)

    print(f"\nMedians of {options.rounds} rounds, {threads} threads\n")
    print("| | Rouse | llama-server, flash attention on | off | ratio to the better |\n|---|---|---|---|---|")
    for measure in wanted:
        ours, on, off = (statistics.median(figures[measure.name, name]) for name in servers)
        print(f"| {measure.name} | {ours:.3g} | {on:.3g} | {off:.3g} | {ours / max(on, off):.2f} |")


if __name__ == "__main__":
    main()
