"""Whether models of other families finish an agent loop, served with no flag. It prints each conversation."""

import argparse
import json
import sys
import tempfile
import urllib.request
from pathlib import Path

from servers import Json, Server, download, running

MODELS = ["ibm-granite/granite-3.3-2b-instruct", "HuggingFaceTB/SmolLM2-1.7B-Instruct"]
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "get_weather", "description": "The weather in a city now.", "parameters": PARAMETERS}
CELSIUS = {"Oslo": 17, "Lima": 23}
MAX_TURNS = 4


def ask(server: Server, messages: list[Json]) -> Json:
    tools = [{"type": "function", "function": FUNCTION}]
    body = {"model": "model", "messages": messages, "tools": tools, "temperature": 0, "max_tokens": 200}
    with urllib.request.urlopen(f"{server.url}/v1/chat/completions", json.dumps(body).encode()) as response:
        return dict(json.load(response)["choices"][0]["message"])


def finishes(server: Server, opening: list[Json], city: str) -> bool:
    """The answer must have the number that only the tool knows."""
    messages = [*opening, {"role": "user", "content": f"What is the weather in {city}?"}]
    for _ in range(MAX_TURNS):
        messages.append(message := ask(server, messages))
        print(json.dumps(message), flush=True)
        if not message.get("tool_calls"):
            return str(CELSIUS[city]) in message["content"]
        for call in message["tool_calls"]:
            result = {"celsius": CELSIUS.get(json.loads(call["function"]["arguments"])["city"])}
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": json.dumps(result)})
    return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rouse", required=True, help="a release build of rouse")
    parser.add_argument("models", nargs="*", default=MODELS)
    options = parser.parse_args()
    outcomes = []
    for model in options.models:
        command = [options.rouse, "serve", f"model={download(model)}", "--listen", "127.0.0.1:PORT", "--cache-size=0"]
        with tempfile.TemporaryDirectory() as home, running(command, Path(home) / "rouse.log") as server:
            system = {"role": "system", "content": "You are a brief travel assistant."}
            own = [finishes(server, [], "Oslo"), finishes(server, [system], "Lima")]
            print(f"{model}, as {server.status()['models'][0]['tool_format']}: {sum(own)} of {len(own)} loops finished")
            outcomes += own
    sys.exit(not all(outcomes))


if __name__ == "__main__":
    main()
