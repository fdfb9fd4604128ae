"""A release of the chart, and calling it as a client would: over HTTPS, with a verified certificate and a key."""

import base64
import http.client
import itertools
import json
import os
import socket
import ssl
import threading
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path

import kube
from kube import eventually, get, helm, kubectl

CHART = Path(__file__).parents[2] / "charts" / "rouse"
NAMESPACE, TEAM = "rouse", "team"
DOMAIN, PORT, HUB_PORT = "models.test", 30443, 8123
# A connection that a Service without endpoints rejects stays in the kernel's table for two minutes, untranslated, and
# the next from the same port is refused too. So probes come from below the ports that clients are given.
PROBE_PORTS = itertools.count(20000)
ONE_THREAD = {"spec": {"containers": [{"name": "worker", "env": [{"name": "ROUSE_THREADS", "value": "1"}]}]}}
VALUES = {
    "image": dict(zip(["repository", "tag"], kube.IMAGE.rsplit(":", 1), strict=True)) | {"pullPolicy": "Never"},
    "domain": DOMAIN,
    "publicPort": PORT,
    "gateway": {"service": {"type": "NodePort", "nodePort": PORT}},
    # It has no vLLM, but a worker starts in it as in any other.
    "vllm": {"image": kube.IMAGE},
    "usage": {"claimName": "usage"},
}


def model(name, source="tiny", namespace=TEAM, **spec):
    spec = {"source": f"s3://models/{source}", "secretRef": {"name": "s3"}} | spec
    metadata = {"name": name, "namespace": namespace}
    return {"apiVersion": "rouse.dev/v1alpha1", "kind": "Model", "metadata": metadata, "spec": spec}


def pool(name, **spec):
    spec = {"resource": "none", "deviceMemory": "256Mi", "hostMemory": "256Mi", "template": ONE_THREAD} | spec
    spec = {key: value for key, value in spec.items() if value is not None}
    return {"apiVersion": "rouse.dev/v1alpha1", "kind": "GpuPool", "metadata": {"name": name}, "spec": spec}


