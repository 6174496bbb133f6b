"""Runs graphs on ONNX Runtime's CUDA provider, using CuPy's stream and memory."""

import itertools
import math
import sys
from collections.abc import Mapping
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from duplexrt.engines.gpu.device import CPU_REMEDY, Gpu
from duplexrt.engines.gpu.graph import InputRanges, has_in_place_cache
from duplexrt.engines.onnx_runtime import DTYPES, Session, create_session_options
from duplexrt.engines.ort_loader import import_onnx_runtime
from duplexrt.engines.protocols import Tensor
from duplexrt.errors import DeviceError

PROVIDER = "CUDAExecutionProvider"
DEVICE_TYPE = "cuda"
NO_CAPTURE_ID = -1
FLASH_ATTENTION, EFFICIENT_ATTENTION, MATH_ATTENTION = 1, 2, 16  # Bits of the `sdpa_kernel` option.
REMEDY = (
    f"uninstall onnxruntime and onnxruntime-gpu, install only onnxruntime-gpu, and check cuDNN, {CPU_REMEDY}"
)

_capture_ids = itertools.count(1)


class OrtCudaBackend:
    def __init__(self, gpu: Gpu) -> None:
        self._ort = import_onnx_runtime()
        if PROVIDER not in self._ort.get_available_providers():
            raise DeviceError(f"this ONNX Runtime has no CUDA provider; {REMEDY}")
        with redirect_stdout(sys.stderr):  # `preload_dlls` prints its warnings to stdout.
            self._ort.preload_dlls()  # Finds cuDNN and cuBLAS in pip's nvidia-* packages, else on the system path.
        self.name = f"ONNX Runtime {self._ort.__version__}"
        self._gpu = gpu

    def load(self, path: Path, ranges: InputRanges) -> "OrtCudaProgram":
        provider_options = {
            "user_compute_stream": str(self._gpu.stream.ptr),
            # The other cached graphs have a Concat of unequal sizes, which release 1.23 cannot capture safely.
            "enable_cuda_graph": str(int(has_in_place_cache(ranges))),
            "cudnn_conv_algo_search": "HEURISTIC",  # The default times every algorithm for each new length.
            # Excludes cuDNN attention, which builds a plan for each new length.
            "sdpa_kernel": str(FLASH_ATTENTION | EFFICIENT_ATTENTION | MATH_ATTENTION),
            "enable_skip_layer_norm_strict_mode": "1",  # Release 1.23 otherwise sums squares in float16.
            "arena_extend_strategy": "kSameAsRequested",
        }
        session = self._ort.InferenceSession(
            path, create_session_options(1), [PROVIDER], [provider_options], enable_fallback=0
        )
        # The provider is listed as available even when loading it fails and the session uses the CPU.
        if session.get_providers()[0] != PROVIDER:
            raise DeviceError(f"ONNX Runtime could not start its CUDA provider; {REMEDY}")
        return OrtCudaProgram(self._gpu, session)


class OrtCudaProgram:
    def __init__(self, gpu: Gpu, session: Session) -> None:
        self._gpu = gpu
        self._session = session

    def create_executor(self) -> "OrtCudaExecutor":
        return OrtCudaExecutor(self._gpu, self._session)


class OrtCudaExecutor:
    def __init__(self, gpu: Gpu, session: Session) -> None:
        self._cupy = gpu.cupy
        self._session = session
        self._binding = session.io_binding()
        names = [output.name for output in session.get_outputs()]
        self._present_names = [name for name in names if name.startswith("present_")]
        self._output_names = [name for name in names if not name.startswith("present_")]
        self._run_options = _create_run_options(NO_CAPTURE_ID)
        self._replay_options = _create_run_options(next(_capture_ids))

    def run(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        for name, tensor in inputs.items():
            self._binding.bind_input(name, *_describe_tensor(tensor))
        for name in self._output_names:
            # Allocated from the provider's arena; replays reuse it.
            self._binding.bind_output(name, DEVICE_TYPE)
        for name in self._present_names:  # Sharing the `past` buffer makes attention append in place.
            self._binding.bind_output(name, *_describe_tensor(inputs[name.replace("present_", "past_")]))
        self._session.run_with_iobinding(self._binding, self._run_options)
        values = self._binding.get_outputs()  # In binding order.
        return {
            name: self._wrap_value(value) for name, value in zip(self._output_names, values, strict=False)
        }

    def replay_graph(self) -> None:
        # ONNX Runtime keeps captures per thread. A thread's first call runs the step three times, which is
        # idempotent because each run writes the same KV rows.
        self._session.run_with_iobinding(self._binding, self._replay_options)

    def _wrap_value(self, value: Any) -> Tensor:
        """Return a CuPy view of the OrtValue `value`, valid until its output name is bound again."""
        shape, dtype, cuda = tuple(value.shape()), DTYPES[value.data_type()], self._cupy.cuda
        memory = cuda.UnownedMemory(value.data_ptr(), math.prod(shape) * dtype.itemsize, value, 0)
        return self._cupy.ndarray(shape, dtype, cuda.MemoryPointer(memory, 0))


def _describe_tensor(tensor: Tensor) -> tuple[Any, ...]:
    """Return the arguments that IOBinding takes after a name."""
    return DEVICE_TYPE, 0, tensor.dtype.type, tensor.shape, tensor.data.ptr


def _create_run_options(capture_id: int) -> Any:
    options = import_onnx_runtime().RunOptions()
    options.add_run_config_entry("gpu_graph_id", str(capture_id))
    return options
