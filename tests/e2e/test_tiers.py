"""The real model through every tier, with its memory as the operating system counts it."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from conftest import serve
from support import eventually

PROMPT = "Rouse keeps a model in one of four tiers, and wakes it from the nearest. " * 3


def ask(server):
    raw = server.client.completions.with_raw_response.create(
        model="granite", prompt=PROMPT, max_tokens=4, temperature=0, logprobs=0
    )
    reply = raw.parse()
    return raw.headers["x-rouse-tier"], reply.usage.prompt_tokens_details.cached_tokens, reply.choices[0].logprobs


def memory(server, name):
    [worker] = server.status()["workers"]
    return int(re.search(rf"{name}:\s+(\d+)", Path(f"/proc/{worker['pid']}/status").read_text())[1]) * 1024


def test_each_tier_gives_the_same_answer_and_parking_frees_the_memory(minio, tmp_path):
    flags = ("--park-after", "1s", "--release-after", "8s")
    with serve(tmp_path, *flags, source="s3://models/granite", environment=minio) as server:
        tier, _, answer = ask(server)
        predicted = server.status()["models"][0]["memory"]["predicted_bytes"]
        assert tier == "remote"

        eventually("parking", lambda: server.status()["workers"][0]["models"][0]["state"] == "parked")
        print(f"figure: parked, the worker holds {memory(server, 'VmRSS') >> 20} MiB")
        assert memory(server, "VmRSS") < predicted / 10
        # An idle model takes its whole KV floor, and the plan leaves out the worker's own code.
        assert memory(server, "VmHWM") < predicted * 1.05
        assert ask(server) == ("parked", 48, answer)

        eventually("the worker to exit", lambda: not server.status()["workers"])
        assert ask(server) == ("cached", 0, answer)


def test_a_burst_at_a_sleeping_model_causes_one_load(minio, tmp_path):
    with serve(tmp_path, "--workers", "2", source="s3://models/granite", environment=minio) as server:
        create = server.client.completions.create
        with ThreadPoolExecutor(100) as threads:
            replies = list(threads.map(lambda token: create(model="granite", prompt=[token], max_tokens=1), range(100)))
        assert [reply.usage.completion_tokens for reply in replies] == [1] * 100
        assert server.log.read_text().count("loaded") == 1
