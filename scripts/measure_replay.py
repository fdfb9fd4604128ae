"""What ten times the models and GPUs cost a replay. Further arguments go to `rouse replay`.

A shared machine's speed drifts by more than the difference in question. So the large replay and one small one after
another take turns, each stopped while the other runs, and their processor times are compared.
Run it through `scripts/measure replay`.
"""

import argparse
import atexit
import json
import os
import select
import signal
import statistics
import subprocess
import sys
from pathlib import Path

MODELS_PER_GPU = 10
# Long beside the time in which a replay fills the processor's caches again.
TURN_SECONDS = 0.5


class Replay:
    """It runs only in its turns."""

    def __init__(self, command: list[str], models: int) -> None:
        size = [f"--model-count={models}", f"--gpus={max(models // MODELS_PER_GPU, 1)}", "--json"]
        self.process = subprocess.Popen([*command, *size], stdout=subprocess.PIPE)
        atexit.register(self.process.kill)
        os.kill(self.process.pid, signal.SIGSTOP)
        self.models, self.seconds = models, 0.0

    def take_turn(self) -> bool:
        """Whether it has ended."""
        end = os.pidfd_open(self.process.pid)
        os.kill(self.process.pid, signal.SIGCONT)
        has_ended, _, _ = select.select([end], [], [], TURN_SECONDS)
        os.close(end)
        if not has_ended:
            os.kill(self.process.pid, signal.SIGSTOP)
            return False
        _, status, usage = os.wait4(self.process.pid, 0)
        if status:
            sys.exit(f"the replay of {self.models} models failed")
        self.seconds = usage.ru_utime + usage.ru_stime
        self.report = json.loads(self.process.communicate()[0])
        return True

    def row(self, seconds: float, runs: int) -> str:
        requests, hours = self.report["requests"], self.report["rouse"]["gpu_hours"]
        return f"| {self.models} | {requests} | {hours:.0f} | {seconds:.1f} | {runs} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--rouse", required=True, type=Path)
    parser.add_argument("--models", type=int, default=1000, help="of the small replay")
    options, rest = parser.parse_known_args()
    command = [str(options.rouse), "replay", *rest]
    # A replay that was left stopped would keep its memory for good.
    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, lambda *_: sys.exit(1))
    large, small, done = Replay(command, 10 * options.models), Replay(command, options.models), list[Replay]()
    while not large.take_turn():
        if small.take_turn():
            done.append(small)
            small = Replay(command, options.models)
    if not done:
        sys.exit("the replays are too short to take turns; give a longer trace")
    mean = statistics.mean(run.seconds for run in done)
    print("| models | requests | GPU-hours | seconds | runs |\n|---|---|---|---|---|")
    print(done[0].row(mean, len(done)), large.row(large.seconds, 1), sep="\n")
    print(f"\nTen times the models take {large.seconds / mean:.2f} times as long.")


if __name__ == "__main__":
    main()
