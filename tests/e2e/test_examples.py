"""Each program of examples/, against a model that is asleep. tests/cluster applies the manifest for Kubernetes."""

import subprocess
import sys
from pathlib import Path

import pytest
from conftest import start
from support import ENVIRONMENT, ROUSE

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def asleep(tmp_path):
    with start([ROUSE, "serve", "-f", EXAMPLES / "models.yaml"], tmp_path) as server:
        assert server.status()["workers"] == []
        yield server


@pytest.mark.parametrize("program", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.stem)
def test_it_calls_the_tool_and_answers_with_its_result(program, asleep):
    """Those that stream print nothing but deltas, so their answer has come that way."""
    environment = ENVIRONMENT | {"ROUSE_URL": asleep.url}
    output = subprocess.check_output([sys.executable, program], env=environment, text=True, timeout=120)
    _, answer = output.split("[get_weather: Oslo]\n")
    assert "17" in answer


def test_the_second_model_of_the_manifests_answers_to_its_alias(asleep):
    [text] = asleep.client.embeddings.create(model="embeddings", input="Oslo").data
    assert len(text.embedding) == 384
