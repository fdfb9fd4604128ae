"""No request fails while the parts around it come and go."""

import kube
from kube import apply, eventually, get, kubectl
from release import NAMESPACE, TEAM, because, model, names, pods, pool, status, wait


def more(texts, count=20):
    before = len(texts)
    eventually("more answers", lambda: len(texts) > before + count)


def lease():
    return get("lease", "-n", NAMESPACE, "rouse-operator")


def epoch():
    return lease()["metadata"]["annotations"]["rouse.dev/epoch"]


def signal_operator(pod, signal):
    """From a pod that sees the node's processes, since nothing inside a container can kill its first one."""
    find = f"grep -lsa -- '--identit[y]={pod}' /proc/[0-9]*/cmdline | cut -d/ -f3"
    container = {"name": "kill", "image": kube.IMAGE, "imagePullPolicy": "Never", "securityContext": {"runAsUser": 0}}
    container["command"] = ["bash", "-c", f"kill -{signal} $({find})"]
    spec = {"hostPID": True, "restartPolicy": "Never", "containers": [container]}
    apply({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "kill", "namespace": "default"}, "spec": spec})
    kubectl("wait", "-n", "default", "pod/kill", "--for=jsonpath={.status.phase}=Succeeded")
    kubectl("delete", "-n", "default", "pod/kill")


def depose(signal):
    """Returns the old leader once there is a new one. It has had no chance to hand over its Lease."""
    pod, before = lease()["spec"]["holderIdentity"], epoch()
    signal_operator(pod, signal)
    eventually("a new leader", lambda: epoch() != before)
    return pod


def test_a_standby_takes_over_from_a_leader_that_hangs_and_that_one_then_steps_down(rouse):
    def scale(count):
        kubectl("scale", "-n", NAMESPACE, "deploy/rouse-operator", f"--replicas={count}")
        kubectl("rollout", "status", "-n", NAMESPACE, "deploy/rouse-operator")
        eventually("that many pods", lambda: len(pods("operator")) == count)

    apply(model("m"), model("napper", "tiny-2", scaling={"parkAfter": "1ms", "releaseAfter": "1h"}))
    wait("m")
    wait("napper")
    scale(2)
    with rouse.traffic("m") as texts, rouse.traffic("napper", 1) as naps:
        more(naps)
        workers, answered = names(pods()), len(texts)
        old = depose("STOP")
        assert lease()["spec"]["holderIdentity"] != old and len(texts) > answered + 100
        signal_operator(old, "CONT")
        restarts = ["get", "pod", "-n", NAMESPACE, old, "-o", "jsonpath={.status.containerStatuses[0].restartCount}"]
        eventually("it to step down", lambda: kubectl(*restarts) != "0")
        more(naps)
        kubectl("delete", "pod", "-n", NAMESPACE, old)
        scale(1)
        more(naps)
    assert names(pods()) == workers


def test_the_operator_is_killed_and_the_gateways_are_rolled(rouse):
    apply(model("m"), model("napper", "tiny-2", scaling={"parkAfter": "1ms", "releaseAfter": "1h"}))
    wait("m")
    wait("napper")
    with rouse.traffic("m") as texts, rouse.traffic("napper", 1) as naps:
        more(texts)
        workers, gateways = names(pods()), names(pods("gateway"))
        depose("KILL")
        assert pods("operator")[0]["status"]["containerStatuses"][0]["lastState"]["terminated"]["exitCode"] == 137
        more(naps)
        kubectl("rollout", "restart", "-n", NAMESPACE, "deploy/rouse-gateway")
        kubectl("delete", "pods", "-n", NAMESPACE, *names(pods("operator")))
        eventually("the old gateways to go", lambda: not gateways & names(pods("gateway")))
        more(naps)
    assert names(pods()) == workers and len(set(texts)) == 1


def test_a_source_is_changed_and_a_broken_one_leaves_the_old_even_to_a_new_operator(rouse):
    # It has room for one of the two.
    apply(pool("tight", deviceMemory="4Mi"), model("m", pools=["tight"]))
    wait("m")
    assert status("m")["predictedBytes"] > 2 << 20
    with rouse.traffic("m") as texts:
        more(texts)
        apply(model("m", "tiny-2", pools=["tight"]))
        wait("m", "UpToDate")
        more(texts)
        assert texts[0] != texts[-1]

        revision = status("m")["revision"]
        apply(model("m", "absent", pools=["tight"]))
        assert "has no config.json" in because("m", "UpToDate", "UpdateFailed")
        before = epoch()
        kubectl("delete", "pods", "-n", NAMESPACE, *names(pods("operator")))
        eventually("a new leader", lambda: epoch() != before)
        kubectl("delete", "pods", "-n", NAMESPACE, *names(pods()))
        more(texts)
        assert status("m")["revision"] == revision

        apply(model("m", "absent", pools=["cpu"]))
        eventually("it to move", lambda: status("m")["pool"] == "cpu")
        more(texts)
        apply(model("m", "tiny-2", pools=["cpu"]))
        wait("m", "UpToDate")
    assert len(set(texts)) == 2
    assert "UpdateFailed" in kubectl("events", "-n", TEAM, "--for", "model/m")


def test_helm_upgrade_rolls_everything_without_a_spare_gpu(rouse):
    kube.advertise_gpus(2)
    try:
        apply(pool("gpu", **kube.PRETEND_GPU), *(model(name, pools=["gpu"], exclusive=True) for name in "ab"))
        wait("a")
        wait("b")
        with rouse.traffic("a") as a, rouse.traffic("b", 1) as b:
            more(b)
            old, running = names(get("pods", "-n", NAMESPACE)["items"]), []
            rouse.helm("upgrade", "--set", "logLevel=info")

            def is_rolled():
                workers = pods()
                running.append(sum("deletionTimestamp" not in pod["metadata"] for pod in workers))
                return len(workers) <= 2 and not old & names(get("pods", "-n", NAMESPACE)["items"])

            eventually("every pod to be new", is_rolled)
            more(a)
            more(b)
        assert min(running) >= 1 and max(running) == 2
    finally:
        kube.advertise_gpus(0)


def test_a_worker_on_a_cordoned_node_serves_until_it_is_replaced(rouse):
    apply(pool("own", maxWorkers=1), model("m", pools=["own"]))
    wait("m")
    node = kube.node()["metadata"]["name"]
    with rouse.traffic("m") as texts:
        more(texts)
        (old,) = names(pods())
        kubectl("cordon", node)
        try:
            eventually("a pod to replace it", lambda: len(pods()) == 2)
            more(texts)
            assert {pod["status"]["phase"] for pod in pods()} == {"Pending", "Running"}
        finally:
            kubectl("uncordon", node)
        kubectl("delete", "pod", "-n", NAMESPACE, old)
        more(texts)
        eventually("one new pod", lambda: len(pods()) == 1 and old not in names(pods()))
