"""Writes an ONNX graph node by node.

Weights are written to disk as they are added, so an export never holds a whole model in memory.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx import helper, numpy_helper
from onnx.external_data_helper import set_external_data

from duplexrt.engines.protocols import InputRange, get_ranges_path, get_weights_path
from duplexrt.utils.arrays import Array


class DynamicAxis(NamedTuple):
    """An axis whose size varies between runs. TensorRT optimizes for `opt_size`."""

    name: str
    min_size: int
    opt_size: int
    max_size: int


Value = str  # The name of a tensor in the graph.
Operand = Value | Array
Shape = Sequence[int | DynamicAxis]

IR_VERSION = 10  # ONNX Runtime 1.23, which JetPack 6 uses, supports this version.
MIN_EXTERNAL_BYTES = 4096
PAGE_BYTES = 4096
CONTRIB_DOMAIN = "com.microsoft"


def make_int64_array(*values: int) -> Array:
    return np.array(values, np.int64)


class GraphBuilder:
    opset = 21

    def __init__(self, path: Path) -> None:
        self.path = path
        self._weights_path = get_weights_path(path)
        self._weights_path.write_bytes(b"")
        self._graph = onnx.GraphProto(name=path.stem)
        self._ranges: dict[str, InputRange] = {}
        self._name_count = 0

    def add_input(self, name: str, shape: Shape, dtype: DTypeLike = np.float32) -> Value:
        self._graph.input.append(
            _make_value_info(name, [getattr(axis, "name", axis) for axis in shape], dtype)
        )
        sizes = zip(*((axis,) * 3 if isinstance(axis, int) else axis[1:] for axis in shape), strict=True)
        self._ranges[name] = InputRange(np.dtype(dtype).name, *sizes)
        return name

    def add_output(self, name: str, value: Value, dtype: DTypeLike = np.float32) -> None:
        if value != name:
            self._graph.node.append(helper.make_node("Identity", [value], [name]))
        self._graph.output.append(_make_value_info(name, None, dtype))

    def name_value(self, name: str, value: Value) -> Value:
        """Give `value` a stable name, by which tests and outputs can refer to it."""
        return self.add_node("Identity", [value], [name])[0]

    def add_constant(self, array: Array) -> Value:
        name = self.make_unique_name("constant")
        tensor = numpy_helper.from_array(array, name)
        if len(content := tensor.raw_data) >= MIN_EXTERNAL_BYTES:
            with self._weights_path.open("ab") as weights_file:
                # Page alignment lets the engine memory-map the tensor.
                weights_file.write(bytes(-weights_file.tell() % PAGE_BYTES))
                set_external_data(tensor, self._weights_path.name, weights_file.tell(), len(content))
                weights_file.write(content)
            tensor.ClearField("raw_data")
        self._graph.initializer.append(tensor)
        return name

    def add_op(self, op_type: str, *operands: Operand, **attributes: Any) -> Value:
        return self.add_node(op_type, operands, [self.make_unique_name(op_type)], **attributes)[0]

    def add_contrib_op(self, op_type: str, *operands: Operand, **attributes: Any) -> Value:
        return self.add_node(
            op_type, operands, [self.make_unique_name(op_type)], CONTRIB_DOMAIN, **attributes
        )[0]

    def add_node(
        self,
        op_type: str,
        operands: Sequence[Operand],
        outputs: list[Value],
        domain: str = "",
        **attributes: Any,
    ) -> list[Value]:
        inputs = [operand if isinstance(operand, str) else self.add_constant(operand) for operand in operands]
        self._graph.node.append(
            helper.make_node(op_type, inputs, outputs, outputs[0], domain=domain, **attributes)
        )
        return outputs

    def make_unique_name(self, prefix: str) -> Value:
        self._name_count += 1
        return f"{prefix}_{self._name_count}"

    def remove_unused_nodes(self) -> None:
        """Remove the nodes and constants on which no output depends."""
        nodes, constants = find_dependencies(self._graph, self._graph.output)
        self._graph = helper.make_graph(
            nodes, self._graph.name, self._graph.input, self._graph.output, constants
        )

    def save_ranges(self) -> None:
        get_ranges_path(self.path).write_bytes(msgspec.json.encode(self._ranges))

    def save(self) -> Path:
        domains = sorted({node.domain for node in self._graph.node})
        opsets = [helper.make_opsetid(domain, 1 if domain else self.opset) for domain in domains]
        onnx.save(helper.make_model(self._graph, opset_imports=opsets, ir_version=IR_VERSION), self.path)
        return self.path


def find_dependencies(
    graph: onnx.GraphProto, outputs: Sequence[onnx.ValueInfoProto]
) -> tuple[list[onnx.NodeProto], list[onnx.TensorProto]]:
    """Return the nodes, in order, and the initializers of `graph` on which `outputs` depend."""
    required_names = {output.name for output in outputs}
    nodes = []
    for node in reversed(graph.node):
        if required_names.intersection(node.output):
            required_names.update(filter(None, node.input))  # An empty name is an omitted optional input.
            nodes.append(node)
    return nodes[::-1], [tensor for tensor in graph.initializer if tensor.name in required_names]


def _make_value_info(name: str, shape: list[Any] | None, dtype: DTypeLike) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)
