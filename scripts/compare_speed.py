"""Measures Rouse beside its peers at equal precision, on this machine, in one run.

All get the same threads, the same requests and the same client, `rouse bench`. They take turns within each round,
freshly started, so only one runs at a time and none has seen a prompt. A peer is run with several settings, and each
ratio is to the best of them all. Run it through `scripts/measure speed`, which sets everything up.
"""

import argparse
import json
import os
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from chart import bars
from peers import SLOTS, VLLM_SETTINGS, bench, llama_server, vllm
from servers import Json, download, manifests, running


@dataclass
class Measure:
    title: str
    flags: str
    requests: int
    figure: Callable[[Json], float]
    is_time: bool = False


def median_seconds(report: Json) -> float:
    return float(report["e2e_ms"]["median"]) / 1000


MEASURES = {
    "calls": Measure(
        f"BFCL, {SLOTS} at once: requests/s",
        f"--concurrency {SLOTS}",
        24,
        lambda it: it["requests_per_second"],
    ),
    "call": Measure("BFCL, one at a time: median s", "--concurrency 1", 11, median_seconds, True),
    "agent": Measure(
        "agents, 2 at once: turns/s", "--turns 4 --concurrency 2", 8, lambda it: it["requests_per_second"]
    ),
    "prefill": Measure(
        "prefill of 512 tokens: tokens/s",
        "--random 512 --max-tokens 1 --concurrency 1",
        3,
        lambda it: 512 / median_seconds(it),
    ),
    "decode": Measure(
        "decode of one stream: tokens/s",
        "--random 32 --max-tokens 100 --concurrency 1",
        3,
        lambda it: 1000 / it["tpot_ms"]["median"],
    ),
    "long": Measure("8,000 tokens in, 32 out: s", "--random 8000 --max-tokens 32", 1, median_seconds, True),
}
LLAMA_NGRAMS = ["--spec-ngram-simple-size-n", "3", "--spec-ngram-simple-size-m", "5"]
VLLM_NGRAMS = {"method": "ngram", "num_speculative_tokens": 5, "prompt_lookup_max": 4}
SETTINGS = {
    "llama-server": ["--flash-attn", "on"],
    "llama-server-no-flash": ["--flash-attn", "off"],
    "llama-server-ngram": ["--flash-attn", "on", "--spec-type", "ngram-simple", *LLAMA_NGRAMS],
    "vllm": ["--enforce-eager"],
    "vllm-compiled": [],
    "vllm-small-blocks": ["--block-size", "32"],
    "vllm-ngram": ["--enforce-eager", "--speculative-config", json.dumps(VLLM_NGRAMS)],
}


def command(name: str, options: argparse.Namespace) -> list[str]:
    template = str(options.chat_template or "")
    if name.startswith("vllm"):
        flags = ["--chat-template", template] if template else []
        return [*vllm(options.vllm, options.model, options.vllm_dtype), *SETTINGS[name], *flags]
    if name.startswith("llama"):
        precision = "q8_0" if options.int8 else "bf16"
        flags = ["--chat-template-file", template] if template else []
        return [*llama_server(options.llama, options.model, options.threads, precision), *SETTINGS[name], *flags]
    spec: Json = {"source": str(download(options.model))} | (
        {"chatTemplate": Path(template).read_text()} if template else {}
    )
    spec["speculation"] = {"enabled": not options.no_drafts}
    serve = [
        options.rouse,
        "serve",
        manifests(options.llama / "model.json", {"model": spec}),
        "--listen",
        "127.0.0.1:PORT",
    ]
    return [*serve, "--threads", str(options.threads), "--quantization", "int8" if options.int8 else "none"]


def take_turn(name: str, options: argparse.Namespace, seed: int) -> dict[str, float]:
    figures = {}
    with running(command(name, options), options.llama / f"{name}.log", VLLM_SETTINGS) as server:
        # Each run skips the requests of those before it.
        sent = bench(options.rouse, server.url, "--requests 1", seed)["completed"]
        time.sleep(options.rest)
        for key in options.measures:
            flags = f"{MEASURES[key].flags} --requests {options.requests or MEASURES[key].requests} --skip {sent}"
            report = bench(options.rouse, server.url, flags, seed)
            figures[key], sent = MEASURES[key].figure(report), sent + report["completed"] + report["failed"]
            counts = " ".join(
                f"{it}={report[it]}" for it in ("failed", "prompt_tokens", "cached_tokens", "output_tokens")
            )
            print(f"seed {seed}, {name}, {key}: {figures[key]:.3f} {counts}", flush=True)
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rouse", required=True, help="a release build of rouse")
    parser.add_argument("--llama", required=True, type=Path, help="the folder that build-llama-server filled")
    parser.add_argument("--vllm", required=True, help="the launcher that install-vllm wrote")
    parser.add_argument("--vllm-dtype", default="bfloat16", help="float32 is faster on a CPU without BF16")
    parser.add_argument("--peers", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--measures", nargs="+", choices=MEASURES, default=["calls", "call"])
    parser.add_argument("--int8", action="store_true", help="beside llama-server at Q8_0")
    parser.add_argument("--no-drafts", action="store_true", help="for Rouse; choose peers that have none")
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--chat-template", type=Path, help="for all servers, where the model's own shows no tools")
    parser.add_argument("--requests", type=int, help="of each measure, in place of its own count")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--rest", type=float, default=5, help="seconds that a server idles after its first request")
    parser.add_argument("--seed", type=int, default=0, help="of the first round")
    parser.add_argument("--chart", type=Path, help="an SVG file to draw the medians in")
    options = parser.parse_args()

    names = ["rouse", *(peer for peer in options.peers if not (options.int8 and peer.startswith("vllm")))]
    rounds: dict[str, list[dict[str, float]]] = {name: [] for name in names}
    for index in range(options.rounds):
        for name in names[index % len(names) :] + names[: index % len(names)]:
            rounds[name].append(take_turn(name, options, options.seed + index))

    print(f"\nMedians of {options.rounds} rounds, {options.threads} threads\n")
    print(f"| | {' | '.join(names)} | beside the best peer |\n|---|---|{'---|' * len(names)}")
    panels = {}
    for key in options.measures:
        measure = MEASURES[key]
        ours, *theirs = medians = [statistics.median(it[key] for it in rounds[name]) for name in names]
        ratio = min(theirs) / ours if measure.is_time else ours / max(theirs)
        print(f"| {measure.title} | {' | '.join(f'{it:.3g}' for it in medians)} | {ratio:.2f}x as fast |")
        panels[measure.title] = dict(zip(names, medians, strict=True))
    if options.chart:
        options.chart.write_text(bars(panels))


if __name__ == "__main__":
    main()
