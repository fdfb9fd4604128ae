"""An agent's loop over /v1/chat/completions. It needs `pip install openai`."""

import json
import os
from typing import Any

from openai import OpenAI


def get_weather(city: str) -> str:
    print(f"[get_weather: {city}]")
    return json.dumps({"city": city, "celsius": 17})


client = OpenAI(base_url=os.environ.get("ROUSE_URL", "http://127.0.0.1:8000") + "/v1", api_key="none")
parameters = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
tools: list[Any] = [{"type": "function", "function": {"name": "get_weather", "parameters": parameters}}]
messages: list[Any] = [{"role": "user", "content": "What is the weather in Oslo?"}]

while True:
    reply = client.chat.completions.create(model="granite-4.0-350m", messages=messages, tools=tools, temperature=0)
    message = reply.choices[0].message
    messages.append(message)
    if not message.tool_calls:
        break
    for call in message.tool_calls:
        assert call.type == "function"
        result = get_weather(**json.loads(call.function.arguments))
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
print(message.content)
