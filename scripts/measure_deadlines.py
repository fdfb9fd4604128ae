"""Both sides of each limit on time or work, and how long after it is passed the refusal comes.

When work passes its limit is read from the kernel's accounts. Run it through `scripts/measure deadlines`.
"""

import argparse
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from measure_limits import (
    CHAT,
    MAX_MEBIBYTES,
    MAX_REFUSAL_SECONDS,
    TEMPLATE,
    chat,
    connect,
    report,
    request,
    serve,
    tiny,
)
from servers import Server, mebibytes, started, until

# When each reading was taken, and its value.
Readings = list[tuple[float, float]]
COMPILE_SECONDS, TEMPLATE_SECONDS = 5, 2


def watch(server: Server, sent: bytes, read: Callable[[], float]) -> tuple[bytes, Readings]:
    """The reply, and a reading for every 2 ms until it came. The last has the time at which it did."""
    readings = [(time.monotonic(), read())]
    with connect(server) as stream:
        stream.sendall(sent)
        stream.settimeout(0.002)
        while True:
            with suppress(TimeoutError):
                return stream.recv(1 << 16), [*readings, (time.monotonic(), readings[-1][1])]
            readings.append((time.monotonic(), read()))


def since(readings: Readings, level: float) -> float:
    """Counts from the last reading before any reached that level, so it errs on the long side."""
    first = next((index for index, (_, value) in enumerate(readings) if value >= level), len(readings) - 1)
    return readings[-1][0] - readings[first - 1][0]


def processor_seconds(pids: list[int], name: str = "") -> float:
    """Of those processes' threads whose names begin so."""
    total = 0
    for pid in pids:
        with suppress(OSError):
            threads = [it for it in Path(f"/proc/{pid}/task").iterdir() if (it / "comm").read_text().startswith(name)]
            total += sum(int((thread / "schedstat").read_text().split()[0]) for thread in threads)
    return total / 1e9


def pids(server: Server) -> list[int]:
    return [server.process.pid, *(worker["pid"] for worker in server.status()["workers"])]


def holds(name: str, is_right: bool, late: float, peak: float) -> bool:
    is_right &= 0 <= late < MAX_REFUSAL_SECONDS and peak < MAX_MEBIBYTES
    return report(is_right, f"{name}: refused {late * 1e3:.0f} ms after it was passed, {peak:.0f} MiB")


def work(rouse: str) -> bool:
    def multiples(count: int) -> bytes:
        properties = {str(it): {"type": "integer", "multipleOf": 1 + it % 1000} for it in range(count)}
        return request(CHAT, chat(guided_json={"properties": properties}))

    def tangled(count: int) -> bytes:
        """Small, but ambiguous all over."""
        rules = (f'r{it} ::= [^x]* r{(it + 1) % count} r{(7 * it + 3) % count} | ""' for it in range(count))
        return request(CHAT, chat(guided_grammar="\n".join(["root ::= r0", *rules])))

    def scans(count: int) -> bytes:
        return request("/tokenize", chat(chat_template_kwargs={"scans": count}))

    def takes(server: Server, sent: bytes) -> bool:
        return watch(server, sent, float)[0].startswith(b"HTTP/1.1 200")

    def peak(of: list[int]) -> float:
        return max(mebibytes(pid, "VmHWM") for pid in of)

    outcomes = []
    with serve(rouse) as server:
        both, is_taken = pids(server), takes(server, multiples(30))
        reply, readings = watch(server, multiples(3000), lambda: sum(mebibytes(pid, "RssAnon") for pid in both))
        # Nothing more is allocated once the limit is passed.
        late = since(readings, max(value for _, value in readings) - 1)
        outcomes.append(holds("a compile's memory", is_taken and b"MiB of memory" in reply, late, peak(both)))
    with serve(rouse) as server:
        both, is_taken = pids(server), takes(server, tangled(10))
        reply, readings = watch(server, tangled(1000), lambda: processor_seconds(both, "slow-grammar"))
        late = since(readings, COMPILE_SECONDS)
        outcomes.append(holds("a compile's time", is_taken and b"of processor time" in reply, late, peak(both)))
    with serve(rouse, template=TEMPLATE) as server:
        is_taken, runners, most = takes(server, scans(10)), server.own_pids()[1:], server.mebibytes("VmHWM")
        reply, readings = watch(server, scans(10_000), lambda: processor_seconds(runners))
        late = since(readings, readings[0][1] + TEMPLATE_SECONDS)
        outcomes.append(holds("a template's time", is_taken and b"limit of time" in reply, late, most))
    return all(outcomes)


