"""A disk that is really full: a small tmpfs, in a mount namespace of the server's own."""

from contextlib import contextmanager
from pathlib import Path

import openai
import pytest
from conftest import Server
from hub import run_hub
from support import ROUSE, eventually, process

TINY = Path(__file__).parents[1] / "fixtures" / "granite"
# It leaves room for all of a checkpoint but its weights.
MOUNT = 'mount -t tmpfs -o size=1m tmpfs "$0" && head -c 940k /dev/zero >"$0/filler" && exec "$@"'


@contextmanager
def serve_with_full(disk, source, cache, environment):
    """Gives the server, and the disk as that sees it."""
    disk.mkdir()
    command = ["unshare", "--mount", "sh", "-c", MOUNT, disk, ROUSE, "serve", f"m={source}", "--listen=127.0.0.1:0"]
    command += ["--park-after=1ms", "--release-after=1ms", "--cache-dir", cache]
    with process(command, disk.parent / "rouse.log", environment) as child:
        yield Server(disk.parent / "rouse.log"), Path(f"/proc/{child.pid}/root{disk}")


def ask(server):
    reply = server.client.completions.create(model="m", prompt="The weather", temperature=0, logprobs=1)
    return reply.choices[0].logprobs.token_logprobs


def test_a_model_is_served_past_a_full_cache_and_cached_once_there_is_room(tmp_path):
    with serve_with_full(tmp_path / "disk", TINY, tmp_path / "disk" / "cache", {}) as (server, disk):
        first = ask(server)
        eventually("the cause", lambda: "No space left on device" in server.log.read_text(), 30)
        eventually("its release", lambda: not server.status()["workers"], 30)
        assert not list((disk / "cache").iterdir())
        (disk / "filler").unlink()
        assert ask(server) == first
        eventually("the cached tier", lambda: server.status()["models"][0]["tier"] == "cached", 30)
        assert ask(server) == first and 'from="cached"' in server.log.read_text()


def test_a_download_to_a_full_disk_is_explained_and_succeeds_once_there_is_room(tmp_path):
    with run_hub("127.0.0.1", 0, TINY, "token") as hub:
        settings = {"HF_ENDPOINT": hub, "HF_TOKEN": "token", "HF_HUB_CACHE": str(tmp_path / "disk")}
        with serve_with_full(tmp_path / "disk", "org/tiny", tmp_path / "cache", settings) as (server, disk):
            with pytest.raises(openai.InternalServerError, match="No space left on device.*free some disk space"):
                ask(server)
            (disk / "filler").unlink()
            assert ask(server)
            assert next(disk.rglob("model.safetensors")).read_bytes() == (TINY / "model.safetensors").read_bytes()
