"""How the peers are started to serve tool calls, and the client that measures every server."""

import json
import subprocess
from pathlib import Path

from servers import Json, download, gguf

SLOTS = 8
CONTEXT = 8192
VLLM_SETTINGS = {"VLLM_CPU_KVCACHE_SPACE": "4", "VLLM_CPU_NUM_OF_RESERVED_CPU": "0", "VLLM_HOST_IP": "127.0.0.1"}


def llama_server(folder: Path, model: str, threads: int, precision: str = "bf16") -> list[str]:
    command = [str(folder / "llama-server"), "--model", str(gguf(folder, model, precision))]
    command += f"--port PORT --jinja --threads {threads} --threads-batch {threads} --parallel {SLOTS}".split()
    return command + f"--ctx-size {SLOTS * CONTEXT} --cache-type-k f16 --cache-type-v f16".split()


def vllm(launcher: str, model: str, dtype: str) -> list[str]:
    """It takes a thread for each core that it may use."""
    command = [launcher, "serve", str(download(model)), "--served-model-name", "model", "--dtype", dtype]
    command += f"--host 127.0.0.1 --port PORT --max-model-len {CONTEXT}".split()
    return [*command, "--enable-auto-tool-choice", "--tool-call-parser", "hermes"]


def bench(rouse: str, url: str, flags: str, seed: int) -> Json:
    command = [rouse, "bench", "--json", "--url", url, "--seed", str(seed), *flags.split()]
    # A failed request is printed and counts for nothing, but does not end the comparison.
    return dict(json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=False).stdout))
