"""Scores Rouse, llama-server and vLLM on the same BFCL requests, with the same client, `rouse bench`.

Nothing here is timed, so servers and categories may be scored apart: each one's reports are kept in --results, and
the table shows all that are there. Run it through `scripts/measure accuracy`, which sets everything up.
"""

import argparse
import json
import os
import re
from collections import Counter
from pathlib import Path

from peers import SLOTS, VLLM_SETTINGS, bench, llama_server, vllm
from servers import Json, download, running

CATEGORIES = ["simple", "live_simple", "multiple", "parallel", "parallel_multiple", "irrelevance"]
SERVERS = ["rouse", "rouse-int8", "llama-server", "vllm"]


def command(name: str, options: argparse.Namespace) -> list[str]:
    if name == "llama-server":
        return [*llama_server(options.llama, options.model, options.threads), "--flash-attn", "on"]
    if name == "vllm":
        return [*vllm(options.vllm, options.model, options.vllm_dtype), "--enforce-eager"]
    serve = [options.rouse, "serve", f"model={download(options.model)}", "--listen", "127.0.0.1:PORT"]
    return [*serve, "--threads", str(options.threads), "--quantization", "none" if name == "rouse" else "int8"]


def score(name: str, options: argparse.Namespace, results: Path) -> None:
    kept = results / f"{name}.json"
    reports: Json = json.loads(kept.read_text()) if kept.exists() else {}
    with running(command(name, options), results / f"{name}.log", VLLM_SETTINGS) as server:
        for category in options.categories:
            flags = f"--categories {category} --requests {options.requests} --max-tokens 512 --concurrency {SLOTS}"
            reports[category] = bench(options.rouse, server.url, flags, options.seed)
            kept.write_text(json.dumps(reports))
            print(f"{name}, {category}: {reports[category]['accuracy'][category]['right']} right", flush=True)
        if name.startswith("rouse"):
            counts = re.findall(r'structured_outputs_total\{.*valid="(\w+)"\} (\d+)', server.get("/metrics").decode())
            print(f"Rouse's calls, by the attempt at which they were valid: {dict(counts)}")


def table(results: Path) -> None:
    found = {name: json.loads(path.read_text()) for name in SERVERS if (path := results / f"{name}.json").exists()}
    columns: list[Counter[str]] = []
    for reports in found.values():
        column = Counter({name: report["accuracy"][name]["right"] for name, report in reports.items()})
        column["all"] = column.total()
        for report in reports.values():
            column.update({"failed requests": report["failed"], "invalid calls": report["invalid_calls"]})
        columns.append(column)
    print(f"\n| right answers | {' | '.join(found)} |\n|---|{'---|' * len(found)}")
    for row in [*CATEGORIES, "all", "failed requests", "invalid calls"]:
        print(f"| {row} | {' | '.join(str(column.get(row, '')) for column in columns)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rouse", required=True, help="a release build of rouse")
    parser.add_argument("--llama", required=True, type=Path, help="the folder that build-llama-server filled")
    parser.add_argument("--vllm", required=True, help="the launcher that install-vllm wrote")
    parser.add_argument("--vllm-dtype", default="bfloat16", help="float32 is faster on a CPU without BF16")
    parser.add_argument("--results", required=True, type=Path)
    parser.add_argument("--servers", nargs="*", choices=SERVERS, default=SERVERS)
    parser.add_argument("--categories", nargs="+", choices=CATEGORIES, default=CATEGORIES)
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--requests", type=int, default=100, help="of each category")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    results = options.results / f"{options.model.split('/')[-1]}-{options.requests}-{options.seed}"
    results.mkdir(parents=True, exist_ok=True)
    for name in options.servers:
        score(name, options, results)
    table(results)


if __name__ == "__main__":
    main()
