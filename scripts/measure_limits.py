"""Both sides of each limit on a size: how soon it refuses, and in how much memory.

Run it through `scripts/measure limits`.
"""

import argparse
import json
import resource
import shutil
import socket
import statistics
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from servers import Json, Server, manifests, running, until, without_room

TINY = Path(__file__).parents[1] / "tests" / "fixtures" / "granite"
CHAT, MIB = "/v1/chat/completions", 1 << 20
MAX_REFUSAL_SECONDS, MAX_MEBIBYTES = 0.1, 1024
# It does as much of each thing as it is asked to.
TEMPLATE = """
{% for _ in range(thousands | default(0)) %}{% for _ in range(1000) %}{% endfor %}{% endfor %}
{% if megabytes %}{% set text = 'x' * (megabytes * 1000000) %}{% endif %}
{% if scans %}{% set text = 'é' * 1000000 %}{% for _ in range(scans) %}{% set _ = text | title %}{% endfor %}{% endif %}
{{ '<|end|>' * (ends | default(1)) }}"""


@dataclass
class Limit:
    """`attempt` says whether that much was taken, and after how many seconds."""

    name: str
    attempt: Callable[[int], tuple[bool, float]]
    within: int
    beyond: int | None = None

    def holds(self, memory: Callable[[], float]) -> bool:
        is_taken, took = self.attempt(self.within)
        tries = [self.attempt(self.beyond or self.within + 1) for _ in range(5)]
        refusal, peak = statistics.median(seconds for _, seconds in tries), memory()
        is_right = is_taken and not any(taken for taken, _ in tries) and peak < MAX_MEBIBYTES
        is_right &= refusal < MAX_REFUSAL_SECONDS
        figures = f"taken in {took * 1e3:.0f} ms, refused in {refusal * 1e3:.1f} ms, {peak:.0f} MiB so far"
        return report(is_right, f"{self.name}: {figures}")


def report(is_right: bool, text: str) -> bool:
    print("ok   " if is_right else "WRONG", text, flush=True)
    return is_right


def connect(server: Server, number: int = 0) -> socket.socket:
    """One address has too few ports for all the connections that a gateway takes."""
    return socket.create_connection(
        ("127.0.0.1", int(server.url.rsplit(":", 1)[1])), 300, (f"127.0.0.{1 + number % 8}", 0)
    )


def request(path: str, body: str) -> bytes:
    return f"POST {path} HTTP/1.1\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode()


def chat(**fields: object) -> str:
    return json.dumps({"model": "model", "messages": [{"role": "user"}], "max_tokens": 1} | fields)


def exchange(server: Server, sent: bytes) -> tuple[bool, float]:
    """The time counts from the first byte that is sent."""
    with connect(server) as stream:
        began = time.monotonic()
        with suppress(ConnectionError):
            stream.sendall(sent)
        status = stream.recv(12)[-3:]
    if status[:1] not in b"24":
        sys.exit(f"a request got {status!r}")
    return status == b"200", time.monotonic() - began


@contextmanager
def tiny(template: str | None = None) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as home:
        folder = shutil.copytree(TINY, Path(home, "model"))
        config = json.loads((folder / "config.json").read_text()) | {"max_position_embeddings": MIB}
        (folder / "config.json").write_text(json.dumps(config))
        if template is not None:
            (folder / "chat_template.jinja").write_text(template)
        yield folder


@contextmanager
def serve(rouse: str, *flags: str, template: str | None = None, is_awake: bool = True) -> Iterator[Server]:
    with tiny(template) as folder:
        models = f"model={folder}" if is_awake else manifests(folder.parent / "models", without_room(folder))
        command = [rouse, "serve", models, "--listen=127.0.0.1:PORT", f"--cache-dir={folder.parent}", *flags]
        with running(command, folder.parent / "log") as server:
            server.complete(model="model" if is_awake else "other", prompt="Hi", max_tokens=1)
            yield server


