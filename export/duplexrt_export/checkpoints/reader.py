"""Reads the config of a checkpoint, and its weights one tensor at a time."""

import copy
import itertools
import json
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401 (registers bfloat16 with NumPy)
import numpy as np
import yaml
from safetensors import SafetensorError, safe_open

from duplexrt.engines.protocols import EMBEDDINGS_FILE
from duplexrt.errors import ExportError
from duplexrt.utils.arrays import Array, Floats
from duplexrt.utils.memory import page_out_mapping
from duplexrt_export.graph.ops import Linear
from duplexrt_export.job import import_extra, wrap_export_error

TensorReaders = dict[str, Callable[[], Floats]]
LARGE_TENSOR_BYTES = 1 << 20
WEIGHT_NORM_NAMES = (
    ("parametrizations.weight.original0", "parametrizations.weight.original1"),
    ("weight_g", "weight_v"),
)


class CheckpointConfig(dict[str, Any]):
    """A JSON or YAML config. A missing key raises an ExportError that names the file."""

    def __init__(self, path: Path, values: Mapping[str, Any] | None = None) -> None:
        self.path = path
        parse = yaml.safe_load if path.suffix == ".yaml" else json.loads
        try:
            super().__init__(parse(path.read_bytes()) if values is None else values)
        except (OSError, ValueError, TypeError, yaml.YAMLError) as error:
            raise ExportError(f"cannot read {path}: {' '.join(str(error).split())}") from error

    def __missing__(self, key: str) -> Any:
        raise ExportError(f"{self.path} has no `{key}`")

    def get_section(self, key: str) -> "CheckpointConfig":
        """Return the table at `key`, which is empty if the key is missing."""
        return CheckpointConfig(self.path, self.get(key) or {})


class Checkpoint:
    def __init__(self, source: Path, config: CheckpointConfig | None = None) -> None:
        """Open `source`, which is a directory of safetensors files or one PyTorch pickle."""
        self.source = source
        self.config = CheckpointConfig(source / "config.json") if config is None else config
        self._readers = _index_safetensors(source) if source.is_dir() else _index_pickle(source)
        self._unread = set(self._readers)
        self._renames: Mapping[str, str] = {}
        self.lora_alpha = 0.0

    def create_view(self, renames: Mapping[str, str], config: CheckpointConfig | None = None) -> "Checkpoint":
        """Return a view in which each key of `renames` in a tensor name is replaced by its value."""
        view = copy.copy(self)
        view._renames, view.config = renames, config or self.config
        return view

    def __contains__(self, name: str) -> bool:
        return self._get_stored_name(name) in self._readers

    def __getitem__(self, name: str) -> Floats:
        if (stored_name := self._get_stored_name(name)) not in self._readers:
            raise ExportError(f"the checkpoint {self.source} lacks the tensor {stored_name}")
        self._unread.discard(stored_name)
        return self._readers[stored_name]()

    def read_linear(self, name: str) -> Linear:
        """Read a linear or convolution layer, with its LoRA or weight normalization merged."""
        if f"{name}.base_layer.weight" not in self:
            has_bias = f"{name}.bias" in self
            return Linear(name, self._read_weight(name), self[f"{name}.bias"] if has_bias else None)
        base = self.read_linear(f"{name}.base_layer")
        down, up = (self[f"{name}.lora_{matrix_name}.default.weight"] for matrix_name in "AB")
        return Linear(name, base.weight + np.float32(self.lora_alpha / len(down)) * up @ down, base.bias)

    def count_layers(self, pattern: str) -> int:
        """Count the consecutive indexes for which the tensor `pattern.format(index)` exists."""
        return next(index for index in itertools.count() if pattern.format(index) not in self)

    def require_all_read(self, *ignored_substrings: str) -> None:
        """Raise ExportError if a tensor was never read, which means that the architecture does not match."""
        if unread := sorted(
            name for name in self._unread if not any(substring in name for substring in ignored_substrings)
        ):
            raise ExportError(f"the checkpoint {self.source} has unexpected tensors: {', '.join(unread[:4])}")

    def _read_weight(self, name: str) -> Floats:
        for gain, direction in WEIGHT_NORM_NAMES:
            if f"{name}.{gain}" in self:
                weight = self[f"{name}.{direction}"]
                norms = np.sqrt(np.square(weight).sum(axis=tuple(range(1, weight.ndim)), keepdims=True))
                return np.asarray(weight * self[f"{name}.{gain}"] / norms)
        return self[f"{name}.weight"]

    def _get_stored_name(self, name: str) -> str:
        for requested_name, stored_name in self._renames.items():
            name = name.replace(requested_name, stored_name, 1)
        return name


def _index_safetensors(directory: Path) -> TensorReaders:
    def read_tensor(path: Path, name: str) -> Floats:
        with safe_open(path, "numpy") as tensors:
            tensor: Array = tensors.get_tensor(name)
        return tensor.astype(np.float32)

    readers: TensorReaders = {}
    for path in sorted(directory.glob("model*.safetensors")):
        try:
            with safe_open(path, "numpy") as tensors:
                readers |= {name: partial(read_tensor, path, name) for name in list(tensors.keys())}
        except (OSError, SafetensorError) as error:
            raise ExportError(f"{path} is damaged ({error}); download it again") from error
    if not readers:
        raise ExportError(f"{directory} has no model.safetensors")
    return readers


def load_pickle(path: Path) -> dict[str, Any]:
    """Load only tensors and plain values, so that the file cannot execute code."""
    if not path.is_file():
        raise ExportError(f"there is no file {path}")
    torch = import_extra("torch", path)
    with wrap_export_error(f"{path} is damaged, or holds more than tensors"):
        content = dict(torch.load(path, map_location="cpu", weights_only=True, mmap=True))
    return dict(content.get("state_dict", content))


def _index_pickle(path: Path) -> TensorReaders:
    def read_tensor(tensor: Any) -> Floats:
        array: Floats = tensor.detach().float().numpy().copy()
        if array.nbytes > LARGE_TENSOR_BYTES:
            page_out_mapping(path)  # Otherwise the whole memory-mapped file becomes resident.
        return array

    return {name: partial(read_tensor, tensor) for name, tensor in load_pickle(path).items()}


def save_embeddings(directory: Path, table: Floats) -> None:
    """Save the embedding table, as float16 if that is lossless."""
    float16_table = table.astype(np.float16)
    is_lossless = all(
        np.abs(float16_row - row).max() < 1e-7 for float16_row, row in zip(float16_table, table, strict=True)
    )
    np.save(directory / EMBEDDINGS_FILE, float16_table if is_lossless else table)
