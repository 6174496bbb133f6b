"""What every causal decoder has: an embedding table, a graph, and a KV cache for each stream."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from duplexrt.engines.protocols import (
    EMBEDDINGS_FILE,
    CachedGraph,
    DecoderSpec,
    Engine,
    Tensor,
    round_up_to_bucket,
)
from duplexrt.utils.arrays import Array, Floats

GRAPH_FILE = "decoder.onnx"
TOKENIZER_FILE = "tokenizer.json"
MAX_STEP_TOKENS = 256
TOKEN_BUCKETS = (1, 4, 16, 64, MAX_STEP_TOKENS)
PADDING_TOKEN = 0


class Decoder:
    def __init__(self, engine: Engine, model_directory: Path, spec: DecoderSpec) -> None:
        self.spec = spec
        self.graph = engine.load(model_directory / GRAPH_FILE)
        self.embeddings = self.graph.kernels.load_embeddings(model_directory / EMBEDDINGS_FILE)
        self.vocabulary_size = len(np.load(model_directory / EMBEDDINGS_FILE, mmap_mode="r"))

    def warm_up_buckets(self) -> None:
        DecoderStream(self, min(MAX_STEP_TOKENS, self.spec.max_positions)).warm_up_buckets()


class DecoderStream:
    """The KV cache of one sequence, allocated once."""

    def __init__(self, decoder: Decoder, capacity_tokens: int) -> None:
        self._decoder = decoder
        self.graph = decoder.graph.bind_cache(decoder.spec, capacity_tokens)
        self.window = self.graph.window

    def feed_tokens(self, tokens: Sequence[int], logit_count: int = 1, media: Floats | None = None) -> Floats:
        """Append up to MAX_STEP_TOKENS tokens, and return the logits of the last `logit_count` positions.

        Each MEDIA_ID in `tokens` is replaced by the next embedding in `media`.
        """
        return self._decoder.graph.kernels.copy_to_host(self.run_on_device(tokens, logit_count, media)[0])

    def run(self, tokens: Sequence[int], logit_count: int = 1) -> list[Array]:
        """Append `tokens`, and return every output of the graph as a NumPy array."""
        return list(map(self._decoder.graph.kernels.copy_to_host, self.run_on_device(tokens, logit_count)))

    def run_on_device(
        self, tokens: Sequence[int], logit_count: int = 1, media: Floats | None = None
    ) -> list[Tensor]:
        """Append `tokens`, and return each output as a [logit_count, width] Tensor.

        On a GPU the tokens are padded to a bucket. Attention is causal, so the padding changes no result, and the
        next step overwrites its KV rows.
        """
        graph, window = self._decoder.graph, self.window
        window.evict_to_fit(len(tokens))
        free_count = min(window.capacity, self._decoder.spec.max_positions) - window.length
        padded_count = max(
            min(round_up_to_bucket(graph, len(tokens), TOKEN_BUCKETS), free_count), len(tokens)
        )
        logit_indices = (
            len(tokens) - logit_count + np.arange(round_up_to_bucket(graph, logit_count, TOKEN_BUCKETS))
        )
        inputs = self.build_inputs(
            [*tokens, *[PADDING_TOKEN] * (padded_count - len(tokens))], window.length, media
        )
        outputs = self.graph.run_on_device(
            inputs | {"logit_rows": np.minimum(logit_indices, len(tokens) - 1)}
        )
        window.advance(len(tokens))
        return [output[0][:logit_count] for output in outputs]

    def build_inputs(
        self, tokens: Sequence[int], start_position: int, media: Floats | None = None
    ) -> dict[str, Tensor]:
        return {
            "embeddings": self._decoder.embeddings.flatten(tokens, media),
            "positions": start_position + np.arange(len(tokens))[None],
            "logit_rows": np.array([len(tokens) - 1]),
        }

    def warm_up_buckets(self, *, all_logits: bool = False) -> None:
        """Run every bucket once, so that a GPU loads its kernels before the first conversation.

        With `all_logits` the LM head runs on every position, which takes other kernels and more memory.
        """
        if not self._decoder.graph.prefers_fixed_shapes:
            return
        length = self.window.length
        for bucket in TOKEN_BUCKETS:
            token_count = min(bucket, self.window.capacity - length)
            self.run_on_device([PADDING_TOKEN] * token_count, token_count if all_logits else 1)
            self.window.rollback(length)

    def copy_pinned_prefix(self, cache: Tensor, token_count: int) -> None:
        """Copy the first `token_count` positions of another stream's `cache`, and exempt them from eviction."""
        self.window.write(cache, token_count)
        self.window.advance(token_count)
        self.window.pin_prefix()


def create_prefilled_stream(decoder: Decoder, tokens: Sequence[int]) -> DecoderStream:
    stream = DecoderStream(decoder, len(tokens))
    for start in range(0, len(tokens), MAX_STEP_TOKENS):
        stream.run_on_device(tokens[start : start + MAX_STEP_TOKENS])
    return stream


def run_cached_graph(graph: CachedGraph, inputs: Mapping[str, Tensor], position_count: int) -> list[Array]:
    """Run `position_count` more positions. If the KV cache is full, its oldest units are evicted first."""
    window = graph.window
    window.evict_to_fit(position_count)
    position_ids = np.arange(window.length, window.length + position_count)[None]
    outputs = graph.run({**inputs, "positions": position_ids})
    window.advance(position_count)
    return outputs
