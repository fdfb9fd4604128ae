"""Measures the time to a short prompt's first token from each tier, beside peers, in one run.

A peer's time runs from starting its process, with the flags under which it starts soonest. The
download is of the objects that Rouse reads, by curl, with the best of several numbers of ranges.
Everything is measured with the model's files in the page cache, and with them evicted.
Run it through `scripts/measure wake`, which sets everything up.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from servers import Server, download, gguf, running, started, until

PROMPT = "The capital of Norway is"
USER, PASSWORD = "measurer", "measure-secret"
RANGES = (1, 4, 16)
CONDITIONS = ("page cache", "evicted")


def prepare(folder: Path, condition: str) -> None:
    """Puts all files under a path into the page cache, or takes them out, and lets the machine settle."""
    os.sync()
    for path in [folder] if folder.is_file() else [path for path in folder.rglob("*") if path.is_file()]:
        with path.open("rb", buffering=0) as file:
            if condition == "evicted":
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            else:
                while file.read(1 << 22):
                    pass
    time.sleep(0.1)


def timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def first_token(server: Server, tier: str) -> float:
    start = time.perf_counter()
    _, headers = server.complete(prompt=PROMPT, max_tokens=1)
    seconds = time.perf_counter() - start
    if headers["x-rouse-tier"] != tier:
        raise RuntimeError(f"the model was {headers['x-rouse-tier']}, not {tier}")
    print(f"  {tier}: {headers['server-timing']}")
    return seconds


def cold_start(command: list[str], log: Path, environment: dict[str, str]) -> float:
    start = time.perf_counter()
    with started(command, log, environment) as server:
        until(lambda: server.complete(prompt=PROMPT, max_tokens=1))
        return time.perf_counter() - start


def fetch(url: str, sizes: dict[str, int], ranges: int, target: Path | None) -> None:
    """Downloads all objects at once, each large one in that many ranges, into files or to nowhere."""
    command = ["curl", "--parallel", "--parallel-immediate", "--no-progress-meter"]
    for name, size in sizes.items():
        part = size // (ranges if size > 1 << 24 else 1) + 1
        for start in range(0, size, part):
            command += ["--fail", "--aws-sigv4", "aws:amz:us-east-1:s3", "--user", f"{USER}:{PASSWORD}"]
            command += ["--header", "x-amz-content-sha256: UNSIGNED-PAYLOAD", "--range", f"{start}-{start + part - 1}"]
            command += [
                "--output",
                str(target / f"{name}.{start}") if target else os.devnull,
                f"{url}/{name}",
                "--next",
            ]
    subprocess.run(command[:-1], check=True)


@contextmanager
def minio(home: Path) -> Iterator[Server]:
    (home / "minio" / "models").mkdir(parents=True)
    command = f"minio server --quiet --address 127.0.0.1:PORT --certs-dir {home}/certs {home}/minio".split()
    settings = {"MINIO_ROOT_USER": USER, "MINIO_ROOT_PASSWORD": PASSWORD, "MINIO_BROWSER": "off", "MINIO_UPDATE": "off"}
    with started(command, home / "minio.log", settings) as server:
        until(lambda: server.get("/minio/health/cluster") is not None)
        yield server


def report(times: dict[tuple[str, str], list[float]]) -> None:
    def median(prefix: str, condition: str) -> float:
        return min(
            statistics.median(all) for (name, of), all in times.items() if name.startswith(prefix) and of == condition
        )

    rows: dict[str, Callable[[Callable[[str], float]], str]] = {
        "parked less warm": lambda of: f"{(of('parked') - of('warm')) * 1e3:.0f} ms",
        "llama-server over cached": lambda of: f"{of('llama-server') / of('cached'):.1f}",
        "vLLM over cached": lambda of: f"{of('vLLM') / of('cached'):.0f}",
        "remote over the download to files": lambda of: f"{of('remote') / of('download to files'):.2f}",
        "remote over the download to nowhere": lambda of: f"{of('remote') / of('download to nowhere'):.2f}",
    }
    if not any(name.startswith("vLLM") for name, _ in times):
        del rows["vLLM over cached"]
    print(f"\n| median | {' | '.join(CONDITIONS)} |\n|---|---|---|")
    for name in dict.fromkeys(name.split(",")[0] for name, _ in times):
        print(f"| {name} | {' | '.join(f'{median(name, it) * 1e3:,.0f} ms' for it in CONDITIONS)} |")
    for name, figure in rows.items():
        print(f"| {name} | {' | '.join(figure(partial(median, condition=it)) for it in CONDITIONS)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rouse", required=True, help="a release build of rouse")
    parser.add_argument("--llama", required=True, type=Path, help="the folder that build-llama-server filled")
    parser.add_argument("--vllm", required=True, help="the launcher that install-vllm wrote")
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--vllm-rounds", type=int, default=3, help="each takes minutes")
    options = parser.parse_args()
    folder, weights = download(options.model), gguf(options.llama, options.model)
    threads = len(os.sched_getaffinity(0))
    llama = f"{options.llama}/llama-server --model {weights} --port PORT --threads {threads} --ctx-size 4096".split()
    llama += ["--parallel", "1", "--flash-attn", "on", "--no-warmup", "--fit", "off"]
    vllm = f"{options.vllm} serve {folder} --served-model-name model --host 127.0.0.1 --port PORT".split()
    vllm += ["--max-model-len", "4096", "--enforce-eager"]
    vllm_settings = {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_NUM_OF_RESERVED_CPU": "0", "VLLM_HOST_IP": "127.0.0.1"}

    # Beside the peers' files, so that all are on one disk.
    with tempfile.TemporaryDirectory(dir=options.llama) as name, minio(home := Path(name)) as store:
        aws = {"AWS_ENDPOINT_URL": store.url, "AWS_ACCESS_KEY_ID": USER, "AWS_SECRET_ACCESS_KEY": PASSWORD}
        subprocess.run([options.rouse, "push", folder, "s3://models/model"], env=os.environ | aws, check=True)
        needed = ["*.safetensors", "config.json", "tokenizer.json"]
        sizes = {path.name: path.stat().st_size for pattern in needed for path in folder.glob(pattern)}
        cache, objects, copies = home / "cache", home / "minio" / "models", home / "copies"
        serve = [options.rouse, "serve", "s3://models/model", "--listen", "127.0.0.1:PORT", "--cache-dir", str(cache)]
        times: dict[tuple[str, str], list[float]] = defaultdict(list)

        def take(name: str, condition: str, files: Path, measure: Callable[[], float]) -> None:
            prepare(files, condition)
            times[name, condition].append(measure())
            print(f"{name}, {condition}: {times[name, condition][-1]:.3f} s", flush=True)

        def reach(server: Server, tier: str) -> None:
            def has_reached() -> bool:
                status = server.status()
                states = [stay["state"] for worker in status["workers"] for stay in worker["models"]]
                return states == ["parked"] if tier == "parked" else status["workers"] == []

            until(has_reached)

        for index in range(options.rounds):
            for condition in CONDITIONS:
                shutil.rmtree(cache, ignore_errors=True)
                with running([*serve, "--release-after", "300ms"], home / "rouse.log", aws) as server:
                    # The gateway reads the config and builds the tokenizer when it starts.
                    time.sleep(1.5)
                    take("remote", condition, objects, partial(first_token, server, "remote"))
                    reach(server, "cached")
                    take("cached", condition, cache, partial(first_token, server, "cached"))
                with running([*serve, "--park-after", "500ms"], home / "rouse.log", aws) as server:
                    server.complete(prompt=PROMPT, max_tokens=1)
                    reach(server, "parked")
                    take("parked", condition, cache, partial(first_token, server, "parked"))
                    time.sleep(0.1)
                    times["warm", condition].append(first_token(server, "serving"))
                take("llama-server", condition, weights, partial(cold_start, llama, home / "llama.log", {}))
                if index < options.vllm_rounds:
                    take("vLLM", condition, folder, partial(cold_start, vllm, home / "vllm.log", vllm_settings))
                for ranges in RANGES:
                    for sink, target in {"files": copies, "nowhere": None}.items():
                        copies.mkdir()
                        work = partial(fetch, f"{store.url}/models/model", sizes, ranges, target)
                        take(f"download to {sink}, {ranges} ranges", condition, objects, partial(timed, work))
                        shutil.rmtree(copies)
        report(times)


if __name__ == "__main__":
    main()
