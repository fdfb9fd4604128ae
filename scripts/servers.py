"""What the measuring scripts share: servers that they start, and talking to them."""

import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, snapshot_download

Json = dict[str, Any]
PATIENCE_SECONDS = 900


def until(holds: Callable[[], object]) -> None:
    """Asks every 5 ms. A server that is not ready yet counts as a no."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while time.monotonic() < deadline:
        try:
            if holds():
                return
        except OSError:
            pass
        time.sleep(0.005)
    sys.exit("gave up waiting for a server")


def mebibytes(pid: int, field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) / 1024


def manifests(path: Path, specs: Mapping[str, Json]) -> str:
    """Writes a `Model` for each name, and gives the flag that serves them."""
    kind = {"apiVersion": "rouse.dev/v1alpha1", "kind": "Model"}
    documents = [kind | {"metadata": {"name": name}, "spec": spec} for name, spec in specs.items()]
    path.write_text("\n---\n".join(map(json.dumps, documents)))
    return f"--file={path}"


def without_room(source: Path) -> dict[str, Json]:
    """`model` sleeps for want of room, which `other` has to itself."""
    first = {"priority": 1, "exclusive": True, "scaling": {"minReplicas": 1}}
    return {"model": {"source": str(source)}, "other": {"source": str(source)} | first}


@dataclass
class Server:
    url: str
    process: subprocess.Popen[bytes]
    log: Path

    def get(self, path: str) -> bytes:
        self.check()
        with urllib.request.urlopen(self.url + path) as response:
            return bytes(response.read())

    def status(self) -> Json:
        return dict(json.loads(self.get("/status")))

    def post(self, path: str, body: Json) -> tuple[Json, Mapping[str, str]]:
        """The reply, and its headers."""
        self.check()
        request = urllib.request.Request(
            self.url + path, json.dumps(body).encode(), {"Content-Type": "application/json"}
        )
        with urllib.request.urlopen(request) as response:
            return json.load(response), response.headers

    def complete(self, **fields: object) -> tuple[Json, Mapping[str, str]]:
        return self.post("/v1/completions", {"model": "model", "temperature": 0} | fields)

    def own_pids(self) -> list[int]:
        """Its process, and those that run its templates."""
        found = subprocess.run(["pgrep", "-P", str(self.process.pid), "-f", "run-templates"], capture_output=True)
        return [self.process.pid, *map(int, found.stdout.split())]

    def mebibytes(self, field: str) -> float:
        """The program's own pages are shared, and count once."""
        own, *runners = self.own_pids()
        shared = sum(mebibytes(pid, "RssFile") for pid in runners if field != "RssAnon")
        return sum(mebibytes(pid, field) for pid in [own, *runners]) - shared

    def check(self) -> None:
        if self.process.poll() is not None:
            sys.exit(f"a server ended:\n{self.log.read_text()[-3000:]}")


@contextmanager
def started(command: list[str], log: Path, environment: Mapping[str, str] | None = None) -> Iterator[Server]:
    """Starts a server on the port that stands for PORT. It may not be listening yet."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [part.replace("PORT", str(port)) for part in command]
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
    variables = inherited | {"AWS_EC2_METADATA_DISABLED": "true", **(environment or {})}
    with log.open("w") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, env=variables)
    try:
        yield Server(f"http://127.0.0.1:{port}", process, log)
    finally:
        process.terminate()
        process.wait()


@contextmanager
def running(command: list[str], log: Path, environment: Mapping[str, str] | None = None) -> Iterator[Server]:
    """As `started`, once the server is healthy."""
    with started(command, log, environment) as server:
        until(lambda: server.get("/health") is not None)
        yield server


def download(model: str) -> Path:
    """The folder of a hub model, without the exports that some have in subfolders."""
    # A mirror's API may name a newer commit than the one whose files it has.
    commit = Path(hf_hub_download(model, "config.json")).parent.name
    return Path(snapshot_download(model, revision=commit, ignore_patterns=["*/*", "*.bin"]))


@contextmanager
def serving(rouse: str, model: str, specs: Mapping[str, Json], *flags: str) -> Iterator[Server]:
    """Rouse with a `Model` for each spec. Those that name no source have the hub's `model`."""
    with tempfile.TemporaryDirectory() as home:
        source = {"source": str(download(model))}
        file = manifests(Path(home) / "models.json", {name: source | spec for name, spec in specs.items()})
        with running([rouse, "serve", file, "--listen", "127.0.0.1:PORT", *flags], Path(home) / "log") as server:
            yield server


def gguf(llama: Path, model: str, precision: str = "bf16") -> Path:
    """The model as GGUF, in the folder that build-llama-server filled."""
    path = llama / f"{model.split('/')[-1]}-{precision}.gguf"
    if not path.exists():
        convert = llama / "source" / "convert_hf_to_gguf.py"
        subprocess.run(
            [sys.executable, convert, download(model), "--outtype", precision, "--outfile", path], check=True
        )
    return path