def secret(name, data, namespace=TEAM):
    metadata = {"name": name, "namespace": namespace}
    return {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": data}


def pods(component="worker"):
    return get("pods", "-n", NAMESPACE, "-l", f"app.kubernetes.io/component={component}")["items"]


def names(objects):
    return {item["metadata"]["name"] for item in objects}


def status(name, namespace=TEAM):
    return get("model", "-n", namespace, name).get("status", {})


def wait(name, condition="Ready"):
    kubectl("wait", "-n", TEAM, f"model/{name}", f"--for=condition={condition}", "--timeout=60s")


def because(name, kind, reason, namespace=TEAM):
    """The message of that condition, once it has that reason."""

    def probe():
        conditions = status(name, namespace).get("conditions", [])
        return [found["message"] for found in conditions if (found["type"], found["reason"]) == (kind, reason)]

    return eventually(f"{kind} of {name} to be {reason}", probe, 60)[0]


def make_claim(name):
    """A volume claim in the release's namespace, on a folder of the node."""
    folder = {"hostPath": {"path": f"/var/lib/rouse-{name}", "type": "DirectoryOrCreate"}}
    container = {"name": "open", "image": kube.IMAGE, "imagePullPolicy": "Never", "securityContext": {"runAsUser": 0}}
    container |= {"command": ["chmod", "777", "/folder"], "volumeMounts": [{"name": "folder", "mountPath": "/folder"}]}
    opener = {"restartPolicy": "Never", "containers": [container], "volumes": [{"name": "folder"} | folder]}
    both, size = {"accessModes": ["ReadWriteOnce"], "storageClassName": name}, {"storage": "10Gi"}
    for kind, namespace, spec in [
        ("Pod", "default", opener),
        ("PersistentVolume", "default", both | folder | {"capacity": size}),
        ("PersistentVolumeClaim", NAMESPACE, both | {"resources": {"requests": size}}),
    ]:
        kube.apply({"apiVersion": "v1", "kind": kind, "metadata": {"name": name, "namespace": namespace}, "spec": spec})
    kubectl("wait", "-n", "default", f"pod/{name}", "--for=jsonpath={.status.phase}=Succeeded")
    kubectl("delete", "-n", "default", f"pod/{name}")


class Connection(http.client.HTTPSConnection):
    """To a host name that no DNS knows, at the node's address."""

    def __init__(self, host, release):
        super().__init__(host, PORT, timeout=120, context=release.trust)
        self.release = release

    def connect(self):
        stream = socket.create_connection((self.release.address, PORT), self.timeout)
        stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.sock = self.release.trust.wrap_socket(stream, server_hostname=self.host)

    def post(self, path, body, key=None):
        """The reply's status, JSON and headers."""
        self.request("POST", path, json.dumps(body), {"Authorization": f"Bearer {key or self.release.key}"})
        response = self.getresponse()
        return response.status, json.load(response), response.headers

    def complete(self, name, **fields):
        body = {"model": name, "prompt": "The weather", "max_tokens": 4, "temperature": 0} | fields
        return self.post("/v1/completions", body)


class Release:
    def __init__(self, aws):
        """Installs it, under the `restricted` profile."""
        for name in [NAMESPACE, TEAM]:
            metadata = {"name": name, "labels": {"pod-security.kubernetes.io/enforce": "restricted"}}
            kube.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
        kube.apply(secret("s3", aws))
        make_claim("usage")
        hub = f"http://{os.environ['ROUSE_HOST_ADDRESS']}:{HUB_PORT}"
        grant = {"sources": ["s3://models", "s3://absent"], "endpoints": [aws["AWS_ENDPOINT_URL"], hub]}
        self.address, self.values = kube.node_address(), VALUES | {"allowed": {TEAM: grant}}
        self.notes, self.key = self.install(), self.secret("rouse-first-key", "key")
        self.trust = ssl.create_default_context(cadata=self.secret("rouse-tls", "ca.crt"))
        self.trust.verify_flags |= ssl.VERIFY_X509_STRICT

    def install(self):
        def is_open():
            with suppress(OSError), socket.create_connection((self.address, PORT), 1, ("", next(PROBE_PORTS))):
                return True

        notes = self.helm("install")
        # Helm waits for the pods, but not for kube-proxy to hear of them.
        eventually("the node's port to open", is_open, 30)
        return notes

    def helm(self, verb, *flags):
        return helm(verb, "rouse", CHART, "-n", NAMESPACE, "--wait", "-f", "-", *flags, input=json.dumps(self.values))

    def secret(self, name, key):
        return base64.b64decode(get("secret", "-n", NAMESPACE, name)["data"][key]).decode()

    def connect(self, host=DOMAIN):
        return Connection(host, self)

    def answer(self, name, **fields):
        code, reply, headers = self.connect().complete(name, **fields)
        assert code == 200, reply
        return reply, headers

    def refusal(self, name):
        code, reply, _ = self.connect().complete(name)
        assert (code, reply["error"]["code"]) == (503, "model_unavailable"), reply
        return reply["error"]["message"]

    def status(self):
        path = f"/api/v1/namespaces/{NAMESPACE}/services/rouse-admin:admin/proxy/status"
        return json.loads(kubectl("get", "--raw", path))

    def logs(self):
        every = names(get("pods", "-n", NAMESPACE)["items"])
        return "".join(kubectl("logs", "-n", NAMESPACE, pod, check=False) for pod in sorted(every, reverse=True))

    @contextmanager
    def traffic(self, name, clients=3, pause=0.05, **fields):
        """Clients that ask without end and never retry, some on one connection. Gives the texts that they get."""
        texts, failures, stop = [], [], threading.Event()

        def fail(cause):
            failures.append(f"{datetime.now(UTC):%T.%f} {threading.current_thread().name}: {cause!r}")

        def ask(keeps_connection):
            connection = self.connect()
            while not stop.wait(pause):
                try:
                    code, reply, _ = connection.complete(name, **fields)
                    texts.append(reply["choices"][0]["text"]) if code == 200 else fail(reply)
                except (OSError, http.client.HTTPException) as error:
                    fail(error)
                    connection.close()
                if not keeps_connection:
                    connection.close()

        threads = [threading.Thread(target=ask, args=[index % 2 == 0]) for index in range(clients)]
        for thread in threads:
            thread.start()
        try:
            yield texts
        finally:
            stop.set()
            for thread in threads:
                thread.join()
        assert not failures and texts, f"{len(failures)} failed and {len(texts)} were answered: {failures[:3]}"
        print(f"{len(texts)} requests to {name} were answered, and none failed")

    def clear(self):
        """Removes all models, and the pools that are not the chart's."""
        kubectl("delete", "--raw", f"/apis/rouse.dev/v1alpha1/namespaces/{TEAM}/models")
        kubectl("delete", "gpupools", "-l", "!rouse.dev/operator")
        eventually("the workers to go", lambda: not pods())

    def uninstall(self):
        helm("uninstall", "rouse", "-n", NAMESPACE, "--ignore-not-found")
        eventually("every pod to go", lambda: not get("pods", "-n", NAMESPACE)["items"], 60)
