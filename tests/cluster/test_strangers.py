"""What a pod without our certificate, and a Model of any namespace, cannot do."""

import json

import kube
from kube import apply, eventually, kubectl
from release import NAMESPACE, TEAM, because, model, pods, secret, wait

# It sends HTTP/2's greeting in the clear, and shows the first byte of the answer. Bash's own `printf` would write
# line by line, and complain if the server hung up after the first.
GREET = r"exec 3<>/dev/tcp/$0/$1; env printf 'PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n' >&3; head -c1 <&3 | od -An -tu1"
TLS_ALERT = "21"


def stranger(name, command, **more):
    container = {"name": name, "image": kube.IMAGE, "imagePullPolicy": "Never", "command": command}
    container["volumeMounts"] = [{"name": it["name"], "mountPath": f"/{it['name']}"} for it in more.get("volumes", [])]
    spec = {"restartPolicy": "Never", "terminationGracePeriodSeconds": 0, "containers": [container]} | more
    apply({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name, "namespace": "default"}, "spec": spec})
    return eventually(f"the log of {name}", lambda: said(name))


def address_of(component):
    """A worker may answer before its pod's status has that."""
    return eventually(f"the {component}'s address", lambda: pods(component)[0]["status"].get("podIP"))


def said(name):
    log = kubectl("logs", "-n", "default", name, check=False).strip()
    return "" if log.startswith("Error from server") else log


def test_the_admin_port_wakes_and_parks_only_for_a_key(rouse):
    apply(model("m"))
    wait("m")

    def command(*words):
        inside = ["exec", "-n", NAMESPACE, "deploy/rouse-operator", "--", "rouse"]
        return kubectl(*inside, *words, "--url=rouse-admin:9090", check=False)

    assert "needs a key" in command("wake", "m")
    assert "No worker is running" in command("ps")
    assert "to serving" in command("wake", "m", f"--api-key={rouse.key}")
    assert "needs a key" in command("park", "m")
    assert "to parked" in command("park", "m", f"--api-key={rouse.key}")


def test_a_pod_is_heard_only_with_the_certificate_of_the_right_role(rouse):
    apply(model("m"))
    wait("m")
    rouse.answer("m")
    worker, operator = address_of("worker"), address_of("operator")
    try:
        for name, address in {"to-worker": [worker, "7001"], "to-operator": [operator, "7000"]}.items():
            assert stranger(name, ["bash", "-c", GREET, *address]) == TLS_ALERT
        # Each trusts our authority. The first has the API's certificate, which is of another.
        for name, held, complaint in [
            ("foreign", "rouse-tls", "cannot reach"),
            ("worker", "rouse-peer-worker", "role"),
        ]:
            files = {file: rouse.secret(held, file) for file in ("tls.crt", "tls.key")}
            apply(secret(name, files | {"ca.crt": rouse.secret("rouse-peer-worker", "ca.crt")}, "default"))
            command = ["rouse", "gateway", f"--operator=https://{operator}:7000", "--peer-certs=/peer"]
            stranger(name, command, volumes=[{"name": "peer", "secret": {"secretName": name}}])
            eventually(f"{name} to be refused", lambda name=name, complaint=complaint: complaint in said(name), 30)
    finally:
        kubectl("delete", "pods,secrets", "-n", "default", "--all")
    rouse.answer("m")


def test_a_model_gets_nothing_that_its_namespace_is_not_allowed_even_if_it_is_cached(rouse, minio):
    apply(model("m"))
    wait("m")
    rouse.answer("m")
    apply(secret("own", minio, "default"), secret("elsewhere", minio | {"AWS_ENDPOINT_URL": "http://127.0.0.1:9"}))
    cases = [
        (model("folder") | {"spec": {"source": "/etc/rouse"}}, "NotAllowed", "`allowed.team.sources`"),
        (model("bucket") | {"spec": {"source": "s3://models-2/m"}}, "NotAllowed", "s3://models-2/m/"),
        (model("upwards", "../other/m"), "NotAllowed", ".."),
        (model("draft", speculation={"draftSource": "s3://other/m"}), "NotAllowed", "s3://other/m/"),
        (model("endpoint", secretRef={"name": "elsewhere"}), "NotAllowed", "AWS_ENDPOINT_URL of its Secret"),
        (model("copy", namespace="default", secretRef={"name": "own"}), "NotAllowed", "namespace `default`"),
        (model("theft", secretRef={"name": "own"}), "NoSecret", f"no Secret `own` in the namespace `{TEAM}`"),
    ]
    apply(*(manifest for manifest, _, _ in cases))
    try:
        for manifest, reason, mention in cases:
            name, namespace = manifest["metadata"].values()
            assert mention in because(name, "Ready", reason, namespace) and mention in rouse.refusal(name)
    finally:
        kubectl("delete", "models,secrets", "-n", "default", "--all")
    for spec in [{"image": "other"}, {"secretRef": {"name": "rouse-keys", "namespace": NAMESPACE}}]:
        refusal = kubectl("apply", "--dry-run=server", "-f", "-", input=json.dumps(model("x", **spec)), check=False)
        assert "unknown field" in refusal
