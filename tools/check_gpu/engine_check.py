"""Skips a GPU engine that is not installed, and otherwise runs the decoder check on it."""

import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

from step_runner import skip_step


def main(target: str) -> int:
    try:
        from decoder_check import check_decoder

        from duplexrt.engines.gpu import ort_cuda_backend
        from duplexrt.engines.gpu.device import open_gpu
        from duplexrt.engines.ort_loader import import_onnx_runtime
        from duplexrt.errors import DeviceError
    except ModuleNotFoundError as error:
        skip_step(f"duplexrt or one of its dependencies is not installed: {error}")
    if target != "cuda" and not find_spec("tensorrt"):
        skip_step("tensorrt is not installed")
    if (
        target != "tensorrt"
        and ort_cuda_backend.PROVIDER not in import_onnx_runtime().get_available_providers()
    ):
        skip_step("onnxruntime-gpu is not installed")
    try:
        open_gpu()
    except DeviceError as error:
        skip_step(str(error))
    with tempfile.TemporaryDirectory() as directory:
        return 0 if check_decoder(target, Path(directory)) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
