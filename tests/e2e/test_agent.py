"""The official client's agent loop, from zero workers, with the model in MinIO."""

import json
import os

import openai
import pytest
from conftest import serve
from support import eventually

PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "get_weather", "description": "The weather in a city now.", "parameters": PARAMETERS},
    }
]


def plain(client, **request):
    return client.chat.completions.create(**request).choices[0]


def streamed(client, **request):
    with client.chat.completions.stream(**request) as stream:
        return stream.get_final_completion().choices[0]


@pytest.mark.parametrize("ask", [plain, streamed])
def test_an_agent_loop_wakes_the_model_and_the_worker_then_exits(ask, minio, tmp_path):
    with serve(tmp_path, "--release-after", "2s", source="s3://models/granite", environment=minio) as server:
        assert server.status()["workers"] == []
        messages = [{"role": "user", "content": "What is the weather in Oslo?"}]
        request = {"model": "granite", "messages": messages, "tools": TOOLS, "temperature": 0}

        first = ask(server.client, **request)
        [worker] = server.status()["workers"]
        [call] = first.message.tool_calls
        assert (first.finish_reason, call.function.name) == ("tool_calls", "get_weather")
        assert json.loads(call.function.arguments) == {"city": "Oslo"}

        messages += [first.message, {"role": "tool", "tool_call_id": call.id, "content": '{"celsius": 17}'}]
        answer = ask(server.client, **request)
        assert answer.finish_reason == "stop" and "17" in answer.message.content

        eventually("the worker to exit", lambda: not server.status()["workers"])
        with pytest.raises(ProcessLookupError):
            os.kill(worker["pid"], 0)
        assert "exit status: 0" in server.log.read_text()
        assert ask(server.client, **request).message.content == answer.message.content


def test_a_missing_bucket_is_an_error_that_the_client_understands(minio, tmp_path):
    with serve(tmp_path, source="s3://absent/granite", environment=minio) as server:
        with pytest.raises(openai.InternalServerError, match="the bucket `absent` does not exist"):
            plain(server.client, model="granite", messages=[{"role": "user", "content": "Hello"}])
        assert [model.id for model in server.client.models.list()] == ["granite"]
