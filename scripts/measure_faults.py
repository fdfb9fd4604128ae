"""What a server does under faults and floods, with real processes. Run it through `scripts/measure faults`."""

import argparse
import itertools
import json
import os
import random
import resource
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import urllib.error
import urllib.request
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from bfcl import cases
from servers import Json, Server, download, manifests, mebibytes, running, until, without_room

FIXTURES = Path(__file__).parents[1] / "tests" / "fixtures"


@dataclass
class Reply:
    status: int
    sent: float
    first: float
    ended: float
    tokens: list[str]


def ask(server: Server, chat: Json, key: str = "", hang_up_after: int | None = None) -> Reply:
    """A stream's first event comes with its first token. An error within it counts as status 0."""
    body = {"model": "model", "max_tokens": 48, "temperature": 0, "stream": True, "logprobs": True} | chat
    data, headers = json.dumps(body).encode(), {"Authorization": f"Bearer {key}"}
    reply = Reply(200, time.monotonic(), 0, 0, [])
    try:
        with urllib.request.urlopen(urllib.request.Request(f"{server.url}/v1/chat/completions", data, headers)) as it:
            for line in itertools.islice((line for line in it if line.startswith(b"data: {")), hang_up_after):
                event, reply.first = json.loads(line[6:]), reply.first or time.monotonic()
                if "error" in event:
                    reply.status = 0
                elif logprobs := event["choices"][0]["logprobs"]:
                    reply.tokens += [entry["token"] for entry in logprobs["content"]]
    except urllib.error.HTTPError as error:
        reply.status = error.code
    reply.ended = time.monotonic()
    return reply


def questions(seed: int) -> Iterator[Json]:
    """Without end. Each begins differently, so that no prefix is cached."""
    for number, chat in enumerate(itertools.cycle(cases(seed))):
        yield chat | {"messages": [{"role": "system", "content": f"Case {number}."}, *chat["messages"]]}


@contextmanager
def serve(options: argparse.Namespace, *flags: str) -> Iterator[Server]:
    command = [options.rouse, "serve", f"model={download(options.model)}", "--listen", "127.0.0.1:PORT", *flags]
    with tempfile.TemporaryDirectory() as home, running(command, Path(home) / "rouse.log") as server:
        yield server


@contextmanager
def repeating(work: Callable[[], object], threads: int = 1) -> Iterator[None]:
    stop = threading.Event()

    def repeat() -> None:
        while not stop.is_set():
            work()

    with ThreadPoolExecutor(threads) as pool:
        tasks = [pool.submit(repeat) for _ in range(threads)]
        try:
            yield
        finally:
            stop.set()
    for task in tasks:
        task.result()


def kills(options: argparse.Namespace) -> bool:
    sampled = zip(range(options.requests), questions(options.seed), strict=False)
    chats = [chat | {"temperature": 0.7, "seed": seed, "tool_choice": "required"} for seed, chat in sampled]
    killed = list[int]()

    def kill() -> None:
        time.sleep(random.uniform(2, 5))
        for worker in server.status()["workers"]:
            os.kill(worker["pid"], signal.SIGKILL)
            killed.append(worker["pid"])

    with serve(options) as server, ThreadPoolExecutor(8) as pool:
        calm = list(pool.map(lambda chat: ask(server, chat), chats))
        with repeating(kill):
            rough = list(pool.map(lambda chat: ask(server, chat), chats))
        alone = server.log.read_text().count("running a request alone")
    same = sum(
        one.status == other.status == 200 and one.tokens == other.tokens for one, other in zip(calm, rough, strict=True)
    )
    tokens = sum(len(reply.tokens) for reply in rough)
    print(f"{len(killed)} kills, {alone} runs alone: {same} of {len(chats)} streams, of {tokens} tokens, are the same")
    print(f"Statuses: {dict(Counter(reply.status for reply in rough))}")
    return same == len(chats)


def waiting(options: argparse.Namespace) -> bool:
    count, limit = 10_000, resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
    chats = itertools.islice(questions(options.seed), count)
    bodies, streams = [json.dumps(chat | {"model": "model", "stream": True}).encode() for chat in chats], []
    with tempfile.TemporaryDirectory() as home:
        models = manifests(Path(home, "models.yaml"), without_room(download(options.model)))
        command = [options.rouse, "serve", models, "--listen", "127.0.0.1:PORT"]
        with running(command, Path(home, "rouse.log")) as server:
            server.complete(model="other", prompt="Hi", max_tokens=1)
            before = server.mebibytes("VmRSS")
            for body in bodies:
                streams.append(socket.create_connection(("127.0.0.1", int(server.url.rsplit(":", 1)[1]))))
                streams[-1].sendall(
                    b"POST /v1/chat/completions HTTP/1.1\r\ncontent-length: %d\r\n\r\n%s" % (len(body), body)
                )
            statuses = Counter(stream.recv(12)[-3:].decode() for stream in streams)
            held, peak = server.status()["models"][0]["requests"]["waiting"], server.mebibytes("VmHWM")
            for stream in streams:
                stream.close()
            until(lambda: b"rouse_queue_memory_used_bytes 0" in server.get("/metrics"))
    print(f"{held} requests wait, {dict(statuses)}. The server had {before:.0f} MiB, and peaked at {peak:.0f}")
    return bool(held == count)


