"""What routing, slim schemas and a cascade save, and what they do to accuracy, on BFCL's single calls.

Run it through `scripts/measure tools`.
"""

import argparse
import itertools
import json
import re
import shutil
import statistics
import tempfile
import time
import urllib.error
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Literal

import pydantic
from bfcl import answered, is_right
from servers import Json, Server, download, serving

Case = tuple[Json, Json]
CATALOGUE = 100
PLAIN_TYPES = {"string": str, "integer": int, "number": float, "boolean": bool, "object": dict}


def ask(server: Server, model: str, chat: Json) -> Json:
    """The reply, with the `seconds` to its first token as the server has timed them. A 502 counts as a wrong one."""
    try:
        reply, headers = server.post(
            "/v1/chat/completions", {"model": model, "temperature": 0, "max_tokens": 200} | chat
        )
    except urllib.error.HTTPError as error:
        if error.code != 502:
            raise
        print(f"{model}: {json.load(error)['error']['message']}", flush=True)
        return {"choices": [{"finish_reason": None}]}
    phases = re.findall(r"([a-z-]+);dur=([0-9.]+)", headers["server-timing"])
    return reply | {"seconds": {name: float(time) / 1e3 for name, time in phases if name != "decode"}}


def score(server: Server, model: str, cases: list[Case], at_once: int = 8) -> list[Json]:
    """The replies, with whether each `is_right`."""
    with ThreadPoolExecutor(at_once) as pool:
        replies = pool.map(lambda case: ask(server, model, case[0]), cases)
        return [reply | {"is_right": is_right(reply, case[1])} for reply, case in zip(replies, cases, strict=True)]


def right(replies: list[Json]) -> str:
    return f"{sum(reply['is_right'] for reply in replies)} of {len(replies)} right"


def with_catalogue(seed: int) -> list[Case]:
    """Each case is offered the tools that are right for any of them."""
    cases = list(itertools.islice(answered(seed), CATALOGUE))
    tools = [tool for chat, answer in cases for tool in chat["tools"] if tool["function"]["name"] in answer]
    return [(chat | {"tools": tools}, answer) for chat, answer in cases]


def routed(options: argparse.Namespace, **more: object) -> dict[str, Json]:
    embedder = {"source": options.embedder, "scaling": {"minReplicas": 1}}
    return {"embedder": embedder, "routed": {"tools": {"routing": {"model": "embedder"}}} | more}


def recall(options: argparse.Namespace) -> None:
    """The choice does not depend on the model that answers, so a tiny one does."""
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(Path(__file__).parents[1] / "tests/fixtures/granite", folder, dirs_exist_ok=True)
        config = Path(folder) / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | {"max_position_embeddings": 1 << 16}))
        with serving(
            options.rouse, options.model, routed(options, source=folder, chatTemplate="{{ 'tools' }}")
        ) as server:
            for seed in range(options.seed, options.seed + 5):
                cases = [(chat | {"max_tokens": 1}, answer) for chat, answer in with_catalogue(seed)]
                shown = [reply["applied"]["routing"]["shown"] for reply in score(server, "routed", cases)]
                kept = sum(answer.keys() <= set(names) for names, (_, answer) in zip(shown, cases, strict=True))
                print(f"the right tool is kept in {kept} of {len(cases)}, among {statistics.mean(map(len, shown)):.1f}")


def routing(options: argparse.Namespace) -> None:
    """A new catalogue's first request, then some that are timed alone, and then the rest together."""
    cases = with_catalogue(options.seed)[: options.requests]
    with serving(options.rouse, options.model, routed(options) | {"whole": {}}) as server:
        server.post("/v1/embeddings", {"model": "embedder", "input": "Hello"})
        for model in ["routed", "whole"]:
            server.complete(model=model, prompt="Hello", max_tokens=1)
            alone = score(server, model, cases[:8], at_once=1)
            first, *later = (sum(reply["seconds"].values()) for reply in alone)
            first_router, *later_router = (reply["seconds"]["router"] for reply in alone)
            print(f"{model}: {statistics.median(it['usage']['prompt_tokens'] for it in alone):.0f} tokens")
            print(f"  first token with a new catalogue: {first:.2f} s, of which routing {first_router:.2f}")
            print(f"  later: {statistics.median(later):.2f} s, of which routing {statistics.median(later_router):.3f}")
            print(f"  {right(alone + score(server, model, cases[8:]))}", flush=True)


