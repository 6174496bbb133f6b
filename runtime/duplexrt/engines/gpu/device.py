"""The CUDA context, its one stream, and host-device copies. No call here makes CuPy compile a kernel."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from duplexrt.engines.protocols import Tensor
from duplexrt.errors import DeviceError
from duplexrt.utils.arrays import Array

CPU_REMEDY = "or use `--device cpu`"


def require_module(name: str, remedy: str) -> Any:
    try:
        return import_module(name)
    except ImportError as error:
        reason = str(error).strip().splitlines()[0]
        raise DeviceError(f"cannot use the GPU ({reason}); {remedy}, {CPU_REMEDY}") from error


class Gpu:
    def __init__(self) -> None:
        self.cupy = require_module("cupy", "install cupy-cuda12x or cupy-cuda13x to match your CUDA")
        try:
            properties = self.cupy.cuda.runtime.getDeviceProperties(0)
            self.stream = self.cupy.cuda.Stream(non_blocking=True)
        except RuntimeError as error:
            raise DeviceError(
                f"no GPU can be used ({error}); install NVIDIA's driver or JetPack, join the groups `video` "
                f"and `render`, {CPU_REMEDY}"
            ) from error
        require_module("duplexrt._cuda_kernels", "install duplexrt again with nvcc on the PATH")
        self.name = f"{properties['name'].decode()} (sm_{properties['major']}{properties['minor']})"
        self._lock = threading.RLock()

    @contextmanager
    def acquire_stream(self) -> Iterator[None]:
        """Lock the stream, since a CUDA graph capture would also record another thread's work."""
        with self._lock, self.stream:
            yield

    def allocate_zeros(self, shape: int | tuple[int, ...], dtype: DTypeLike = np.float32) -> Tensor:
        with self.acquire_stream():
            return self.cupy.zeros(shape, dtype)

    def copy_to_buffer(self, array: Tensor, buffer: Tensor) -> Tensor:
        """Copy a NumPy array or contiguous Tensor to the start of the flat `buffer`, and return that view."""
        if array.dtype != buffer.dtype or array.size > buffer.size:
            raise ValueError(
                f"{array.dtype} {array.shape} does not fit a buffer of {buffer.dtype} {buffer.shape}"
            )
        view = buffer[: array.size].reshape(array.shape)
        with self.acquire_stream():
            if isinstance(array, np.ndarray):
                view.set(np.ascontiguousarray(array), self.stream)
            else:
                view.data.copy_from_device_async(array.data, array.nbytes, self.stream)
        return view

    def copy_to_device(self, array: Array) -> Tensor:
        return self.copy_to_buffer(array, self.allocate_zeros(array.size, array.dtype))

    def copy_to_host(self, tensor: Tensor) -> Array:
        """Synchronize the stream and return `tensor` as a NumPy array."""
        with self.acquire_stream():
            array: Array = tensor.get(self.stream)
        return array


@cache
def open_gpu() -> Gpu:
    return Gpu()
