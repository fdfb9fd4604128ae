"""Prompts, which must be those of `transformers` byte for byte, and must lose nothing of a conversation.

Checks the templates in tests/templates, and those in the folder that ROUSE_TEMPLATES names, if it is set.
"""

import itertools
import json
import os
import re
import subprocess
from collections import Counter
from datetime import date
from pathlib import Path

import pytest
from support import ENVIRONMENT, ROUSE
from transformers.utils.chat_template_utils import _compile_jinja_template

TESTS = Path(__file__).parents[1]
FORMATS = {
    "deepseek-v3.1": "deepseek-v3.1",
    "deepseek-v3.2": "deepseek-v3.2",
    "deepseek-v4": "deepseek-v4",
    "deepseek-v4.1": "deepseek-v4.1",
    "gpt-oss": "harmony",
    "granite-3.3": "granite3",
    "granite-4.0": "hermes",
    "hermes-3-tool-use": "hermes",
    "llama-3.1": "llama3",
    "llama-3.2": "llama3",
    "ministral-3": "mistral",
    "mistral-nemo": "mistral-list",
    "mistral-small-3.2": "mistral-id",
    "qwen2.5": "hermes",
    "qwen3": "hermes",
    "qwen3-coder": "qwen3-xml",
    "qwen3.5": "qwen3-xml",
}

JINJA = _compile_jinja_template("").environment
# DeepSeek's templates need this, and transformers lacks it.
JINJA.filters["from_json"] = json.loads

SENTINEL = re.compile(r"zq\d+[^\W\d]*?qz")
SERIALS = itertools.count()


def templates():
    folders = [TESTS / "templates", *filter(None, [os.environ.get("ROUSE_TEMPLATES")])]
    found = {}
    for folder in folders:
        paths = sorted(Path(folder).glob("*.jinja"))
        assert paths, f"{folder} holds no templates"
        for path in paths:
            found.setdefault((path.stem, path.read_bytes()), path)
    return list(found.values())


def mark(letters=""):
    """A word like no other, which must come out in the prompt as often as it goes into a request."""
    return f"zq{next(SERIALS)}{letters}qz"


def turn(role, content=None, **fields):
    return {"role": role, "content": f"Text {mark()}." if content is None else content, **fields}


def system():
    return turn("system")


def user():
    return turn("user")


def assistant():
    return turn("assistant")


def parts():
    return [{"type": "text", "text": f"Part {mark()}."} for _ in range(2)]


def tool(**fields):
    return {"type": "function", "function": {"name": f"find_{mark()}", **fields}}


def described(properties, **keywords):
    parameters = {"type": "object", "properties": properties, "required": list(properties)[:1], **keywords}
    return tool(description=f"Finds {mark()}.", parameters=parameters)


FIND, COUNT = (described({"query": {"type": "string", "description": f"Like {mark()}."}}) for _ in range(2))


def call(id, arguments=None, of=FIND):
    arguments = json.dumps({"query": mark()}) if arguments is None else arguments
    return {"id": id, "type": "function", "function": {"name": of["function"]["name"], "arguments": arguments}}


def calls(*made, content=None, **fields):
    return {"role": "assistant", "content": content, "tool_calls": list(made), **fields}


def result(id, content=None, **fields):
    return turn("tool", content, tool_call_id=id, **fields)


def exchange(id="call_1", arguments=None, of=FIND, **fields):
    return calls(call(id, arguments, of), **fields), result(id)


def chat(*messages, **fields):
    return {"model": "granite", "messages": list(messages), **fields}


def agent(*messages, **fields):
    return chat(*messages, **{"tools": [FIND, COUNT]} | fields)


def thoughtful(**fields):
    """Reasoning holds no sentinel, because templates drop it on purpose."""
    answer = turn("assistant", reasoning_content="That was easy.")
    return agent(user(), answer, user(), *exchange(reasoning_content="\nI should look it up.\n"), **fields)


