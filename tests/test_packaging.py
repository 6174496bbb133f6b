"""The lock file, a plain pip install, the Jetson installer and the systemd unit."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers.cli import run_cli, write_wav

from duplexrt import load_config

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
LOCK_PATH = ROOT / "requirements.lock"


@pytest.mark.parametrize("machine", ["x86_64", "aarch64"])
@pytest.mark.parametrize("python_version", ["3.10", "3.11", "3.12", "3.13"])
def test_lock_pins_a_wheel_for_every_runtime_dependency(machine, python_version):
    command = [
        Path(sys.executable).with_name("uv"),
        "pip",
        "compile",
        "pyproject.toml",
        "--constraint",
        LOCK_PATH,
    ]
    command += ["--extra=brain", "--extra=cuda12", "--extra=cuda13", "--group=build", "--only-binary=:all:"]
    command += [f"--python-version={python_version}", f"--python-platform={machine}-manylinux_2_35"]
    result = subprocess.run(
        [*command, "--no-header", "--no-annotate"], cwd=ROOT, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert len(result.stdout.split()) > 50
    assert set(result.stdout.split()) <= set(LOCK_PATH.read_text().split())


def test_lock_names_no_registry():
    assert not re.search("://|--", LOCK_PATH.read_text())


def test_pip_install_from_git_url_talks_outside_checkout_without_pytorch(tmp_path, bundle, synthesize_user):
    venv = tmp_path / "venv"
    subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    install_command = [venv / "bin/pip", "install", "--no-compile", f"git+{ROOT.as_uri()}"]
    # tools/test.sh builds CUDA.
    subprocess.run(install_command, env=os.environ | {"CUDACXX": "none"}, check=True)
    assert not list(venv.glob("lib/*/site-packages/torch*"))
    assert list(venv.glob("lib/*/site-packages/duplexrt/_kernels.pyi"))
    question = write_wav(tmp_path / "question.wav", synthesize_user("What is the capital of France?"))
    environment = {name: os.environ[name] for name in ("HOME", "XDG_CACHE_HOME") if name in os.environ}
    assert "Paris" in run_cli(
        "talk", question, program=[venv / "bin/duplexrt"], cwd=tmp_path, env=environment
    )


def test_systemd_accepts_unit(tmp_path):
    unit = tmp_path / "duplexrt.service"
    unit.write_text((ROOT / "tools" / unit.name).read_text().replace("@VENV@", sys.prefix))
    result = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.fixture
def run_jetson_installer(tmp_path):
    """Run the installer with shell scripts in place of the programs that it calls. Returns it and their calls."""

    def run_installer(*options, **script_overrides):
        scripts = {
            "tools/install.sh": "",
            "tools/install-ort-gpu.sh": script_overrides.get("install_ort_gpu", ""),
            ".venv/bin/pip": "",
            ".venv/bin/python": f"echo {tmp_path}",
            ".venv/bin/duplexrt": script_overrides.get("duplexrt", ""),
            "bin/python3": script_overrides.get("jetpack_python", "echo /usr/lib/tensorrt"),
            "bin/nvcc": "echo release 12.6",
            "bin/sudo": "",
            "bin/systemctl": "",
        }
        for name, body in scripts.items():
            (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f'#!/bin/sh\necho "{path.name} $*" >>{tmp_path}/calls\n{body}\n')
            path.chmod(0o755)
        for name in "install-jetson.sh", "duplexrt.service":
            shutil.copy(ROOT / "tools" / name, tmp_path / "tools")
        environment = {
            "PATH": f"{tmp_path}/bin:{os.defpath}",
            "HOME": tmp_path,
            "USER": "kiosk",
            "TEGRA_RELEASE_FILE": tmp_path / "bin/nvcc",
            "JETPACK_PYTHON": tmp_path / "bin/python3",
        }
        installer = tmp_path / "tools/install-jetson.sh"
        result = subprocess.run([installer, *options], env=environment, capture_output=True, text=True)
        return result, (tmp_path / "calls").read_text()

    return run_installer


def test_jetson_installer_uses_lock_checks_sound_and_starts_service(run_jetson_installer):
    result, calls = run_jetson_installer("--service")
    assert result.returncode == 0, result.stderr
    assert re.search(r"pip install --constraint requirements.lock cupy-cuda1[23]x", calls)
    assert re.search(r"duplexrt doctor --config \S+\n", calls)
    assert "systemctl --user restart duplexrt" in calls


@pytest.mark.parametrize(("install_ort_gpu", "compute"), [("", "hybrid"), ("exit 1", "tensorrt")])
def test_jetson_installer_prefers_hybrid_target(run_jetson_installer, tmp_path, install_ort_gpu, compute):
    assert run_jetson_installer(install_ort_gpu=install_ort_gpu)[0].returncode == 0
    assert load_config(tmp_path / ".config/duplexrt/config.toml").devices.compute == compute


def test_jetson_installer_for_image_runs_no_model(run_jetson_installer):
    result, calls = run_jetson_installer("--packages-only")
    assert result.returncode == 0, result.stderr
    assert "install.sh mic\n" in calls
    assert "install-ort-gpu.sh" in calls
    assert "duplexrt" not in calls


def test_jetson_installer_stops_when_tensorrt_import_fails(run_jetson_installer):
    result, calls = run_jetson_installer(jetpack_python="echo ImportError: libnvdla_compiler.so >&2; exit 1")
    assert result.returncode == 1
    assert "cannot import tensorrt" in result.stderr
    assert "nvidia-l4t-dla-compiler" in result.stderr
    assert "duplexrt export" not in calls


def test_jetson_installer_starts_no_service_when_doctor_fails(run_jetson_installer):
    result, calls = run_jetson_installer("--service", duplexrt='[ "$1" != doctor ]')
    assert result.returncode == 1
    assert "marked FAIL" in result.stderr
    assert "systemctl" not in calls
