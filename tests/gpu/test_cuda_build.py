import os
import re
import shutil
import subprocess
import sys

import pytest
from helpers.cli import run_cli_expect_error, write_wav
from helpers.harness import make_silence
from kernel_check import KERNELS_DIRECTORY, SCRIPT_DIRECTORY

needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is not installed")
NO_GPU_ENVIRONMENT = os.environ | {"CUDA_VISIBLE_DEVICES": ""}


@needs_nvcc
@pytest.mark.parametrize(
    "source",
    [*sorted(KERNELS_DIRECTORY.glob("cuda/*.cu")), SCRIPT_DIRECTORY / "harness.cu"],
    ids=lambda path: path.name,
)
def test_kernels_compile_for_orin_hopper_and_thor_without_spills(source, tmp_path):
    targets = [f"-gencode=arch=compute_{number},code=sm_{number}" for number in (87, 90, 110)]
    options = [
        "-std=c++17",
        "-O3",
        "-Xptxas=-v",
        "-Werror=all-warnings",
        f"-I{KERNELS_DIRECTORY}",
        "-o",
        tmp_path / "k.o",
    ]
    log = subprocess.run(
        ["nvcc", *targets, *options, "-c", source], capture_output=True, text=True, check=True
    ).stderr
    usage = re.findall(r"(\d+) bytes (?:stack frame|spill)", log)
    assert set(usage) == ({"0"} if "launch_kernel(" in source.read_text() else set())


@needs_nvcc
def test_cuda_module_imports_without_driver_and_rejects_host_arrays():
    program = "import numpy, duplexrt._cuda_kernels as k; k.KvWindow(numpy.zeros(1), [], 1, 0)"
    assert (
        "must be a CuPy array"
        in subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
    )


@pytest.mark.parametrize("device", ["cuda", "tensorrt"])
def test_talk_without_gpu_fails_before_export_and_names_remedy(device, tmp_path):
    wav_path = write_wav(tmp_path / "quiet.wav", make_silence(1))
    message = run_cli_expect_error(
        "talk", wav_path, "--device", device, env=NO_GPU_ENVIRONMENT | {"XDG_CACHE_HOME": str(tmp_path)}
    )
    assert "GPU" in message
    assert "--device cpu" in message
    assert not list(tmp_path.glob("duplexrt/bundles/*"))


def test_talk_rejects_device_other_than_bundle_target(bundle, tensorrt_bundle, tmp_path):
    wav_path = write_wav(tmp_path / "quiet.wav", make_silence(1))
    assert "--target tensorrt" in run_cli_expect_error(
        "talk", wav_path, "--bundle", bundle.directory, "--device", "tensorrt"
    )
    assert "GPU" in run_cli_expect_error(
        "talk", wav_path, "--bundle", tensorrt_bundle.directory, env=NO_GPU_ENVIRONMENT
    )
