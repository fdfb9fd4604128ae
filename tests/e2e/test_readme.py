"""The README's commands, taken from its text, and run outside the checkout with ROUSE for the binary."""

import json
import os
import re
import shlex
import subprocess
from contextlib import chdir, contextmanager
from pathlib import Path

from conftest import start
from support import ENVIRONMENT, ROUSE, eventually

ROOT = Path(__file__).resolve().parents[2]
CARGO_RUN = "cargo run --release -- "


def commands(readme):
    """A line that starts in the first column with a letter begins a new one."""
    blocks = re.findall(r"```sh\n(.*?)\n```", readme.read_text(), re.DOTALL)
    return [command for block in blocks for command in re.split(r"\n(?=[a-z])", block)]


@contextmanager
def follow(readme, binary, folder):
    """Starts the README's server, and gives it with a function that runs the one command that begins with a text."""

    def find(beginning):
        [command] = [it for it in commands(readme) if it.startswith(beginning)]
        return command

    def run(beginning):
        command = find(beginning).replace("127.0.0.1:8000", server.url.removeprefix("http://"))
        settings = {"PATH": f"{binary.parent}{os.pathsep}{ENVIRONMENT['PATH']}", "ROUSE_URL": server.url}
        settings["ROUSE_CACHE_DIR"] = str(folder / "cache")
        return subprocess.check_output(["bash", "-c", command], env=ENVIRONMENT | settings, text=True, timeout=120)

    arguments = shlex.split(find(CARGO_RUN).removeprefix(CARGO_RUN), comments=True)
    with chdir(folder), start([binary, *arguments], folder) as server:
        yield server, run


def check_tool_call(reply):
    [call] = json.loads(reply)["choices"][0]["message"]["tool_calls"]
    assert (call["function"]["name"], json.loads(call["function"]["arguments"])) == ("get_weather", {"city": "Oslo"})


def test_its_commands_call_a_tool_and_move_the_model_between_tiers(tmp_path):
    with follow(ROOT / "README.md", Path(ROUSE).resolve(), tmp_path) as (server, run):
        check_tool_call(run("curl"))
        assert re.search("granite-4.0-350m +serving", run("rouse ps"))
        for command, tier in [("rouse park", "parked"), ("rouse wake", "serving")]:
            run(command)
            assert server.status()["models"][0]["tier"] == tier
        eventually("the packed weights to be listed", lambda: "MiB" in run("rouse cache"), 30)


def test_it_has_no_command_that_nothing_runs():
    here = (CARGO_RUN, "curl", "rouse ps", "rouse park", "rouse wake", "rouse cache")
    elsewhere = (ROOT / ".ci" / "run").read_text() + (ROOT / "docs" / "kubernetes.md").read_text()
    others = [it.split("#")[0].strip() for it in commands(ROOT / "README.md") if not it.startswith(here)]
    assert others and [it for it in others if it not in elsewhere] == []
