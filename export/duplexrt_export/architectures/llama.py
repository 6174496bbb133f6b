"""The Llama architecture and Qwen3, which adds an RMS norm to each query and key head. Both may use MoE."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from duplexrt.engines.protocols import DecoderSpec
from duplexrt.errors import ExportError
from duplexrt.utils.arrays import Array, Floats
from duplexrt_export.architectures.transformer import TransformerLayers
from duplexrt_export.checkpoints.reader import Checkpoint, CheckpointConfig
from duplexrt_export.graph.builder import Value
from duplexrt_export.graph.ops import AttentionHeads, GraphOps, Linear

MODEL_TYPES = ("llama", "qwen3")
MAX_MATMUL_WEIGHTS = 1 << 28  # A tensor must be under 2 GB, and quantization holds several copies.
SHARD_SIZE_MULTIPLE = 8  # With this, no target has to pad a shard of the output head.
HEAD_SIZE_MULTIPLE = 8  # Required by GroupQueryAttention.
MAX_POSITIONS = 8192  # KvWindow re-rotates keys on eviction, so positions stay below the capacity.


class LlamaGraph:
    def __init__(self, checkpoint: Checkpoint, max_positions: int = MAX_POSITIONS) -> None:
        config = checkpoint.config
        if config["model_type"] not in MODEL_TYPES or config.get("hidden_act", "silu") != "silu":
            raise ExportError(f"{config.path} describes a {config['model_type']} model, not Llama or Qwen3")
        self._weights = checkpoint
        self._has_qk_norm = config["model_type"] == "qwen3"
        self._epsilon: float = config["rms_norm_eps"]
        self.width: int = config["hidden_size"]
        query_heads = config["num_attention_heads"]
        self.heads = AttentionHeads(
            query_heads,
            config.get("num_key_value_heads") or query_heads,
            config.get("head_dim") or self.width // query_heads,
        )
        frequencies = compute_inverse_frequencies(config, self.heads.size).tolist()
        self._padding = -self.heads.size % HEAD_SIZE_MULTIPLE
        self.spec = DecoderSpec(
            layers=config["num_hidden_layers"],
            kv_heads=self.heads.kv_count,
            head_size=self.heads.size + self._padding,
            max_positions=min(config["max_position_embeddings"], max_positions),
            inverse_frequencies=frequencies + [0.0] * (self._padding // 2),
        )

    def read_embeddings(self) -> Floats:
        return self._weights["model.embed_tokens.weight"]

    def add_rope_tables(self, ops: GraphOps) -> tuple[Value, Value]:
        return ops.add_rope_tables(self.spec, self.heads.size)

    def build_layers(self, ops: GraphOps, x: Value, positions: Value, indexes: range) -> Value:
        """Build the layers `indexes`, numbering their KV caches from 0."""
        rope = self.add_rope_tables(ops)
        for cache_index, index in enumerate(indexes):
            x = self.build_layer(ops, x, positions, rope, index, cache_index)
        return x

    def build_layer(
        self,
        ops: GraphOps,
        x: Value,
        positions: Value,
        rope: tuple[Value, Value],
        index: int,
        cache_index: int,
    ) -> Value:
        """Build layer `index` of the checkpoint, using the KV cache `cache_index`."""
        name, layers = f"model.layers.{index}", TransformerLayers(ops, self._weights)

        def normalize_heads(x: Value, norm_name: str) -> Value:
            return ops.apply_per_head(
                x, self.heads.size, lambda head: self.rms_norm(ops, head, f"{name}.self_attn.{norm_name}")
            )

        normalized = self.rms_norm(ops, x, f"{name}.input_layernorm")
        projected = layers.linear(normalized, f"{name}.self_attn", "q_proj", "k_proj", "v_proj")
        query, key, value = ops.split(projected, *self.heads.projection_widths)
        if self._has_qk_norm:
            query, key = normalize_heads(query, "q_norm"), normalize_heads(key, "k_norm")
        attention_output = self._build_attention(ops, [query, key, value], positions, rope, cache_index)
        x = ops.linear_with_residual(
            attention_output, self._weights.read_linear(f"{name}.self_attn.o_proj"), x
        )

        normalized = self.rms_norm(ops, x, f"{name}.post_attention_layernorm")
        if not self._weights.config.get("use_moe"):
            hidden = self._build_swiglu(ops, f"{name}.mlp", normalized)
            return ops.linear_with_residual(hidden, self._weights.read_linear(f"{name}.mlp.down_proj"), x)
        router = self._weights[f"{name}.mlp.gate.weight"]
        experts = [
            partial(self._build_expert, ops, f"{name}.mlp.experts.{expert_index}")
            for expert_index in range(len(router))
        ]
        return ops.add(x, ops.route_to_experts(normalized, router, experts))

    def build_head(self, ops: GraphOps, x: Value) -> Value:
        is_tied = self._weights.config.get("tie_word_embeddings") and "lm_head.weight" not in self._weights
        head = Linear("lm_head", self.read_embeddings()) if is_tied else self._weights.read_linear("lm_head")
        hidden = ops.name_value("hidden", self.rms_norm(ops, x, "model.norm"))
        shard_count = math.ceil(head.weight.size / MAX_MATMUL_WEIGHTS)
        if shard_count == 1:
            return ops.linear(hidden, head)
        # The shards have equal sizes, because Concat can be captured in a CUDA graph only for equal inputs.
        vocabulary_size = len(head.weight)
        shard_size = SHARD_SIZE_MULTIPLE * math.ceil(vocabulary_size / shard_count / SHARD_SIZE_MULTIPLE)
        products = [
            ops.linear(
                hidden, Linear(f"lm_head.{index}", head.weight[start:][:shard_size]).pad_outputs(shard_size)
            )
            for index, start in enumerate(range(0, vocabulary_size, shard_size))
        ]
        return ops.slice_columns(ops.add_op("Concat", *products, axis=-1), vocabulary_size)

    def rms_norm(self, ops: GraphOps, x: Value, name: str) -> Value:
        return ops.rms_norm(x, self._weights[f"{name}.weight"], self._epsilon)

    def _build_attention(
        self, ops: GraphOps, qkv: list[Value], positions: Value, rope: tuple[Value, Value], cache_index: int
    ) -> Value:
        """Attend with zeros appended to each half of a head if its size is not supported."""
        if not self._padding:
            return ops.rotary_attention(qkv, positions, rope, cache_index, self.heads)

        def project_heads(x: Value, matrix: Array) -> Value:
            return ops.apply_per_head(
                x, len(matrix), lambda head: ops.add_op("MatMul", head, matrix.astype(np.float32))
            )

        size, padded_size = self.heads.size, self.spec.head_size
        padding = np.kron(np.eye(2), np.eye(size // 2, padded_size // 2))
        query, key, value = map(
            project_heads,
            ops.rotate_query_and_key(qkv, positions, rope, self.heads),
            [padding * (padded_size / size) ** 0.5, padding, padding],
        )
        padded_heads = replace(self.heads, size=padded_size)
        return project_heads(
            ops.cached_attention(query, key, value, positions, cache_index, padded_heads), padding.T
        )

    def _build_swiglu(self, ops: GraphOps, name: str, x: Value) -> Value:
        gate, up = (self._weights.read_linear(f"{name}.{suffix}") for suffix in ("gate_proj", "up_proj"))
        return ops.swiglu(x, Linear.concatenate_outputs(gate, up))

    def _build_expert(self, ops: GraphOps, name: str, x: Value) -> Value:
        return ops.linear(self._build_swiglu(ops, name, x), self._weights.read_linear(f"{name}.down_proj"))


def compute_inverse_frequencies(config: CheckpointConfig, head_size: int) -> Floats:
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    base = rope.get("rope_theta") or config.get("rope_theta", 10_000.0)
    frequencies = float(base) ** (-np.arange(0, head_size, 2) / head_size)
    rope_type = rope.get("rope_type") or rope.get("type", "default")
    if rope_type == "linear":
        frequencies /= rope["factor"]
    elif rope_type == "llama3":
        # High frequencies are unchanged, and low frequencies are divided by the factor.
        cycle_count = frequencies * rope["original_max_position_embeddings"] / (2 * math.pi)
        unscaled_ratio = np.interp(cycle_count, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
        frequencies *= unscaled_ratio + (1 - unscaled_ratio) / rope["factor"]
    elif rope_type != "default":
        raise ExportError(
            f"{config.path} specifies `{rope_type}` RoPE scaling; only linear and llama3 are supported"
        )
    return frequencies.astype(np.float32)
