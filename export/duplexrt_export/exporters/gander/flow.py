"""Exports token2wav's flow model, unquantized: two conformer encoders and one Euler step of its DiT."""

from collections.abc import Callable
from pathlib import Path

import msgspec
import numpy as np

from duplexrt.engines.protocols import DecoderSpec
from duplexrt.errors import ExportError
from duplexrt.models.gander import flow as runtime
from duplexrt.utils.arrays import Array, Floats
from duplexrt_export.architectures.transformer import TransformerLayers
from duplexrt_export.checkpoints.reader import Checkpoint
from duplexrt_export.graph.builder import DynamicAxis, Value, make_int64_array
from duplexrt_export.graph.ops import AttentionHeads, GraphOps, Linear, Target
from duplexrt_export.graph.streaming_conv import StreamingConvState

CODE_AXIS = DynamicAxis("codes", 1, runtime.CHUNK_CODES, runtime.MAX_VOICE_FRAMES // runtime.FRAMES_PER_CODE)
FRAME_AXIS = DynamicAxis("frames", *(runtime.FRAMES_PER_CODE * count for count in CODE_AXIS[1:]))
LOOKAHEAD_CODE_AXIS = DynamicAxis("rows", *(count + runtime.LOOK_AHEAD_CODES for count in CODE_AXIS[1:]))
GUIDANCE_SCALE = 0.7
TIME_FREQUENCY_COUNT = 128

# Returns the result, and the attention heads and layer count of the stage's KV cache.
StageBuilder = Callable[[GraphOps, Checkpoint, StreamingConvState], tuple[Value, AttentionHeads, int]]


def write_flow(
    weights: Checkpoint, voice: runtime.ReferenceVoice, directory: Path, target: Target
) -> runtime.FlowSpec:
    def write_stage(filename: str, build_stage: StageBuilder, batch_size: int = 1) -> runtime.FlowStageSpec:
        ops = target(directory / filename, "float")
        conv_state = StreamingConvState(ops, batch_size)
        result, heads, layer_count = build_stage(ops, weights, conv_state)
        ops.add_output("result", result)
        conv_state.add_state_io()
        ops.save()
        cache = DecoderSpec(
            layer_count, heads.query_count, heads.size, ops.capacity_axis.max_size, [0.0] * (heads.size // 2)
        )
        return runtime.FlowStageSpec(cache, (batch_size, conv_state.state_size))

    table, projection = weights["input_embedding.weight"], weights.read_linear("spk_embed_affine_layer")
    speaker = np.array(voice.speaker)
    if max(voice.codes) >= len(table) or len(speaker) != projection.weight.shape[1] or not speaker.any():
        raise ExportError(f"the voice's codes or speaker vector do not match {weights.source}")
    np.save(directory / runtime.CODES_FILE, table)
    (directory / runtime.VOICE_FILE).write_bytes(msgspec.json.encode(voice))
    spec = runtime.FlowSpec(
        write_stage(runtime.CODE_ENCODER_FILE, _build_code_encoder),
        write_stage(runtime.FRAME_ENCODER_FILE, _build_frame_encoder),
        write_stage(runtime.STEP_FILE, _build_euler_step, batch_size=2),
        _apply_linear(projection, speaker / np.linalg.norm(speaker)).tolist(),
    )
    weights.require_all_read()
    return spec


def _build_code_encoder(
    ops: GraphOps, weights: Checkpoint, conv_state: StreamingConvState
) -> tuple[Value, AttentionHeads, int]:
    x = _build_embedding(
        ops,
        weights,
        ops.add_input("rows", [1, LOOKAHEAD_CODE_AXIS, _get_encoder_width(weights)]),
        "encoder.embed",
    )
    x = ops.add_op("Mul", x, ops.add_input("present", [1, LOOKAHEAD_CODE_AXIS, 1]))
    lookahead = conv_state.conv1d(
        x, weights.read_linear("encoder.pre_lookahead_layer.conv1"), is_lookahead=True
    )
    lookahead = conv_state.conv1d(
        ops.add_op("LeakyRelu", lookahead), weights.read_linear("encoder.pre_lookahead_layer.conv2")
    )
    x = ops.add(lookahead, ops.slice_rows(x, 0, -runtime.LOOK_AHEAD_CODES))
    return _build_conformer(ops, weights, x, "encoder.encoders", CODE_AXIS)


def _build_frame_encoder(
    ops: GraphOps, weights: Checkpoint, conv_state: StreamingConvState
) -> tuple[Value, AttentionHeads, int]:
    width = _get_encoder_width(weights)
    x = ops.add_input("rows", [1, CODE_AXIS, width])
    upsampled = ops.reshape(ops.add_op("Concat", x, x, axis=2), 1, -1, width)
    x = conv_state.conv1d(upsampled, weights.read_linear("encoder.up_layer.conv"))
    x = _build_embedding(ops, weights, x, "encoder.up_embed")
    x, heads, layer_count = _build_conformer(ops, weights, x, "encoder.up_encoders", FRAME_AXIS)
    layers = TransformerLayers(ops, weights)
    return layers.linear(layers.layer_norm(x, "encoder.after_norm"), "encoder_proj"), heads, layer_count


def _get_encoder_width(weights: Checkpoint) -> int:
    return len(weights["encoder.after_norm.weight"])


def _build_embedding(ops: GraphOps, weights: Checkpoint, x: Value, name: str) -> Value:
    layers = TransformerLayers(ops, weights)
    normalized = layers.layer_norm(layers.linear(x, f"{name}.out.0"), f"{name}.out.1")
    return ops.add_op("Mul", normalized, np.array(_get_encoder_width(weights) ** 0.5, np.float32))


def _build_conformer(
    ops: GraphOps, weights: Checkpoint, x: Value, stack_name: str, token_axis: DynamicAxis
) -> tuple[Value, AttentionHeads, int]:
    """Build layers with relative attention. Each query scores all distances once, and each key gathers its own."""
    layers = TransformerLayers(ops, weights, 1e-12)
    width, max_distance = _get_encoder_width(weights), ops.capacity_axis.max_size
    head_count, head_size = weights[f"{stack_name}.0.self_attn.pos_bias_u"].shape
    heads = AttentionHeads(head_count, head_count, head_size, is_causal=False)
    angles = np.outer(np.arange(-max_distance, max_distance + 1), 1e4 ** (-np.arange(0, width, 2) / width))
    sinusoids = np.stack([np.sin(angles), np.cos(angles)], axis=-1).reshape(-1, width).astype(np.float32)
    positions = ops.add_input("positions", [1, token_axis], np.int64)
    key_positions = ops.add_op("Concat", ops.get_cache_slots(), ops.reshape(positions, -1), axis=0)
    distances = ops.add_op("Sub", ops.reshape(positions, -1, 1), key_positions)
    distance_indexes = ops.add(distances, np.full((1, head_count, 1, 1), max_distance, np.int64))
    for index in range(layer_count := weights.count_layers(f"{stack_name}.{{}}.norm_ff.weight")):
        name = f"{stack_name}.{index}"
        attention_name = f"{name}.self_attn"
        projected = layers.linear(
            layers.layer_norm(x, f"{name}.norm_mha"), attention_name, "linear_q", "linear_k", "linear_v"
        )
        query, key, value = ops.split(projected, *[width] * 3)
        content_query, distance_query = (
            ops.add(query, weights[f"{attention_name}.pos_bias_{suffix}"].ravel()) for suffix in "uv"
        )
        table = (weights[f"{attention_name}.linear_pos.weight"] @ sinusoids.T).reshape(
            head_count, head_size, -1
        )
        scores = ops.add_op(
            "MatMul", ops.split_scaled_heads(distance_query, head_size), ops.cast_to_compute_dtype(table)
        )
        bias = ops.add_op("GatherElements", ops.cast_to_float32(scores), distance_indexes, axis=3)
        attention_output = ops.cached_attention(content_query, key, value, positions, index, heads, bias)
        x = ops.add(x, layers.linear(attention_output, f"{attention_name}.linear_out"))
        hidden = ops.silu(layers.linear(layers.layer_norm(x, f"{name}.norm_ff"), f"{name}.feed_forward.w_1"))
        x = ops.add(x, layers.linear(hidden, f"{name}.feed_forward.w_2"))
    return x, heads, layer_count


def _build_euler_step(
    ops: GraphOps, checkpoint: Checkpoint, conv_state: StreamingConvState
) -> tuple[Value, AttentionHeads, int]:
    """Build one solver step. The conditional and unconditional passes are a batch, folded into the heads."""
    weights = checkpoint.create_view({"": "decoder.estimator."})
    layers, width = TransformerLayers(ops, weights), len(weights["in_proj.bias"])
    head_size = len(weights["blocks.0.attn.q_norm.weight"])
    inner_width = len(weights["blocks.0.attn.to_q.weight"])
    heads = AttentionHeads(
        2 * inner_width // head_size, 2 * inner_width // head_size, head_size, is_causal=False
    )
    times = 1 - np.cos(np.pi / 2 * np.arange(runtime.SOLVER_STEP_COUNT + 1) / runtime.SOLVER_STEP_COUNT)
    angles = np.outer(1000 * times[:-1], 1e4 ** (-np.arange(TIME_FREQUENCY_COUNT) / TIME_FREQUENCY_COUNT))
    time_embeddings = _silu(
        _apply_linear(weights.read_linear("t_embedder.mlp.0"), np.hstack([np.cos(angles), np.sin(angles)]))
    )
    time_embeddings = _silu(_apply_linear(weights.read_linear("t_embedder.mlp.2"), time_embeddings))
    step = ops.add_input("step", [1], np.int64)
    positions = ops.add_input("positions", [1, FRAME_AXIS], np.int64)
    reversed_indexes = ops.add_input("backwards", [FRAME_AXIS], np.int64)

    def get_modulations(name: str) -> list[Value]:
        """Look up the adaLN parameters, which depend only on the step."""
        table = _apply_linear(weights.read_linear(f"{name}.adaLN_modulation.1"), time_embeddings)
        return ops.split(ops.add_op("Gather", table, step), *[width] * (table.shape[1] // width))

    def apply_modulation(x: Value, shift: Value, scale: Value) -> Value:
        normalized = ops.layer_norm(x, np.ones(width, np.float32), np.zeros(width, np.float32), 1e-6)
        return ops.add(ops.add(normalized, ops.add_op("Mul", normalized, scale)), shift)

    def build_attention(x: Value, name: str, index: int) -> Value:
        query, key, value = ops.split(layers.linear(x, name, "to_q", "to_k", "to_v"), *[inner_width] * 3)
        query = ops.apply_per_head(query, head_size, lambda head: layers.layer_norm(head, f"{name}.q_norm"))
        key = ops.apply_per_head(key, head_size, lambda head: layers.layer_norm(head, f"{name}.k_norm"))
        query, key, value = (
            ops.reshape(ops.add_op("Transpose", tensor, perm=[1, 0, 2]), 1, -1, 2 * inner_width)
            for tensor in (query, key, value)
        )
        key, value = (ops.add_op("Gather", tensor, reversed_indexes, axis=1) for tensor in (key, value))
        attention_output = ops.cached_attention(query, key, value, positions, index, heads)
        per_pass = ops.add_op("Transpose", ops.reshape(attention_output, -1, 2, inner_width), perm=[1, 0, 2])
        return layers.linear(per_pass, f"{name}.proj")

    def build_convolutions(x: Value, name: str) -> Value:
        x = layers.layer_norm(conv_state.conv1d(x, weights.read_linear(f"{name}.1")), f"{name}.3")
        mish = ops.add_op("Mul", x, ops.add_op("Tanh", ops.add_op("Softplus", x)))
        return conv_state.conv1d(mish, weights.read_linear(f"{name}.6"))

    noisy = ops.add_input("noisy", [1, FRAME_AXIS, runtime.MEL_BINS])
    conditioning = ops.add_input("guide", [1, FRAME_AXIS, 3 * runtime.MEL_BINS])
    passes = (
        ops.add_op("Concat", noisy, tensor, axis=2)
        for tensor in (conditioning, ops.add_op("Sub", conditioning, conditioning))
    )
    x = layers.linear(ops.add_op("Concat", *passes, axis=0), "in_proj")
    for index in range(layer_count := weights.count_layers("blocks.{}.attn.proj.weight")):
        name = f"blocks.{index}"
        # A shift, a scale and a gate for each of the attention, the MLP and the convolutions.
        modulation = get_modulations(name)
        hidden = build_attention(apply_modulation(x, *modulation[0:2]), f"{name}.attn", index)
        x = ops.add(x, ops.add_op("Mul", hidden, modulation[2]))
        hidden = build_convolutions(apply_modulation(x, *modulation[6:8]), f"{name}.conv.block")
        x = ops.add(x, ops.add_op("Mul", hidden, modulation[8]))
        hidden = ops.tanh_gelu(layers.linear(apply_modulation(x, *modulation[3:5]), f"{name}.mlp.fc1"))
        x = ops.add(x, ops.add_op("Mul", layers.linear(hidden, f"{name}.mlp.fc2"), modulation[5]))
    velocities = layers.linear(apply_modulation(x, *get_modulations("final_layer")), "final_layer.linear")
    step_weights = np.outer(np.diff(times), [1 + GUIDANCE_SCALE, -GUIDANCE_SCALE]).astype(np.float32)
    updates = ops.add_op("Mul", velocities, ops.reshape(ops.add_op("Gather", step_weights, step), 2, 1, 1))
    return ops.add(noisy, ops.add_op("ReduceSum", updates, make_int64_array(0))), heads, layer_count


def _apply_linear(layer: Linear, x: Array) -> Floats:
    assert layer.bias is not None
    return np.asarray(x @ layer.weight.T + layer.bias, np.float32)


def _silu(x: Array) -> Array:
    return np.asarray(x * (1 + np.tanh(x / 2)) / 2)
