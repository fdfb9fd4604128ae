"""The binary with NVIDIA's own NVRTC and cuBLASLt, which need no GPU. ROUSE_NVIDIA is where their wheels are unpacked.

Each run has a mount namespace of its own, with /usr/local and the loader's cache as a CUDA runtime image has them.
"""

import json
import os
import platform
import re
import subprocess
import tempfile
from pathlib import Path

import pytest
from support import ROUSE

ROOT = Path(__file__).parents[2]
NVIDIA = Path(os.environ["ROUSE_NVIDIA"])
TARGET = f"targets/{platform.machine()}-linux/lib"
VERSIONS = {12: {"nvrtc": "12.8", "cublaslt": "12.8.4"}, 13: {"nvrtc": "13.0", "cublaslt": "13.1.0"}}
# A block's static shared memory, on every GPU. No kernel is launched with dynamic shared memory.
SHARED_BYTES = 48 << 10
REGISTERS = 64 << 10


@pytest.fixture
def image():
    # Beside the libraries, so that they can be linked instead of copied.
    with tempfile.TemporaryDirectory(dir=NVIDIA) as folder:
        (Path(folder) / "local").mkdir()
        yield Path(folder)


def install(image, major):
    """A runtime image has no name without a version: only a link by the major one."""
    toolkit = image / "local" / f"cuda-{VERSIONS[major]['nvrtc']}"
    (toolkit / TARGET).mkdir(parents=True)
    (toolkit / "lib64").symlink_to(TARGET)
    for name in [f"libnvrtc.so.{major}", f"libcublasLt.so.{major}", f"libnvrtc-builtins.so.{VERSIONS[major]['nvrtc']}"]:
        (library,) = (NVIDIA / "nvidia").rglob(name)
        (toolkit / TARGET / f"{name}.0.1").hardlink_to(library)
        (toolkit / TARGET / name).symlink_to(f"{name}.0.1")
    for name in ["cuda", f"cuda-{major}"]:
        (image / "local" / name).unlink(missing_ok=True)
        (image / "local" / name).symlink_to(toolkit.name)


def doctor(image, *flags, registered=True, environment=None):
    (image / "ld.so.conf").write_text(f"/usr/local/cuda/{TARGET}\n" if registered else "")
    script = """
        mount --no-mtab --bind "$0/local" /usr/local
        ldconfig -X -i -f "$0/ld.so.conf" -C "$0/ld.so.cache"
        mount --no-mtab --bind "$0/ld.so.cache" /etc/ld.so.cache
        exec "$@"
    """
    command = ["unshare", "--mount", "sh", "-ec", script, image, ROUSE, "doctor", "--json", *flags]
    own = {"PATH": "/usr/bin:/usr/sbin:/bin:/sbin", "HOME": str(image), "CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(command, env=own | (environment or {}), stdout=subprocess.PIPE)
    report = json.loads(result.stdout)
    assert (result.returncode == 0) == (report["error"] is None)
    return report


def versions(report):
    return {name: report[name].get("version") for name in ["nvrtc", "cublaslt"]}


def kernels_in_sources():
    """The most threads in a block of each. Those that name no bound are launched with at most 256."""
    text = "".join(path.read_text() for path in (ROOT / "runtime/cuda/kernels").glob("*.cu"))
    found = re.findall(r"__global__ void (?:__launch_bounds__\((\d+)\) )?(\w+)\(", text)
    assert len(found) == text.count("__global__") > 0
    return {name: int(bound or 256) for bound, name in found}


@pytest.mark.parametrize("major", VERSIONS)
def test_every_kernel_compiles_for_each_gpu_without_spilling_and_fits_it(image, major):
    install(image, major)
    architectures, threads = ["sm_80", "sm_89", "sm_90"], kernels_in_sources()
    report = doctor(image, "--compile", ",".join(architectures))
    assert report["error"] is None and versions(report) == VERSIONS[major]
    compiled = sorted((kernel["architecture"], kernel["name"]) for kernel in report["kernels"])
    assert compiled == [(architecture, name) for architecture in architectures for name in sorted(threads)]
    for kernel in report["kernels"]:
        assert kernel["spilled_bytes"] == 0 and kernel["shared_bytes"] <= SHARED_BYTES, kernel
        assert 0 < kernel["registers"] * threads[kernel["name"]] <= REGISTERS, kernel
        # Beyond this, the driver enlarges the stack of every thread that the GPU can hold.
        assert kernel["stack_bytes"] < 1024, kernel
    most = {key: max(kernel[key] for kernel in report["kernels"]) for key in ["registers", "shared_bytes"]}
    assert most["shared_bytes"] > 0
    print(f"{len(compiled)} kernels, at most {most}")


@pytest.mark.parametrize("registered", [True, False])
@pytest.mark.parametrize("major", VERSIONS)
def test_the_doctor_finds_the_libraries_whether_the_loader_knows_them_or_not(image, major, registered):
    install(image, major)
    report = doctor(image, registered=registered)
    assert report["error"] is None and versions(report) == VERSIONS[major]
    folder = f"/usr/local/cuda/{TARGET if registered else 'lib64'}"
    assert report["nvrtc"]["path"] == f"{folder}/libnvrtc.so.{major}"
    assert report["cublaslt"]["path"] == f"{folder}/libcublasLt.so.{major}"
    assert report["device"] == "cpu"


@pytest.mark.parametrize(("driver", "major"), [(12040, 12), (13000, 13)])
def test_of_two_toolkits_it_takes_the_newest_that_the_driver_runs(image, driver, major):
    install(image, 12)
    install(image, 13)
    source = f"int cuDriverGetVersion(int* v) {{ *v = {driver}; return 0; }} int cuInit(unsigned f) {{ return 100; }}"
    subprocess.run(["cc", "-shared", "-xc", "-", "-o", image / "libcuda.so.1"], input=source, text=True, check=True)
    report = doctor(image, "--compile", "sm_89", environment={"LD_LIBRARY_PATH": str(image)})
    assert report["error"] is None and versions(report) == VERSIONS[major]


def test_without_cuda_it_says_what_is_missing(image):
    report = doctor(image, "--device", "cuda")
    assert "no GPU can be used" in report["error"]
    assert "libnvrtc.so.12" in report["nvrtc"]["error"] and "LD_LIBRARY_PATH" in report["cublaslt"]["error"]


def test_the_binary_is_small_and_has_nothing_of_the_stand_in(image):
    subprocess.run(["strip", "-o", image / "rouse", ROUSE], check=True)
    binary = (image / "rouse").read_bytes()
    print(f"{len(binary) / 2**20:.1f} MiB")
    assert len(binary) < 60 << 20
    assert b"mma.sync.aligned" in binary and b"STANDIN_" not in binary
    tree = ["cargo", "tree", "--locked", "--edges", "normal,build", "--package", "rouse"]
    crates = subprocess.run(tree, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert "rouse-cuda v" in crates and "standin" not in crates
