"""An Arm board with offline cores, simulated in the command's own process."""

import sys

import pytest
from helpers.cli import run_cli_expect_error, start_cli, write_wav
from helpers.harness import make_silence

from duplexrt.engines import ort_loader

SIMULATED_BOARD = """
import pathlib, platform, sys

sys.modules["onnxruntime"] = None  # Importing it fails, as it would abort on the board.
platform.machine = lambda: "aarch64"
from duplexrt.engines import ort_loader
from duplexrt_tools.cli import main

ort_loader.OFFLINE_CPUS_PATH = pathlib.Path("offline")
sys.exit(main())
"""
PROGRAM = [sys.executable, "-c", SIMULATED_BOARD]


def write_board_files(directory, offline_cpus, ort_version):
    (directory / "offline").write_text(f"{offline_cpus}\n")
    (metadata_directory := directory / f"onnxruntime_gpu-{ort_version}.dist-info").mkdir()
    (metadata_directory / "METADATA").write_text(f"Name: onnxruntime-gpu\nVersion: {ort_version}\n")


@pytest.mark.parametrize(
    "command", ["export -o bundle", "talk silence.wav", "demo", "serve --port 0", "bench"]
)
def test_command_names_offline_cores_and_remedy(command, bundle, tmp_path):
    write_board_files(tmp_path, "8-11", "1.23.0")
    write_wav(tmp_path / "silence.wav", make_silence(0.1))
    message = run_cli_expect_error(*command.split(), program=PROGRAM, cwd=tmp_path)
    assert "cores 8-11 are offline" in message
    assert "nvpmodel" in message


def test_doctor_reports_offline_cores_and_continues(tmp_path):
    write_board_files(tmp_path, "8-11", "1.23.0")
    report = start_cli("doctor", "--no-sound", program=PROGRAM, cwd=tmp_path).communicate()[0]
    assert "FAIL  machine          CPU cores 8-11 are offline" in report
    assert "packages" in report


@pytest.mark.parametrize(
    ("machine", "offline_cpus", "ort_version", "is_rejected"),
    [
        ("aarch64", "4-7", "1.26.0", True),
        ("aarch64", "4-7", "1.27.0", False),
        ("aarch64", "", "1.23.2", False),
        ("x86_64", "4-7", "1.23.2", False),
    ],
)
def test_check_rejects_only_affected_boards(
    machine, offline_cpus, ort_version, is_rejected, tmp_path, monkeypatch
):
    write_board_files(tmp_path, offline_cpus, ort_version)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(ort_loader, "DISTRIBUTIONS", ["onnxruntime-gpu"])
    monkeypatch.setattr(ort_loader, "OFFLINE_CPUS_PATH", tmp_path / "offline")
    monkeypatch.setattr(ort_loader.platform, "machine", lambda: machine)
    if is_rejected:
        with pytest.raises(ort_loader.DeviceError, match=ort_version):
            ort_loader.check_offline_cpus()
    else:
        assert ort_loader.check_offline_cpus() is None
