"""`engine: vllm` on the real model, with the replies of vLLM 0.32.0 from a tape.

With REAL_VLLM, that program answers and the tape is written anew. `scripts/measure vllm` does so.
"""

import json
import os
import shutil
import sys
import time
from pathlib import Path

from conftest import Server
from support import ROUSE, eventually, process
from test_contract import CASES, STREAM, check_expectations, check_reply, plain, streamed

HERE = Path(__file__).parent
FORCED = [case for case in CASES.values() if case["expect"].get("calls") in ("one", "some")]


def marked(folder):
    """The processes that vLLM's variables have reached."""

    def is_marked(path):
        try:
            return f"MARK={folder}".encode() in path.read_bytes()
        except OSError:
            return False

    return [path.parent.name for path in Path("/proc").glob("[0-9]*/environ") if is_marked(path)]


def test_it_wakes_from_zero_holds_the_forced_calls_and_leaves_no_process(tmp_path, minio):
    is_real, tape = "REAL_VLLM" in os.environ, HERE / "vllm-tape.jsonl"
    own_tape, program, manifest = tmp_path / "tape", tmp_path / "vllm", tmp_path / "model.json"
    own_tape.write_text("" if is_real else tape.read_text())
    program.write_text(f'#!/bin/sh\nexec "{sys.executable}" "{HERE / "vllm_tape.py"}" "$@"\n')
    program.chmod(0o755)
    vllm = {"args": ["--enforce-eager", "--dtype=float32"], "env": {"TAPE": str(own_tape), "MARK": str(tmp_path)}}
    spec = {"source": "s3://models/granite", "engine": "vllm", "vllm": vllm, "maxContext": 4096}
    kind = {"apiVersion": "rouse.dev/v1alpha1", "kind": "Model", "metadata": {"name": "granite"}}
    manifest.write_text(json.dumps(kind | {"spec": spec | {"scaling": {"parkAfter": "5s"}}}))
    command = [ROUSE, "serve", "-f", manifest, "--listen", "127.0.0.1:0", "--vllm", program, "--memory", "6GiB"]
    with process([*command, "--cache-dir", tmp_path / "cache"], tmp_path / "log", minio):
        server = Server(tmp_path / "log")
        assert not server.status()["workers"]
        hello = {"model": "granite", "prompt": "The capital of France is", "max_tokens": 2, "temperature": 0}
        started = time.monotonic()
        [choice] = server.client.completions.create(**hello, logprobs=3).choices
        print(f"the first reply took {time.monotonic() - started:.1f} s, with {len(marked(tmp_path))} processes")
        top = choice.logprobs.top_logprobs[0]
        assert len(top) == 3 and max(top, key=top.get) == choice.logprobs.tokens[0] == " Paris" and marked(tmp_path)

        assert len(FORCED) >= 15
        for case in FORCED:
            replies = plain(server, case["request"]), streamed(server, case["request"] | STREAM)
            for reply in replies:
                check_reply(case["request"], reply)
                check_expectations(case["expect"], reply)
            assert replies[0] == replies[1], case["id"]
        print(f"{len(FORCED)} cases hold, by {len(own_tape.read_text().splitlines()) - 1} calls of vLLM")

        eventually("the worker to end", lambda: not server.status()["workers"])
        assert not marked(tmp_path) and "cannot follow a grammar" not in server.log.read_text()
        eventually("the model to be cached", lambda: server.status()["models"][0]["tier"] == "cached")
    shutil.rmtree(tmp_path / "cache")
    if is_real:
        shutil.copy(own_tape, tape)
