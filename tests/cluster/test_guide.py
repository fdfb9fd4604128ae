"""The commands and manifests of docs/kubernetes.md, in its order and in its words, and examples/kubernetes.yaml.

The cluster reaches no hub or S3, so `helm install` is also told where this machine stands in for them. The image is
built and pushed if ROUSE_REGISTRY names a registry, as under scripts/check-guide. Otherwise `docker` does nothing, and
the release gets the image that the node has.
"""

import json
import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest
from hub import run_hub
from huggingface_hub import try_to_load_from_cache
from kube import IMAGE, eventually, get, helm, kubectl, run
from release import HUB_PORT, NAMESPACE
from support import REFERENCE

ROOT = Path(__file__).parents[2]
GUIDE = (ROOT / "docs" / "kubernetes.md").read_text()
REGISTRY = os.environ.get("ROUSE_REGISTRY")


@pytest.fixture
def empty_cluster():
    assert not get("namespace", NAMESPACE, "--ignore-not-found")
    yield
    helm("uninstall", "rouse", "-n", NAMESPACE, "--ignore-not-found")
    eventually("every pod to go", lambda: not get("pods", "-n", NAMESPACE)["items"], 60)
    kubectl("delete", "crds", "models.rouse.dev", "gpupools.rouse.dev", "--ignore-not-found")
    kubectl("delete", "secret/s3", f"namespace/{NAMESPACE}", "--ignore-not-found")


@pytest.fixture
def shell(empty_cluster, minio, tmp_path):
    """Runs commands as the guide's reader would, in a checkout of their own."""
    config = try_to_load_from_cache(REFERENCE["model"], "config.json", revision=REFERENCE["commit"])
    if REGISTRY:
        repository, values, docker = f"{REGISTRY}/rouse", {}, ""
        subprocess.run(["git", "clone", "--quiet", ROOT, tmp_path], check=True)
    else:
        repository, tag = IMAGE.rsplit(":", 1)
        values, docker = {"image": {"tag": tag}}, "docker() { :; }"
        for name in ["charts", "examples"]:
            (tmp_path / name).symlink_to(ROOT / name)
    variables = {"IMAGE": repository} | minio
    prelude = f"""
        set -euo pipefail; cd {tmp_path}; exec 2>&1; trap 'jobs -p | xargs -r kill' EXIT
        export {shlex.join(f"{name}={value}" for name, value in variables.items())}
        {docker}
        helm() {{ if [ "$1" = install ]; then command helm "$@" -f here.json; else command helm "$@"; fi; }}
    """
    with run_hub(os.environ["ROUSE_HOST_ADDRESS"], HUB_PORT, Path(config).parent, "token") as hub:
        stores = {"HF_ENDPOINT": hub, "HF_TOKEN": "token", "AWS_ENDPOINT_URL": minio["AWS_ENDPOINT_URL"]}
        storage = {"env": [{"name": name, "value": value} for name, value in stores.items()]}
        (tmp_path / "here.json").write_text(json.dumps(values | {"storage": storage}))
        yield lambda commands: run("bash", ["-c", prelude + commands], None, True)


def test_the_guide_leads_from_an_empty_cluster_to_a_tool_call(shell):
    install, call, move, diagnose = re.findall(r"```sh\n(.*?)```", GUIDE, re.DOTALL)
    [shown] = re.findall(r"```\n(NAME.*?)```", GUIDE, re.DOTALL)
    [gpus] = re.findall(r"```yaml\n(.*?)```", GUIDE, re.DOTALL)

    listed = shell(install).splitlines()[-2:]
    # The last column is the age.
    assert [line.split()[:-1] for line in listed] == [line.split()[:-1] for line in shown.splitlines()]
    assert '"name":"get_weather"' in shell(call)

    shell(move)
    assert '"name":"get_weather"' in shell(call)
    eventually(
        "the bucket's copy to have served",
        lambda: get("model", "granite")["status"]["pinned"]["exactSource"].startswith("s3://models/granite"),
    )
    kubectl("apply", "--filename", "-", input=gpus)
    assert re.search("granite +serving", shell(diagnose))

    kubectl("delete", "model", "granite")
    shell("kubectl apply -f examples/kubernetes.yaml; kubectl wait --for=condition=Ready model/support-agent")
    assert '"name":"get_weather"' in shell(call.replace("/granite/", "/support-agent/"))
