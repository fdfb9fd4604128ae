"""Compares a model's predicted memory with its worker's resident set, with the KV floor filled.

The worker is given exactly the predicted memory. More prompts than the floor holds then fill it.
Run it through `scripts/measure memory`, which sets everything up.
"""

import argparse
import json
import random
import re
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from servers import download, running

MAX_BATCH = 64
OUTPUT_TOKENS = 16


def kernel_figure(pid: int, name: str) -> int:
    return int(re.findall(rf"{name}:\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text())[0]) * 1024


def measure(rouse: str, model: str) -> str:
    folder = str(download(model))
    plan = json.loads(subprocess.run([rouse, "plan", folder, "--json"], capture_output=True, check=True).stdout)
    predicted, rng = plan["total_bytes"], random.Random(0)
    length = plan["kv_floor_tokens"] // MAX_BATCH - OUTPUT_TOKENS
    prompts = [rng.choices(range(1000, 40_000), k=length) for _ in range(MAX_BATCH * 5 // 4)]
    with tempfile.TemporaryDirectory() as home:
        command = [rouse, "serve", f"model={folder}", "--listen", "127.0.0.1:PORT", "--cache-dir", home]
        with (
            running([*command, "--memory", str(predicted)], Path(home) / "log") as server,
            ThreadPoolExecutor(MAX_BATCH) as pool,
        ):
            list(pool.map(lambda it: server.complete(prompt=it, max_tokens=OUTPUT_TOKENS, ignore_eos=True), prompts))
            time.sleep(1)
            status = server.status()
            resident, peak = (kernel_figure(status["workers"][0]["pid"], name) for name in ("VmRSS", "VmHWM"))
    figures = (resident, peak, status["models"][0]["memory"]["measured_bytes"])
    shown = [f"{figure / 2**20:,.0f} ({figure / predicted - 1:+.1%})" for figure in figures]
    return f"| {model} | {predicted / 2**20:,.0f} | {' | '.join(shown)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rouse", required=True, help="a release build of rouse")
    parser.add_argument(
        "models", nargs="*", default=["ibm-granite/granite-4.0-350m", "HuggingFaceTB/SmolLM2-1.7B-Instruct"]
    )
    options = parser.parse_args()
    print("| MiB | predicted | resident | peak resident | `measured_bytes` |\n|---|---|---|---|---|")
    for model in options.models:
        print(measure(options.rouse, model), flush=True)


if __name__ == "__main__":
    main()
