"""The interfaces through which models run exported graphs. Models never branch on the engine."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import msgspec

from duplexrt._kernels import KvWindow
from duplexrt.utils.arrays import Array, Floats

Tensor = Any  # An array in the engine's memory, valid until its producer runs again.

EMBEDDINGS_FILE = "embeddings.npy"
MAX_UNITS = 128
# A decoder graph that cannot append in place takes the KV cache's row indices, and returns the new rows.
SLOTS = "slots"
NEW_ROWS = "new_rows"


def get_cache_names(layer: int, prefix: str = "past") -> tuple[str, str]:
    """Return the names of one layer's key and value buffers in a decoder graph."""
    return f"{prefix}_key_{layer}", f"{prefix}_value_{layer}"


def get_cache_buffers(cache: Tensor, prefix: str = "past") -> dict[str, Tensor]:
    """Map each layer's key and value name to its view of `cache`."""
    return {
        name: cache[layer, index][None]
        for layer in range(len(cache))
        for index, name in enumerate(get_cache_names(layer, prefix))
    }


class DecoderSpec(msgspec.Struct, frozen=True):
    layers: int
    kv_heads: int
    head_size: int
    max_positions: int
    inverse_frequencies: list[float]  # RoPE frequencies; zeros for learned position embeddings.

    def get_cache_shape(self, capacity_tokens: int) -> tuple[int, ...]:
        return self.layers, 2, self.kv_heads, capacity_tokens, self.head_size


class InputRange(msgspec.Struct, frozen=True):
    """The shape range of one graph input. Only graphs exported for a GPU have a ranges file."""

    dtype: str
    min_shape: tuple[int, ...] = msgspec.field(name="least")
    opt_shape: tuple[int, ...] = msgspec.field(name="usual")
    max_shape: tuple[int, ...] = msgspec.field(name="most")


def get_ranges_path(graph_path: Path) -> Path:
    return graph_path.with_suffix(".inputs.json")


def get_weights_path(graph_path: Path) -> Path:
    return graph_path.with_suffix(".weights")


class FeatureExtractor(Protocol):
    def compute(self, samples: Floats, peak_level: float = math.nan) -> Tensor:
        """Return [bins, frames] log-mel features, offset to a maximum of `peak_level` unless that is NaN."""


class EmbeddingTable(Protocol):
    def flatten(self, tokens: Sequence[int], media: Floats | None = None) -> Tensor:
        """Return [1, tokens, width] embeddings. Each MEDIA_ID token takes the next row of `media`."""


class WindowShape(NamedTuple):
    channels: int
    hop_samples: int
    left_frames: int
    right_frames: int
    crossfade_samples: int
    capacity_frames: int


class OverlapWindows(Protocol):
    """Splits latent frames into overlapping vocoder windows, and cross-fades the decoded audio."""

    def push(self, frames: Floats) -> None: ...

    def finish(self) -> None: ...

    def next_window(self, new_frames: int) -> Tensor | None: ...

    def emit(self, decoded: Tensor) -> Floats: ...


class Kernels(Protocol):
    """Pre- and post-processing kernels on the same device as a graph."""

    def create_log_mel(self, mel_bins: int) -> FeatureExtractor: ...

    def load_embeddings(self, path: Path) -> EmbeddingTable: ...

    def create_overlap_decoder(self, shape: WindowShape) -> OverlapWindows: ...

    def copy_to_device(self, array: Array) -> Tensor: ...

    def copy_to_host(self, tensor: Tensor) -> Array: ...

    def select_tokens(self, logits: Tensor, bias: Tensor) -> list[int]:
        """Return the argmax of each row of `logits` + `bias`, among the first `len(bias)` tokens."""


class CachedGraph(Protocol):
    """A decoder graph bound to one stream's KV cache."""

    cache: Tensor  # [layers, 2, kv_heads, capacity_tokens, head_size]
    window: KvWindow

    def bind_inputs(self, inputs: Mapping[str, Tensor]) -> None:
        """Bind inputs that are constant across runs, such as Whisper's encoder states."""

    def release_inputs(self) -> None:
        """Drop the references from `bind_inputs`, which must be called again before the next run."""

    def run(self, inputs: Mapping[str, Tensor]) -> list[Array]:
        """Attend to the cache rows before the first of `positions`, and write the new rows at `positions`."""

    def run_on_device(self, inputs: Mapping[str, Tensor]) -> list[Tensor]: ...


class Graph(Protocol):
    """Loaded weights, which any number of streams may share. Inputs are NumPy arrays or Tensors."""

    device: str  # The device and backend that execute the graph, for reports.
    kernels: Kernels
    prefers_fixed_shapes: bool  # Whether a new input shape costs more than padding to a known one.

    def run(self, inputs: Mapping[str, Tensor]) -> list[Array]: ...

    def run_on_device(self, inputs: Mapping[str, Tensor]) -> list[Tensor]: ...

    def bind_cache(self, spec: DecoderSpec, capacity_tokens: int) -> CachedGraph: ...


class Engine(Protocol):
    def load(self, path: Path, *, single_threaded: bool = False) -> Graph:
        """Load a graph. With `single_threaded` it runs on the calling thread, so never waits for a pool."""


def round_up_to_bucket(graph: Graph, length: int, buckets: Sequence[int]) -> int:
    """Return the length to pad an input to: the next of `buckets` if `graph` prefers fixed shapes."""
    if not graph.prefers_fixed_shapes:
        return length
    return next((bucket for bucket in buckets if bucket >= length), length)
