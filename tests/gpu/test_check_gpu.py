"""`tools/check_gpu`, run as a user runs it, with the CPU fakes installed in each of its processes."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import fakes
from helpers.tiny_models import write_chat_model
from kernel_check import SCRIPT_DIRECTORY
from rich.progress import Progress
from step_runner import StepRunner

from duplexrt.bundles.profile import load_profile
from duplexrt_export.checkpoints.download import download_model

SITE_CUSTOMIZE = """
import sys

if sys.orig_argv[1].endswith("kernel_check.py"):
    import fakes

    sys.modules["cupy"] = fakes.create_numpy_cupy()
elif sys.orig_argv[1].endswith("_check.py") or "duplexrt_tools" in sys.orig_argv:
    import fakes
    import pytest

    fakes.install_fakes(pytest.MonkeyPatch(), {cuda_module_path!r})
"""
CONFIG = """
facts = ["The capital of France is Paris."]
models = { language_model = "chat", recogniser = "openai/whisper-tiny", listener = "vad" }
"""


def read_statuses(report_path):
    return dict(re.findall(r"^\| (.+) \| (ok|skipped|FAIL) \|", report_path.read_text(), re.MULTILINE))


def test_check_gpu_runs_every_step_and_continues_after_failure(tmp_path, cuda_module_path, bundle):
    download_model("recogniser", "openai/whisper-tiny", load_profile("default"), Progress(disable=True))
    write_chat_model(tmp_path / "chat")
    (tmp_path / "good.toml").write_text(CONFIG)
    (tmp_path / "bad.toml").write_text('models.language_model = "./absent"')
    (tmp_path / "sitecustomize.py").write_text(SITE_CUSTOMIZE.format(cuda_module_path=str(cuda_module_path)))
    (nvcc := tmp_path / "nvcc").write_text(f'#!/bin/sh\nshift 2\nexec {shlex.join(fakes.COMPILER)} "$@"\n')
    nvcc.chmod(0o755)
    environment = os.environ | {
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
        "PYTHONPATH": f"{tmp_path}:{Path(__file__).parent}:{os.environ.get('PYTHONPATH', tmp_path)}",
        "CUDACXX": "none",
    }
    options = "--engine", "cuda", "--profile", "zh", "--config", "bad.toml", "good.toml"
    result = subprocess.run([sys.executable, SCRIPT_DIRECTORY, *options], cwd=tmp_path, env=environment)
    report = (tmp_path / "gpu-report.md").read_text()
    assert read_statuses(tmp_path / "gpu-report.md") == {
        "kernels": "ok",
        "build": "ok",
        "cuda: engine": "ok",
        "cuda: zh: export": "skipped",
        "cuda: bad.toml: export": "FAIL",
        "cuda: good.toml: export": "ok",
        "cuda: good.toml: outputs and step times": "ok",
        "cuda: good.toml: conversation": "ok",
    }, report
    assert result.returncode == 1
    assert re.search(r"language model .* on Emulator .* ms for a token, .*% from the CPU's result", report)
    assert "assistant: The capital of France is Paris." in report
    for stage in "transcript", "turn", "text", "audio":  # Their order depends on the machine's load.
        assert re.search(rf"end of speech: .*\b{stage} \d+", report)


def test_step_runner_reports_crash_and_timeout_and_continues(tmp_path):
    runner = StepRunner(report_path := tmp_path / "report.md", os.environ, timeout_s=3600)
    runner.run_step("crash", "-c", "import os; os.kill(os.getpid(), 9)")
    runner.run_step("next", "-c", "print('done')")
    assert read_statuses(report_path) == {"crash": "FAIL", "next": "ok"}
    assert "SIGKILL" in report_path.read_text()
    assert runner.print_summary() == 1
    runner = StepRunner(report_path, os.environ, timeout_s=0.1)
    assert runner.run_step("hang", "-c", "import signal; signal.pause()") == "FAIL"
    assert "timed out after 0.1 s" in report_path.read_text()


def test_step_runner_fails_when_every_check_is_skipped(tmp_path):
    runner = StepRunner(tmp_path / "report.md", os.environ | {"CUDA_VISIBLE_DEVICES": ""}, timeout_s=3600)
    assert runner.run_step("kernels", SCRIPT_DIRECTORY / "kernel_check.py") == "skipped"
    assert runner.run_step("cuda: engine", SCRIPT_DIRECTORY / "engine_check.py", "cuda") == "skipped"
    assert "Nothing was checked" in runner.print_summary()