def overload(options: argparse.Namespace) -> bool:
    chats, seconds, calm = questions(options.seed), 60, list[Reply]()

    def rate(replies: list[Reply]) -> float:
        """Of first tokens, once the batch has filled."""
        start = min(reply.sent for reply in replies) + seconds / 4
        return sum(start < reply.first < start + seconds * 3 / 4 for reply in replies) / (seconds * 3 / 4)

    with serve(options, "--max-wait", "30s", "--max-batch", "16") as server, ThreadPoolExecutor(512) as pool:
        ready = list(itertools.islice(chats, 2000))
        with repeating(lambda: calm.append(ask(server, ready.pop())), threads=24):
            time.sleep(seconds)
        peak, start, tasks = rate(calm), time.monotonic(), []
        for index in range(int(10 * peak * seconds)):
            time.sleep(max(0, start + index / (10 * peak) - time.monotonic()))
            tasks.append(pool.submit(ask, server, next(chats)))
        replies = [task.result() for task in tasks]
    statuses, refusals = (
        Counter(it.status for it in replies),
        [it.ended - it.sent for it in replies if it.status == 429],
    )
    print(f"At its peak {peak:.2f} requests/s, and at ten times that {rate(replies):.2f}: {dict(statuses)}")
    print(f"A 429 took {statistics.median(refusals) * 1e3:.1f} ms, and at most {max(refusals) * 1e3:.0f}")
    return set(statuses) == {200, 429}


def flood(options: argparse.Namespace) -> bool:
    chats = list(itertools.islice(questions(options.seed), 2000))
    own = chats[:15]
    with tempfile.TemporaryDirectory() as home:
        create = [options.rouse, "keys", "create", "--file", f"{home}/keys.yaml"]
        first, second, flooder = (subprocess.check_output([*create, name], text=True).strip() for name in "abc")
        with serve(options, "--api-keys", f"{home}/keys.yaml") as server:
            ask(server, chats.pop(), flooder)
            # The same questions under two keys, which share no prefix.
            alone = [ask(server, chat, first) for chat in own]
            with repeating(lambda: ask(server, chats.pop(), flooder), threads=100):
                time.sleep(10)
                beside = [ask(server, chat, second) for chat in own]
    for what, end in [("its first token", "first"), ("its whole reply", "ended")]:
        calm, rough = (statistics.median(getattr(it, end) - it.sent for it in replies) for replies in (alone, beside))
        print(f"A key's median wait for {what}: {calm:.2f} s alone, {rough:.2f} s in a flood ({rough / calm:.2f}x)")
    return all(reply.status == 200 for reply in alone + beside)


def soak(options: argparse.Namespace) -> bool:
    names, statuses, tiers = ["granite", "llama", "qwen3"], Counter[int](), Counter[str]()
    chats = list(itertools.islice(cases(options.seed), 50))

    def new_chat() -> Json:
        return {"model": random.choice(names), "messages": [{"role": "user", "content": str(random.random()) * 9}]}

    def tokenize(_: int) -> None:
        urllib.request.urlopen(f"{server.url}/tokenize", json.dumps(new_chat()).encode()).read()

    def visit() -> None:
        chat = new_chat()
        shaped = {"guided_json": random.choice(chats)["tools"][0]["function"]["parameters"]}
        more = random.choice([{"ignore_eos": True}, shaped])
        tiers[next(it["tier"] for it in server.status()["models"] if it["name"] == chat["model"])] += 1
        statuses[ask(server, chat | more, hang_up_after=random.choice([1, 5, None])).status] += 1
        time.sleep(random.expovariate(2))

    with tempfile.TemporaryDirectory() as home:
        command = [options.rouse, "serve", *(str(FIXTURES / name) for name in names), "--listen", "127.0.0.1:PORT"]
        # The spare keeps the one worker alive.
        command += [
            "--park-after=100ms",
            "--release-after=1s",
            "--spare-workers=1",
            "--threads=1",
            f"--cache-dir={home}",
        ]
        with running(command, Path(home, "rouse.log")) as server:
            worker = server.status()["workers"][0]["pid"]
            # The caches of tokenized pieces would take an hour to fill, which looks like a leak.
            with ThreadPoolExecutor(3) as pool:
                list(pool.map(tokenize, range(30_000)))
            for part in range(1, 7):
                with repeating(visit, threads=3):
                    time.sleep(options.minutes * 10)
                until(lambda: not server.status()["workers"][0]["models"])
                sizes = [
                    f"{sum(mebibytes(pid, 'RssAnon') for pid in pids):.1f} MiB, "
                    f"{sum(len(os.listdir(f'/proc/{pid}/fd')) for pid in pids)} files"
                    for pids in [server.own_pids(), [worker]]
                ]
                print(f"minute {part * options.minutes / 6:.0f}: server {sizes[0]}; worker {sizes[1]}", flush=True)
            # A worker ends if it finds KV held while it has no request.
            is_clear = (
                b"rouse_queue_memory_used_bytes 0" in server.get("/metrics") and "ended" not in server.log.read_text()
            )
    print(f"{dict(statuses)}, which found their models {dict(tiers)}")
    return is_clear and set(statuses) == {200}


def main() -> None:
    trials = {trial.__name__: trial for trial in (kills, waiting, overload, flood, soak)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trials", nargs="+", choices=trials)
    parser.add_argument("--rouse", required=True, help="a release build of rouse")
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--requests", type=int, default=1000, help="for kills")
    parser.add_argument("--minutes", type=float, default=30, help="of the soak")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    random.seed(options.seed)
    sys.exit(not all([trials[name](options) for name in options.trials]))


if __name__ == "__main__":
    main()