PYDANTIC = described(
    {
        mark(): {"$ref": "#/$defs/Folder", "description": "Where to look."},
        mark(): {"anyOf": [{"type": "string", "maxLength": 12}, {"type": "null"}], "default": None, "title": "Note"},
        mark(): {"type": "integer", "enum": [1, 2, 3], "default": 2, "title": "Speed"},
        mark(): {"type": "number", "default": 1.0, "minimum": 1e-07, "maximum": 1e16},
        mark(): {"type": "boolean", "default": False},
        mark(): {"type": "array", "items": {"$ref": "#/$defs/Folder"}, "default": []},
        mark(): {"type": "array", "prefixItems": [{"type": "integer"}, {"type": "string"}], "maxItems": 2},
        mark(): {"type": "object", "additionalProperties": {"type": "integer"}},
        mark(): {"oneOf": [{"$ref": "#/$defs/Folder"}, {"const": "root", "type": "string"}], "default": None},
    },
    title="Search",
    **{"$defs": {"Folder": {"type": "object", "properties": {"parent": {"$ref": "#/$defs/Folder"}}}}},
)
ZOD = described(
    {
        mark(): {"type": ["string", "null"], "enum": ["day", "night", None]},
        mark(): {"type": ["integer", "null"], "minimum": -(2**53 - 1), "maximum": 2**53 - 1},
        mark(): {"type": "number", "enum": [0.5, 1, 2], "default": 0.5},
        mark(): {"type": "string", "format": "email", "pattern": "^(?!\\.)[\\w'+.-]+@[a-z.]+$"},
        mark(): {"type": "array", "items": {"type": "object", "properties": {"next": {"$ref": "#"}}}},
        mark(): {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {}},
        mark(): {},
    },
    additionalProperties=False,
    **{"$schema": "http://json-schema.org/draft-07/schema#"},
)
VALUES = {
    mark(): 1.0,
    "floats": [0.1, -2.5, 1e-07, 0.00001, 1e15, 1e16, 1.5e300, -0.0],
    "small": 1e-07,
    "large": 1e21,
    "integer": -(2**53) - 1,
    "yes": True,
    "no": False,
    "nothing": None,
    "nested": {"z": [{"b": mark(), "a": None}, [], {}], "a": [True, "it's"]},
    "text": f" {mark()} \"quoted\" 'single' <b>&</b> back\\slash\ttab\nline\x01\x7f ",
    "empty": "",
}
DUMPED = {"refusal": None, "annotations": [], "audio": None, "function_call": None}
BARE = tool()


def foreign_text():
    return f"\u3000{mark('烏龍茶чайø')} 🫖 e\u0301 שלום\u2028end\u00a0\x1f"


CONVERSATIONS = {
    "one turn": chat(user()),
    "no tools": chat(system(), user(), assistant(), user()),
    "an empty list of tools": chat(user(), tools=[]),
    "tools": agent(user()),
    "tools and a system message": agent(system(), user()),
    "a result": agent(system(), user(), *exchange()),
    "two rounds": agent(user(), *exchange(), *exchange("call_2"), assistant(), user(), *exchange("call_3", of=COUNT)),
    "results out of order": agent(
        user(), calls(call("a"), call("b", of=COUNT), call("c")), result("c"), result("a"), result("b")
    ),
    "text beside a call": agent(user(), *exchange(content=mark())),
    "text beside parallel calls": agent(user(), calls(call("a"), call("b"), content=mark()), result("a"), result("b")),
    "text beside a call, then an answer": agent(user(), *exchange(content=mark()), assistant(), user()),
    "no content key": agent(user(), {"role": "assistant", "tool_calls": [call("a")]}, result("a")),
    "content parts": agent(
        turn("system", parts()),
        turn("user", parts()),
        turn("assistant", parts()),
        turn("user", parts()),
        calls(call("a"), content=parts()),
        result("a", parts()),
    ),
    "dumped messages": agent(
        turn("user", name="ada"),
        turn("assistant", tool_calls=[], **DUMPED),
        user(),
        calls(call("a") | {"index": 0}, reasoning_content=None, **DUMPED),
        result("a", name="find"),
        turn("assistant", tool_calls=None, **DUMPED),
        user(),
    ),
    "empty arguments": agent(user(), *exchange("a", ""), *exchange("b", "{}")),
    "malformed arguments": agent(user(), *exchange(arguments=f'{{"query": "{mark()}')),
    "arguments that are no object": agent(user(), *exchange(arguments=json.dumps([mark()]))),
    "values of every type": agent(user(), *exchange(arguments=json.dumps(VALUES))),
    "foreign ids": agent(
        user(),
        *exchange("call_Zq81mW0dTt5vLx3Ab7Rc2Ye9"),
        *exchange("toolu_01A09q90qw90lq917835lq9"),
        *exchange("functions.find:0"),
        *exchange("D681PevKs"),
    ),
    "one id in two rounds": agent(user(), *exchange("0"), *exchange("0")),
    "a tool no longer offered": agent(user(), *exchange(of=tool())),
    "calls and no tools": chat(user(), *exchange(), assistant(), user()),
    "a result in JSON": agent(user(), calls(call("a")), result("a", json.dumps({"found": [mark(), 1.0, None]}))),
    "an empty result": agent(user(), calls(call("a")), result("a", "")),
    "a developer": chat(turn("developer"), user()),
    "a developer and tools": agent(turn("developer"), user(), *exchange()),
    "several system messages": agent(system(), turn("developer"), system(), user()),
    "a late system message": chat(system(), user(), assistant(), system(), user()),
    "a system message last": agent(user(), *exchange(), system()),
    "two user turns": agent(user(), user()),
    "two assistant turns": agent(user(), assistant(), assistant(), user()),
    "a user turn after a result": agent(user(), *exchange(), user()),
    "a leading assistant turn": chat(assistant(), user()),
    "a leading assistant turn and tools": agent(system(), assistant(), user()),
    "an empty assistant turn": agent(user(), turn("assistant", ""), user()),
    "a null assistant turn": chat(user(), {"role": "assistant", "content": None}, user()),
    "a result with no call": agent(user(), result("lost")),
    "a result whose call was trimmed away": agent(system(), result("lost"), assistant(), user()),
    "a call with no result": agent(user(), calls(call("a"), call("b")), result("b"), user()),
    "bare tools": agent(
        user(),
        *exchange(arguments="{}", of=BARE),
        tools=[BARE, tool(description=mark()), tool(description="", parameters={"type": "object"}, strict=True)],
    ),
    "a pydantic schema": agent(user(), tools=[PYDANTIC]),
    "a zod schema": agent(user(), tools=[ZOD]),
    "text beyond ASCII": agent(
        turn("system", foreign_text()),
        turn("user", foreign_text()),
        calls(call("a", json.dumps({"query": foreign_text(), "größe": "🫖"}, ensure_ascii=False))),
        result("a", foreign_text()),
        *exchange("b", json.dumps({"query": f"{mark()} 烏龍茶 🫖"})),
        turn("assistant", foreign_text()),
        turn("user", foreign_text()),
        tools=[FIND, tool(description=foreign_text())],
    ),
    "reasoning": thoughtful(),
    "reasoning and text beside a call": agent(user(), *exchange(content=mark(), reasoning_content="Let me see.")),
    **{
        f"{switch} {state}{suffix}": conversation(chat_template_kwargs={switch: state})
        for switch in ("enable_thinking", "thinking")
        for state in (True, False)
        for suffix, conversation in (("", lambda **fields: chat(user(), **fields)), (" with tools", thoughtful))
    },
    **{f"{effort} effort": thoughtful(reasoning_effort=effort) for effort in ("minimal", "low", "medium", "high")},
}


