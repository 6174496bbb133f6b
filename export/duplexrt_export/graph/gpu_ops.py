"""Lowers the graph operators for TensorRT 10.3 and later. `GpuOps` is shared with the CUDA target.

Matrix multiplications, convolutions and caches are float16. All other values are float32, because the
residual stream of an LLM comes close to the float16 limit.
"""

import math
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx

from duplexrt.utils.arrays import Floats
from duplexrt_export.graph.builder import Shape, Value, make_int64_array
from duplexrt_export.graph.onnx_import import rewrite_graph
from duplexrt_export.graph.ops import GraphOps, Linear, WeightFormat
from duplexrt_export.quantization.weights import quantize_blocks

# Activations are scaled so that their calibrated peak is below this, which leaves 16x headroom in float16.
MAX_FLOAT16_PEAK = 4096
TENSORRT_BLOCK_SIZE = 64


class GpuOps(GraphOps):
    compute_dtype = np.float16

    def __init__(self, path: Path, weight_format: WeightFormat) -> None:
        super().__init__(path, weight_format)
        self._angles: tuple[Value, ...] = ()

    @classmethod
    def get_stored_format(cls, weight_format: WeightFormat) -> str:
        return "float16"

    @classmethod
    def import_onnx(cls, model: onnx.ModelProto, path: Path, shapes: Mapping[str, Shape]) -> None:
        ops = cls(path, "float")
        rewrite_graph(model, ops, shapes)
        ops.save()

    def get_activation_scale(self, name: str) -> float:
        """Return the power of two that divides the calibrated peak of `name` to at most MAX_FLOAT16_PEAK."""
        return 2.0 ** math.ceil(math.log2(max(self.activation_peaks.get(name, 0) / MAX_FLOAT16_PEAK, 1)))

    def linear(self, x: Value, layer: Linear) -> Value:
        scale = self.get_activation_scale(layer.name)
        if scale > 1:
            x = self.add_op("Div", x, np.array(scale, np.float32))
        product = self._matmul(x, layer)
        if scale > 1:
            product = self.add_op("Mul", product, np.array(scale, np.float32))
        return product if layer.bias is None else self.add(product, layer.bias)

    def apply_padded(self, layer: Linear, multiple: int, matmul: Callable[[Linear], Value]) -> Value:
        """Apply `matmul` with the outputs of `layer` padded to `multiple`, and remove the padding."""
        output_count = len(layer.weight)
        if output_count % multiple == 0:
            return matmul(layer)
        return self.slice_columns(
            matmul(layer.pad_outputs(output_count + -output_count % multiple)), output_count
        )

    def _matmul(self, x: Value, layer: Linear) -> Value:
        return self.add_compute_op("MatMul", x, layer.weight.T)

    def rms_norm(self, x: Value, gain: Floats, epsilon: float) -> Value:
        power = self.add(
            self.add_op("ReduceMean", self.add_op("Mul", x, x), make_int64_array(-1)),
            np.array(epsilon, np.float32),
        )
        return self.add_op("Mul", self.add_op("Div", x, self.add_op("Sqrt", power)), gain)

    def rotary_embedding(
        self, x: Value, positions: Value, tables: tuple[Value, Value], head_count: int, head_size: int
    ) -> Value:
        self._angles = self._angles or tuple(
            self.add_op("Unsqueeze", self.add_op("Gather", table, positions), make_int64_array(2))
            for table in tables
        )

        def rotate_head(head: Value) -> Value:
            halves = self.split(head, head_size // 2, head_size // 2)
            (first_cosine, first_sine), (second_cosine, second_sine) = (
                [self.add_op("Mul", half, angle) for angle in self._angles] for half in halves
            )
            first, second = self.add_op("Sub", first_cosine, second_sine), self.add(second_cosine, first_sine)
            return self.add_op("Concat", first, second, axis=-1)

        return self.apply_per_head(x, head_size, rotate_head)

    def save(self) -> Path:
        self.save_ranges()
        return super().save()


class TensorRtOps(GpuOps):
    @classmethod
    def get_stored_format(cls, weight_format: WeightFormat) -> str:
        return weight_format if weight_format == "int4_blocks" else super().get_stored_format(weight_format)

    def _matmul(self, x: Value, layer: Linear) -> Value:
        if self.weight_format != "int4_blocks" or layer.weight.shape[1] % TENSORRT_BLOCK_SIZE:
            return super()._matmul(x, layer)
        # TensorRT 10.3 requires the last dimension of an INT4 tensor to be even.
        return self.apply_padded(layer, 2, partial(self._int4_matmul, self.cast_to_compute_dtype(x)))

    def _int4_matmul(self, x: Value, layer: Linear) -> Value:
        """TensorRT supports only positive scales and no zero points, so a second MatMul applies those."""
        block_size = TENSORRT_BLOCK_SIZE
        codes, scales, zero_points = quantize_blocks(
            layer.weight, 4, block_size, self.hessians.pop(layer.name, None), integer_zero_points=False
        )
        float16_scales = np.maximum(scales.T, np.finfo(np.float16).tiny).astype(np.float16)
        weight = self.add_op(
            "DequantizeLinear", codes.T.astype(ml_dtypes.int4), float16_scales, axis=0, block_size=block_size
        )
        block_means = self.add_op(
            "ReduceMean", self.reshape(x, 0, 0, -1, block_size), make_int64_array(-1), keepdims=0
        )
        offsets = self.add_op(
            "MatMul", block_means, (-block_size * zero_points * scales).T.astype(np.float16)
        )
        return self.cast_to_float32(self.add(self.add_op("MatMul", x, weight), offsets))