def waits(stream: socket.socket) -> float:
    """Until the server answers or hangs up."""
    began = time.monotonic()
    stream.recv(1)
    return time.monotonic() - began


def queued_bytes(stream: socket.socket) -> float:
    """What the kernel holds of a connection, at both ends."""
    port = f":{stream.getsockname()[1]:04X} "
    lines = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines() if port in line]
    return sum(int(size, 16) for fields in lines for size in fields[4].split(":"))


def writes(server: Server, pause: float | None) -> float:
    """With a pause: 1 if the request is answered after it. Without: for how long it is waited for."""
    sent = request(CHAT, chat())
    with connect(server) as stream:
        stream.sendall(sent[:-1])
        if pause is None:
            return waits(stream)
        time.sleep(pause)
        stream.sendall(sent[-1:])
        return stream.recv(12).endswith(b"200")


def reads(server: Server, pause: float | None) -> float:
    """As `writes`. The reply is longer than the kernel's buffers, and the wait counts from when those are full."""
    body = chat(stream=True, max_tokens=1500, n=8, ignore_eos=True, logprobs=True, top_logprobs=20)
    with connect(server) as stream:
        stream.sendall(request(CHAT, body).replace(b"\r\n", b"\r\nconnection: close\r\n", 1))
        if pause is not None:
            time.sleep(pause)
            return b"[DONE]" in stream.makefile("rb").read()
        readings, ended = Readings(), server.log.read_text().count("outcome")
        until(lambda: queued_bytes(stream) > len(body))
        while server.log.read_text().count("outcome") == ended:
            readings.append((time.monotonic(), queued_bytes(stream)))
            time.sleep(0.002)
        return since(readings, max(value for _, value in readings))


def idles(server: Server, pause: float | None) -> float:
    with connect(server) as stream:
        if pause is None:
            return waits(stream)
        stream.settimeout(pause)
        with suppress(TimeoutError):
            return bool(stream.recv(1))
        return True


def patience(rouse: str) -> bool:
    with serve(rouse) as plain, serve(rouse, "--access-log") as logged, tiny() as folder, ThreadPoolExecutor(8) as pool:
        key, certificate, log = (str(folder.parent / name) for name in ["key", "cert", "log"])
        make = ["openssl", "req", "-x509", "-newkey", "rsa", "-nodes", "-subj", "/CN=localhost"]
        subprocess.run([*make, "-keyout", key, "-out", certificate], check=True, capture_output=True)
        command = [rouse, "serve", str(folder), "--listen=127.0.0.1:PORT", "--tls-key", key, "--tls-cert", certificate]
        with started(command, Path(log)) as secure:
            until(lambda: "listening" in secure.log.read_text())
            cases = [
                ("a slow writer", writes, plain, plain, 60),
                ("a slow reader", reads, plain, logged, 60),
                ("an idle connection", idles, plain, plain, 120),
                ("a TLS handshake", idles, secure, secure, 10),
            ]
            tries = [
                (name, limit, other, pool.submit(does, one, limit - 1), pool.submit(does, other, None))
                for name, does, one, other, limit in cases
            ]
            outcomes = [
                holds(name, bool(within.result()), beyond.result() - limit, server.mebibytes("VmHWM"))
                for name, limit, server, within, beyond in tries
            ]
    return all(outcomes)


def main() -> None:
    kinds = {kind.__name__: kind for kind in (work, patience)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=kinds, nargs="+", default=list(kinds))
    parser.add_argument("--rouse", required=True, help="a release build of rouse")
    options = parser.parse_args()
    sys.exit(not all([kinds[name](options.rouse) for name in options.only]))


if __name__ == "__main__":
    main()
