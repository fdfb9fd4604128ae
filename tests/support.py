"""What the end-to-end and cluster suites share. ROUSE names the binary, and `minio` must be on PATH."""

import json
import os
import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import pytest

ROUSE = os.environ["ROUSE"]
REFERENCE = json.loads((Path(__file__).parent / "e2e" / "reference.json").read_text())
SOURCE = f"hf://{REFERENCE['model']}@{REFERENCE['commit']}"
ENVIRONMENT = {key: value for key, value in os.environ.items() if not key.startswith("AWS_")}
ENVIRONMENT["AWS_EC2_METADATA_DISABLED"] = "true"
# The suites read it so, also when they run in a pod.
ENVIRONMENT["ROUSE_LOG_FORMAT"] = "text"


def eventually(what, probe, seconds=120, pause=0.05):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        if found := probe():
            return found
        time.sleep(pause)
    pytest.fail(f"gave up waiting for {what}")


@contextmanager
def process(command, log, environment):
    with log.open("w") as output:
        child = subprocess.Popen(command, stdout=output, stderr=output, env=ENVIRONMENT | environment)
    try:
        yield child
    finally:
        child.terminate()
        child.wait()
        print(log.read_text())


@contextmanager
def run_minio(folder, host):
    """The AWS settings of a MinIO at that address, with an empty bucket `models`."""
    (folder / "data" / "models").mkdir(parents=True)
    with socket.socket() as probe:
        probe.bind((host, 0))
        address = f"{host}:{probe.getsockname()[1]}"
    user, password = "tester", "test-secret"
    settings = {"MINIO_ROOT_USER": user, "MINIO_ROOT_PASSWORD": password, "MINIO_BROWSER": "off"}
    settings |= {"MINIO_UPDATE": "off", "MINIO_CALLHOME_ENABLE": "off", "HOME": str(folder)}
    command = ["minio", "server", "--quiet", "--address", address, "--certs-dir", folder / "certs", folder / "data"]

    def is_ready():
        try:
            urllib.request.urlopen(f"http://{address}/minio/health/cluster").close()
        except OSError:
            return False
        return True

    with process(command, folder / "minio.log", settings):
        eventually("MinIO", is_ready)
        aws = {"AWS_ENDPOINT_URL": f"http://{address}", "AWS_ACCESS_KEY_ID": user, "AWS_SECRET_ACCESS_KEY": password}
        yield aws


def push(source, destination, environment):
    subprocess.run([ROUSE, "push", source, destination], env=ENVIRONMENT | environment, check=True)
