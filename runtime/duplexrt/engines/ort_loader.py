"""Imports ONNX Runtime on first use, with telemetry off, after checking that the import cannot abort."""

import os
import platform
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from duplexrt.errors import DeviceError

OFFLINE_CPUS_PATH = Path("/sys/devices/system/cpu/offline")
DISTRIBUTIONS = "onnxruntime", "onnxruntime-gpu"
# On Arm, earlier releases size a table by the online core count and index it by Linux CPU id.
MIN_VERSION_FOR_OFFLINE_CPUS = (1, 27)


def check_offline_cpus() -> None:
    """Raise DeviceError if the installed ONNX Runtime would abort the process at import."""
    if platform.machine() != "aarch64" or not OFFLINE_CPUS_PATH.exists():
        return
    offline_cpus = OFFLINE_CPUS_PATH.read_text().strip()
    if not offline_cpus:
        return
    for name in DISTRIBUTIONS:
        for distribution in metadata.distributions(name=name):
            if tuple(map(int, distribution.version.split(".")[:2])) < MIN_VERSION_FOR_OFFLINE_CPUS:
                raise DeviceError(
                    f"CPU cores {offline_cpus} are offline, and {name} {distribution.version} aborts on Arm "
                    "unless all cores are online; choose a power mode that enables every core, such as MAXN "
                    "(`sudo nvpmodel -m N`, with N from /etc/nvpmodel.conf), and reboot if it asks"
                )


@cache
def import_onnx_runtime() -> Any:
    check_offline_cpus()
    # Official builds upload telemetry unless this precedes the import.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime as ort

    ort.disable_telemetry_events()
    memory_info = ort.OrtMemoryInfo(
        "Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT
    )
    ort.create_and_register_allocator(memory_info, None)
    return ort
