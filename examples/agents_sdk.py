"""The OpenAI Agents SDK, streaming from /v1/responses. It needs `pip install openai-agents`."""

import asyncio
import json
import os

from agents import Agent, ModelSettings, OpenAIResponsesModel, Runner, function_tool, set_tracing_disabled
from openai import AsyncOpenAI


@function_tool
def get_weather(city: str) -> str:
    """The weather in a city now."""
    print(f"[get_weather: {city}]")
    return json.dumps({"city": city, "celsius": 17})


async def main() -> None:
    # The SDK would otherwise send its traces to OpenAI.
    set_tracing_disabled(True)
    client = AsyncOpenAI(base_url=os.environ.get("ROUSE_URL", "http://127.0.0.1:8000") + "/v1", api_key="none")
    model = OpenAIResponsesModel("granite-4.0-350m", client)
    agent = Agent(name="Forecaster", model=model, tools=[get_weather], model_settings=ModelSettings(temperature=0))

    async for event in Runner.run_streamed(agent, "What is the weather in Oslo?").stream_events():
        if event.type == "raw_response_event" and event.data.type == "response.output_text.delta":
            print(event.data.delta, end="", flush=True)
    print()


asyncio.run(main())