def sentinels(value):
    return SENTINEL.findall(json.dumps(value, ensure_ascii=False))


def losses(request, prompt):
    text = json.dumps(request, ensure_ascii=False)
    # A schema names a property again to require it, which a template may show in another way.
    wanted = Counter(sentinels(request["messages"])) + Counter(set(sentinels(request.get("tools"))))
    for word in wanted - Counter(SENTINEL.findall(prompt)):
        at = text.rindex(word)
        yield f"drops {word}, of {text[max(at - 50, 0) : at + len(word)]!r}"


def misplaced_results(messages, prompt):
    """Most models can match results to calls only by their order."""
    for at, message in enumerate(messages):
        following = itertools.takewhile(lambda later: later["role"] == "tool", messages[at + 1 :])
        results = {later["tool_call_id"]: sentinels(later) for later in following}
        words = [word for made in message.get("tool_calls") or [] for word in results.get(made["id"], [])]
        places = [prompt.index(word) for word in words if word in prompt]
        if places != sorted(places):
            yield "has results out of the calls' order"


def faults(template, request, answer):
    if "error" in answer:
        yield f"is refused: {answer['error']}"
        return
    prompt, variables = answer["prompt"], answer["variables"]
    yield from losses(request, prompt)
    yield from misplaced_results(request["messages"], prompt)
    for name, value in ({"add_generation_prompt": True} | request.get("chat_template_kwargs", {})).items():
        if variables.get(name) != value:
            yield f"gives the template {name} = {variables.get(name)!r}"
    try:
        expected = template.render(variables)
    except Exception as error:
        yield f"fails in transformers: {error!r}"
        return
    if prompt != expected:
        at = len(os.path.commonprefix([prompt, expected]))
        near = slice(max(at - 20, 0), at + 40)
        yield f"differs at character {at}: {prompt[near]!r}, where transformers has {expected[near]!r}"


def failures(path):
    command = [ROUSE, "prompt", TESTS / "fixtures" / "granite", "--chat-template", path, "--json"]
    requests = "".join(json.dumps(request) + "\n" for request in CONVERSATIONS.values())
    run = subprocess.run(command, input=requests.encode(), capture_output=True, env=ENVIRONMENT)
    answers = [json.loads(line) for line in run.stdout.splitlines()]
    assert len(answers) == len(CONVERSATIONS), run.stderr.decode()

    if run.returncode:
        yield f"rouse exits with {run.returncode}: {run.stderr.decode()}"
    detected = {answer["tool_format"] for answer in answers if "error" not in answer}
    if path.stem in FORMATS and detected != {FORMATS[path.stem]}:
        yield f"the tool format is {detected}, not {FORMATS[path.stem]}"
    template = JINJA.from_string(path.read_text(encoding="utf-8"))
    for (name, request), answer in zip(CONVERSATIONS.items(), answers, strict=True):
        for fault in faults(template, request, answer):
            yield f"`{name}` {fault}"


@pytest.mark.parametrize("path", templates(), ids=lambda path: path.stem)
def test_a_template_renders_every_conversation_whole_and_as_transformers_does(path):
    today = date.today()
    found = list(failures(path))
    # Some templates print the date, and midnight may have fallen between the two renderings.
    if date.today() != today:
        found = list(failures(path))
    if found:
        pytest.fail("\n".join([f"{path.name}:", *found]), pytrace=False)
