"""A fake CuPy backed by host memory, and a fake TensorRT engine backed by ONNX Runtime.

They exercise this project's handling of shapes, addresses, CUDA graphs and buffer lifetimes. They do not show how
the real libraries behave, although a test checks that their attribute names exist in the real ones.
"""

import ctypes
import importlib.util
import math
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from duplexrt.engines.gpu import ort_cuda_backend
from duplexrt.engines.gpu.tensorrt_builder import EngineCache
from duplexrt.engines.ort_loader import import_onnx_runtime

COMPILER = ["c++", "-fPIC", f"-I{Path(__file__).with_name('emulation')}", "-x", "c++"]
allocations = []


def create_host_view(address, shape, dtype):
    size = math.prod(shape) * np.dtype(dtype).itemsize
    return np.frombuffer((ctypes.c_char * size).from_address(address), dtype).reshape(shape)


class MemoryPointer:
    def __init__(self, memory, offset):
        self.mem, self.ptr = memory, memory.ptr + offset

    def copy_from_device_async(self, source, size, stream):
        ctypes.memmove(self.ptr, source.ptr, size)


class UnownedMemory:
    def __init__(self, ptr, size, owner, device_id):
        self.ptr, self._owner = ptr, owner


class Array:
    """Supports neither arithmetic nor conversion by NumPy, so code that does either fails."""

    def __init__(self, host, owner=None):
        assert host.flags.c_contiguous
        self._host, self._owner = host, owner
        self.shape, self.dtype, self.size, self.nbytes = host.shape, host.dtype, host.size, host.nbytes
        self.data = MemoryPointer(SimpleNamespace(ptr=host.ctypes.data), 0)
        self.__cuda_array_interface__ = host.__array_interface__

    def __len__(self):
        return len(self._host)

    def __getitem__(self, index):
        return Array(self._host[index], self)

    def reshape(self, *shape):
        return Array(self._host.reshape(*shape), self)

    def ravel(self):
        return self.reshape(-1)

    def set(self, array, stream):
        np.copyto(self._host, array, casting="no")

    def get(self, stream):
        return self._host.copy()


class Stream:
    ptr = 1
    _recording = None

    def __init__(self, non_blocking):
        pass

    def __enter__(self):
        pass

    def __exit__(self, *_):
        pass

    def begin_capture(self):
        Stream._recording = []

    def end_capture(self):
        operations, Stream._recording = Stream._recording, None
        return SimpleNamespace(launch=lambda stream: [run() for run in operations])


def allocate_zeros(shape, dtype):
    allocations.append(shape)
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    block = np.zeros(size + 512, np.uint8)
    return Array(block[-block.ctypes.data % 512 :][:size].view(dtype).reshape(shape))


cupy = SimpleNamespace(
    zeros=allocate_zeros,
    ndarray=lambda shape, dtype, pointer: Array(create_host_view(pointer.ptr, shape, dtype), pointer),
    cuda=SimpleNamespace(
        Stream=Stream,
        MemoryPointer=MemoryPointer,
        UnownedMemory=UnownedMemory,
        runtime=SimpleNamespace(
            getDeviceProperties=lambda _: {"name": b"Emulator", "major": 8, "minor": 7},
            memGetInfo=lambda: (0, 0),
            driverGetVersion=int,
            runtimeGetVersion=int,
        ),
    ),
)


class Engine:
    device_memory_size_v2 = 0

    def __init__(self, trt, path, ranges):
        self._session, self._ranges = import_onnx_runtime().InferenceSession(path), ranges
        dtypes = {"tensor(float)": trt.float32, "tensor(float16)": trt.float16}
        self._outputs = {output.name: dtypes[output.type] for output in self._session.get_outputs()}
        self._names = [*ranges, *self._outputs]
        self._output_shapes = {}
        self.num_io_tensors = len(self._names)

    def get_tensor_name(self, index):
        return self._names[index]

    def get_tensor_dtype(self, name):
        return self._outputs[name]

    def create_execution_context(self, strategy):
        return Context(self)


class Context:
    def __init__(self, engine):
        self._engine, self._shapes, self._addresses = engine, {}, {}

    def set_device_memory(self, memory, size):
        pass

    def set_input_shape(self, name, shape):
        self._shapes[name], allowed = tuple(shape), self._engine._ranges[name]
        return all(
            low <= size <= high
            for low, size, high in zip(allowed.min_shape, shape, allowed.max_shape, strict=True)
        )

    def get_tensor_shape(self, name):
        engine, key = self._engine, tuple(self._shapes.items())
        if key not in engine._output_shapes:
            inputs = {
                input_name: np.zeros(shape, engine._ranges[input_name].dtype) for input_name, shape in key
            }
            engine._output_shapes[key] = dict(
                zip(engine._outputs, map(np.shape, engine._session.run(None, inputs)), strict=True)
            )
        return engine._output_shapes[key][name]

    def set_tensor_address(self, name, memory):
        self._addresses[name] = memory
        return memory % 256 == 0

    def execute_async_v3(self, stream_handle):
        engine, addresses = self._engine, dict(self._addresses)
        inputs = {
            name: create_host_view(addresses[name], shape, engine._ranges[name].dtype)
            for name, shape in self._shapes.items()
        }

        def run_session():
            for name, result in zip(engine._outputs, engine._session.run(None, inputs), strict=True):
                create_host_view(addresses[name], result.shape, result.dtype)[...] = result

        if Stream._recording is None:
            run_session()
        else:
            Stream._recording.append(run_session)
        return True


def create_numpy_cupy():
    """Return a fake CuPy that does support arithmetic, for the kernel check's reference code."""
    runtime = SimpleNamespace(
        deviceSynchronize=int, getDeviceProperties=cupy.cuda.runtime.getDeviceProperties
    )
    return SimpleNamespace(
        **vars(np) | {"fft": np.fft}, asnumpy=np.array, cuda=SimpleNamespace(runtime=runtime)
    )


def install_fakes(monkeypatch, cuda_module_path):
    """Make both GPU backends run on the CPU. `cuda_module_path` is the CUDA module compiled for emulation."""
    import tensorrt_rtx_libs  # noqa: F401, I001 (loads the libraries)
    import tensorrt_rtx_bindings as trt

    spec = importlib.util.spec_from_file_location("_cuda_kernels", cuda_module_path)
    spec.loader.exec_module(cuda_module := importlib.util.module_from_spec(spec))
    for name, module in {"cupy": cupy, "tensorrt": trt, "duplexrt._cuda_kernels": cuda_module}.items():
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setattr(trt, "Runtime", lambda logger: SimpleNamespace(deserialize_cuda_engine=None))
    monkeypatch.setattr(trt, "__version__", "10.3.0")
    monkeypatch.setattr(EngineCache, "load", lambda self, path, ranges, _: Engine(trt, path, ranges))
    monkeypatch.setattr(ort_cuda_backend, "PROVIDER", "CPUExecutionProvider")
    monkeypatch.setattr(ort_cuda_backend, "DEVICE_TYPE", "cpu")
