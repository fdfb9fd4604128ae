"""BFCL's single calls as chat requests, for the scripts that send each one in two ways."""

import json
import random
from collections.abc import Iterator
from pathlib import Path

from servers import Json

DATA = Path(__file__).parent.parent / "bench" / "data"
TYPES = {"dict": "object", "float": "number", "tuple": "array"}


def as_json_schema(schema: Json) -> Json:
    """BFCL names types as Python does."""
    kind = schema.pop("type", "any")
    for inner in [*schema.get("properties", {}).values(), *([schema["items"]] if "items" in schema else [])]:
        as_json_schema(inner)
    schema.update({} if kind == "any" else {"type": TYPES.get(kind, kind)})
    return schema


def cases(seed: int) -> Iterator[Json]:
    """No two have a tool of the same name."""
    lines = [line for name in ("simple", "live_simple", "multiple") for line in (DATA / f"{name}.jsonl").open()]
    random.Random(seed).shuffle(lines)
    seen: set[str] = set()
    for case in map(json.loads, lines):
        if seen.isdisjoint(names := {function["name"] for function in case["function"]}):
            seen |= names
            functions = [it | {"parameters": as_json_schema(it["parameters"])} for it in case["function"]]
            yield {"messages": case["question"][0], "tools": [{"type": "function", "function": it} for it in functions]}
