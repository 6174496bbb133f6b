"""Rewrites an existing ONNX graph so that its matrix multiplications use a target's compute type."""

from collections.abc import Mapping

import numpy as np
import onnx
from onnx import helper, numpy_helper

from duplexrt.utils.arrays import Array
from duplexrt_export.graph.builder import Operand, Shape
from duplexrt_export.graph.ops import GraphOps

COMPUTE_OP_TYPES = ("Conv", "ConvTranspose", "Gemm", "MatMul")


def rewrite_graph(model: onnx.ModelProto, ops: GraphOps, shapes: Mapping[str, Shape]) -> None:
    ops.opset = next(opset.version for opset in model.opset_import if not opset.domain)
    operands_by_name: dict[str, Operand] = {
        tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer
    }
    operands_by_name |= {"": ""} | {name: ops.add_input(name, shape) for name, shape in shapes.items()}
    for node in model.graph.node:
        op_type, operands = node.op_type, [operands_by_name[name] for name in node.input]
        attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
        results: list[Operand]
        if op_type == "Constant":
            results = [numpy_helper.to_array(attributes["value"])]
        elif op_type == "QuantizeLinear":  # The model was calibrated with this clipping, so it is kept.
            scale, zero_point = map(np.asarray, operands[1:])
            limits = np.iinfo(zero_point.dtype)
            bounds = (
                _dequantize_codes(np.array(code), scale, zero_point, 0) for code in (limits.min, limits.max)
            )
            results = [ops.add_op("Clip", operands[0], *bounds)]
        elif op_type == "DequantizeLinear":
            codes, scale, zero_point = operands[0], np.asarray(operands[1]), np.asarray([*operands, 0][2])
            results = [
                codes
                if isinstance(codes, str)
                else _dequantize_codes(codes, scale, zero_point, attributes.get("axis", 1))
            ]
        elif op_type in COMPUTE_OP_TYPES:
            results = [ops.add_compute_op(op_type, *operands, **attributes)]
        else:
            results = [
                *ops.add_node(
                    op_type, operands, [ops.make_unique_name(op_type) for _ in node.output], **attributes
                )
            ]
        operands_by_name.update(zip(node.output, results, strict=True))
    for output in model.graph.output:
        ops.add_output(output.name, str(operands_by_name[output.name]))


def _dequantize_codes(codes: Array, scale: Array, zero_point: Array, axis: int) -> Array:
    broadcast_shape = [-1 if index == axis else 1 for index in range(codes.ndim)]
    return np.asarray(
        (codes.astype(np.float32) - zero_point.reshape(broadcast_shape)) * scale.reshape(broadcast_shape),
        np.float32,
    )
