"""Scaling, sharing and every disruption once more, in one run on the real model."""

import json

from kube import apply, eventually, kubectl
from release import NAMESPACE, model, names, pods, pool, status, wait
from support import push
from test_disruption import depose, more

SCALING = {"parkAfter": "3s", "releaseAfter": "10s", "targetConcurrency": 1}


def granite(name, source="granite", replicas=1):
    return model(name, source, pools=["real"], scaling=SCALING | {"maxReplicas": replicas})


def test_the_real_model_shares_a_pod_scales_and_loses_no_request(rouse, minio):
    push("s3://models/granite", "s3://models/granite-2", minio)
    apply(pool("real", deviceMemory="2Gi", hostMemory="2Gi", maxWorkers=2), granite("m", replicas=2), granite("n"))
    for name in "mn":
        wait(name)
    assert not pods()
    for name in "mn":
        rouse.answer(name)
    (worker,) = rouse.status()["workers"]
    assert len(pods()) == 1 and {stay["name"] for stay in worker["models"]} == {"m", "n"}

    with rouse.traffic("m", clients=8, pause=0, max_tokens=16, ignore_eos=True):
        eventually("two replicas", lambda: status("m")["replicas"] == 2)
    eventually("none", lambda: not pods() and status("m")["replicas"] == 0)

    with rouse.traffic("n", clients=2, pause=0.2) as texts:
        more(texts, 3)
        depose("KILL")
        gateways = names(pods("gateway"))
        kubectl("rollout", "restart", "-n", NAMESPACE, "deploy/rouse-gateway")
        eventually("the old gateways to go", lambda: not gateways & names(pods("gateway")))
        revision = status("n")["revision"]
        apply(granite("n", "granite-2"))
        eventually("the new source", lambda: status("n")["revision"] != revision)
        more(texts, 3)
        old = names(pods() + pods("gateway") + pods("operator"))
        rouse.helm("upgrade", "--set", "logLevel=rouse=info")
        eventually("every pod to be new", lambda: not old & names(pods() + pods("gateway") + pods("operator")))
        more(texts, 3)
    assert len(set(texts)) == 1


def test_a_stream_loses_nothing_when_its_worker_s_pod_is_deleted(rouse):
    def stream(disturb):
        body = {"model": "m", "prompt": "Once upon a time", "seed": 1, "max_tokens": 300, "ignore_eos": True}
        connection = rouse.connect()
        headers = {"Authorization": f"Bearer {rouse.key}"}
        connection.request("POST", "/v1/completions", json.dumps(body | {"stream": True}), headers)
        response = connection.getresponse()
        disturb()
        *events, end = [line[6:] for line in response if line.startswith(b"data: ")]
        assert end == b"[DONE]\n"
        return "".join(json.loads(event)["choices"][0]["text"] for event in events)

    apply(pool("real", deviceMemory="2Gi", hostMemory="2Gi"), granite("m"))
    wait("m")
    undisturbed, old = stream(lambda: None), names(pods())
    assert (
        stream(lambda: kubectl("delete", "pods", "-n", NAMESPACE, *old, "--grace-period=0", "--force")) == undisturbed
    )
    assert names(pods()) - old
