"""An agent's loop with all that a Model may ask for it, and a real Prometheus with the chart's dashboard and alerts."""

import json
import math
import re
import socket
import urllib.parse
import urllib.request
from pathlib import Path

import pydantic
import pytest
from conftest import serve
from support import SOURCE, eventually, process

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
FILES = Path(__file__).parents[2] / "charts" / "rouse" / "files"


class Weather(pydantic.BaseModel):
    """The weather in a city now."""

    city: str


TOOLS = [
    {
        "type": "function",
        "function": {"name": "get_weather", "description": Weather.__doc__, "parameters": Weather.model_json_schema()},
    }
]


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    folder = tmp_path_factory.mktemp("agent")
    tools = {"slimSchemas": True, "resultCache": [{"name": "get_weather", "lifetime": "1h"}]}
    tools["routing"] = {"model": "minilm", "topTools": 2}
    specs = {"agent": {"source": SOURCE, "tools": tools}, "minilm": {"source": EMBEDDER}}
    kind = {"apiVersion": "rouse.dev/v1alpha1", "kind": "Model"}
    documents = [json.dumps(kind | {"metadata": {"name": name}, "spec": spec}) for name, spec in specs.items()]
    (folder / "models.json").write_text("\n---\n".join(documents))
    with serve(folder, "-f", folder / "models.json", "--price-per-hour", "2") as server:
        yield server


def loop(server, city):
    """Each reply, up to the answer."""
    messages, replies = [{"role": "user", "content": f"What is the weather in {city}?"}], []
    for _ in range(3):
        with server.client.chat.completions.stream(
            model="agent", messages=messages, tools=TOOLS, temperature=0
        ) as stream:
            replies.append(stream.get_final_completion())
        messages.append(message := replies[-1].choices[0].message)
        if not message.tool_calls:
            break
        messages += [{"role": "tool", "tool_call_id": it.id, "content": '{"celsius": 17}'} for it in message.tool_calls]
    return replies


def test_the_official_client_gets_the_embeddings_that_transformers_gives(agent):
    expected = json.loads((Path(__file__).parent / "embeddings.json").read_text())
    reply = agent.client.embeddings.create(model="minilm", input=list(expected))
    for got, want in zip(reply.data, expected.values(), strict=True):
        assert len(got.embedding) == 384 and got.embedding[: len(want)] == pytest.approx(want, abs=2e-3)


def test_routing_finds_a_tool_by_its_meaning(agent):
    others = {
        "send_mail": "Sends an email.",
        "add": "Sums two numbers.",
        "play": "Plays a song.",
        "buy": "Buys shares.",
    }
    tools = [{"type": "function", "function": {"name": name, "description": text}} for name, text in others.items()]
    messages = [{"role": "user", "content": "Is it raining in Bergen right now?"}]
    reply = agent.client.chat.completions.create(model="agent", messages=messages, tools=tools + TOOLS, temperature=0)
    assert len(reply.applied["routing"]["shown"]) == 2
    assert reply.choices[0].message.tool_calls[0].function.name == "get_weather"


def test_a_remembered_result_gives_the_answer_that_the_round_trip_gave(agent):
    (_, answer), [again] = loop(agent, "Oslo"), loop(agent, "Oslo")
    assert again.choices[0].message.content == answer.choices[0].message.content
    assert "17" in again.choices[0].message.content and again.choices[0].finish_reason == "stop"
    assert len(loop(agent, "Lima")) == 2


def test_prometheus_scrapes_it_and_has_an_answer_for_every_panel_and_alert(agent, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    settings = {
        "global": {"scrape_interval": "500ms", "scrape_timeout": "500ms", "evaluation_interval": "500ms"},
        "rule_files": [str(FILES / "alerts.yaml")],
        "scrape_configs": [{"job_name": "rouse", "static_configs": [{"targets": [agent.url.removeprefix("http://")]}]}],
    }
    (tmp_path / "prometheus.yaml").write_text(json.dumps(settings))
    command = ["prometheus", f"--config.file={tmp_path}/prometheus.yaml", f"--storage.tsdb.path={tmp_path}/data"]

    def ask(path, **query):
        with urllib.request.urlopen(f"http://{address}/api/v1/{path}?{urllib.parse.urlencode(query)}") as response:
            return json.load(response)["data"]

    def is_up():
        try:
            return ask("query", query="count_over_time(rouse_workers[1m]) > 1")["result"]
        except OSError:
            return False

    def has_figure(query):
        query = query.replace("$model", ".*").replace("$__rate_interval", "5m")
        return any(math.isfinite(float(it["value"][1])) for it in ask("query", query=query)["result"])

    loop(agent, "Rome")
    with process([*command, f"--web.listen-address={address}"], tmp_path / "prometheus.log", {}):
        eventually("two scrapes", is_up)
        loop(agent, "Bern")
        for panel in json.loads((FILES / "dashboard.json").read_text())["panels"]:
            for target in panel["targets"]:
                eventually(panel["title"], lambda query=target["expr"]: has_figure(query), 30)
        assert [rule["health"] for rule in ask("rules")["groups"][0]["rules"]] == ["ok"] * 6
        assert not ask("alerts")["alerts"]
        named = set(re.findall(r"rouse_\w+", (FILES / "alerts.yaml").read_text()))
        assert named <= set(ask("label/__name__/values"))
