"""Reduces resident memory after models load, and translates out-of-memory errors."""

import ctypes
import math
import mmap
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from duplexrt.errors import DeviceError
from duplexrt.utils.arrays import Array

MADV_PAGEOUT = 21  # Unlike MADV_DONTNEED, it preserves modified pages.

# ONNX Runtime, TensorRT and CUDA have no exception class for it, so their messages are matched.
# A thread fails to start when its stack cannot be allocated.
OUT_OF_MEMORY = re.compile(
    "bad_alloc|(failed to|cannot) allocate|out ?of ?memory|alloc_failed|can't start new thread", re.IGNORECASE
)

_libc = ctypes.CDLL(None)


def page_out_mapping(weights_path: Path) -> None:
    """Evict the pages of `weights_path`, which ONNX Runtime keeps mapped after repacking the weights."""
    path_bytes = bytes(weights_path.resolve())
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        if line.endswith(path_bytes):
            start, end = (int(address, 16) for address in line.split()[0].split(b"-"))
            _libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), MADV_PAGEOUT)
    trim_heap()


def allocate_sparse_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Allocate zeros whose pages become resident only when written. `np.zeros` would use huge pages."""
    pages = mmap.mmap(-1, np.dtype(dtype).itemsize * math.prod(shape), mmap.MAP_PRIVATE)
    with suppress(OSError):  # A kernel without huge pages rejects the advice.
        pages.madvise(mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(pages, dtype).reshape(shape)


def trim_heap() -> None:
    """Return free heap memory to the system; glibc otherwise retains it in per-thread arenas."""
    _libc.malloc_trim(0)


@contextmanager
def translate_oom_error(model_name: str) -> Iterator[None]:
    """Re-raise an allocation failure as a DeviceError that names `model_name`."""
    try:
        yield
    except Exception as error:
        if not isinstance(error, MemoryError) and not OUT_OF_MEMORY.search(str(error)):
            raise
        raise DeviceError(
            f"there is not enough memory for the {model_name}; close other programs or the desktop, "
            "or name smaller models in the config"
        ) from error
