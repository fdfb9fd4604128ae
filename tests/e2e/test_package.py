"""What scripts/package makes of the binary, as somebody who downloads it meets it."""

import subprocess
import tarfile

import pytest
from support import ENVIRONMENT, ROUSE
from test_readme import ROOT, check_tool_call, follow

IMAGE = "registry.example.com/team/rouse"


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    subprocess.run([ROOT / "scripts" / "package", folder, ROUSE], env=ENVIRONMENT | {"IMAGE": IMAGE}, check=True)
    subprocess.run(["shasum", "--check", "SHA256SUMS"], cwd=folder, check=True)
    return folder


def unpack(release, pattern, folder):
    [path] = release.glob(pattern)
    with tarfile.open(path) as archive:
        archive.extractall(folder, filter="data")
    [top] = folder.iterdir()
    return top


def test_the_unpacked_archive_serves_a_tool_call_by_its_own_readme(release, tmp_path):
    top = unpack(release, "*.tar.gz", tmp_path)
    assert "Apache License" in (top / "LICENSE").read_text()
    for script in ["rouse.bash", "_rouse", "rouse.fish"]:
        assert "park-after" in (top / "completions" / script).read_text()
    assert ".symtab" not in subprocess.check_output(["readelf", "--sections", top / "rouse"], text=True)
    with follow(top / "README.md", top / "rouse", tmp_path) as (_, run):
        check_tool_call(run("curl"))


def test_the_packaged_chart_names_the_release_s_image_and_has_the_crds(release, tmp_path):
    chart = unpack(release, "*.tgz", tmp_path)
    assert f"\n  repository: {IMAGE}\n" in (chart / "values.yaml").read_text()
    assert (chart / "files" / "crds.yaml").read_text() == subprocess.check_output([ROUSE, "crds"], text=True)
