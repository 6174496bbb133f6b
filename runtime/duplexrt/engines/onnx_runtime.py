"""The CPU engine, on ONNX Runtime. It also runs graphs exported for a GPU, slowly, as their reference."""

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from duplexrt._kernels import KvWindow
from duplexrt.engines.cpu_kernels import CpuKernels
from duplexrt.engines.ort_loader import import_onnx_runtime
from duplexrt.engines.protocols import (
    MAX_UNITS,
    SLOTS,
    CachedGraph,
    DecoderSpec,
    Kernels,
    get_cache_buffers,
    get_cache_names,
    get_weights_path,
)
from duplexrt.utils.arrays import Array
from duplexrt.utils.memory import allocate_sparse_zeros, page_out_mapping

Session = Any  # onnxruntime.InferenceSession

MAX_DEFAULT_THREADS = 4
DTYPES: dict[str, np.dtype[Any]] = {
    "tensor(float)": np.dtype(np.float32),
    "tensor(float16)": np.dtype(np.float16),
}


def create_session_options(threads: int) -> Any:
    options = import_onnx_runtime().SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # Errors are raised, so logging would print them twice.
    # Input lengths vary between runs, so cached allocation plans would only accumulate.
    options.enable_mem_pattern = False
    # Each session has its own thread pool, and one that spins after a run takes a core from the next session.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


class OnnxRuntimeEngine:
    def __init__(self, threads: int = 0) -> None:
        self._ort = import_onnx_runtime()
        self.threads = threads or min(len(os.sched_getaffinity(0)), MAX_DEFAULT_THREADS)

    def load(self, path: Path, *, single_threaded: bool = False) -> "OnnxRuntimeGraph":
        options = create_session_options(1 if single_threaded else self.threads)
        # The large graphs run one at a time, so they share one arena.
        options.add_session_config_entry("session.use_env_allocators", "0" if single_threaded else "1")
        session = self._ort.InferenceSession(path, options, ["CPUExecutionProvider"], enable_fallback=0)
        page_out_mapping(get_weights_path(path))
        return OnnxRuntimeGraph(session)


class OnnxRuntimeGraph:
    def __init__(self, session: Session) -> None:
        self.device = "cpu"
        self.prefers_fixed_shapes = False
        self.kernels: Kernels = CpuKernels()
        self._session = session

    def run(self, inputs: Mapping[str, Array]) -> list[Array]:
        outputs: list[Array] = self._session.run(None, inputs)
        return outputs

    run_on_device = run

    def bind_cache(self, spec: DecoderSpec, capacity_tokens: int) -> CachedGraph:
        input_types = {graph_input.name: graph_input.type for graph_input in self._session.get_inputs()}
        key_name, _ = get_cache_names(0)
        cache = allocate_sparse_zeros(spec.get_cache_shape(capacity_tokens), DTYPES[input_types[key_name]])
        graph_type = _ExternalCacheGraph if SLOTS in input_types else _InPlaceCacheGraph
        return graph_type(self._session, cache, KvWindow(cache, spec.inverse_frequencies, MAX_UNITS))


class _CpuCachedGraph(ABC):
    def __init__(self, session: Session, cache: Array, window: KvWindow) -> None:
        self.cache = cache
        self.window = window
        self._session = session

    @abstractmethod
    def run(self, inputs: Mapping[str, Array]) -> list[Array]: ...

    def run_on_device(self, inputs: Mapping[str, Array]) -> list[Array]:
        return self.run(inputs)


class _InPlaceCacheGraph(_CpuCachedGraph):
    """Binds each cache buffer as both `past` and `present`, so that attention appends in place."""

    def __init__(self, session: Session, cache: Array, window: KvWindow) -> None:
        super().__init__(session, cache, window)
        self._binding = session.io_binding()
        self._bound_inputs: dict[str, Array] = {}
        self._output_names = [
            output.name for output in session.get_outputs() if not output.name.startswith("present_")
        ]
        self._rebind_outputs()
        for (past_name, buffer), present_name in zip(
            get_cache_buffers(cache).items(), get_cache_buffers(cache, "present"), strict=True
        ):
            value = import_onnx_runtime().OrtValue.ortvalue_from_numpy(buffer)
            self._binding.bind_ortvalue_input(past_name, value)
            self._binding.bind_ortvalue_output(present_name, value)

    def bind_inputs(self, inputs: Mapping[str, Array]) -> None:
        self._bound_inputs.update(inputs)  # The binding holds raw pointers, so keep the arrays alive.
        for name, array in inputs.items():
            self._binding.bind_cpu_input(name, array)

    def release_inputs(self) -> None:
        self.bind_inputs(dict.fromkeys(self._bound_inputs, np.zeros(0, np.float32)))
        self._rebind_outputs()

    def run(self, inputs: Mapping[str, Array]) -> list[Array]:
        self.bind_inputs(inputs)
        self._rebind_outputs()
        self._session.run_with_iobinding(self._binding)
        outputs = self._binding.get_outputs_as_ortvaluevector()
        return [outputs[index].numpy() for index in range(len(self._output_names))]

    def _rebind_outputs(self) -> None:
        """Drop the previous outputs, so that the next run may produce other shapes."""
        for name in self._output_names:
            self._binding.bind_output(name)


class _ExternalCacheGraph(_CpuCachedGraph):
    """For a graph that returns its new KV rows, which the window then writes to the cache."""

    def __init__(self, session: Session, cache: Array, window: KvWindow) -> None:
        super().__init__(session, cache, window)
        self.release_inputs()

    def bind_inputs(self, inputs: Mapping[str, Array]) -> None:
        self._bound_inputs.update(inputs)

    def release_inputs(self) -> None:
        self._bound_inputs = get_cache_buffers(self.cache) | {SLOTS: np.arange(self.cache.shape[3])}

    def run(self, inputs: Mapping[str, Array]) -> list[Array]:
        outputs: list[Array] = self._session.run(None, {**self._bound_inputs, **inputs})
        new_rows = outputs.pop()
        self.window.write(new_rows, new_rows.shape[3], int(inputs["positions"][0, 0]))
        return outputs
