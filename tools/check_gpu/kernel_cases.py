"""Each kernel at a realistic size, as a call into the harness and as equivalent NumPy or CuPy code."""

import ctypes
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

HarnessCaller = Callable[..., None]  # Takes the name of a harness function, then its arguments.


class KernelCase(NamedTuple):
    run_kernel: Callable[[], Any]
    run_reference: Callable[[], Any]
    tolerance: float


def create_harness_caller(library: ctypes.CDLL, on_gpu: bool) -> HarnessCaller:
    def call_harness(name: str, *arguments: Any) -> None:
        getattr(library, name)(*(ctypes.c_int64(_to_integer(argument)) for argument in (on_gpu, *arguments)))

    return call_harness


def create_log_mel_case(call: HarnessCaller, xp: Any) -> KernelCase:
    samples = xp.asarray(_make_noise(8 * 16_000) * np.linspace(0, 1, 8 * 16_000, dtype=np.float32) ** 4)
    out = xp.zeros((80, 800), np.float32)
    window, filters = xp.asarray(np.hanning(401)[:-1].astype(np.float32)), xp.asarray(_make_mel_filters())
    frames = xp.asarray(160 * np.arange(800)[:, None] + np.arange(400))

    def run_kernel() -> Any:
        call("compute_log_mel", samples, len(samples), out)
        return out

    def run_reference() -> Any:
        power = xp.abs(xp.fft.rfft(xp.pad(samples, 200, "reflect")[frames] * window)) ** 2
        levels = xp.log10(xp.maximum(filters @ power.T, 1e-10))
        return (xp.maximum(levels, levels.max() - 8) + 4) / 4

    return KernelCase(run_kernel, run_reference, 1e-3)


def create_flatten_case(call: HarnessCaller, xp: Any) -> KernelCase:
    table, media = xp.asarray(_make_noise(4096, 960).astype(np.float16)), xp.asarray(_make_noise(100, 960))
    ids = np.random.default_rng(0).integers(0, 4096, 300)
    ids[::3] = -1
    out = xp.zeros((300, 960), np.float32)

    def run_kernel() -> Any:
        call("flatten_tokens", table, ids, len(ids), media, 960, out)
        return out

    def run_reference() -> Any:
        rows = table[xp.asarray(np.maximum(ids, 0))].astype(np.float32)
        rows[xp.asarray(np.flatnonzero(ids < 0))] = media
        return rows

    return KernelCase(run_kernel, run_reference, 0)


def create_eviction_case(call: HarnessCaller, xp: Any) -> KernelCase:
    pinned, unit, shape = 130, 41, np.array([32, 5, 640, 64])
    cache, new_rows = (xp.asarray(_make_noise(32, 2, 5, rows, 64).astype(np.float16)) for rows in (640, unit))
    frequencies = (1e5 ** -np.linspace(0, 1, 32, endpoint=False)).astype(np.float32)
    cosines, sines = (xp.asarray(wave(unit * frequencies)) for wave in (np.cos, np.sin))

    def run_kernel() -> Any:
        call("evict_and_append", cache, shape, frequencies, pinned, unit, new_rows)
        return cache

    def run_reference() -> Any:
        retained = cache[:, :, :, pinned + unit :].copy()
        first, second = retained[:, 0, ..., :32], retained[:, 0, ..., 32:]
        retained[:, 0] = xp.concatenate(
            [first * cosines + second * sines, second * cosines - first * sines], axis=-1
        )
        cache[:, :, :, pinned:-unit] = retained
        cache[:, :, :, -unit:] = new_rows
        return cache

    return KernelCase(run_kernel, run_reference, 2e-3)


def create_overlap_case(call: HarnessCaller, xp: Any) -> KernelCase:
    channels, hop, context, fade, count, capacity = 192, 256, 10, 128, 24, 64
    shape, width = np.array([channels, hop, context, context, fade, capacity]), count + 2 * context
    frames, decoded = xp.asarray(_make_noise(channels, count)), xp.asarray(1.5 * _make_noise(width * hop))
    storage, window, out = (
        xp.zeros(size, np.float32) for size in (channels * capacity + fade, channels * width, count * hop)
    )
    rising, falling = xp.asarray(np.hamming(2 * fade).astype(np.float32).reshape(2, -1))
    history, tail = xp.tile(frames, 3)[:, -count - context :], decoded[(context + count) * hop :][:fade]

    def run_kernel() -> Any:
        call("decode_window", shape, storage, frames, count, window, decoded, out)
        return window, out

    def run_reference() -> Any:
        nonlocal history, tail
        recent = xp.concatenate([history, frames], axis=1)
        history, samples = recent[:, count:], decoded[context * hop :][: count * hop].copy()
        samples[:fade] = samples[:fade] * rising + tail * falling
        tail = decoded[(context + count) * hop :][:fade].copy()
        return recent[:, :width].ravel(), xp.clip(samples, -1, 1)

    call("decode_window", shape, storage, 0, 0, 0, 0, 0)
    for _ in range(4):  # Enough windows to wrap the ring.
        run_kernel()
    return KernelCase(run_kernel, run_reference, 1e-5)


def create_selection_case(call: HarnessCaller, xp: Any) -> KernelCase:
    width, candidate_count = 51_865, 50_258
    logits, bias = xp.asarray(_make_noise(width)), xp.asarray(_make_noise(candidate_count))
    token = xp.zeros(1, np.int32)

    def run_kernel() -> Any:
        call("select_tokens", logits, width, bias, candidate_count, token)
        return token

    return KernelCase(run_kernel, lambda: (logits[:candidate_count] + bias).argmax(), 0)


CASES = {
    "log-mel, 8 s": create_log_mel_case,
    "flatten, 300 rows": create_flatten_case,
    "evict and append": create_eviction_case,
    "overlap, a window": create_overlap_case,
    "select a token": create_selection_case,
}


def _to_integer(value: Any) -> int:
    """Return an int unchanged, and the address of a NumPy or CuPy array."""
    if isinstance(value, int):
        return value
    return int(value.ctypes.data if isinstance(value, np.ndarray) else value.data.ptr)


def _make_noise(*shape: int) -> Any:
    return np.random.default_rng(shape).uniform(-1, 1, shape).astype(np.float32)


def _make_mel_filters() -> Any:
    mels = np.linspace(0, 15 + 27 * np.log(8) / np.log(6.4), 82)
    edges_hz = np.where(mels < 15, mels * 1000 / 15, 1000 * 6.4 ** ((mels - 15) / 27))
    triangles = np.lib.stride_tricks.sliding_window_view(edges_hz, 3)
    return np.array(
        [np.interp(np.arange(201) * 40, hz, [0, 2 / (hz[2] - hz[0]), 0]) for hz in triangles], np.float32
    )
