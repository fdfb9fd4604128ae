"""vLLM's own load generator, with its BFCL data set, against a model that is asleep. It fails if a request does.

Run it through `scripts/measure vllm-bench`.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from bfcl import CATEGORIES, DATA
from servers import download, serving

DATA_SET = "gorilla-llm/Berkeley-Function-Calling-Leaderboard"


def fill_hub_cache(cache: Path) -> None:
    """With the repository's copy of BFCL, under the names by which vLLM would download it."""
    folder, commit = cache / f"datasets--{DATA_SET.replace('/', '--')}", "0" * 40
    for path in [folder / "refs", folder / "snapshots" / commit]:
        path.mkdir(parents=True)
    (folder / "refs" / "main").write_text(commit)
    for name in CATEGORIES:
        shutil.copy(DATA / f"{name}.jsonl", folder / "snapshots" / commit / f"BFCL_v3_{name}.json")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rouse", required=True, help="a release build of rouse")
    parser.add_argument("--vllm", required=True, help="what install-vllm wrote")
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--requests", type=int, default=100)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as home, serving(options.rouse, options.model, {"model": {}}) as server:
        fill_hub_cache(Path(home))
        command = [options.vllm, "bench", "serve", "--base-url", server.url, "--model", "model"]
        command += ["--tokenizer", str(download(options.model)), "--save-result", "--result-filename", f"{home}/result"]
        command += ["--backend", "openai-chat", "--endpoint", "/v1/chat/completions", "--max-concurrency", "8"]
        command += f"--dataset-name hf --dataset-path {DATA_SET} --num-prompts {options.requests}".split()
        subprocess.run(command, env=os.environ | {"HF_HUB_CACHE": home, "HF_HUB_OFFLINE": "1"}, check=True)
        completed = json.loads((Path(home) / "result").read_text())["completed"]
    if completed != options.requests:
        sys.exit(f"only {completed} of {options.requests} requests were answered")


if __name__ == "__main__":
    main()