def tools(count: int, name: str = "t", **schema: object) -> list[Json]:
    return [{"function": {"name": f"{name}{index or ''}", "parameters": schema}} for index in range(count)]


def requests(rouse: str) -> bool:
    def of(make: Callable[[int], str], path: str = CHAT) -> Callable[[int], tuple[bool, float]]:
        return lambda size: exchange(server, request(path, make(size)))

    def raw(text: str) -> str:
        return chat(z=None).replace("null", text)

    def references(depths: int) -> str:
        """Each is 64 deep, but for the rest, which is at the top."""
        reference: Json = {"$ref": "#/$defs/d"}
        schema: Json = {"properties": {str(index): reference for index in range(depths // 64)}}
        for _ in range(61):
            schema = {"type": "array", "items": schema}
        return chat(guided_json={"$defs": {"d": {}}} | schema | (reference if depths % 64 else {}))

    def header(size: int) -> tuple[bool, float]:
        return exchange(server, b"GET /health HTTP/1.1\r\nx: %s\r\n\r\n" % (b"x" * size))

    limits = [
        Limit("headers", header, 60 << 10, 200 << 10),
        Limit("body", of(lambda size: raw("0".ljust(size - len(raw(""))))), 8 * MIB),
        Limit("JSON values", of(lambda count: raw(f"[{'0,' * (count - 8)}0]")), 1_100_000),
        Limit("nesting", of(lambda depth: raw("[" * (depth - 1) + "]" * (depth - 1))), 127),
        Limit(
            "messages", of(lambda count: chat(messages=[{"role": "user", "content": "a"}] * count), "/tokenize"), 16_384
        ),
        Limit("n", of(lambda count: chat(n=count)), 16),
        Limit("tools", of(lambda count: chat(tools=tools(count)), "/tokenize"), 512),
        Limit("a tool's name", of(lambda size: chat(tools=tools(1, "x" * size))), 256),
        Limit("a schema", of(lambda size: chat(guided_json={"title": "x" * (size - 12)})), 256 << 10),
        Limit("a regex", of(lambda size: chat(guided_regex=f"[{'x' * size}]")), 255 << 10, 256 << 10),
        Limit("a grammar", of(lambda size: chat(guided_grammar='root ::= "a"' + " " * size)), 255 << 10, 256 << 10),
        Limit("references", of(references), 8192),
        Limit("stop strings", of(lambda count: chat(stop=["x"] * count)), 16),
        Limit("a stop string", of(lambda size: chat(stop="x" * size)), 256),
        Limit("top_logprobs", of(lambda count: chat(logprobs=True, top_logprobs=count)), 20),
    ]
    with serve(rouse) as server:
        outcomes = [limit.holds(lambda: server.mebibytes("VmHWM")) for limit in limits]

    def asking(name: str) -> Callable[[int], tuple[bool, float]]:
        return of(lambda size: chat(chat_template_kwargs={name: size}), "/tokenize")

    limits = [
        Limit("a template's instructions", asking("thousands"), 40, 10_000),
        Limit("a template's memory", asking("megabytes"), 20, 90),
        Limit("a template's output", asking("ends"), 250_000, 310_000),
    ]
    with serve(rouse, template=TEMPLATE) as server:
        outcomes += [limit.holds(lambda: server.mebibytes("VmHWM")) for limit in limits]

    def source(size: int) -> tuple[bool, float]:
        with serve(rouse, template=f"{{#{' ' * size}#}}Hi") as own:
            outcome = exchange(own, request(CHAT, chat()))
            peaks.append(own.mebibytes("VmHWM"))
            return outcome

    peaks = list[float]()
    return all([*outcomes, Limit("a template's size", source, MIB - 100, MIB).holds(lambda: max(peaks))])


def peak_of_children() -> float:
    return resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024


def checkpoints(rouse: str) -> bool:
    def of(change: Callable[[Path, int], object]) -> Callable[[int], tuple[bool, float]]:
        def attempt(size: int) -> tuple[bool, float]:
            with tiny() as folder:
                change(folder, size)
                began, plan = time.monotonic(), subprocess.run([rouse, "plan", folder], capture_output=True, timeout=60)
                took = time.monotonic() - began
            if plan.returncode and b"limit of" not in plan.stderr and b"more than" not in plan.stderr:
                sys.exit(plan.stderr.decode())
            return plan.returncode == 0, took

        return attempt

    def files(folder: Path, count: int) -> None:
        for index in range(count - len(list(folder.iterdir()))):
            (folder / str(index)).touch()

    def shards(folder: Path, count: int, header: int = 2) -> None:
        names = [f"{index}.safetensors" for index in range(count)]
        (folder / "model.safetensors").rename(folder / names[0])
        for name in names[1:]:
            (folder / name).write_bytes(struct.pack("<Q", header) + b"{}".ljust(header))
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {name: name for name in names}}))

    def config(folder: Path, size: int) -> None:
        (folder / "config.json").write_text((folder / "config.json").read_text().ljust(size))

    limits = [
        Limit("files", of(files), 20_000),
        Limit("shards", of(shards), 1024),
        Limit("a JSON file", of(config), 64 * MIB),
        Limit("all headers", of(lambda folder, size: shards(folder, 8, size)), 32 * MIB),
        Limit("a header", of(lambda folder, size: shards(folder, 2, size)), 64 * MIB),
    ]
    return all([limit.holds(peak_of_children) for limit in limits])


