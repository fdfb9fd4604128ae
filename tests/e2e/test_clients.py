"""Other clients and agent frameworks, as their own guides use them, on the real model.

`node` must be on PATH, and NODE_PATH must lead to the packages of node/package.json. .ci/run sees to both.
"""

import json
import subprocess
from pathlib import Path
from typing import Literal

import pytest
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from langsmith import tracing_context
from pydantic import BaseModel, Field
from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

QUESTION = "What is the weather in Oslo?"
REPORT = "It is raining in Bergen, at 9 degrees Celsius."


class Weather(BaseModel):
    """The weather in one city."""

    city: str
    celsius: int = Field(ge=-90, le=60)
    sky: Literal["sun", "rain", "snow"]


@pytest.fixture
def cities():
    return []


@pytest.fixture
def get_weather(cities):
    def get_weather(city: str) -> dict:
        """The weather in a city now."""
        cities.append(city)
        return {"celsius": 17}

    return get_weather


@pytest.fixture
def langchain(server):
    # LangChain would otherwise send traces to LangSmith wherever the environment asks for it.
    with tracing_context(enabled=False):
        yield ChatOpenAI(
            model="granite", base_url=f"{server.url}/v1", api_key="none", temperature=0, max_tokens=200, max_retries=0
        )


def pydantic_agent(server, **options):
    model = OpenAIChatModel("granite", provider=OpenAIProvider(base_url=f"{server.url}/v1", api_key="none"))
    agent = Agent(model, model_settings={"temperature": 0, "max_tokens": 200}, retries=0, **options)
    agent.instrument = False
    return agent


@pytest.mark.parametrize("mode", ["plain", "streamed"])
def test_the_node_client_finishes_an_agent_loop(server, mode):
    command = ["node", Path(__file__).parent / "node" / "agent.cjs", f"{server.url}/v1", mode, QUESTION]
    outcome = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=120).stdout)
    assert (outcome["cities"], outcome["finish"]) == (["Oslo"], "stop")
    assert "17" in outcome["answer"]


@pytest.mark.parametrize("mode", ["plain", "streamed"])
def test_langchain_finishes_an_agent_loop(langchain, get_weather, cities, mode):
    weather = tool(get_weather)
    model = langchain.bind_tools([weather])

    def ask(messages):
        if mode == "plain":
            return model.invoke(messages)
        first, *rest = model.stream(messages)
        return sum(rest, first)

    messages = [HumanMessage(QUESTION)]
    reply = ask(messages)
    [call] = reply.tool_calls
    answer = ask([*messages, reply, weather.invoke(call)])
    assert (cities, answer.response_metadata["finish_reason"]) == (["Oslo"], "stop")
    assert "17" in answer.content


@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
def test_langchain_gets_structured_output(langchain, method):
    weather = langchain.with_structured_output(Weather, method=method).invoke(REPORT)
    assert (weather.city, weather.celsius) == ("Bergen", 9)


def test_pydantic_ai_finishes_an_agent_loop(server, get_weather, cities):
    answer = pydantic_agent(server, tools=[get_weather]).run_sync(QUESTION).output
    assert cities == ["Oslo"] and "17" in answer


def test_pydantic_ai_finishes_a_streamed_agent_loop(server, get_weather, cities):
    async def drain(_, events):
        async for _ in events:
            pass

    answer = pydantic_agent(server, tools=[get_weather]).run_sync(QUESTION, event_stream_handler=drain).output
    assert cities == ["Oslo"] and "17" in answer


def test_pydantic_ai_gets_structured_output(server):
    weather = pydantic_agent(server, output_type=Weather).run_sync(REPORT).output
    assert (weather.city, weather.celsius) == ("Bergen", 9)
