"""The operators in which architectures are described.

An architecture calls these methods and uses no operator that is specific to one target. Each target is a
subclass that lowers the abstract methods; the other methods emit standard ONNX operators.

Activations are float32 [1, tokens, width], except for split heads, which have the target's `compute_dtype`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any, Literal

import numpy as np
import onnx

from duplexrt.engines.protocols import NEW_ROWS, SLOTS, DecoderSpec, get_cache_names
from duplexrt.models.chat_context import MAX_PREFIX_TOKENS, WINDOW_TOKENS
from duplexrt.models.decoder import MAX_STEP_TOKENS
from duplexrt.utils.arrays import Floats
from duplexrt_export.graph.builder import DynamicAxis, GraphBuilder, Operand, Shape, Value, make_int64_array

# The weight format of linear layers. `int8_rows` is fastest for long sequences, but it quantizes activations
# with one scale per token, which cannot represent the outliers of an LLM. The block formats can.
WeightFormat = Literal["float", "int8_rows", "int8_blocks", "int4_blocks"]

TOKEN_AXIS = DynamicAxis("tokens", 1, 1, MAX_STEP_TOKENS)
CAPACITY_AXIS = DynamicAxis("capacity", 16, WINDOW_TOKENS, MAX_PREFIX_TOKENS + WINDOW_TOKENS)
MASKED_SCORE = np.array(-1e9, np.float32)


@dataclass(frozen=True)
class Linear:
    name: str
    weight: Floats  # [outputs, inputs]
    bias: Floats | None = None

    @property
    def residual_name(self) -> str:
        """The key in `GraphOps.activation_peaks` for the sum of this layer's output and its residual."""
        return f"{self.name}.residual"

    @property
    def swiglu_name(self) -> str:
        """The key in `GraphOps.activation_peaks` for the SwiGLU of this layer's output."""
        return f"{self.name}.swiglu"

    def pad_outputs(self, output_count: int) -> "Linear":
        """Append outputs that are always zero, up to a total of `output_count`."""
        padding = 0, output_count - len(self.weight)
        bias = None if self.bias is None else np.pad(self.bias, padding)
        return Linear(self.name, np.pad(self.weight, [padding, (0, 0)]), bias)

    @staticmethod
    def concatenate_outputs(*layers: "Linear") -> "Linear":
        """Combine layers that have the same input into one matrix multiplication."""
        weight = np.concatenate([layer.weight for layer in layers])
        if all(layer.bias is None for layer in layers):
            return Linear(layers[0].name, weight)
        biases = [
            np.zeros(len(layer.weight), np.float32) if layer.bias is None else layer.bias for layer in layers
        ]
        return Linear(layers[0].name, weight, np.concatenate(biases))


