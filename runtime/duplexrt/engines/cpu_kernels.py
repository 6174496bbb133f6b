"""The CPU implementation of the `Kernels` protocol."""

import os
import weakref
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from duplexrt._kernels import LogMel, OverlapDecoder, flatten
from duplexrt.engines.protocols import WindowShape
from duplexrt.utils.arrays import Array, Floats


class CpuKernels:
    def create_log_mel(self, mel_bins: int) -> LogMel:
        return LogMel(mel_bins)

    def load_embeddings(self, path: Path) -> "DiskEmbeddings":
        return DiskEmbeddings(path)

    def create_overlap_decoder(self, shape: WindowShape) -> OverlapDecoder:
        return OverlapDecoder(*shape)

    def copy_to_device(self, array: Array) -> Array:
        return array

    def copy_to_host(self, tensor: Array) -> Array:
        return tensor

    def select_tokens(self, logits: Floats, bias: Floats) -> list[int]:
        # Row by row, because the logits of a long draft take tens of MB.
        return [int((row[: len(bias)] + bias).argmax()) for row in logits]


class DiskEmbeddings:
    """An embedding table read row by row. With mmap, each access would make megabytes resident."""

    def __init__(self, path: Path) -> None:
        self._layout = np.load(path, mmap_mode="r")
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)

    def flatten(self, tokens: Sequence[int], media: Floats | None = None) -> Floats:
        layout, ids = self._layout, np.array(tokens, np.int64)
        is_token, row_bytes, width = ids >= 0, layout.strides[0], layout.shape[1]
        rows = b"".join(
            os.pread(self._descriptor, row_bytes, layout.offset + row_bytes * token)
            for token in ids[is_token]
        )
        ids[is_token] = np.arange(is_token.sum())
        embeddings = np.empty((len(ids), width), np.float32)
        flatten(np.frombuffer(rows, layout.dtype).reshape(-1, width), ids, embeddings, media)
        return embeddings[None]
