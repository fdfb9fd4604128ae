"""The table of crates in docs/architecture.md, against `cargo metadata`."""

import json
import re
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


def folder_of(path):
    """As the page writes it. The binary's manifest is at the root, and its code in src/."""
    return "src/" if Path(path) == ROOT else f"{Path(path).relative_to(ROOT)}/"


def top(folder):
    return folder.split("/")[0]


@pytest.fixture(scope="module")
def crates():
    """By folder, its dependencies within the workspace."""
    metadata = subprocess.check_output(["cargo", "metadata", "--no-deps", "--format-version=1"], cwd=ROOT)
    return {
        folder_of(Path(crate["manifest_path"]).parent): [it for it in crate["dependencies"] if "path" in it]
        for crate in json.loads(metadata)["packages"]
    }


@pytest.fixture(scope="module")
def table():
    """By folder, the names in its last two columns."""
    page = (ROOT / "docs" / "architecture.md").read_text()
    rows = re.findall(r"^\| `(\S+/)` \|[^|]+\|([^|]*)\|([^|]*)\|$", page, re.MULTILINE)
    return {folder: [set(cell.replace(",", " ").split()) for cell in cells] for folder, *cells in rows}


def test_the_page_lists_every_crate_with_what_it_uses(crates, table):
    real = {
        folder: {it["name"].removeprefix("rouse-") for it in dependencies if it["kind"] != "dev"}
        for folder, dependencies in crates.items()
    }
    assert {folder: uses for folder, (uses, _) in table.items()} == real


def test_no_crate_or_its_tests_use_a_folder_that_they_may_not(crates, table):
    def is_allowed(user, used):
        _, may_use = table[f"{top(user)}/"]
        return may_use == {"all"} or top(used) in may_use | {top(user)}

    edges = [(folder, folder_of(it["path"])) for folder, dependencies in crates.items() for it in dependencies]
    assert edges and [edge for edge in edges if not is_allowed(*edge)] == []
