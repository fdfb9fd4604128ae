"""What ten times the usual history, tools and models cost a server. Run it through `scripts/measure growth`."""

import argparse
import itertools
import json
import statistics
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable
from pathlib import Path

from bfcl import cases
from servers import Json, download, manifests, running

ROUNDS = 15
# A real tokenizer leaves tens of megabytes free in the heap as it is built, which would hide a small gain.
TINY = Path(__file__).parents[1] / "tests" / "fixtures" / "granite"


def history(count: int, salt: int, chats: list[Json]) -> Json:
    texts = (chat["messages"][-1]["content"] for chat in itertools.cycle(chats))
    turns = zip(range(count), itertools.cycle(["user", "assistant"]), texts, strict=False)
    return {"messages": [{"role": role, "content": f"{salt}.{index}: {text}"} for index, role, text in turns]}


def tools(count: int, salt: int, chats: list[Json]) -> Json:
    def tool(index: int, function: Json) -> Json:
        schema = function["parameters"] | {"title": f"{salt}.{index}"}
        return {"type": "function", "function": function | {"name": f"t{index}", "parameters": schema}}

    # Ten times as many are the same twenty ten times, so that the work is ten times as much too.
    functions = itertools.cycle(chat["tools"][0]["function"] for chat in chats)
    return history(1, salt, chats) | {"tools": list(map(tool, range(count), functions))}


def preparing(options: argparse.Namespace, make: Callable[[int, int, list[Json]], Json], count: int) -> list[float]:
    """Seconds for a request of which nothing is known, and the MiB that the server gains over all of them."""
    chats, times = list(itertools.islice(cases(0), 20)), []
    command = [options.rouse, "serve", f"model={TINY}", "--listen=127.0.0.1:PORT"]
    # With a heap for each thread, the gain would depend on how many of them happen to get a request.
    one_heap = {"MALLOC_ARENA_MAX": "1"}
    with tempfile.TemporaryDirectory() as home, running(command, Path(home, "log"), one_heap) as server:
        for salt in range(ROUNDS + 1):
            if salt == 1:
                Path(f"/proc/{server.process.pid}/clear_refs").write_text("5")
                before = server.mebibytes("VmHWM")
            body = json.dumps(make(count if salt else 1, salt, chats) | {"model": "model"}).encode()
            began = time.monotonic()
            urllib.request.urlopen(f"{server.url}/tokenize", body).read()
            times.append(time.monotonic() - began)
        return [statistics.median(times[1:]), server.mebibytes("VmHWM") - before]


def starting(options: argparse.Namespace, count: int) -> list[float]:
    """Seconds until all are described, and the server's MiB then."""
    with tempfile.TemporaryDirectory() as home:
        spec = {"source": str(download(options.model))}
        models = manifests(Path(home, "models"), {f"m{index:06}": spec for index in range(count)})
        began = time.monotonic()
        with running([options.rouse, "serve", models, "--listen=127.0.0.1:PORT"], Path(home, "log")) as server:
            # A list of all takes long enough to slow the server, so it is seldom asked for.
            while not all(model["revision"] for model in server.status()["models"]):
                time.sleep(count / 10_000)
            return [time.monotonic() - began, server.mebibytes("VmHWM")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rouse", required=True, help="a release build of rouse")
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    options, ratios = parser.parse_args(), []
    trials: list[tuple[str, int, Callable[[int], list[float]]]] = [
        ("messages", 100, lambda count: preparing(options, history, count)),
        ("tools", 20, lambda count: preparing(options, tools, count)),
        ("models", 500, lambda count: starting(options, count)),
    ]
    for name, usual, trial in trials:
        runs = [[*trial(usual), *trial(10 * usual)] for _ in range(3)]
        time_once, memory_once, time_tenfold, memory_tenfold = map(statistics.median, zip(*runs, strict=True))
        ratios += [time_tenfold / time_once, memory_tenfold / memory_once]
        print(
            f"{usual} and {10 * usual} {name}: "
            f"{time_once * 1e3:.1f} and {time_tenfold * 1e3:.1f} ms ({ratios[-2]:.1f}x), "
            f"{memory_once:.1f} and {memory_tenfold:.1f} MiB ({ratios[-1]:.1f}x)"
        )
    sys.exit(max(ratios) > 10)


if __name__ == "__main__":
    main()
