"""The operators that TensorRT 10.3 and the CUDA provider of ONNX Runtime 1.23 support. JetPack 6 uses both."""

import onnx
from onnx import numpy_helper

# Each is in the operator table of the ONNX parser of TensorRT 10.1, and therefore of 10.3.
SUPPORTED_OPERATORS = """
Add Cast Clip Concat Conv ConvTranspose Cos DequantizeLinear Div Elu Erf Exp Expand Gather GatherElements Gelu
Gemm Greater Identity LayerNormalization LeakyRelu Less MatMul Mul ReduceMax ReduceMean ReduceSum Relu Reshape
Shape Sigmoid Sin Slice Softmax Softplus Split Sqrt Sub Tanh Transpose Unsqueeze Where
"""
AXES_INPUT = {"ReduceMax": 1, "ReduceMean": 1, "ReduceSum": 1, "Unsqueeze": 1, "Slice": 3}


def assert_tensorrt_10_3_compatible(path):
    model = onnx.load(path)
    constants = {tensor.name: tensor for tensor in model.graph.initializer}
    assert [(opset.domain, opset.version <= 21) for opset in model.opset_import] == [("", True)]
    assert {node.op_type for node in model.graph.node} <= set(SUPPORTED_OPERATORS.split())
    for node in model.graph.node:
        axes = node.input[AXES_INPUT.get(node.op_type, len(node.input)) :][:1]
        assert set(axes) <= constants.keys()
        if node.op_type == "DequantizeLinear":
            codes, scales = (constants[name] for name in node.input)
            assert (codes.data_type, codes.dims[0] / scales.dims[0], codes.dims[1] % 2) == (
                onnx.TensorProto.INT4,
                64,
                0,
            )
            assert numpy_helper.to_array(scales).min() > 0


# Each has a CUDA kernel at opset 18 in ONNX Runtime 1.23.2 and 1.32.
CUDA_DECODER_OPERATORS = """
Add Cast Concat Div Gather Identity LayerNormalization Less MatMul Mul ReduceMax Reshape Shape
SimplifiedLayerNormalization Slice Softmax Split Transpose Where
Gelu GroupQueryAttention MatMulNBits QuickGelu RotaryEmbedding SkipLayerNormalization
SkipSimplifiedLayerNormalization
"""


def get_attributes(node):
    return {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}


def assert_cuda_decoder_compatible(path):
    """Check the conditions under which a decode step uses the fast CUDA kernels and can be captured."""
    graph = onnx.load(path).graph
    inputs = {value.name: value.type.tensor_type for value in graph.input}
    constants = {tensor.name: tensor for tensor in graph.initializer}
    producers = {name: node for node in graph.node for name in node.output}
    assert {node.op_type for node in graph.node} <= set(CUDA_DECODER_OPERATORS.split())
    assert "past_key_0" in inputs
    assert "slots" not in inputs
    for node in graph.node:
        if node.op_type == "MatMulNBits":
            attributes = get_attributes(node)
            assert attributes["N"] % 8 == attributes["K"] % attributes["block_size"] == 0
            assert len(node.input) == 4  # No bias and no reordering.
            assert constants[node.input[3]].data_type == onnx.TensorProto.UINT8
        elif node.op_type == "GroupQueryAttention":
            cache = inputs[node.input[3]]
            head_size = cache.shape.dim[3].dim_value
            assert cache.elem_type == onnx.TensorProto.FLOAT16
            assert head_size <= 256
            assert head_size % (16 if get_attributes(node)["do_rotary"] else 8) == 0
            assert len(node.input) <= 9  # No position IDs and no attention bias.
            # The total length is a host input, so it must come from a shape and not from device data.
            assert producers[producers[node.input[6]].input[0]].op_type == "Shape"
        elif node.op_type == "Split":
            # Any other Split copies a table from host memory that is freed before a capture is replayed.
            sizes = numpy_helper.to_array(constants[node.input[1]])
            assert len(sizes) == 3 or (len(set(sizes)) == 1 and len(sizes) <= 32)
