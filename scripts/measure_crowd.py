"""Sends mixed requests to six real models on a worker with room for two, then replays them.

Requests go out at random times, whether or not earlier ones have ended. The same trace is then
given to `rouse replay`, with the speeds that the server measured, and the two are compared.
Run it through `scripts/measure crowd`, which sets everything up.
"""

import argparse
import json
import random
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from measure_memory import kernel_figure
from servers import Json, Server, download, running, until

CHECKPOINTS = {
    "granite": "ibm-granite/granite-4.0-350m",
    "smol-360m": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "smol-135m": "HuggingFaceTB/SmolLM2-135M-Instruct",
}
# So that each model's own share of the requests differs.
WEIGHTS = {"granite-a": 6, "smol-360m-a": 4, "granite-b": 3, "smol-135m-a": 3, "smol-360m-b": 2, "granite-c": 1}


@dataclass
class Result:
    model: str
    tier: str
    stages: dict[str, float]
    latency: float

    def wait(self) -> float:
        return sum(self.stages[name] for name in ("queue", "worker-start", "fetch", "load"))


def send(server: Server, start: float, row: Json) -> Result:
    prompt = random.Random(row["timestamp"]).choices(range(1000, 40_000), k=row["input_length"])
    time.sleep(max(0.0, start + row["timestamp"] / 1000 - time.monotonic()))
    sent = time.monotonic()
    reply, headers = server.complete(
        model=row["model"], prompt=prompt, max_tokens=row["output_length"], ignore_eos=True
    )
    if reply["usage"]["completion_tokens"] != row["output_length"]:
        raise RuntimeError(f"a reply was cut short: {reply}")
    stages = (entry.split(";dur=") for entry in headers["server-timing"].split(", "))
    return Result(
        row["model"], headers["x-rouse-tier"], {name: float(ms) / 1e3 for name, ms in stages}, time.monotonic() - sent
    )


def run_json(*command: str) -> Json:
    return dict(json.loads(subprocess.run([*command, "--json"], stdout=subprocess.PIPE, check=True).stdout))


def make_trace(count: int, rate: float, seed: int) -> list[Json]:
    rng, second, rows = random.Random(seed), 0.0, []
    for model in rng.choices(list(WEIGHTS), list(WEIGHTS.values()), k=count):
        lengths = {"input_length": rng.randint(8, 128), "output_length": rng.randint(2, 32)}
        rows.append({"timestamp": round(second * 1000), "model": model} | lengths)
        second += rng.expovariate(rate)
    return rows


def compare(results: list[Result], simulated: Json) -> None:
    waits, latencies = [it.wait() for it in results], [it.latency for it in results]
    rows = {
        "share of cold requests": (statistics.mean(it.tier != "serving" for it in results), simulated["cold_share"])
    }
    for name, real in {"wait": waits, "latency": latencies}.items():
        percentiles = statistics.quantiles(real, n=100)
        for label, figure in {"mean": statistics.mean(real), "p90": percentiles[89], "p99": percentiles[98]}.items():
            rows[f"{name}, {label}, s"] = (figure, simulated[f"{name}_seconds"][label])
    print("\n| | real | simulated | error |\n|---|---|---|---|")
    for name, (figure, guess) in rows.items():
        print(f"| {name} | {figure:.2f} | {guess:.2f} | {guess / figure - 1:+.0%} |")


def room_for_two(plans: Iterable[Json]) -> int:
    sizes: list[int] = sorted(plan["total_bytes"] for plan in plans)
    if sum(sizes[:3]) <= sum(sizes[-2:]):
        raise RuntimeError("there is room for three")
    return sum(sizes[-2:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rouse", required=True, help="a release build of rouse")
    parser.add_argument("--requests", type=int, default=300)
    parser.add_argument("--rate", type=float, default=1.2, help="requests a second")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rouse, trace = options.rouse, make_trace(options.requests, options.rate, options.seed)
    folders = {name: download(CHECKPOINTS[name[:-2]]) for name in WEIGHTS}
    plans = {name: run_json(rouse, "plan", str(folder)) for name, folder in folders.items()}
    memory, host = room_for_two(plans.values()), sum(plan["parked_bytes"] for plan in plans.values())
    # The simulator plans for a GPU, whose worker keeps some memory for itself.
    on_gpu = [run_json(rouse, "plan", str(folder), "--device=cuda") for folder in folders.values()]
    gpu = room_for_two(on_gpu) + on_gpu[0]["worker_bytes"]
    models = [f"{name}={folder}" for name, folder in folders.items()]

    with tempfile.TemporaryDirectory() as name:
        home = Path(name)
        command = [rouse, "serve", *models, "--listen", "127.0.0.1:PORT", "--cache-dir", str(home / "cache")]
        command += ["--memory", str(memory), "--host-memory", str(host)]
        with running(command, home / "log") as server, ThreadPoolExecutor(len(trace)) as pool:
            until(lambda: all(model["revision"] for model in server.status()["models"]))
            time.sleep(2)
            start, most_planned, most_measured, most_models = time.monotonic(), 0, 0, 0
            futures = [pool.submit(send, server, start, row) for row in trace]
            while not all(future.done() for future in futures):
                status = server.status()
                most_measured = max(most_measured, sum(it["memory"]["measured_bytes"] or 0 for it in status["models"]))
                for worker in status["workers"]:
                    on_device = [
                        it["name"] for it in worker["models"] if it["state"] in ("loading", "serving", "parking")
                    ]
                    most_planned = max(most_planned, sum(plans[name]["total_bytes"] for name in on_device))
                    most_models = max(most_models, len(on_device))
                time.sleep(0.1)
            results, status = [future.result() for future in futures], server.status()
            peak = kernel_figure(status["workers"][0]["pid"], "VmHWM")

        print(f"{len(results)} requests answered in {time.monotonic() - start:.0f} s; at most {most_models} serving")
        print(f"MiB: budget {memory >> 20}, most planned {most_planned >> 20}, most measured {most_measured >> 20}")
        print(f"MiB: the worker's peak resident set, hot prefixes and its own code included, {peak >> 20}")
        for model in WEIGHTS:
            waits = [it.wait() for it in results if it.model == model]
            print(f"{model}: {len(waits)} requests, longest wait {max(waits):.1f} s")

        largest = max(status["models"], key=lambda model: plans[model["name"]]["weights_bytes"])
        weights, rates = plans[largest["name"]]["weights_bytes"], largest["measured"]
        (home / "trace.jsonl").write_text("".join(json.dumps(row) + "\n" for row in trace))
        fetches = [it.stages["fetch"] for it in results if it.tier == "remote"]
        loads = [it.stages["load"] for it in results if it.tier == "parked" and it.stages["load"] > 0]
        assumptions = {
            "--trace": home / "trace.jsonl",
            "--gpus": 1,
            "--gpu": gpu,
            "--host-memory": gpu + sum(plan["parked_bytes"] for plan in on_gpu),
            "--prefill-rate": rates["prefill_tokens_per_second"],
            "--step": f"{round(rates['step_seconds'] * 1e6)}us",
            "--source-speed": round(weights / max(fetches)),
            "--host-speed": round(weights / statistics.median(loads)),
            "--worker-start": f"{round(results[0].stages['worker-start'] * 1e6)}us",
        }
        compare(
            results,
            run_json(rouse, "replay", *models, *(f"{flag}={value}" for flag, value in assumptions.items()))["rouse"],
        )


if __name__ == "__main__":
    main()
