"""Models that need several GPUs, and so vLLM."""

import kube
from kube import apply, eventually, kubectl
from release import NAMESPACE, ONE_THREAD, because, model, names, pods, pool, status

# Only the GPUs are to be scarce.
MODEST = {
    "spec": {"containers": [ONE_THREAD["spec"]["containers"][0] | {"resources": {"requests": {"memory": "64Mi"}}}]}
}
LARGE = {"engine": "vllm", "gpus": 4, "pools": ["gpu"]}


def gpus():
    """Of each worker that has a node."""
    placed = [pod["spec"] for pod in pods() if "nodeName" in pod["spec"]]
    return [spec["containers"][0]["resources"]["limits"][kube.GPU] for spec in placed]


def test_idle_workers_give_up_their_node_to_a_model_that_needs_all_its_gpus(rouse):
    kube.advertise_gpus(4)
    try:
        apply(pool("gpu", **kube.PRETEND_GPU, deviceMemory="2200Mi", minResidency="500ms", template=MODEST))
        apply(model("large", **LARGE), model("own", **LARGE, vllm={"args": ["--trust-remote-code"]}))
        apply(model("huge", **LARGE | {"gpus": 8}), *(model(name, pools=["gpu"], exclusive=True) for name in "abcd"))
        assert "vllmSettings" in because("own", "Ready", "NotAllowed")
        assert "8 GPUs" in rouse.refusal("huge")
        with rouse.traffic("a", 1), rouse.traffic("b", 1), rouse.traffic("c", 1), rouse.traffic("d", 1):
            eventually("four to serve", lambda: all(status(name).get("tier") == "serving" for name in "abcd"))
        assert gpus() == ["1"] * 4 and status("large")["pool"] == "gpu"
        before = names(pods())

        # Only a worker that runs can say this.
        assert "`vllm` cannot be started" in rouse.refusal("large")
        assert not before & names(pods())
        events = kubectl("get", "events", "-n", NAMESPACE, "--field-selector", "reason=Scheduled")
        assert "rouse-gpu.vllm4-" in events and "making room" in rouse.logs()
        rouse.answer("a")
        eventually("its pod to go", lambda: gpus() == ["1"])
    finally:
        kube.advertise_gpus(0)
