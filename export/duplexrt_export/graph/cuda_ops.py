"""Lowers the graph operators for ONNX Runtime's CUDA provider, version 1.23 and later."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx

from duplexrt.engines.protocols import DecoderSpec
from duplexrt.utils.arrays import Floats
from duplexrt_export.graph.builder import CONTRIB_DOMAIN, Operand, Value
from duplexrt_export.graph.contrib_ops import (
    BLOCK_SIZE,
    add_group_query_attention,
    add_last_position,
    add_matmul_nbits,
)
from duplexrt_export.graph.gpu_ops import GpuOps, TensorRtOps
from duplexrt_export.graph.ops import AttentionHeads, Linear, Target, WeightFormat, compute_rope_tables

# For any other output count, MatMulNBits dequantizes its whole matrix on every decode step.
MATMUL_OUTPUT_MULTIPLE = 8
# GroupQueryAttention applies RoPE itself only to heads whose size is a multiple of this.
ROTARY_HEAD_SIZE_MULTIPLE = 16
CAPACITY_MULTIPLE = 16  # The GPU engine rounds cache capacities up to a multiple of this.


class CudaOps(GpuOps):
    opset = 18  # For several later operator versions, ONNX Runtime 1.23 has no CUDA kernel.

    @classmethod
    def get_decoder_target(cls) -> Target:
        return CudaDecoderOps

    def gelu(self, x: Value) -> Value:
        return self.add_contrib_op("Gelu", x)


class HybridOps(TensorRtOps):
    """Lowers causal decoders for the CUDA provider, and all other graphs for TensorRT."""

    @classmethod
    def get_decoder_target(cls) -> Target:
        return CudaDecoderOps


class ScaledValue(NamedTuple):
    """A float16 tensor that represents its own elements times `scale`, which is a power of two."""

    value: Value
    scale: float


class CudaDecoderOps(CudaOps):
    """Lowers a causal decoder to fused float16 operators that append to the KV cache in place.

    Every method returns a float32 value, as on the other targets. If that value is a cast of a float16 tensor,
    the next operator reads the float16 tensor directly, and `save` removes the casts that nothing reads.

    Calibrated peaks determine the scale of each float16 tensor. Scales are folded into the weights and into the
    epsilon of the norms, so they add no nodes. A residual stream without calibrated peaks stays in float32.
    """

    def __init__(self, path: Path, weight_format: WeightFormat) -> None:
        super().__init__(path, weight_format)
        self._float16_sources: dict[Value, ScaledValue] = {}
        self._split_sources: dict[tuple[Value, ...], Value] = {}
        self._residual_adds: dict[Value, onnx.NodeProto] = {}
        self._sequence_lengths: tuple[Value, Value] | None = None

    @classmethod
    def get_stored_format(cls, weight_format: WeightFormat) -> str:
        return {"float": "float16", "int8_rows": "int8_blocks"}.get(weight_format, weight_format)

    def linear(self, x: Value, layer: Linear) -> Value:
        scale = self.get_activation_scale(layer.name)
        return self._to_float32(self._float16_linear(x, layer, scale), scale)

    def linear_with_residual(self, x: Value, layer: Linear, residual: Value) -> Value:
        if layer.residual_name not in self.activation_peaks:
            return self._add_residual(residual, self.linear(x, layer))
        scale = max(self.get_activation_scale(layer.name), self.get_activation_scale(layer.residual_name))
        if source := self._float16_sources.get(residual):
            scale = max(scale, source.scale)  # The scale never decreases, because each change costs a node.
        total = self._add_residual(self._to_float16(residual, scale), self._float16_linear(x, layer, scale))
        return self._to_float32(total, scale)

    def swiglu(self, x: Value, gate_up: Linear) -> Value:
        if self.get_activation_scale(gate_up.name) > 1:  # SiLU needs its input unscaled.
            return super().swiglu(x, gate_up)
        width = len(gate_up.weight) // 2
        scale = self.get_activation_scale(gate_up.swiglu_name)
        projected = self._float16_linear(x, gate_up, np.repeat(np.array([1, scale], np.float32), width))
        gate, up = super().split(projected, width, width)
        return self._to_float32(
            self.add_op("Mul", self.add_contrib_op("QuickGelu", gate, alpha=1.0), up), scale
        )

    def gelu(self, x: Value) -> Value:
        source = self._float16_sources.get(x)
        return (
            self._to_float32(super().gelu(source.value)) if source and source.scale == 1 else super().gelu(x)
        )

    def rms_norm(self, x: Value, gain: Floats, epsilon: float) -> Value:
        return self._add_norm("SimplifiedLayerNormalization", x, [gain], epsilon)

    def layer_norm(self, x: Value, gain: Floats, bias: Floats, epsilon: float = 1e-5) -> Value:
        return self._add_norm("LayerNormalization", x, [gain, bias], epsilon)

    def add_rope_tables(self, spec: DecoderSpec, head_size: int) -> tuple[Value, Value]:
        """GroupQueryAttention requires a table row for each cache row, including those that are never filled."""
        row_count = max(spec.max_positions, self.capacity_axis.max_size)
        cosines, sines = compute_rope_tables(spec, head_size, row_count + -row_count % CAPACITY_MULTIPLE)
        return self.cast_to_compute_dtype(cosines), self.cast_to_compute_dtype(sines)

    def rotary_embedding(
        self, x: Value, positions: Value, tables: tuple[Value, Value], head_count: int, head_size: int
    ) -> Value:
        return self._to_float32(
            self.add_contrib_op(
                "RotaryEmbedding", self._to_float16(x), positions, *tables, num_heads=head_count
            )
        )

    def rotary_attention(
        self,
        qkv: list[Value],
        positions: Value,
        tables: tuple[Value, Value],
        cache_index: int,
        heads: AttentionHeads,
    ) -> Value:
        if heads.size % ROTARY_HEAD_SIZE_MULTIPLE:
            return super().rotary_attention(qkv, positions, tables, cache_index, heads)
        return self._group_query_attention(qkv, positions, cache_index, heads, tables)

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
        if bias:
            raise ValueError("the CUDA provider's GroupQueryAttention does not support `bias`")
        return self._group_query_attention([query, key, value], positions, cache_index, heads)

    def split(self, x: Value, *widths: int) -> list[Value]:
        if source := self._float16_sources.get(x):
            outputs = [
                self._to_float32(output, source.scale) for output in super().split(source.value, *widths)
            ]
        else:
            outputs = super().split(x, *widths)
        self._split_sources[tuple(outputs)] = x
        return outputs

    def reshape(self, x: Value, *shape: int) -> Value:
        reshape = super().reshape
        return self._apply_layout_op(x, lambda value: reshape(value, *shape))

    def gather_logit_rows(self, x: Value) -> Value:
        return self._apply_layout_op(x, super().gather_logit_rows)

    def name_value(self, name: str, value: Value) -> Value:
        if source := self._float16_sources.get(value):
            self._float16_sources[name] = source
        return super().name_value(name, value)

    def cast_to_compute_dtype(self, x: Operand) -> Value:
        source = self._float16_sources.get(x) if isinstance(x, str) else None
        return source.value if source and source.scale == 1 else super().cast_to_compute_dtype(x)

    def save(self) -> Path:
        self.remove_unused_nodes()
        return super().save()

    def _to_float32(self, x: Value, scale: float = 1) -> Value:
        result = self.cast_to_float32(x)
        if scale != 1:
            result = self.add_op("Mul", result, np.array(scale, np.float32))
        self._float16_sources[result] = ScaledValue(x, scale)
        return result

    def _to_float16(self, x: Value, scale: float = 1) -> Value:
        """Return `x / scale` as float16."""
        if source := self._float16_sources.get(x):
            if source.scale == scale:
                return source.value
            return self.add_op("Mul", source.value, np.array(source.scale / scale, np.float16))
        if scale != 1:
            x = self.add_op("Div", x, np.array(scale, np.float32))
        return super().cast_to_compute_dtype(x)

    def _apply_layout_op(self, x: Value, transform: Callable[[Value], Value]) -> Value:
        """Apply `transform`, which only moves elements, to the float16 source of `x` if there is one."""
        if source := self._float16_sources.get(x):
            return self._to_float32(transform(source.value), source.scale)
        return transform(x)

    def _float16_linear(self, x: Value, layer: Linear, output_scale: float | Floats) -> Value:
        """Return the output of `layer` divided by `output_scale`, which is a scalar or has one entry per output."""
        source = self._float16_sources.get(x)
        input_scale = source.scale if source else self.get_activation_scale(layer.name)
        x = self._to_float16(x, input_scale)
        factors = np.asarray(input_scale / output_scale, np.float32)
        scaled = Linear(
            layer.name, layer.weight if np.all(factors == 1) else layer.weight * factors[..., None]
        )
        if self.weight_format == "float" or layer.weight.shape[1] % BLOCK_SIZE:
            product = self.add_op("MatMul", x, scaled.weight.T.astype(np.float16))
        else:
            bits = 4 if self.weight_format == "int4_blocks" else 8
            product = self.apply_padded(
                scaled, MATMUL_OUTPUT_MULTIPLE, lambda padded: add_matmul_nbits(self, x, padded, bits)
            )
        # The bias input of MatMulNBits is not implemented in the CUDA provider of ONNX Runtime 1.23.
        return (
            product
            if layer.bias is None
            else self.add(product, (layer.bias / output_scale).astype(np.float16))
        )

    def _add_residual(self, residual: Value, branch: Value) -> Value:
        total = self.add(residual, branch)
        self._residual_adds[total] = self._graph.node[-1]
        return total

    def _add_norm(self, op_type: str, x: Value, parameters: list[Floats], epsilon: float) -> Value:
        """Add a norm, fused with the residual addition that produces `x` if there is one.

        In ONNX Runtime 1.23 the fused operators accumulate in the type of their input, unless the provider
        option `enable_skip_layer_norm_strict_mode` is set. The engine must set it.
        """
        source = self._float16_sources.get(x)
        if source:
            x, epsilon = source.value, epsilon / source.scale**2
            parameters = [parameter.astype(np.float16) for parameter in parameters]
        if add_node := self._residual_adds.pop(x, None):
            result = self.make_unique_name(f"Skip{op_type}")
            inputs = [*add_node.input, *map(self.add_constant, parameters)]
            outputs = [result, "", "", x]  # The fourth output is the sum.
            add_node.CopyFrom(
                onnx.helper.make_node(
                    f"Skip{op_type}", inputs, outputs, result, domain=CONTRIB_DOMAIN, epsilon=epsilon
                )
            )
        else:
            result = self.add_op(op_type, x, *parameters, axis=-1, epsilon=epsilon)
        return self._to_float32(result) if source else result

    def _group_query_attention(
        self,
        qkv: list[Value],
        positions: Value,
        cache_index: int,
        heads: AttentionHeads,
        tables: tuple[Value, ...] = (),
    ) -> Value:
        if heads.window or not heads.is_causal:  # The meaning of the window size differs between releases.
            raise ValueError(f"a CUDA decoder requires causal attention without a window, but got {heads}")
        if packed_qkv := self._split_sources.get(tuple(qkv)):
            inputs = [self._to_float16(packed_qkv), "", ""]
        else:
            inputs = [self._to_float16(projection) for projection in qkv]
        past = self.add_cache_inputs(cache_index, heads)
        if not self._sequence_lengths:
            # The total length is read on the host, so a captured CUDA graph cannot update it. The cache
            # capacity is a valid constant upper bound. The kernels read the true length on the device.
            capacity = self.add_op("Shape", past[0], start=2, end=3)
            total_length = self.add_op("Cast", capacity, to=onnx.TensorProto.INT32)
            self._sequence_lengths = add_last_position(self, positions), total_length
        return self._to_float32(
            add_group_query_attention(
                self, [*inputs, *past, *self._sequence_lengths], cache_index, heads, tables
            )
        )
