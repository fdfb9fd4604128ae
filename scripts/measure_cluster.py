"""Times the first token through the cluster from each tier, beside the time that Kubernetes takes to start a pod.

That is taken from when the API server has accepted a pod like a worker's until its process first connects to us.
"""

import argparse
import os
import re
import socket
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import kube
import release
from support import SOURCE, push, run_minio

Times = dict[str, list[float]]
PROMPT = "Once upon a time there"


def first_token(rouse: Any, name: str, tier: str, times: Times, label: str) -> None:
    connection = rouse.connect()
    connection.connect()
    began = time.perf_counter()
    code, reply, headers = connection.complete(name, prompt=PROMPT, max_tokens=1)
    took = time.perf_counter() - began
    assert (code, headers["x-rouse-tier"]) == (200, tier), (reply, headers["x-rouse-tier"])
    stages = {stage: float(ms) / 1000 for stage, ms in re.findall(r"([a-z-]+);dur=([0-9.]+)", headers["server-timing"])}
    times[label].append(took)
    if tier in ["cached", "remote"]:
        times[f"{label}: its load"].append(stages["fetch"] + stages["load"])


def start_pod(worker: dict[str, Any], host: str) -> float:
    with socket.create_server((host, 0)) as server:
        server.settimeout(60)
        spec = {field: value for field, value in worker["spec"].items() if field != "nodeName"}
        container = spec["containers"][0]
        ours = f"--operator=http://{host}:{server.getsockname()[1]}"
        container["args"] = [ours if part.startswith("--operator=") else part for part in container["args"]]
        metadata = {"name": "baseline", "namespace": release.NAMESPACE}
        kube.apply({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
        began = time.perf_counter()
        server.accept()[0].close()
        took = time.perf_counter() - began
    kube.kubectl("delete", "pod", "-n", release.NAMESPACE, "baseline")
    return took


def rest() -> None:
    kube.eventually("the workers to go", lambda: not release.pods())
    time.sleep(2)


def measure(rouse: Any, host: str, rounds: int) -> Times:
    release.make_claim("weights")
    scaling = {"parkAfter": "2s", "releaseAfter": "6s"}
    for name, cache in [("kept", {"claimName": "weights"}), ("bare", {})]:
        kube.apply(release.pool(name, deviceMemory="2Gi", hostMemory="1Gi", cache=cache, template=None))
        kube.apply(release.model(name, "granite", pools=[name], scaling=scaling))
        release.wait(name)
    # This fills the cache.
    rouse.answer("kept")
    (worker,) = release.pods()
    rest()

    times: Times = defaultdict(list)
    for _ in range(rounds):
        first_token(rouse, "kept", "cached", times, "cached, no pod")
        time.sleep(1)
        first_token(rouse, "kept", "serving", times, "serving")
        time.sleep(3.5)
        first_token(rouse, "kept", "parked", times, "parked")
        rest()
        first_token(rouse, "bare", "remote", times, "remote, no pod")
        rest()
        times["Kubernetes starting a pod"].append(start_pod(worker, host))
        rest()
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    rounds, host = parser.parse_args().rounds, os.environ["ROUSE_HOST_ADDRESS"]
    with tempfile.TemporaryDirectory() as folder, run_minio(Path(folder), host) as aws:
        push(SOURCE, "s3://models/granite", aws | {"HF_HUB_OFFLINE": "1"})
        times = measure(release.Release(aws), host, rounds)

    median = {label: 1000 * statistics.median(values) for label, values in times.items()}
    for label, values in times.items():
        print(f"{label:28} {median[label]:6.0f} ms ({1000 * min(values):.0f} to {1000 * max(values):.0f})")
    print(f"parked, beyond serving: {median['parked'] - median['serving']:+.0f} ms")
    for label in ["cached, no pod", "remote, no pod"]:
        beyond = median[label] - median[f"{label}: its load"] - median["Kubernetes starting a pod"]
        print(f"{label}, beyond a pod's start and its load: {beyond:+.0f} ms")


if __name__ == "__main__":
    main()