@dataclass(frozen=True)
class AttentionHeads:
    query_count: int
    kv_count: int
    size: int
    window: int = 0  # The number of positions that a token attends to, including its own. 0 is unlimited.
    is_causal: bool = True  # If False, all new tokens attend to each other.

    @staticmethod
    def from_width(width: int, size: int) -> "AttentionHeads":
        return AttentionHeads(width // size, width // size, size)

    @property
    def projection_widths(self) -> tuple[int, int, int]:
        """The output widths of the query, key and value projections."""
        return self.query_count * self.size, self.kv_count * self.size, self.kv_count * self.size


def compute_rope_tables(spec: DecoderSpec, head_size: int, position_count: int) -> tuple[Floats, Floats]:
    """Return the cosine and sine tables, each as [position_count, head_size / 2]."""
    angles = np.outer(np.arange(position_count), spec.inverse_frequencies[: head_size // 2])
    return np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)


class GraphOps(GraphBuilder, ABC):
    compute_dtype: type[np.floating[Any]] = np.float32  # For matrix multiplications, convolutions and caches.

    def __init__(self, path: Path, weight_format: WeightFormat) -> None:
        super().__init__(path)
        self.weight_format = weight_format
        # Calibration statistics by layer name: the second moments of the input, which guide 4-bit rounding, and
        # the largest magnitude of the input and output.
        self.hessians: dict[str, Floats] = {}
        self.activation_peaks: dict[str, float] = {}
        self.capacity_axis = CAPACITY_AXIS  # The KV cache capacities that the graph accepts.
        self._new_rows: list[Value] = []
        self._slots = self._mask = ""

    @classmethod
    def get_stored_format(cls, weight_format: WeightFormat) -> str:
        return weight_format

    @classmethod
    def get_decoder_target(cls) -> "Target":
        """Return the target for this target's causal decoders."""
        return cls

    @classmethod
    @abstractmethod
    def import_onnx(cls, model: onnx.ModelProto, path: Path, shapes: Mapping[str, Shape]) -> None:
        """Write an existing ONNX model for this target. `shapes` has the shapes of its inputs."""

    @abstractmethod
    def linear(self, x: Value, layer: Linear) -> Value: ...

    @abstractmethod
    def rms_norm(self, x: Value, gain: Floats, epsilon: float) -> Value: ...

    @abstractmethod
    def rotary_embedding(
        self, x: Value, positions: Value, tables: tuple[Value, Value], head_count: int, head_size: int
    ) -> Value:
        """Apply half-split RoPE. The cosine and sine `tables` have the shape [positions, head_size / 2]."""

    def linear_with_residual(self, x: Value, layer: Linear, residual: Value) -> Value:
        """Return `residual + layer(x)`. Both terms must have the same shape."""
        return self.add(residual, self.linear(x, layer))

    def rotate_query_and_key(
        self, qkv: list[Value], positions: Value, tables: tuple[Value, Value], heads: AttentionHeads
    ) -> list[Value]:
        query, key, value = qkv
        query = self.rotary_embedding(query, positions, tables, heads.query_count, heads.size)
        return [query, self.rotary_embedding(key, positions, tables, heads.kv_count, heads.size), value]

    def rotary_attention(
        self,
        qkv: list[Value],
        positions: Value,
        tables: tuple[Value, Value],
        cache_index: int,
        heads: AttentionHeads,
    ) -> Value:
        """Apply RoPE to the query and the key, and then `cached_attention`."""
        query, key, value = self.rotate_query_and_key(qkv, positions, tables, heads)
        return self.cached_attention(query, key, value, positions, cache_index, heads)

    def add_cache_inputs(self, cache_index: int, heads: AttentionHeads) -> list[Value]:
        """Add the inputs for the past keys and values of one layer."""
        shape: Shape = [1, heads.kv_count, self.capacity_axis, heads.size]
        return [self.add_input(name, shape, self.compute_dtype) for name in get_cache_names(cache_index)]

    def cached_attention(
        self,
        query: Value,
        key: Value,
        value: Value,
        positions: Value,
        cache_index: int,
        heads: AttentionHeads,
        bias: Value = "",
    ) -> Value:
        """Attend to the KV cache and the new tokens, with `bias` added to the scores.

        The cache and the new tokens are scored separately, so the cache is never copied. The graph outputs
        the new keys and values, and the engine appends them to the cache.
        """
        past_keys, past_values = self.add_cache_inputs(cache_index, heads)
        keys, values = (self.split_heads(projection, heads.size) for projection in (key, value))
        self._new_rows.append(
            self.add_op("Unsqueeze", self.add_op("Concat", keys, values, axis=0), make_int64_array(0))
        )
        # Query heads that share a KV head are concatenated along the token axis.
        grouped_queries = self.reshape(
            self.split_scaled_heads(query, heads.size), 1, heads.kv_count, -1, heads.size
        )
        scores = self.add_op(
            "Concat",
            self.attention_scores(grouped_queries, past_keys),
            self.attention_scores(grouped_queries, keys),
            axis=-1,
        )
        self._mask = self._mask or self._build_cache_mask(positions, heads)
        weights = self.attention_softmax(scores, self.add(bias, self._mask) if bias else self._mask)
        capacity = self.add_op("Shape", self.get_cache_slots())
        past_weights = self.add_op("Slice", weights, make_int64_array(0), capacity, make_int64_array(3))
        new_weights = self.add_op(
            "Slice", weights, capacity, make_int64_array(2**31 - 1), make_int64_array(3)
        )
        attention_output = self.add(
            self.add_op("MatMul", past_weights, past_values), self.add_op("MatMul", new_weights, values)
        )
        return self.merge_heads(self.reshape(attention_output, 1, heads.query_count, -1, heads.size))

    def get_cache_slots(self) -> Value:
        """Return the input that holds the index of each cache row."""
        self._slots = self._slots or self.add_input(SLOTS, [self.capacity_axis], np.int64)
        return self._slots

    def _build_cache_mask(self, positions: Value, heads: AttentionHeads) -> Value:
        slots, new_positions = (
            self.add_op("Cast", self.get_cache_slots(), to=onnx.TensorProto.FLOAT),
            self.add_op("Cast", positions, to=onnx.TensorProto.FLOAT),
        )
        group_size = heads.query_count // heads.kv_count
        query_positions = self.reshape(self.add_op("Concat", *[new_positions] * group_size, axis=1), -1, 1)
        # An unfilled slot gets a position far in the future, which masks it.
        is_filled = self.add_op(
            "Less",
            slots,
            self.add_op(
                "Slice", new_positions, make_int64_array(0), make_int64_array(1), make_int64_array(1)
            ),
        )
        key_positions = self.add_op(
            "Concat", self.add_op("Where", is_filled, slots, np.array(1e9, np.float32)), new_positions, axis=1
        )
        last_visible = query_positions if heads.is_causal else np.array(1e8, np.float32)
        mask = self.add_op(
            "Where",
            self.add_op("Greater", key_positions, last_visible),
            MASKED_SCORE,
            np.array(0, np.float32),
        )
        if not heads.window:
            return mask
        is_outside_window = self.add_op(
            "Greater",
            self.add_op("Sub", query_positions, key_positions),
            np.array(heads.window - 1, np.float32),
        )
        return self.add_op("Where", is_outside_window, MASKED_SCORE, mask)

    def save(self) -> Path:
        if self._new_rows:
            self.add_output(NEW_ROWS, self.add_op("Concat", *self._new_rows, axis=0), self.compute_dtype)
        return super().save()

    def add_decoder_inputs(self, width: int) -> tuple[Value, Value]:
        """Add the inputs for the embeddings and the cache positions of the new tokens."""
        embeddings = self.add_input("embeddings", [1, TOKEN_AXIS, width])
        return embeddings, self.add_input("positions", [1, TOKEN_AXIS], np.int64)

    def gather_logit_rows(self, x: Value) -> Value:
        """Select the rows that need logits, so that the output head skips the others."""
        return self.add_op(
            "Gather", x, self.add_input("logit_rows", [TOKEN_AXIS._replace(name="rows")], np.int64), axis=1
        )

    def add_rope_tables(self, spec: DecoderSpec, head_size: int) -> tuple[Value, Value]:
        cosines, sines = compute_rope_tables(spec, head_size, spec.max_positions)
        return self.add_constant(cosines), self.add_constant(sines)

    def route_to_experts(
        self, x: Value, router: Floats, experts: Sequence[Callable[[Value], Value]]
    ) -> Value:
        """Apply to each token the expert that has the highest `router` score."""
        scores = self.add_op("MatMul", x, router.T)
        is_below_max = self.add_op("Less", scores, self.add_op("ReduceMax", scores, make_int64_array(-1)))
        one_hot = self.add_op("Where", is_below_max, np.array(0, np.float32), np.array(1, np.float32))
        masks = self.split(one_hot, *[1] * len(experts))
        return reduce(
            self.add,
            [self.apply_masked(x, mask, expert) for mask, expert in zip(masks, experts, strict=True)],
        )

    def apply_masked(self, x: Value, mask: Value, transform: Callable[[Value], Value]) -> Value:
        """Apply `transform` to the tokens whose `mask` is 1, and return zeros for the others."""
        return self.add_op("Mul", transform(x), mask)

    def reshape(self, x: Value, *shape: int) -> Value:
        return self.add_op("Reshape", x, make_int64_array(*shape))

    def transpose_channels(self, x: Value) -> Value:
        """Convert between [1, tokens, width] and the [1, width, tokens] layout of convolutions."""
        return self.add_op("Transpose", x, perm=[0, 2, 1])

    def slice_rows(self, x: Value, start: int, end: int = 2**31 - 1) -> Value:
        return self.add_op("Slice", x, make_int64_array(start), make_int64_array(end), make_int64_array(1))

    def slice_columns(self, x: Value, column_count: int) -> Value:
        return self.add_op(
            "Slice", x, make_int64_array(0), make_int64_array(column_count), make_int64_array(2)
        )

    def get_sequence_length(self, x: Value) -> Value:
        return self.add_op("Shape", x, start=1, end=2)

    def slice_position_table(self, table: Floats, x: Value) -> Value:
        """Return one row of `table` for each token of `x`."""
        return self.add_op(
            "Slice", table, make_int64_array(0), self.get_sequence_length(x), make_int64_array(0)
        )

    def cast_to_compute_dtype(self, x: Operand) -> Value:
        if not isinstance(x, str):
            return self.add_constant(x.astype(self.compute_dtype))
        return x if self.compute_dtype is np.float32 else self.add_op("Cast", x, to=onnx.TensorProto.FLOAT16)

    def cast_to_float32(self, x: Value) -> Value:
        return x if self.compute_dtype is np.float32 else self.add_op("Cast", x, to=onnx.TensorProto.FLOAT)

    def add_compute_op(self, op_type: str, *operands: Operand, **attributes: Any) -> Value:
        """Add a matrix multiplication or convolution that runs in `compute_dtype`."""
        return self.cast_to_float32(
            self.add_op(op_type, *map(self.cast_to_compute_dtype, operands), **attributes)
        )

    def add(self, left: Value, right: Operand) -> Value:
        return self.add_op("Add", left, right)

    def split(self, x: Value, *widths: int) -> list[Value]:
        return self.add_node(
            "Split", [x, make_int64_array(*widths)], [self.make_unique_name("part") for _ in widths], axis=-1
        )

    def layer_norm(self, x: Value, gain: Floats, bias: Floats, epsilon: float = 1e-5) -> Value:
        return self.add_op("LayerNormalization", x, gain, bias, axis=-1, epsilon=epsilon)

    def gelu(self, x: Value) -> Value:
        return self.add_op("Gelu", x)

    def tanh_gelu(self, x: Value) -> Value:
        slope = np.array((2 / np.pi) ** 0.5, np.float32)
        inner = self.add_op(
            "Mul",
            x,
            self.add(self.add_op("Mul", self.add_op("Mul", x, x), np.array(0.044715 * slope)), slope),
        )
        half = self.add_op("Mul", x, np.array(0.5, np.float32))
        return self.add(half, self.add_op("Mul", half, self.add_op("Tanh", inner)))

    def relu(self, x: Value) -> Value:
        return self.add_op("Relu", x)

    def silu(self, x: Value) -> Value:
        return self.add_op("Mul", x, self.add_op("Sigmoid", x))

    def swiglu(self, x: Value, gate_up: Linear) -> Value:
        """Return `silu(gate) * up`, where the two are the halves of `gate_up(x)`."""
        gate, up = self.split(self.linear(x, gate_up), *[len(gate_up.weight) // 2] * 2)
        return self.add_op("Mul", self.silu(gate), up)

    def apply_per_head(self, x: Value, head_size: int, transform: Callable[[Value], Value]) -> Value:
        heads = transform(self.reshape(x, 0, 0, -1, head_size))
        return self.reshape(heads, 0, 0, -1)

    def split_heads(self, x: Value, head_size: int) -> Value:
        """Convert [1, tokens, width] to [1, heads, tokens, head_size]."""
        heads = self.reshape(self.cast_to_compute_dtype(x), 0, 0, -1, head_size)
        return self.add_op("Transpose", heads, perm=[0, 2, 1, 3])

    def merge_heads(self, heads: Value) -> Value:
        return self.cast_to_float32(
            self.reshape(self.add_op("Transpose", heads, perm=[0, 2, 1, 3]), 0, 0, -1)
        )

    def attention(
        self, query: Value, keys: Value, values: Value, heads: AttentionHeads, bias: Value = ""
    ) -> Value:
        """Attend without a mask. `keys` and `values` come from `split_heads`; `bias` is added to the scores."""
        weights = self.attention_softmax(
            self.attention_scores(self.split_scaled_heads(query, heads.size), keys), bias
        )
        return self.merge_heads(self.add_op("MatMul", weights, values))

    def split_scaled_heads(self, query: Value, head_size: int) -> Value:
        return self.split_heads(self.add_op("Mul", query, np.array(head_size**-0.5, np.float32)), head_size)

    def attention_scores(self, queries: Value, keys: Value) -> Value:
        return self.add_op("MatMul", queries, self.add_op("Transpose", keys, perm=[0, 1, 3, 2]))

    def attention_softmax(self, scores: Value, bias: Value) -> Value:
        float_scores = self.cast_to_float32(scores)
        return self.cast_to_compute_dtype(
            self.add_op("Softmax", self.add(float_scores, bias) if bias else float_scores, axis=-1)
        )


Target = type[GraphOps]
