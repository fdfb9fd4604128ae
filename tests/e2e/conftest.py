"""Servers for the end-to-end suite: a release build of rouse, the real model, and MinIO.

ROUSE names the binary, and `minio` must be on PATH. .ci/run sees to both.
"""

import json
import os
import re
import shutil
import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import openai
import pytest

ROUSE = os.environ["ROUSE"]
REFERENCE = json.loads((Path(__file__).parent / "reference.json").read_text())
SOURCE = f"hf://{REFERENCE['model']}@{REFERENCE['commit']}"
ENVIRONMENT = {key: value for key, value in os.environ.items() if not key.startswith("AWS_")}
ENVIRONMENT["AWS_EC2_METADATA_DISABLED"] = "true"


def eventually(what, probe, seconds=120):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        if found := probe():
            return found
        time.sleep(0.05)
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


class Server:
    def __init__(self, log):
        self.log = log
        self.url = eventually("rouse to listen", lambda: re.search(r"listening on (\S+)", log.read_text()))[1]
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)

    def get(self, path):
        with urllib.request.urlopen(self.url + path) as response:
            return response.read().decode()

    def status(self):
        return json.loads(self.get("/status"))

    def metric(self, name):
        return float(re.search(rf"^{name}\S* (\S+)$", self.get("/metrics"), re.MULTILINE)[1])


@contextmanager
def serve(folder, *flags, source=SOURCE, environment=None):
    command = [ROUSE, "serve", f"granite={source}", "--listen", "127.0.0.1:0", *flags]
    command += ["--cache-dir", folder / "cache"]
    with process(command, folder / "rouse.log", environment or {}):
        yield Server(folder / "rouse.log")
    shutil.rmtree(folder / "cache", ignore_errors=True)


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    with serve(tmp_path_factory.mktemp("server")) as running:
        yield running


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    """The AWS settings of a MinIO that holds the model at s3://models/granite."""
    folder = tmp_path_factory.mktemp("minio")
    (folder / "data" / "models").mkdir(parents=True)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    user, password = "tester", "test-secret"
    settings = {"MINIO_ROOT_USER": user, "MINIO_ROOT_PASSWORD": password, "MINIO_BROWSER": "off", "MINIO_UPDATE": "off"}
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
        subprocess.run([ROUSE, "push", SOURCE, "s3://models/granite"], env=ENVIRONMENT | aws, check=True)
        yield aws
