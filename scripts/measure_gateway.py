"""What the gateway adds to a request with ten tools. Each of some agents repeats its tools, with ever new questions.

Run it through `scripts/measure gateway`.
"""

import argparse
import itertools
import json
import subprocess
import tempfile
from pathlib import Path

from bfcl import cases
from servers import Json, download


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rouse", required=True, type=Path, help="a release build, with rouse-overhead beside it")
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--agents", type=int, default=20)
    parser.add_argument("--tools", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    options, rest = parser.parse_known_args()
    source, chats = itertools.cycle(cases(options.seed)), list[Json]()
    for _ in range(options.agents):
        own = list(itertools.islice(source, 3 * options.tools))
        tools = {chat["tools"][0]["function"]["name"]: chat["tools"][0] for chat in own}
        chats.append(own[0] | {"tools": list(tools.values())[: options.tools]})
    with tempfile.TemporaryDirectory() as home:
        (requests := Path(home) / "requests.json").write_text(json.dumps(chats))
        harness = options.rouse.with_name("rouse-overhead")
        subprocess.run([harness, options.rouse, download(options.model), requests, *rest], check=True)


if __name__ == "__main__":
    main()
