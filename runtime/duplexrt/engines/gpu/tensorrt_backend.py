"""Runs TensorRT engines. It uses only the API that is common to TensorRT 10.3 and 11."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from duplexrt.engines.gpu.device import CPU_REMEDY, Gpu, require_module
from duplexrt.engines.gpu.graph import InputRanges
from duplexrt.engines.gpu.tensorrt_builder import EngineCache
from duplexrt.engines.protocols import Tensor
from duplexrt.errors import DeviceError

MIN_VERSION = (10, 3)


class TensorRtBackend:
    def __init__(self, gpu: Gpu) -> None:
        self._trt = require_module(
            "tensorrt", "on a Jetson run tools/install-jetson.sh, elsewhere `pip install tensorrt`"
        )
        self.name = f"TensorRT {self._trt.__version__}"
        if tuple(map(int, self._trt.__version__.split(".")[:2])) < MIN_VERSION:
            raise DeviceError(f"{self.name} is too old; install 10.3 (JetPack 6.2) or later, {CPU_REMEDY}")
        self._gpu = gpu
        self._engine_cache = EngineCache(self._trt, gpu.name)
        self._runtime = self._trt.Runtime(self._engine_cache.logger)

    def load(self, path: Path, ranges: InputRanges) -> "TensorRtProgram":
        engine = self._engine_cache.load(path, ranges, self._runtime.deserialize_cuda_engine)
        return TensorRtProgram(self._trt, self._gpu, engine, ranges, self._engine_cache)


class TensorRtProgram:
    """All execution contexts of an engine run on one stream, so they share scratch memory and output buffers."""

    def __init__(
        self, trt: Any, gpu: Gpu, engine: Any, ranges: InputRanges, engine_cache: EngineCache
    ) -> None:
        self.gpu = gpu
        self.require_success = engine_cache.require_success
        self._trt = trt
        self._engine = engine
        self._scratch = gpu.allocate_zeros(max(engine.device_memory_size_v2, 1), np.uint8)
        context = self._create_context()
        for name, input_range in ranges.items():
            self.require_success(
                context.set_input_shape(name, input_range.max_shape), f"set the shape of {name}"
            )
        names = map(engine.get_tensor_name, range(engine.num_io_tensors))
        self.outputs = {
            name: gpu.allocate_zeros(
                math.prod(context.get_tensor_shape(name)), trt.nptype(engine.get_tensor_dtype(name))
            )
            for name in names
            if name not in ranges
        }

    def create_executor(self) -> "TensorRtExecutor":
        return TensorRtExecutor(self, self._create_context())

    def _create_context(self) -> Any:
        context = self._engine.create_execution_context(
            self._trt.ExecutionContextAllocationStrategy.USER_MANAGED
        )
        self.require_success(context is not None, "create a context")
        context.set_device_memory(self._scratch.data.ptr, self._scratch.nbytes)
        return context


class TensorRtExecutor:
    """Owns an execution context, since a CUDA graph is valid only while its context's shapes are unchanged."""

    def __init__(self, program: TensorRtProgram, context: Any) -> None:
        self._program = program
        self._context = context
        self._stream = program.gpu.stream
        self._cuda_graph: Any = None

    def run(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        context, require_success = self._context, self._program.require_success
        for name, tensor in inputs.items():
            require_success(context.set_input_shape(name, tensor.shape), f"set the shape of {name}")
        outputs = {}
        for name, buffer in self._program.outputs.items():
            shape = tuple(context.get_tensor_shape(name))
            outputs[name] = buffer[: math.prod(shape)].reshape(shape)
        for name, tensor in {**inputs, **outputs}.items():
            require_success(context.set_tensor_address(name, tensor.data.ptr), f"bind {name}")
        self._enqueue_inference()
        return outputs

    def replay_graph(self) -> None:
        # The first run with new shapes does work that cannot be captured, so the second run is captured.
        if self._cuda_graph is None:
            self._stream.begin_capture()
            try:
                self._enqueue_inference()
            finally:
                cuda_graph = self._stream.end_capture()
            self._cuda_graph = cuda_graph
        self._cuda_graph.launch(self._stream)

    def _enqueue_inference(self) -> None:
        self._program.require_success(self._context.execute_async_v3(self._stream.ptr), "run")
