"""Servers for the end-to-end suite: a release build of rouse, the real model, and MinIO.

ROUSE names the binary, and `minio` and `prometheus` must be on PATH. .ci/run sees to that.
"""

import json
import re
import shutil
import urllib.request
from contextlib import contextmanager

import openai
import pytest
from support import ROUSE, SOURCE, eventually, process, push, run_minio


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
def start(command, folder, environment=None):
    """Runs a `rouse serve` on a free port, with a cache of its own."""
    command = [*command, "--listen", "127.0.0.1:0", "--cache-dir", folder / "cache"]
    with process(command, folder / "rouse.log", environment or {}):
        yield Server(folder / "rouse.log")
    shutil.rmtree(folder / "cache", ignore_errors=True)


def serve(folder, *flags, source=SOURCE, environment=None):
    return start([ROUSE, "serve", f"granite={source}", *flags], folder, environment)


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    with serve(tmp_path_factory.mktemp("server")) as running:
        yield running


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    """The AWS settings of a MinIO that holds the model at s3://models/granite."""
    with run_minio(tmp_path_factory.mktemp("minio"), "127.0.0.1") as aws:
        push(SOURCE, "s3://models/granite", aws)
        yield aws
