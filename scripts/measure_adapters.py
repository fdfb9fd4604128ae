"""Many seeded adapters of one base: their memory, the wake of a cached one, and the speed of a batch of different ones.

Run it through `scripts/measure adapters`.
"""

import argparse
import itertools
import random
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from make_adapters import adapted, save_seeded
from servers import Json, Server, download, serving, until

BATCH = 8
# Prompt and output tokens: those of a BFCL call, and nearly all decoding.
WORKLOADS = [(360, 40), (16, 100)]


def first_token(server: Server, model: str, tier: str) -> float:
    start = time.perf_counter()
    _, headers = server.complete(model=model, prompt=[random.randrange(1000)], max_tokens=1)
    assert headers["x-rouse-tier"] == tier, f"{model} was {headers['x-rouse-tier']}"
    return time.perf_counter() - start


def batch_seconds(server: Server, models: list[str], prompt_tokens: int, output_tokens: int) -> float:
    def ask(model: str) -> None:
        prompt = [random.randrange(1000, 30000) for _ in range(prompt_tokens)]
        server.complete(model=model, prompt=prompt, max_tokens=output_tokens, ignore_eos=True)

    start = time.perf_counter()
    with ThreadPoolExecutor(len(models)) as pool:
        list(pool.map(ask, models))
    return time.perf_counter() - start


def wake_all(server: Server, names: list[str], tier: str) -> list[float]:
    """What each adapter's first request takes beyond its second."""
    until(lambda: all(it["revision"] for it in server.status()["models"]))
    server.complete(model="base", prompt="Hello", max_tokens=1)
    # The base's packed weights are written meanwhile.
    time.sleep(10)
    firsts = [first_token(server, name, tier) for name in names]
    until(lambda: all(it["tier"] == "serving" for it in server.status()["models"]))
    return [first - first_token(server, name, "serving") for first, name in zip(firsts, names, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rouse", required=True, help="a release build of rouse")
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--adapters", type=int, default=50)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--modules", nargs="+", help="left out, all projections")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    random.seed(0)
    names = [f"adapter-{index}" for index in range(options.adapters)]
    with tempfile.TemporaryDirectory() as home:
        model = adapted(download(options.model), {"r": options.rank, "target_modules": options.modules or "all-linear"})
        specs: dict[str, Json] = {"base": {}}
        for seed, name in enumerate(names):
            save_seeded(model, seed, 0.02, Path(home) / name)
            specs[name] = {"base": "base", "source": f"{home}/{name}"}
        for tier in ["remote", "cached"]:
            with serving(
                options.rouse, options.model, specs, "--no-speculation", f"--cache-dir={home}/cache"
            ) as server:
                wakes = [1000 * it for it in wake_all(server, names, tier)]
                print(
                    f"a wake from {tier}: median {statistics.median(wakes):.1f} ms, most {max(wakes):.1f}", flush=True
                )
                if tier == "cached":
                    compare(server, names, options.rounds)


def compare(server: Server, names: list[str], rounds: int) -> None:
    time.sleep(2)
    status, turns = server.status(), itertools.cycle(names)
    memory = {it["name"]: it["memory"] for it in status["models"]}
    print(f"on workers: {[stay['name'] for worker in status['workers'] for stay in worker['models']]}")
    print(f"an adapter is planned at {memory[names[0]]['predicted_bytes'] / 2**20:.1f} MiB;", end=" ")
    print(f"the base and all {len(names)} take {memory['base']['measured_bytes'] / 2**20:.0f} MiB")
    for lengths in WORKLOADS:
        ratios = [
            batch_seconds(server, ["base"] * BATCH, *lengths)
            / batch_seconds(server, list(itertools.islice(turns, BATCH)), *lengths)
            for _ in range(rounds)
        ]
        spread = f"{statistics.median(ratios):.1%} of the base's speed ({min(ratios):.0%} to {max(ratios):.0%})"
        print(f"{BATCH} different ones, {lengths[0]} tokens in and {lengths[1]} out: {spread}", flush=True)


if __name__ == "__main__":
    main()
