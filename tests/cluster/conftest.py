"""Fixtures for the suite that runs on a one-node Kubernetes cluster.

ROUSE names the binary, and `kubectl`, `helm` and `minio` must be on PATH. scripts/cluster sets the first two of these:

ROUSE_KUBECONFIG    the cluster, which the tests change freely
ROUSE_HOST_ADDRESS  the address at which pods reach this machine
ROUSE_IMAGE         an image of the binary that the node already has (localhost/rouse:test)
"""

from pathlib import Path

import kube
import pytest
from release import NAMESPACE, TEAM, Release, pods
from support import SOURCE, push, run_minio

FIXTURES = Path(__file__).parents[1] / "fixtures"


def pytest_collection_modifyitems(items):
    """The guide begins with an empty cluster, so it goes before the others' release is installed."""
    items.sort(key=lambda item: item.path.name != "test_guide.py")


@pytest.fixture(scope="session", autouse=True)
def cluster():
    """Fails every test at once if no cluster is named, or it does not answer."""
    kube.node()


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    """The AWS settings of a MinIO that pods can reach, with s3://models/granite, tiny, tiny-2 and tuned."""
    host = kube.setting("ROUSE_HOST_ADDRESS", "the address at which pods reach this machine")
    with run_minio(tmp_path_factory.mktemp("minio"), host) as aws:
        # The cluster's box has no way out, so the real model must be in the Hugging Face cache already.
        tiny = {"tiny": "granite", "tiny-2": "qwen3", "tuned": "adapters/granite-all"}
        for name, source in ({"granite": SOURCE} | {name: FIXTURES / it for name, it in tiny.items()}).items():
            push(source, f"s3://models/{name}", aws | {"HF_HUB_OFFLINE": "1"})
        yield aws


@pytest.fixture(scope="session")
def release(minio):
    release = Release(minio)
    yield release
    release.uninstall()
    kube.kubectl("delete", "crds", "models.rouse.dev", "gpupools.rouse.dev")
    kube.kubectl("delete", "namespaces", NAMESPACE, TEAM)
    kube.kubectl("delete", "persistentvolumes", "weights", "usage", "--ignore-not-found")


@pytest.fixture
def rouse(release, minio):
    """The release, without models. Whatever a test has done, no gateway has crashed, no call was forbidden and no
    secret has leaked."""
    yield release
    logs = release.logs()
    print(logs[-6000:])
    seen = logs + kube.kubectl("get", "models,gpupools,pods,events", "--all-namespaces", "--output", "json")
    gateways = [container for pod in pods("gateway") for container in pod["status"].get("containerStatuses", [])]
    release.clear()
    assert not [container["lastState"] for container in gateways if container["restartCount"]]
    assert "leading" in logs and "forbidden: User" not in seen
    assert minio["AWS_SECRET_ACCESS_KEY"] not in seen and release.key not in seen
