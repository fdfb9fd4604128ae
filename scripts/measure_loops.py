"""What agents' loops cost: their cached KV, the wakes inside them, and whether their time is accounted for.

Run it through `scripts/measure loops`.
"""

import argparse
import itertools
import json
import random
import re
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from bfcl import cases
from servers import Json, Server, download, serving, until

TURNS = 10


@dataclass
class Turn:
    usage: Json
    headers: Mapping[str, str]
    seconds: float


def loop(server: Server, model: str, chats: list[Json]) -> Iterator[Turn]:
    """Has the tools of all these chats, and asks their questions in turn. Each turn but the last must make a call."""
    tools = [chat["tools"][0] for chat in chats]
    request = {"model": model, "tools": tools, "temperature": 0, "max_tokens": 200, "parallel_tool_calls": False}
    messages: list[Json] = []
    for index, chat in zip(range(TURNS), itertools.cycle(chats)):
        messages += chat["messages"][-1:] if index % 3 == 0 else []
        last = {"tool_choice": "required"} if index < TURNS - 1 else {"tool_choice": "none", "max_tokens": 20}
        began = time.perf_counter()
        reply, headers = server.post("/v1/chat/completions", request | {"messages": messages} | last)
        yield Turn(reply["usage"], headers, time.perf_counter() - began)
        messages.append(said := reply["choices"][0]["message"])
        for call in said.get("tool_calls", []):
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": json.dumps({"step": index})})


def groups(seed: int, count: int, size: int) -> list[list[Json]]:
    source = cases(seed)
    return [list(itertools.islice(source, size)) for _ in range(count)]


def is_parked(server: Server) -> bool:
    return any(stay["state"] == "parked" for stay in server.status()["workers"][0]["models"])


def cached(options: argparse.Namespace) -> None:
    """Two conversations take turns. It also holds the phases against the client's clock."""
    for label, flags in {
        "serving": [],
        "parked between turns": ["--park-after=1ms"],
        "parked, with --tool-wait 0s": ["--park-after=1ms", "--tool-wait=0s"],
    }.items():
        with serving(options.rouse, options.model, {"model": {}}, *flags) as server:
            turns: list[Turn] = []
            for pair in zip(*(loop(server, "model", chats) for chats in groups(options.seed, 2, 8)), strict=True):
                turns += pair
                if flags:
                    until(partial(is_parked, server))
        later = [turn.usage for turn in turns[2:]]
        share = sum(it["prompt_tokens_details"]["cached_tokens"] for it in later) / sum(
            it["prompt_tokens"] for it in later
        )
        timed = [
            sum(map(float, re.findall(r"dur=([0-9.]+)", it.headers["server-timing"]))) / 1e3 / it.seconds
            for it in turns
        ]
        print(
            f"{label}: {share:.1%} cached, of prompts up to {max(it['prompt_tokens'] for it in later)} tokens;", end=" "
        )
        print(f"phases are {min(timed):.1%} to {max(timed):.1%} of the client's time", flush=True)


def wakes(options: argparse.Namespace) -> None:
    """Each of six models has one agent, whose tools take a second on average."""
    names = [f"model-{index}" for index in range(6)]
    plan = subprocess.check_output([options.rouse, "plan", "--json", download(options.model)])
    room = [f"--memory={int(2.2 * json.loads(plan)['total_bytes'])}", "--host-memory=16GiB"]

    def agent(server: Server, name: str, chats: list[Json], start: float) -> tuple[int, float]:
        rng, count = random.Random(name), 0
        time.sleep(start)
        began = time.monotonic()
        for index, turn in enumerate(loop(server, name, chats)):
            count += index > 0 and turn.headers["x-rouse-tier"] != "serving"
            time.sleep(rng.uniform(0.5, 1.5) * (index < TURNS - 1))
        return count, time.monotonic() - began

    for wait in ["0s", "30s"]:
        flags = [*room, f"--tool-wait={wait}", f"--min-residency={options.min_residency}"]
        with (
            serving(options.rouse, options.model, {name: {} for name in names}, *flags) as server,
            ThreadPoolExecutor(6) as pool,
        ):
            starts = [index * options.stagger for index in range(6)]
            counts, seconds = zip(
                *pool.map(agent, [server] * 6, names, groups(options.seed, 6, 2), starts), strict=True
            )
        print(f"--tool-wait {wait}: {sum(counts)} of {6 * (TURNS - 1)} later turns had to wake their model;", end=" ")
        print(f"a loop took {sum(seconds) / 6:.0f} s", flush=True)


def metered(options: argparse.Namespace) -> None:
    """A worker's life is watched in /proc, from outside."""
    with tempfile.TemporaryDirectory() as folder:
        lived = 0.0
        with serving(
            options.rouse, options.model, {"model": {}}, "--release-after=8s", f"--usage-dir={folder}"
        ) as server:
            for _ in range(3):
                server.complete(prompt="The weather", max_tokens=40)
                stat = Path(f"/proc/{server.status()['workers'][0]['pid']}/stat")
                born = int(stat.read_text().rsplit(")", 1)[1].split()[19]) / 100
                while stat.exists():
                    time.sleep(0.002)
                lived += time.clock_gettime(time.CLOCK_BOOTTIME) - born
        total = json.loads(subprocess.check_output([options.rouse, "usage", folder, "--json"]))["total"]
    print(f"three workers lived {lived:.2f} s, and {total['device_seconds']:.2f} s were metered")


def remembered(options: argparse.Namespace) -> None:
    """Questions are drawn with replacement. A round trip should be saved if its call has had a result before."""
    chats = [chat for chat in itertools.islice(cases(options.seed), 40) if len(chat["tools"]) == 1][:12]
    listed = [{"name": chat["tools"][0]["function"]["name"], "lifetime": "1h"} for chat in chats]
    drawn, seen = random.Random(options.seed).choices(range(len(chats)), k=30), set()
    due = saved = trips = 0
    with serving(options.rouse, options.model, {"model": {"tools": {"resultCache": listed}}}) as server:
        for index in drawn:
            request = chats[index] | {"model": "model", "temperature": 0, "max_tokens": 100}
            reply, _ = server.post("/v1/chat/completions", request)
            due += index in seen
            saved += "remembered_calls" in reply.get("applied", {})
            if reply["choices"][0]["finish_reason"] == "tool_calls":
                said = reply["choices"][0]["message"]
                results = [{"role": "tool", "tool_call_id": it["id"], "content": "17"} for it in said["tool_calls"]]
                messages = [*chats[index]["messages"], said, *results]
                server.post("/v1/chat/completions", request | {"messages": messages, "max_tokens": 1})
                seen.add(index)
                trips += 1
    print(f"{len(drawn) - len(set(drawn))} of {len(drawn)} questions were repeats, and {due} repeated a call;", end=" ")
    print(f"{saved} round trips were saved, and {trips} were made")


PARTS: dict[str, Callable[[argparse.Namespace], None]] = {
    it.__name__: it for it in [cached, wakes, metered, remembered]
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rouse", required=True, help="a release build of rouse")
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--stagger", type=float, default=0, help="seconds between the starts of the six agents")
    parser.add_argument("--min-residency", default="5s")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    for part in options.parts:
        PARTS[part](options)


if __name__ == "__main__":
    main()