def annotation(name: str, schema: Json) -> Any:
    if "enum" in schema and all(isinstance(value, str | int) for value in schema["enum"]):
        return Literal[tuple(schema["enum"])]
    if schema.get("properties"):
        return as_class(name, schema)
    if schema.get("type") == "array":
        return list[annotation(name, schema.get("items", {}))]  # type: ignore[misc]
    return PLAIN_TYPES.get(schema.get("type", ""), Any)


def as_class(name: str, schema: Json) -> type[pydantic.BaseModel]:
    """As a programmer would write it: a property that has neither to be given nor a default is `X | None = None`."""
    fields: Json = {}
    for index, (key, own) in enumerate(schema.get("properties", {}).items()):
        kind, default = annotation(key, own), ... if key in schema.get("required", []) else own.get("default")
        field = pydantic.Field(default, alias=key, description=own.get("description"))
        fields[f"field_{index}"] = (kind | None if default is None else kind, field)
    return pydantic.create_model(re.sub(r"[^A-Za-z0-9]", "", name.title()), **fields)


def by_pydantic(tool: Json) -> Json:
    function = tool["function"]
    parameters = as_class(function["name"], function["parameters"]).model_json_schema()
    return tool | {"function": function | {"parameters": parameters}}


def slim(options: argparse.Namespace) -> None:
    """BFCL's tools as pydantic writes them."""
    cases = [(chat | {"tools": list(map(by_pydantic, chat["tools"]))}, it) for chat, it in answered(options.seed)]
    tools = [tool for chat, _ in cases for tool in chat["tools"]]
    tens = [chat | {"tools": tools[10 * index :][:10]} for index, (chat, _) in enumerate(cases[:50])]
    with serving(options.rouse, options.model, {"whole": {}, "slim": {"tools": {"slimSchemas": True}}}) as server:
        for label, chats in {"ten tools": tens, "their own tools": [chat for chat, _ in cases]}.items():
            whole, slimmed = (
                sum(server.post("/tokenize", chat | {"model": model})[0]["count"] for chat in chats)
                for model in ["whole", "slim"]
            )
            print(f"{len(chats)} requests with {label}: {whole} and {slimmed} tokens, {1 - slimmed / whole:.1%} fewer")
        for model in ["whole", "slim"]:
            print(f"{model}: {right(score(server, model, cases[: options.requests]))}", flush=True)


def metered_seconds(server: Server) -> float:
    return sum(map(float, re.findall(r"rouse_usage_device_seconds_total\S* (\S+)", server.get("/metrics").decode())))


def cascade(options: argparse.Namespace) -> None:
    """Each has a server of its own, with its models awake, and is charged the worker's time until the last reply."""
    cases, large = list(itertools.islice(answered(options.seed), options.requests)), str(download(options.large))
    least = {} if options.min_confidence is None else {"minConfidence": options.min_confidence}
    pair = {"small": {}, "pair": {"source": large, "tools": {"cascade": {"model": "small"} | least}}}
    setups: dict[str, Json] = {"small": {"small": {}}, "pair": pair, "large": {"large": {"source": large}}}
    replies = {}
    for name, specs in setups.items():
        with serving(options.rouse, options.model, specs) as server:
            for model in specs:
                server.complete(model=model, prompt="Hello", max_tokens=1)
            # The books are kept once a second, and packed weights are written meanwhile.
            time.sleep(10)
            before, replies[name] = metered_seconds(server), score(server, name, cases)
            seconds = metered_seconds(server) - before
            print(f"{name}: {right(replies[name])}, in {seconds:.0f} device-seconds", flush=True)
    verdicts = [reply["applied"]["cascade"] for reply in replies["pair"]]
    print(f"the small one answered {sum(it['answered'] for it in verdicts)}. From each model's own replies:")
    for threshold in [0.0, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9]:
        who = ["large" if it["confidence"] is None or it["confidence"] < threshold else "small" for it in verdicts]
        taken = [replies[name][index] for index, name in enumerate(who)]
        print(f"  at minConfidence {threshold} it would answer {who.count('small')}, with {right(taken)}")


PARTS: dict[str, Callable[[argparse.Namespace], None]] = {it.__name__: it for it in [recall, routing, slim, cascade]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rouse", required=True, help="a release build of rouse")
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--large", default="ibm-granite/granite-3.3-2b-instruct", help="behind --model in the cascade")
    parser.add_argument("--embedder", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--requests", type=int, default=100, help="that are scored")
    parser.add_argument("--min-confidence", type=float)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    for part in options.parts:
        PARTS[part](options)


if __name__ == "__main__":
    main()
