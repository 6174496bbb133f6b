"""Encodes a sentence as a unit-length embedding, whose dot products measure semantic similarity."""

from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from duplexrt.engines.protocols import EMBEDDINGS_FILE, Engine
from duplexrt.models.decoder import TOKENIZER_FILE
from duplexrt.utils.arrays import Floats
from duplexrt.utils.disk_cache import compute_file_sha256, load_or_compute

GRAPH_FILE = "encoder.onnx"
MAX_TOKENS = 128


class SentenceEncoder:
    def __init__(self, engine: Engine, model_directory: Path) -> None:
        self._model_directory = model_directory
        self.graph = engine.load(model_directory / GRAPH_FILE)
        self._embeddings = self.graph.kernels.load_embeddings(model_directory / EMBEDDINGS_FILE)
        self._tokenizer = Tokenizer.from_file(str(model_directory / TOKENIZER_FILE))
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(MAX_TOKENS, direction="left")  # A long turn ends with its question.

    def encode(self, text: str) -> Floats:
        (pooled,) = self.graph.run({"embeddings": self._embeddings.flatten(self._tokenizer.encode(text).ids)})
        embedding: Floats = pooled / np.sqrt(np.square(pooled).sum())
        return embedding

    def encode_cached(self, texts: list[str]) -> Floats:
        """Encode `texts` through the disk cache. The built-in examples would otherwise take seconds at each start."""
        cache_key = "\n".join([*map(compute_file_sha256, sorted(self._model_directory.iterdir())), *texts])
        return load_or_compute(cache_key, lambda: np.stack([self.encode(text) for text in texts]))
