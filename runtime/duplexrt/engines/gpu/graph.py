"""The backend-independent GPU engine: input buffers at fixed addresses, KV caches and the captured decode step."""

import math
import weakref
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

import msgspec
import numpy as np

from duplexrt._kernels import KvWindow
from duplexrt.engines.gpu.device import Gpu
from duplexrt.engines.protocols import (
    MAX_UNITS,
    NEW_ROWS,
    SLOTS,
    DecoderSpec,
    Engine,
    Graph,
    InputRange,
    Kernels,
    Tensor,
    get_cache_buffers,
    get_cache_names,
    get_ranges_path,
)
from duplexrt.utils.arrays import Array

CAPACITY_STEP_TOKENS = 16  # Keeps each layer's buffer on the 256-byte boundary that TensorRT requires.

InputRanges = dict[str, InputRange]


def has_kv_cache(ranges: InputRanges) -> bool:
    return get_cache_names(0)[0] in ranges


def has_in_place_cache(ranges: InputRanges) -> bool:
    return has_kv_cache(ranges) and SLOTS not in ranges


class Executor(Protocol):
    """One set of input and output bindings for a loaded graph."""

    def run(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Bind `inputs` and enqueue the graph. Returns the output buffers in graph order, less `present_*`."""

    def replay_graph(self) -> None:
        """Enqueue the last run again as a CUDA graph, on the current contents of its input buffers.

        `run` must not be called again afterwards, since ONNX Runtime cannot replace a capture.
        """


class Program(Protocol):
    """A graph's weights on the device."""

    def create_executor(self) -> Executor: ...


class Backend(Protocol):
    name: str

    def load(self, path: Path, ranges: InputRanges) -> Program: ...


class GpuEngine:
    """Runs decoders that append to their KV cache in place on `decoder_backend`, and other graphs on `backend`."""

    def __init__(self, gpu: Gpu, backend: Backend, decoder_backend: Backend, cpu_engine: Engine) -> None:
        self._gpu = gpu
        self._backend = backend
        self._decoder_backend = decoder_backend
        self._cpu_engine = cpu_engine

    def load(self, path: Path, *, single_threaded: bool = False) -> Graph:
        if not get_ranges_path(path).exists():  # The exporter chose the CPU for this graph.
            return self._cpu_engine.load(path, single_threaded=single_threaded)
        ranges = msgspec.json.decode(get_ranges_path(path).read_bytes(), type=InputRanges)
        backend = self._decoder_backend if has_in_place_cache(ranges) else self._backend
        with self._gpu.acquire_stream():
            return GpuGraph(self._gpu, backend.load(path, ranges), ranges, backend.name)


class _InputBuffers:
    """One buffer for each input, sized for its maximum shape so that its address never changes."""

    def __init__(self, gpu: Gpu, ranges: InputRanges) -> None:
        self._gpu = gpu
        self._buffers = {
            name: gpu.allocate_zeros(math.prod(input_range.max_shape), input_range.dtype)
            for name, input_range in ranges.items()
            if not name.startswith("past_")
        }
        self.tensors: dict[str, Tensor] = {}

    def copy_inputs(self, inputs: Mapping[str, Tensor]) -> None:
        for name, array in inputs.items():
            self.tensors[name] = self._gpu.copy_to_buffer(array, self._buffers[name])

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        return tuple(self.tensors[name].shape for name in self._buffers)


class GpuGraph:
    def __init__(self, gpu: Gpu, program: Program, ranges: InputRanges, backend_name: str) -> None:
        from duplexrt.engines.gpu.kernels import GpuKernels  # Not importable in a build without nvcc.

        self.device = f"{backend_name} on {gpu.name}"
        self.kernels: Kernels = GpuKernels(gpu)
        self.prefers_fixed_shapes = True
        self.gpu = gpu
        self.program = program
        self.ranges = ranges
        self.executor = program.create_executor()
        self._inputs = None if has_kv_cache(ranges) else _InputBuffers(gpu, ranges)
        self._free_buffers: dict[int, list[_StreamBuffers]] = defaultdict(list)  # By cache capacity.

    def run(self, inputs: Mapping[str, Tensor]) -> list[Array]:
        with self.gpu.acquire_stream():
            return list(map(self.gpu.copy_to_host, self.run_on_device(inputs)))

    def run_on_device(self, inputs: Mapping[str, Tensor]) -> list[Tensor]:
        if not self._inputs:
            raise ValueError("a decoder graph runs only through bind_cache()")
        with self.gpu.acquire_stream():
            self._inputs.copy_inputs(inputs)
            return list(self.executor.run(self._inputs.tensors).values())

    def bind_cache(self, spec: DecoderSpec, capacity_tokens: int) -> "GpuCachedGraph":
        capacity_tokens += -capacity_tokens % CAPACITY_STEP_TOKENS
        with self.gpu.acquire_stream():
            pool = self._free_buffers[capacity_tokens]
            buffers = pool.pop() if pool else _StreamBuffers(self, spec, capacity_tokens)
        cached_graph = GpuCachedGraph(self, buffers, spec)
        weakref.finalize(cached_graph, pool.append, buffers)
        return cached_graph


class _StreamBuffers:
    """A stream's device memory and captured decode step. They are pooled: ONNX Runtime never frees a capture."""

    def __init__(self, graph: GpuGraph, spec: DecoderSpec, capacity_tokens: int) -> None:
        self.cache = graph.gpu.allocate_zeros(spec.get_cache_shape(capacity_tokens), np.float16)
        self.inputs = _InputBuffers(graph.gpu, graph.ranges)
        if SLOTS in graph.ranges:
            self.inputs.copy_inputs({SLOTS: np.arange(capacity_tokens)})
        self.inputs.tensors.update(get_cache_buffers(self.cache))
        self._program = graph.program
        # By input shapes. There are few, since only Whisper's encoder states vary, and by bucket.
        self._decode_steps: dict[tuple[tuple[int, ...], ...], tuple[Executor, dict[str, Tensor]]] = {}

    def run_decode_step(self) -> dict[str, Tensor]:
        shapes = self.inputs.shapes
        if shapes in self._decode_steps:
            executor, outputs = self._decode_steps[shapes]
            executor.replay_graph()
        else:
            executor = self._program.create_executor()
            outputs = executor.run(self.inputs.tensors)
            self._decode_steps[shapes] = executor, outputs
        return outputs


class GpuCachedGraph:
    def __init__(self, graph: GpuGraph, buffers: _StreamBuffers, spec: DecoderSpec) -> None:
        from duplexrt import _cuda_kernels

        self._graph = graph
        self._buffers = buffers
        self.cache = buffers.cache
        self.window: KvWindow = _cuda_kernels.KvWindow(
            buffers.cache, spec.inverse_frequencies, MAX_UNITS, graph.gpu.stream.ptr
        )

    def bind_inputs(self, inputs: Mapping[str, Tensor]) -> None:
        self._buffers.inputs.copy_inputs(inputs)

    def release_inputs(self) -> None:
        """Inputs are copied to fixed buffers, so no reference is held."""

    def run(self, inputs: Mapping[str, Tensor]) -> list[Array]:
        with self._graph.gpu.acquire_stream():
            return list(map(self._graph.gpu.copy_to_host, self.run_on_device(inputs)))

    def run_on_device(self, inputs: Mapping[str, Tensor]) -> list[Tensor]:
        graph, buffers, token_count = self._graph, self._buffers, inputs["positions"].size
        with graph.gpu.acquire_stream():
            self.bind_inputs(inputs)
            outputs = (
                buffers.run_decode_step() if token_count == 1 else graph.executor.run(buffers.inputs.tensors)
            )
            if NEW_ROWS in outputs:
                self.window.write(outputs[NEW_ROWS], token_count, int(inputs["positions"][0, 0]))
            return [tensor for name, tensor in outputs.items() if name != NEW_ROWS]
