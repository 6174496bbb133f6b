"""Operators of ONNX Runtime that both its CPU provider and its CUDA provider implement."""

import numpy as np
import onnx

from duplexrt.engines.protocols import get_cache_names
from duplexrt.utils.arrays import Array
from duplexrt_export.graph.builder import CONTRIB_DOMAIN, Value
from duplexrt_export.graph.ops import AttentionHeads, GraphOps, Linear
from duplexrt_export.quantization.weights import quantize_blocks

BLOCK_SIZE = 32
INT8_ACTIVATIONS = 4  # The `accuracy_level` at which MatMulNBits quantizes its input to 8 bits.


def add_last_position(ops: GraphOps, positions: Value) -> Value:
    """Return the position of the last new token as int32 [1], which is GroupQueryAttention's `seqlens_k`."""
    return ops.add_op(
        "Cast", ops.add_op("Gather", positions, np.array(-1), axis=1), to=onnx.TensorProto.INT32
    )


def add_group_query_attention(
    ops: GraphOps,
    inputs: list[Value],
    cache_index: int,
    heads: AttentionHeads,
    rope_tables: tuple[Value, ...] = (),
) -> Value:
    """Add attention that appends to its cache in place when the engine binds `present_*` to `past_*`.

    `inputs` are the query, key, value, past key, past value, last position and total length.
    """
    attention_output, *present = ops.add_node(
        "GroupQueryAttention",
        [*inputs, *rope_tables],
        [ops.make_unique_name("attention"), *get_cache_names(cache_index, "present")],
        CONTRIB_DOMAIN,
        num_heads=heads.query_count,
        kv_num_heads=heads.kv_count,
        local_window_size=heads.window or -1,
        do_rotary=int(bool(rope_tables)),
    )
    for name in present:
        ops.add_output(name, name, ops.compute_dtype)
    return attention_output


def add_matmul_nbits(ops: GraphOps, x: Value, layer: Linear, bits: int) -> Value:
    """Quantize the weights of `layer` in blocks and multiply `x` by them. The bias is not added."""
    output_count, input_count = layer.weight.shape
    hessian = ops.hessians.pop(layer.name, None)
    codes, scales, zero_points = quantize_blocks(
        layer.weight, bits, BLOCK_SIZE, hessian, integer_zero_points=True
    )
    weight = _pack_codes(codes, bits).reshape(output_count, input_count // BLOCK_SIZE, -1)
    return ops.add_contrib_op(
        "MatMulNBits",
        x,
        weight,
        ops.cast_to_compute_dtype(scales),
        _pack_codes(zero_points, bits),
        K=input_count,
        N=output_count,
        bits=bits,
        block_size=BLOCK_SIZE,
        accuracy_level=INT8_ACTIVATIONS if ops.compute_dtype is np.float32 else 0,
    )


def _pack_codes(codes: Array, bits: int) -> Array:
    """Convert signed codes to unsigned, and pack each row into whole bytes."""
    unsigned: Array = (codes.astype(np.int16) + 2 ** (bits - 1)).astype(np.uint8)
    if bits == 8:
        return unsigned
    padded = np.pad(unsigned, [(0, 0), (0, codes.shape[1] % 2)])
    pairs: Array = padded[:, 0::2] | (padded[:, 1::2] << 4)
    return pairs
