"""Anthropic's client, streaming from /v1/messages. It needs `pip install anthropic`."""

import json
import os
from typing import Any

from anthropic import Anthropic


def get_weather(city: object) -> str:
    print(f"[get_weather: {city}]")
    return json.dumps({"city": city, "celsius": 17})


client = Anthropic(base_url=os.environ.get("ROUSE_URL", "http://127.0.0.1:8000"), api_key="none")
schema = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
tools: list[Any] = [{"name": "get_weather", "description": "The weather in a city now.", "input_schema": schema}]
messages: list[Any] = [{"role": "user", "content": "What is the weather in Oslo?"}]

while True:
    with client.messages.stream(
        model="granite-4.0-350m", messages=messages, tools=tools, max_tokens=200, extra_body={"temperature": 0}
    ) as stream:
        for text in stream.text_stream:
            print(text, end="", flush=True)
        reply = stream.get_final_message()
    if reply.stop_reason != "tool_use":
        break
    calls = [block for block in reply.content if block.type == "tool_use"]
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": get_weather(**call.input)} for call in calls]
    messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]
print()
