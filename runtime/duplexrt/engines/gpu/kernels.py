"""The CUDA implementation of the `Kernels` protocol. Each kernel owns its preallocated buffers."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from duplexrt import _cuda_kernels
from duplexrt.engines.gpu.device import Gpu
from duplexrt.engines.protocols import Tensor, WindowShape
from duplexrt.utils.arrays import Array, Floats, ms_to_samples

MAX_SAMPLES = ms_to_samples(30_000)
HOP_SAMPLES = 160
MAX_TOKENS = 256


class GpuKernels:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._selected_tokens = gpu.allocate_zeros(MAX_TOKENS, np.int32)

    def copy_to_device(self, array: Array) -> Tensor:
        return self._gpu.copy_to_device(array)

    def copy_to_host(self, tensor: Tensor) -> Array:
        return self._gpu.copy_to_host(tensor)

    def select_tokens(self, logits: Tensor, bias: Tensor) -> list[int]:
        with self._gpu.acquire_stream():
            _cuda_kernels.select_tokens(logits, bias, self._selected_tokens, self._gpu.stream.ptr)
            tokens: list[int] = self._gpu.copy_to_host(self._selected_tokens[: len(logits)]).tolist()
        return tokens

    def create_log_mel(self, mel_bins: int) -> "GpuLogMel":
        return GpuLogMel(self._gpu, mel_bins)

    def load_embeddings(self, path: Path) -> "GpuEmbeddings":
        return GpuEmbeddings(self._gpu, path)

    def create_overlap_decoder(self, shape: WindowShape) -> "GpuOverlapWindows":
        # A power-of-two capacity lets CuPy's memory pool reuse the previous clause's buffers.
        return GpuOverlapWindows(
            self._gpu, shape._replace(capacity_frames=1 << shape.capacity_frames.bit_length())
        )


class GpuLogMel:
    def __init__(self, gpu: Gpu, mel_bins: int) -> None:
        self._gpu = gpu
        self._mel_bins = mel_bins
        self._samples = gpu.allocate_zeros(MAX_SAMPLES)
        self._features = gpu.allocate_zeros(mel_bins * MAX_SAMPLES // HOP_SAMPLES)
        with gpu.acquire_stream():
            self._kernel = _cuda_kernels.LogMel(mel_bins, gpu.stream.ptr)

    def compute(self, samples: Floats, peak_level: float = math.nan) -> Tensor:
        with self._gpu.acquire_stream():
            frame_count = self._kernel.compute(
                self._gpu.copy_to_buffer(samples, self._samples), self._features, peak_level
            )
        return self._features[: self._mel_bins * frame_count].reshape(self._mel_bins, frame_count)


class GpuEmbeddings:
    def __init__(self, gpu: Gpu, path: Path) -> None:
        self._gpu = gpu
        self._table = gpu.copy_to_device(np.load(path, mmap_mode="r"))
        self._width = self._table.shape[1]
        self._embeddings, self._media = (gpu.allocate_zeros(MAX_TOKENS * self._width) for _ in range(2))

    def flatten(self, tokens: Sequence[int], media: Floats | None = None) -> Tensor:
        with self._gpu.acquire_stream():
            device_media = None if media is None else self._gpu.copy_to_buffer(media, self._media)
            ids = np.array(tokens, np.int64)
            _cuda_kernels.flatten(self._table, ids, self._embeddings, self._gpu.stream.ptr, device_media)
        return self._embeddings[: len(tokens) * self._width].reshape(1, len(tokens), self._width)


class GpuOverlapWindows:
    def __init__(self, gpu: Gpu, shape: WindowShape) -> None:
        self._gpu = gpu
        self._channels = shape.channels
        self._window = gpu.allocate_zeros(shape.channels * shape.capacity_frames)
        storage = gpu.allocate_zeros(self._window.size + shape.crossfade_samples)
        self._samples = gpu.allocate_zeros(shape.hop_samples * shape.capacity_frames)
        self._kernel = _cuda_kernels.OverlapDecoder(shape, storage, gpu.stream.ptr)

    def push(self, frames: Floats) -> None:
        with self._gpu.acquire_stream():
            self._kernel.push(self._gpu.copy_to_buffer(frames, self._window))

    def finish(self) -> None:
        self._kernel.finish()

    def next_window(self, new_frames: int) -> Tensor | None:
        with self._gpu.acquire_stream():
            width = self._kernel.next_window(new_frames, self._window)
        return self._window[: self._channels * width].reshape(self._channels, width) if width else None

    def emit(self, decoded: Tensor) -> Floats:
        with self._gpu.acquire_stream():
            return self._gpu.copy_to_host(self._samples[: self._kernel.emit(decoded, self._samples)])
