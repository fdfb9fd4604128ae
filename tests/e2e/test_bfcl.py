"""Required tool calls on BFCL, judged by a validator other than the server's own."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jsonschema
import openai

DATA = Path(__file__).parents[2] / "bench" / "data"
TYPES = {"dict": "object", "float": "number", "tuple": "array"}


def to_json_schema(schema):
    schema = dict(schema)
    if (kind := schema.pop("type", "any")) != "any":
        schema["type"] = TYPES.get(kind, kind)
    if "items" in schema:
        schema["items"] = to_json_schema(schema["items"])
    if "properties" in schema:
        schema["properties"] = {name: to_json_schema(part) for name, part in schema["properties"].items()}
    return schema


def ends_in_calls(client, case):
    functions = [function | {"parameters": to_json_schema(function["parameters"])} for function in case["function"]]
    tools = [{"type": "function", "function": function} for function in functions]
    try:
        [choice] = client.chat.completions.create(
            model="granite",
            messages=case["question"][0],
            tools=tools,
            tool_choice="required",
            temperature=0,
            max_tokens=512,
        ).choices
    except openai.APIStatusError as error:
        print(f"figure: {case['id']}: {error}")
        return False
    if choice.finish_reason != "tool_calls":
        print(f"figure: {case['id']}: {choice.finish_reason}")
        return False
    schemas = {function["name"]: function["parameters"] for function in functions}
    assert choice.message.tool_calls
    for call in choice.message.tool_calls:
        jsonschema.validate(json.loads(call.function.arguments), schemas[call.function.name])
    return True


def test_required_calls_finish_and_fit_their_schemas(server):
    files = [(DATA / f"{name}.jsonl").read_text().splitlines() for name in ["live_simple", "multiple", "simple"]]
    cases = [json.loads(line) for lines in files for line in random.Random(0).sample(lines, 50)]
    with ThreadPoolExecutor(8) as threads:
        finished = sum(threads.map(lambda case: ends_in_calls(server.client, case), cases))
    print(f"figure: {finished} of {len(cases)} requests ended in finished calls")
    assert len(cases) == 150 and finished >= 147
