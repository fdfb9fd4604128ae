"""kubectl and helm, aimed at the cluster that ROUSE_KUBECONFIG names and never at any other."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import support

IMAGE = os.environ.get("ROUSE_IMAGE", "localhost/rouse:test")
GPU = "nvidia.com/gpu"
# The node only advertises its GPUs, so workers that hold one must compute on the CPU.
PRETEND_GPU = {"resource": GPU, "device": "cpu"}


def setting(name, meaning):
    if not os.environ.get(name):
        pytest.fail(f"set {name} to {meaning}, or run the tests under scripts/cluster", pytrace=False)
    return os.environ[name]


def kubeconfig():
    path = Path(setting("ROUSE_KUBECONFIG", "the kubeconfig of a cluster that the tests may change"))
    if not path.is_file() or not path.stat().st_size:
        pytest.fail(f"ROUSE_KUBECONFIG names {path}, which is missing or empty", pytrace=False)
    return path


def run(program, args, input, check):
    # HELM_KUBEAPISERVER and its like would override the kubeconfig.
    environment = {key: value for key, value in os.environ.items() if not key.startswith(("HELM_KUBE", "KUBERNETES_"))}
    environment["KUBECONFIG"] = str(kubeconfig())
    command = [program, *map(str, args)]
    done = subprocess.run(command, input=input or "", env=environment, capture_output=True, text=True)
    if done.returncode == 0:
        return done.stdout
    if check:
        pytest.fail(f"{' '.join(command)} exited with {done.returncode}:\n{done.stdout}{done.stderr}")
    return done.stdout + done.stderr


def kubectl(*args, input=None, check=True) -> str:
    """What kubectl prints. With check=False, a failure gives its error message too."""
    return run("kubectl", args, input, check)


def helm(*args, input=None, check=True) -> str:
    return run("helm", args, input, check)


def get(*args) -> dict:
    """The object or list. With --ignore-not-found, {} if there is none."""
    return json.loads(kubectl("get", *args, "--output", "json") or "{}")


def apply(*objects):
    kubectl("apply", "--filename", "-", input=json.dumps({"apiVersion": "v1", "kind": "List", "items": objects}))


def eventually(what, probe, seconds=120):
    # Most probes start a kubectl, which takes CPU from the cluster.
    return support.eventually(what, probe, seconds, pause=0.25)


def node() -> dict:
    nodes = get("nodes")["items"]
    assert len(nodes) == 1, "the tests need a cluster of one node"
    return nodes[0]


def node_address() -> str:
    return next(entry["address"] for entry in node()["status"]["addresses"] if entry["type"] == "InternalIP")


def advertise_gpus(count):
    """Makes the scheduler count that many GPUs on the node. Zero removes the resource."""
    amount = {GPU: str(count) if count else None}
    # The kubelet would copy the capacity to what is allocatable only at its next status update.
    patch = json.dumps({"status": {"capacity": amount, "allocatable": amount}})
    kubectl("patch", "node", node()["metadata"]["name"], "--subresource", "status", "--type", "merge", "--patch", patch)