def queues(rouse: str) -> bool:
    def fills(name: str, count: int, fields: Mapping[str, object], *flags: str) -> bool:
        """That many requests wait, and one more is refused."""
        sent = request(CHAT, chat(**fields))
        with serve(rouse, *flags, is_awake=False) as server, ExitStack() as streams:
            for _ in range(count):
                streams.enter_context(connect(server)).sendall(sent)
            until(lambda: server.status()["models"][0]["requests"]["waiting"] == count * int(str(fields["n"])))
            (is_taken, took), peak = exchange(server, sent), server.mebibytes("VmHWM")
        is_right = not is_taken and took < MAX_REFUSAL_SECONDS and peak < MAX_MEBIBYTES
        return report(is_right, f"{name}: {count} wait, and the next is refused in {took * 1e3:.1f} ms, {peak:.0f} MiB")

    outcomes = [
        fills("a queue's length", 1024, {"n": 16}),
        fills("a queue's memory", 9, {"n": 1, "z": " " * MIB}, "--queue-memory=32MiB"),
    ]
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (files, files))
    with serve(rouse) as server, ExitStack() as streams:
        held = [streams.enter_context(connect(server, number)) for number in range(min(32_768, files - 512) + 1)]
        # The server can still reach its worker for the last that it has taken.
        for stream in held[-2:]:
            stream.sendall(request(CHAT, chat()))
        is_right = held[-2].recv(12).endswith(b"200")
        held[-1].settimeout(1)
        with suppress(TimeoutError):
            is_right &= not held[-1].recv(12)
        held[0].close()
        peak = server.mebibytes("VmHWM")
        is_right &= held[-1].recv(12).endswith(b"200") and peak < MAX_MEBIBYTES
    return all(
        [*outcomes, report(is_right, f"connections: {len(held) - 1} are taken and the next waits, {peak:.0f} MiB")]
    )


def main() -> None:
    kinds = {kind.__name__: kind for kind in (requests, checkpoints, queues)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=kinds, nargs="+", default=list(kinds))
    parser.add_argument("--rouse", required=True, help="a release build of rouse")
    options = parser.parse_args()
    # Each in a process of its own, whose children's peak is then of that kind alone.
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        sys.exit(not all([pool.submit(kinds[name], options.rouse).result() for name in options.only]))


if __name__ == "__main__":
    main()
