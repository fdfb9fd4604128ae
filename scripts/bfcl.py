"""BFCL's single calls as chat requests, and whether a reply to one is right."""

import json
import random
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from servers import Json

DATA = Path(__file__).parent.parent / "bench" / "data"
CATEGORIES = ("simple", "live_simple", "multiple")
TYPES = {"dict": "object", "float": "number", "tuple": "array"}


def as_json_schema(schema: Json) -> Json:
    """BFCL names types as Python does."""
    kind = schema.pop("type", "any")
    for inner in [*schema.get("properties", {}).values(), *([schema["items"]] if "items" in schema else [])]:
        as_json_schema(inner)
    schema.update({} if kind == "any" else {"type": TYPES.get(kind, kind)})
    return schema


def lines(folder: Path) -> list[Json]:
    return [json.loads(line) for name in CATEGORIES for line in (folder / f"{name}.jsonl").read_text().splitlines()]


def answered(seed: int) -> Iterator[tuple[Json, Json]]:
    """Each with its accepted call, `{name: {argument: [values]}}`. No two have a tool of the same name."""
    answers = {answer["id"]: answer["ground_truth"][0] for answer in lines(DATA / "answers")}
    shuffled = lines(DATA)
    random.Random(seed).shuffle(shuffled)
    seen: set[str] = set()
    for case in shuffled:
        if seen.isdisjoint(names := {function["name"] for function in case["function"]}):
            seen |= names
            functions = [it | {"parameters": as_json_schema(it["parameters"])} for it in case["function"]]
            tools = [{"type": "function", "function": it} for it in functions]
            yield {"messages": case["question"][0], "tools": tools}, answers[case["id"]]


def cases(seed: int) -> Iterator[Json]:
    return (chat for chat, _ in answered(seed))


def is_like(got: Any, want: Any) -> bool:
    """By the rules of `rouse bench`. An accepted `""` means that an argument may be left out."""
    match got, want:
        case str(), str():
            return len({re.sub(r"[ ,./\-_*^]", "", it.lower()).replace("'", '"') for it in (got, want)}) == 1
        case list(), list():
            return len(got) == len(want) and all(map(is_like, got, want))
        case dict(), dict():
            accepted = {key: values if isinstance(values, list) else [values] for key, values in want.items()}
            return got.keys() <= want.keys() and all(
                any(is_like(got[key], value) if key in got else value == "" for value in values)
                for key, values in accepted.items()
            )
    return bool(got == want) and isinstance(got, bool) == isinstance(want, bool)


def is_right(reply: Json, answer: Json) -> bool:
    match reply["choices"][0]:
        case {"finish_reason": "tool_calls", "message": {"tool_calls": [{"function": call}]}}:
            return is_like(json.loads(call["arguments"]), answer.get(call["name"]))
    return False
