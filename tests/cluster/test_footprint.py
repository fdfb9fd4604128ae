"""What many sleeping models cost."""

import json
import re
import time

from kube import eventually, get, kubectl
from release import NAMESPACE, TEAM, model, names, pods, pool

MODELS = 500
# The longest of the operator's periods is a minute.
IDLE_SECONDS = 65


def writes():
    """The API server's counts of the writes that the operator's roles allow, its Lease aside."""
    lines = re.findall(r"^apiserver_request_total\{(.*)\} (\S+)$", kubectl("get", "--raw", "/metrics"), re.MULTILINE)
    counts = {}
    for text, count in lines:
        labels = dict(re.findall(r'(\w+)="([^"]*)"', text))
        is_ours = labels["group"] in ["rouse.dev", "events.k8s.io"] or labels["resource"] in ["pods", "secrets"]
        if is_ours and labels["verb"] in ["APPLY", "PATCH", "PUT", "POST", "DELETE"]:
            counts[text] = count
    return counts


def peak_mib(pod):
    status = kubectl("exec", "-n", NAMESPACE, pod, "--", "cat", "/proc/1/status")
    return int(re.search(r"VmHWM:\s+(\d+)", status)[1]) / 1024


def test_many_models_become_ready_in_little_memory_and_then_cause_no_writes(rouse):
    def are_ready():
        rows = kubectl("get", "models", "-n", TEAM, "--no-headers").splitlines()
        return [row.split()[1] for row in rows] == ["True"] * MODELS

    began, before = time.monotonic(), writes()
    # Their pool comes last, as it may from a tool that applies a whole folder.
    manifests = [model(f"m{number}", "granite", pools=["late"]) for number in range(MODELS)]
    manifests.append(pool("late", deviceMemory="2Gi"))
    kubectl("create", "-f", "-", input=json.dumps({"apiVersion": "v1", "kind": "List", "items": manifests}))
    eventually("all to be ready", are_ready, 60 - (time.monotonic() - began))
    print(f"{MODELS} models were ready after {time.monotonic() - began:.1f} s")
    assert not pods() and len(rouse.status()["models"]) == MODELS
    # A request that is refused makes a gateway build the tokenizer, and wakes nothing.
    for _ in range(10):
        assert rouse.connect().complete("m7", prompt="")[0] == 400

    time.sleep(1)
    idle, lease = writes(), get("lease", "-n", NAMESPACE, "rouse-operator")["spec"]
    time.sleep(IDLE_SECONDS)
    assert before != idle == writes()
    assert get("lease", "-n", NAMESPACE, "rouse-operator")["spec"]["renewTime"] > lease["renewTime"]
    peaks = {pod: round(peak_mib(pod)) for pod in names(pods("operator") + pods("gateway"))}
    print(f"peak resident MiB: {peaks}")
    assert len(peaks) == 3 and max(peaks.values()) < 200
