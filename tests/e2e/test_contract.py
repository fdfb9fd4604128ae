"""The chat API's contract, on the wire and on the real model.

A model wrote the cases in contract-cases.jsonl, after kinds of fault that users of other servers have reported.
Calls are forced and schemas bounded, so a case's `expect` holds for a weak model too:

    status          200 or 400; the only key always present
    calls           `none`, `one`, or `some` (at least one)
    name            the tool that must be called
    finish          the finish_reason
    json_schema     a schema that the content must fit
    error_mentions  a word that the error's message must contain, in any case
"""

import json
import urllib.error
import urllib.request
from dataclasses import dataclass, field
from pathlib import Path

import jsonschema
import pytest

LINES = (Path(__file__).parent / "contract-cases.jsonl").read_bytes().splitlines()
CASES = {case["id"]: case for case in map(json.loads, LINES)}
EXPECTATIONS = {"status", "calls", "name", "finish", "json_schema", "error_mentions"}
MARKERS = ["<tool_call>", "</tool_call>", "<|end_of_text|>"]
STREAM = {"stream": True, "stream_options": {"include_usage": True}}


@dataclass
class Call:
    name: str
    arguments: str
    id: str = field(compare=False)


@dataclass
class Reply:
    content: str = ""
    calls: list[Call] = field(default_factory=list)
    finish: str | None = None
    tokens: tuple[int, int] | None = None


def post(server, request):
    body = json.dumps({"model": "granite"} | request).encode()
    headers = {"Content-Type": "application/json"}
    try:
        return urllib.request.urlopen(urllib.request.Request(f"{server.url}/v1/chat/completions", body, headers))
    except urllib.error.HTTPError as refusal:
        return refusal


def tokens(usage):
    assert usage["total_tokens"] == usage["prompt_tokens"] + usage["completion_tokens"]
    return usage["prompt_tokens"], usage["completion_tokens"]


def whole_call(call):
    assert call["id"] and call["type"] == "function"
    assert isinstance(call["function"]["arguments"], str)
    return Call(call["function"]["name"], call["function"]["arguments"], call["id"])


def plain(server, request):
    with post(server, request) as response:
        assert response.status == 200, response.read()
        body = json.load(response)
    [choice] = body["choices"]
    message = choice["message"]
    assert (body["object"], message["role"]) == ("chat.completion", "assistant")
    calls = [whole_call(call) for call in message.get("tool_calls") or []]
    return Reply(message["content"] or "", calls, choice["finish_reason"], tokens(body["usage"]))


def events(response):
    assert response.status == 200, response.read()
    assert response.headers.get_content_type() == "text/event-stream"
    for line in response:
        if line.strip() and not line.startswith(b":"):
            assert line.startswith(b"data: ")
            yield line.removeprefix(b"data: ").decode().strip()


def streamed(server, request):
    """The reply that a stream adds up to, having checked each chunk for what clients rely on."""
    with post(server, request) as response:
        *data, done = events(response)
    assert done == "[DONE]"
    chunks = [json.loads(text) for text in data]
    assert {chunk["object"] for chunk in chunks} == {"chat.completion.chunk"}
    assert len({(chunk["id"], chunk["created"], chunk["model"]) for chunk in chunks}) == 1

    reply = Reply()
    if "stream_options" in request:
        last = chunks.pop()
        assert last["choices"] == []
        reply.tokens = tokens(last["usage"])
    for position, chunk in enumerate(chunks):
        [choice] = chunk["choices"]
        delta = choice["delta"]
        assert delta.get("role") == ("assistant" if position == 0 else None)
        assert reply.finish is None, "a chunk follows the finish_reason"
        reply.finish = choice["finish_reason"]
        reply.content += delta.get("content") or ""
        for piece in delta.get("tool_calls") or []:
            if piece["index"] == len(reply.calls):
                reply.calls.append(whole_call(piece))
            else:
                # Clients concatenate whatever is repeated, be it an id or a name.
                more = piece["function"]["arguments"]
                assert piece == {"index": len(reply.calls) - 1, "function": {"arguments": more}}
                reply.calls[-1].arguments += more
    return reply


def check_reply(request, reply):
    """What holds for every reply, whatever its case expects."""
    assert not any(marker in reply.content for marker in MARKERS)
    assert "\ufffd" not in reply.content + "".join(call.arguments for call in reply.calls)
    assert len({call.id for call in reply.calls}) == len(reply.calls)

    if reply.finish == "length":
        assert reply.tokens is None or reply.tokens[1] == request["max_tokens"]
    elif reply.calls and isinstance(request.get("tool_choice"), dict):
        assert reply.finish in ("tool_calls", "stop")
    else:
        assert reply.finish == ("tool_calls" if reply.calls else "stop")

    schemas = {tool["function"]["name"]: tool["function"].get("parameters") for tool in request.get("tools", [])}
    assert all(call.name in schemas for call in reply.calls)
    for call in reply.calls[:-1] if reply.finish == "length" else reply.calls:
        arguments = json.loads(call.arguments)
        assert isinstance(arguments, dict)
        jsonschema.validate(arguments, schemas[call.name] or {"const": {}})


def check_expectations(expect, reply):
    if "calls" in expect:
        count = len(reply.calls)
        assert {"none": count == 0, "one": count == 1, "some": count >= 1}[expect["calls"]], reply
    if "name" in expect:
        assert {call.name for call in reply.calls} == {expect["name"]}
    if "finish" in expect:
        assert reply.finish == expect["finish"]
    if "json_schema" in expect:
        jsonschema.validate(json.loads(reply.content), expect["json_schema"])


@pytest.mark.parametrize("name", CASES)
def test_a_case_holds_plain_and_streamed(server, name):
    request, expect = CASES[name]["request"], CASES[name]["expect"]
    assert set(expect) <= EXPECTATIONS
    if expect["status"] == 200:
        replies = plain(server, request), streamed(server, request | STREAM)
        for reply in replies:
            check_reply(request, reply)
            check_expectations(expect, reply)
        assert replies[0] == replies[1]
    else:
        for body in request, request | STREAM:
            with post(server, body) as response:
                assert (response.status, response.headers.get_content_type()) == (expect["status"], "application/json")
                assert expect.get("error_mentions", "").lower() in json.load(response)["error"]["message"].lower()


def test_parallel_calls_stream_one_after_another_and_usage_comes_only_when_asked_for(server):
    request = CASES["parallel-false"]["request"] | {"parallel_tool_calls": True}
    reply = streamed(server, request | {"stream": True})
    check_reply(request, reply)
    assert len(reply.calls) > 1
    assert reply.calls == plain(server, request).calls


def test_an_error_after_the_headers_is_an_event(server):
    # No mask enforces uniqueItems, so only the finished output shows that it cannot be met.
    twins = {"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2, "uniqueItems": True}
    schema = {"type": "object", "properties": {"twins": twins}, "required": ["twins"], "additionalProperties": False}
    request = {
        "messages": [{"role": "user", "content": "Say one twice."}],
        "response_format": {"type": "json_schema", "json_schema": {"name": "twins", "schema": schema}},
        "temperature": 0,
        # Later attempts are drawn at random, and may write all the whitespace that the grammar allows.
        "max_tokens": 512,
    }
    with post(server, request | STREAM) as response:
        *chunks, last = [json.loads(text) for text in events(response) if text != "[DONE]"]
    assert last["error"]["message"]
    assert all(chunk["choices"][0]["finish_reason"] is None for chunk in chunks)
