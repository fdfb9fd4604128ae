"""A mistake is refused when it is applied, or else named in a condition and told to callers."""

import json

import pytest
from kube import apply, eventually, get, kubectl
from release import TEAM, because, model, pods, pool, secret, status, wait


@pytest.mark.parametrize(
    ("manifest", "mention"),
    [
        (model("m", maxContxt=1), "maxContxt"),
        (model("m", maxBatch=513), "512"),
        (model("m", scaling={"parkAfter": "60"}), "write it with units"),
        (model("m", scaling={"minReplicas": 3, "maxReplicas": 2}), "raise maxReplicas"),
        (model("m") | {"spec": {"source": "gs://b/m"}}, "is not a model source"),
        (model("m") | {"spec": {}}, "spec.source: Required"),
        (pool("p", deviceMemory=None), "needs deviceMemory"),
        (pool("p", hostMemory="lots"), "is not a size"),
        (pool("p", cache={"claimName": "a", "hostPath": "/b"}), "not both"),
        (pool("p", maxWorkers=1, spareWorkers=2), "raise maxWorkers"),
        (pool("a.b"), "lower-case letters, digits and dashes"),
    ],
)
def test_the_schema_refuses(release, manifest, mention):
    assert mention in kubectl("apply", "--dry-run=server", "-f", "-", input=json.dumps(manifest), check=False)


def test_a_source_s_faults_are_named_and_mending_them_is_enough(rouse, minio):
    apply(secret("wrong", minio | {"AWS_SECRET_ACCESS_KEY": minio["AWS_SECRET_ACCESS_KEY"] + "!"}))
    apply(secret("keyless", {"AWS_ENDPOINT_URL": minio["AWS_ENDPOINT_URL"]}))
    cases = [
        (model("bucket") | {"spec": {"source": "s3://absent/m", "secretRef": {"name": "s3"}}}, "Failed", "`absent`"),
        (model("denied", secretRef={"name": "wrong"}), "Failed", "AWS_SECRET_ACCESS_KEY"),
        (model("anonymous", secretRef={"name": "keyless"}), "Failed", "AccessDenied"),
        (model("late", secretRef={"name": "late"}), "NoSecret", "no Secret `late` in the namespace `team`"),
        (model("lost", pools=["typo"]), "NoPool", "use any of: cpu"),
    ]
    apply(*(manifest for manifest, _, _ in cases))
    for manifest, reason, mention in cases:
        name = manifest["metadata"]["name"]
        assert mention in because(name, "Ready", reason) and mention in rouse.refusal(name)
    assert not pods()

    apply(secret("late", minio), pool("typo"))
    for name in ["late", "lost"]:
        wait(name)
        rouse.answer(name)

    # Having failed once must not keep a busy model from moving.
    with rouse.traffic("late"):
        apply(model("late", secretRef={"name": "late"}, pools=["cpu"]))
        eventually("one pool", lambda: status("late")["pool"] == "cpu", 30)
        apply(model("late", secretRef={"name": "late"}, pools=["typo"]))
        eventually("the other", lambda: status("late")["pool"] == "typo", 30)

    apply(model("late", namespace="default"))
    assert f"namespace `{TEAM}`" in because("late", "Ready", "NameTaken", namespace="default")
    kubectl("delete", "model", "-n", "default", "late")


def test_a_pool_s_faults_are_named_and_the_next_pool_is_tried(rouse):
    def worker(**fields):
        return {"spec": {"containers": [{"name": "worker"} | fields]}}

    nowhere = {"kind": "absent"}
    cases = {
        "no-node": (pool("no-node", nodeSelector=nowhere), "no node that takes pods has its labels"),
        "pending": (pool("pending", nodeSelector=nowhere, maxWorkers=1, pendingTimeout="3s"), "didn't match"),
        "no-image": (pool("no-image", template=worker(image="localhost/absent")), "cannot be pulled"),
        "root": (pool("root", template=worker(securityContext={"runAsUser": 0})), "violates PodSecurity"),
        "crash": (pool("crash", template=worker(command=["false"])), "exit code 1"),
    }
    apply(*(manifest for manifest, _ in cases.values()), *(model(name, pools=[name]) for name in cases))
    for name, (_, mention) in cases.items():
        eventually("its status", lambda name=name: status(name).get("revision"))
        assert mention in rouse.refusal(name)
        assert mention in because(name, "Ready", "Failed" if name == "crash" else "NoWorker")
    assert get("gpupool", "pending")["status"]["conditions"][0]["reason"] == "PodStalled"
    assert get("gpupool", "crash")["status"]["conditions"][0]["reason"] == "WorkerCrashed"
    assert "WaitingForWorker" in kubectl("events", "-n", TEAM, "--for", "model/pending")

    apply(pool("slow", nodeSelector=nowhere, maxWorkers=1, pendingTimeout="3s"))
    apply(model("m", pools=["no-node", "slow", "cpu"]))
    eventually("it to choose", lambda: status("m").get("pool") == "slow")
    rouse.answer("m")
    eventually("its status", lambda: status("m")["pool"] == "cpu")
    assert any("-slow-" in pod["metadata"]["name"] and pod["status"]["phase"] == "Pending" for pod in pods())
