"""Waking, parking, scaling and sharing."""

import json
import os
from pathlib import Path

import kube
import pytest
from hub import run_hub
from kube import apply, eventually, get, kubectl
from release import (
    DOMAIN,
    HUB_PORT,
    NAMESPACE,
    PORT,
    TEAM,
    because,
    make_claim,
    model,
    names,
    pods,
    pool,
    secret,
    status,
    wait,
)

PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
QUESTION = {
    "messages": [{"role": "user", "content": "What is the weather in Oslo?"}],
    "tools": [{"type": "function", "function": {"name": "get_weather", "parameters": PARAMETERS}}],
    "temperature": 0,
}
BRIEF = {"parkAfter": "2s", "releaseAfter": "10s"}


def test_a_request_wakes_the_real_model_which_then_parks_and_gives_up_its_pod(rouse):
    apply(model("granite", "granite", scaling=BRIEF))
    wait("granite")
    row = kubectl("get", "mdl", "-n", TEAM, "--no-headers").split()
    assert row[:7] == ["granite", "True", "remote", "0", row[4], "MiB", f"https://granite.{DOMAIN}:{PORT}/v1"]
    assert rouse.connect().post("/models/granite/v1/chat/completions", QUESTION, key="wrong")[0] == 401
    assert not pods() and "curl --cacert" in rouse.notes

    code, reply, headers = rouse.connect(f"granite.{DOMAIN}").post("/v1/chat/completions", QUESTION)
    assert (code, headers["x-rouse-tier"]) == (200, "remote"), reply
    call = reply["choices"][0]["message"]["tool_calls"][0]["function"]
    assert (call["name"], json.loads(call["arguments"])) == ("get_weather", {"city": "Oslo"})

    eventually("it to park", lambda: status("granite")["tier"] == "parked")
    assert {worker["pod"] for worker in rouse.status()["workers"]} == names(pods()) != set()
    eventually("its pod to go", lambda: not pods() and status("granite")["tier"] == "remote")


def test_an_adapter_is_served_by_the_pod_of_its_base(rouse):
    apply(model("m"), model("a", "tuned", base="m"))
    wait("a")
    [tuned, plain] = [rouse.answer(name, temperature=0)[0]["choices"] for name in "am"]
    assert tuned != plain and len(pods()) == 1
    eventually("it to serve", lambda: status("a")["tier"] == "serving")
    assert status("a")["revision"].startswith(status("m")["revision"] + "+")


def test_load_scales_a_model_to_two_replicas_and_back(rouse):
    scaling = BRIEF | {"targetConcurrency": 1, "maxReplicas": 1}
    apply(pool("two", maxWorkers=3), model("m", pools=["two"], scaling=scaling))
    wait("m")
    assert status("m")["replicas"] == 0
    with rouse.traffic("m", clients=8, pause=0, max_tokens=1000, ignore_eos=True) as texts:
        eventually("some answers", lambda: len(texts) > 30)
        assert len(pods()) == 1
        apply(model("m", pools=["two"], scaling=scaling | {"maxReplicas": 2}))
        eventually("two replicas", lambda: status("m")["replicas"] == 2)
        assert len(pods()) == 2
    eventually("none", lambda: not pods() and status("m")["replicas"] == 0)


def test_two_models_share_a_pod_and_a_claim_keeps_them_cached(rouse):
    make_claim("weights")
    apply(pool("kept", maxWorkers=2, cache={"claimName": "weights"}))
    apply(*(model(name, name, pools=["kept"], scaling=BRIEF) for name in ["tiny", "tiny-2"]))
    for tier in ["remote", "cached"]:
        for name in ["tiny", "tiny-2"]:
            wait(name)
            assert rouse.answer(name)[1]["x-rouse-tier"] == tier
        (worker,) = rouse.status()["workers"]
        assert names(pods()) == {worker["pod"]} and {stay["name"] for stay in worker["models"]} == {"tiny", "tiny-2"}
        eventually("two loads from there", lambda tier=tier: rouse.logs().count(f'"from":"{tier}"') == 2, 5)
        eventually("the pod to go", lambda: not pods())


