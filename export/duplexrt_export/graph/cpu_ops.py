"""Lowers the graph operators to those of ONNX Runtime's CPU provider."""

import shutil
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import onnx

from duplexrt.engines.protocols import get_weights_path
from duplexrt.utils.arrays import Floats
from duplexrt_export.graph.builder import Shape, Value, make_int64_array
from duplexrt_export.graph.contrib_ops import (
    BLOCK_SIZE,
    add_group_query_attention,
    add_last_position,
    add_matmul_nbits,
)
from duplexrt_export.graph.ops import AttentionHeads, GraphOps, Linear
from duplexrt_export.quantization.weights import quantize_rows

# x86 without VNNI sums pairs of products in 16 bits, which full-range 8-bit weights would overflow.
ROW_WEIGHT_LIMIT = 63


class CpuOps(GraphOps):
    _lengths: tuple[Value, ...] = ()

    @classmethod
    def import_onnx(cls, model: onnx.ModelProto, path: Path, shapes: Mapping[str, Shape]) -> None:
        onnx.save(model, path, save_as_external_data=True, location=get_weights_path(path).name)
        # onnx creates the weights file with mode 0600, but a service may run as another user.
        shutil.copymode(path, get_weights_path(path))

    def linear(self, x: Value, layer: Linear) -> Value:
        if self.weight_format == "int8_rows":
            product = self._dynamic_quantize_matmul(x, layer.weight)
        elif self.weight_format == "float" or layer.weight.shape[1] % BLOCK_SIZE:
            product = self.add_op("MatMul", x, layer.weight.T)
        else:
            product = add_matmul_nbits(self, x, layer, bits=4 if self.weight_format == "int4_blocks" else 8)
        return product if layer.bias is None else self.add(product, layer.bias)

    def rms_norm(self, x: Value, gain: Floats, epsilon: float) -> Value:
        return self.add_op("SimplifiedLayerNormalization", x, gain, axis=-1, epsilon=epsilon)

    def rotary_embedding(
        self, x: Value, positions: Value, tables: tuple[Value, Value], head_count: int, head_size: int
    ) -> Value:
        return self.add_contrib_op("RotaryEmbedding", x, positions, *tables, num_heads=head_count)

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
        """Use GroupQueryAttention, which appends to the cache in place, if the attention is causal."""
        if bias or not heads.is_causal:
            return super().cached_attention(query, key, value, positions, cache_index, heads, bias)
        past = self.add_cache_inputs(cache_index, heads)
        if not self._lengths:
            last_position = add_last_position(self, positions)
            self._lengths = last_position, self.add(last_position, np.array(1, np.int32))
        return add_group_query_attention(self, [query, key, value, *past, *self._lengths], cache_index, heads)

    def attention(
        self, query: Value, keys: Value, values: Value, heads: AttentionHeads, bias: Value = ""
    ) -> Value:
        """Use the fused operator, which holds one copy of the scores instead of three."""
        if bias:
            bias = self.add_op(
                "Expand",
                bias,
                self.add_op(
                    "Concat",
                    make_int64_array(1, 1),
                    self.get_sequence_length(query),
                    make_int64_array(1),
                    axis=0,
                ),
            )
        return self.add_contrib_op(
            "MultiHeadAttention", query, keys, values, "", "", bias, num_heads=heads.query_count
        )

    def apply_masked(self, x: Value, mask: Value, transform: Callable[[Value], Value]) -> Value:
        """Compute only the selected tokens, so that an expert with no tokens reads no weights."""
        indices = self.add_op(
            "Transpose", self.add_op("NonZero", self.add_op("Squeeze", mask, make_int64_array(2)))
        )
        selected = transform(
            self.add_op("Unsqueeze", self.add_op("GatherND", x, indices), make_int64_array(0))
        )
        return self.add_op(
            "ScatterND",
            self.add_op("Sub", x, x),
            indices,
            self.add_op("Squeeze", selected, make_int64_array(0)),
        )

    def _dynamic_quantize_matmul(self, x: Value, weight: Floats) -> Value:
        # The operator uses one scale for its whole input. Normalizing first gives each token its own scale.
        peak = self.add_op("ReduceMax", self.add_op("Abs", x), make_int64_array(-1))
        peak = self.add_op("Max", peak, np.array(1e-6, np.float32))
        codes, scales = quantize_rows(weight, ROW_WEIGHT_LIMIT)
        product = self.add_contrib_op("DynamicQuantizeMatMul", self.add_op("Div", x, peak), codes.T, scales)
        return self.add_op("Mul", product, peak)