def test_pods_request_gpus_and_are_never_more_than_the_node_has(rouse):
    label = "nvidia.com/gpu.memory"
    kube.advertise_gpus(2)
    kubectl("label", "nodes", "--all", f"{label}=100")
    try:
        apply(pool("gpu", **kube.PRETEND_GPU, deviceMemory=None, minResidency="500ms"))
        apply(model("large", "granite", pools=["gpu"]), *(model(name, pools=["gpu"], exclusive=True) for name in "abc"))
        message = because("large", "Ready", "TooLarge")
        assert "100.0 MiB" in message and "deviceMemory" in message and message in rouse.refusal("large")
        assert not pods()

        counts = []
        with rouse.traffic("a", 1) as a, rouse.traffic("b", 1) as b, rouse.traffic("c", 1) as c:
            eventually("each to have turns", lambda: counts.append(len(pods())) or min(map(len, [a, b, c])) > 60)
        assert max(counts) == 2
        for pod in pods():
            assert pod["spec"]["containers"][0]["resources"]["limits"] == {kube.GPU: "1"}

        # A third pod is for a node autoscaler to see, and nobody waits for it.
        apply(pool("gpu", **kube.PRETEND_GPU, deviceMemory=None, minResidency="500ms", maxWorkers=3))
        with rouse.traffic("a", 1) as a, rouse.traffic("b", 1) as b, rouse.traffic("c", 1) as c:
            eventually("a third pod", lambda: len(pods()) == 3)
            before = min(map(len, [a, b, c]))
            eventually("each to have turns", lambda: min(map(len, [a, b, c])) > before + 60)
            assert sorted(pod["status"]["phase"] for pod in pods()) == ["Pending", "Running", "Running"]
            kube.advertise_gpus(3)
            eventually("all to serve", lambda: all(worker["models"] for worker in rouse.status()["workers"]))

        apply(model("large", "granite", pools=["gpu", "cpu"]))
        wait("large")
        assert status("large")["pool"] == "cpu"
    finally:
        kube.advertise_gpus(0)
        kubectl("label", "nodes", "--all", f"{label}-")


def test_a_hub_model_is_served_with_the_token_of_its_secret(rouse):
    token, folder = "hf_not_for_logs", Path(__file__).parents[1] / "fixtures" / "granite"
    with run_hub(os.environ["ROUSE_HOST_ADDRESS"], HUB_PORT, folder, token) as hub:
        apply(secret("hub", {"HF_ENDPOINT": hub, "HF_TOKEN": f"{token}\n"}))
        apply(model("m") | {"spec": {"source": "org/tiny", "secretRef": {"name": "hub"}}})
        wait("m")
        # The name that `kubectl port-forward` gives the gateway.
        assert rouse.connect("localhost").complete("m")[0] == 200
    assert status("m")["pinned"]["exactSource"] == f"hf://org/tiny@{'c' * 40}"
    assert token not in rouse.logs()


def test_a_new_key_is_made_with_one_command(rouse):
    key = kubectl("exec", "-n", NAMESPACE, "deploy/rouse-operator", "--", "rouse", "keys", "create", "ci").strip()
    assert key not in json.dumps(get("secrets", "-n", NAMESPACE)) + rouse.secret("rouse-keys", "keys.yaml")
    # Any change of a pod makes the kubelet refresh its Secrets, which it would otherwise do within two minutes.
    kubectl("annotate", "pods", "-n", NAMESPACE, "--all", "test/refresh=now")
    eventually("the key to work", lambda: rouse.connect().post("/v1/completions", {"model": "x"}, key)[0] == 404)


def test_a_model_is_placed_only_in_its_regions_and_its_use_is_recorded_at_that_pool_s_price(rouse):
    def usage():
        text = kubectl(
            "exec", "-n", NAMESPACE, "deploy/rouse-operator", "--", "rouse", "usage", "--by=model,pool", "--json"
        )
        return [row for row in json.loads(text)["rows"] if row["model"] == "bound" and row["requests"] == 1]

    label = "topology.kubernetes.io/region"
    kubectl("label", "nodes", "--all", f"{label}=north")
    try:
        apply(model("bound", regions=["north"]))
        assert "`regions`" in because("bound", "Ready", "NoPool") and rouse.refusal("bound") and not pods()
        apply(pool("north", region="north", pricePerHour=3600))
        wait("bound")
        rouse.answer("bound")
        assert [pod["spec"]["nodeSelector"] for pod in pods()] == [{label: "north"}]
        [row] = eventually("its record", usage, 30)
        assert row["pool"] == "north" and row["cost"] == pytest.approx(row["device_seconds"]) and row["cost"] > 0

        apply(model("bound", regions=["south"]))
        eventually("its pod to go", lambda: not pods())
    finally:
        kubectl("label", "nodes", "--all", f"{label}-")
