"""Exports Mimi's decoder for streaming, with a KV cache and convolution state."""

from pathlib import Path

import numpy as np

from duplexrt.bundles.manifest import write_spec
from duplexrt.engines.protocols import DecoderSpec
from duplexrt.errors import ExportError
from duplexrt.models import mimi as runtime
from duplexrt.utils.arrays import Floats
from duplexrt_export.architectures.llama import compute_inverse_frequencies
from duplexrt_export.architectures.transformer import TransformerLayers
from duplexrt_export.checkpoints.reader import Checkpoint
from duplexrt_export.graph.builder import DynamicAxis, Value
from duplexrt_export.graph.cpu_ops import CpuOps
from duplexrt_export.graph.ops import TOKEN_AXIS, AttentionHeads, GraphOps, Linear, Target
from duplexrt_export.graph.streaming_conv import StreamingConvState
from duplexrt_export.job import ExportJob, ExportResult
from duplexrt_export.validation import check_snr

CODEBOOKS = 8  # The number of codebooks that MiniMind-O generates.
FRAME_AXIS = DynamicAxis("frames", 1, 4, runtime.MAX_STEP_FRAMES)
RENAMES = {
    ".self_attn_layer_norm": ".input_layernorm",
    ".final_layer_norm": ".post_attention_layernorm",
    ".fc": ".mlp.fc",
}
REQUIRED_CONFIG = {
    "model_type": "mimi",
    "use_causal_conv": True,
    "pad_mode": "constant",
    "trim_right_ratio": 1,
    "num_residual_layers": 1,
    "use_conv_shortcut": False,
}
TEST_FRAMES = 12


class _MimiDecoderGraph:
    def __init__(self, ops: GraphOps, weights: Checkpoint) -> None:
        self._ops, self._weights = ops, weights
        self._layers = TransformerLayers(ops, weights, weights.config["norm_eps"])
        self.conv_state = StreamingConvState(ops)

    def build_graph(self, spec: DecoderSpec) -> None:
        ops, config = self._ops, self._weights.config
        width = config["hidden_size"]
        delayed = self.conv_state.get_delayed_inputs(
            ops.add_input("latent", [1, FRAME_AXIS, width]), 2, width
        )
        taps = self._weights["upsample.conv.weight"][:, 0].T.reshape(2, -1)
        previous, current = (ops.add_op("Concat", rows, rows, axis=2) for rows in delayed)
        upsampled = ops.add(ops.add_op("Mul", current, taps[0]), ops.add_op("Mul", previous, taps[1]))
        x = self._build_transformer(ops.reshape(upsampled, 1, -1, width), spec)
        x = self._build_convolution(x, "decoder.layers.0")
        for stage in range(len(config["upsampling_ratios"])):
            x = self._build_upsampling(ops.add_op("Elu", x), f"decoder.layers.{3 * stage + 2}")
            hidden = x
            for index in 1, 3:
                hidden = self._build_convolution(
                    ops.add_op("Elu", hidden), f"decoder.layers.{3 * stage + 3}.block.{index}"
                )
            x = ops.add(x, hidden)
        last_index = 3 * len(config["upsampling_ratios"]) + 2
        ops.add_output(
            "samples", self._build_convolution(ops.add_op("Elu", x), f"decoder.layers.{last_index}")
        )
        self.conv_state.add_state_io()

    def _build_transformer(self, x: Value, spec: DecoderSpec) -> Value:
        ops, layers, weights = self._ops, self._layers, self._weights
        heads = AttentionHeads(spec.kv_heads, spec.kv_heads, spec.head_size, weights.config["sliding_window"])
        positions = ops.add_input(
            "positions",
            [1, TOKEN_AXIS._replace(min_size=2, opt_size=8, max_size=2 * FRAME_AXIS.max_size)],
            np.int64,
        )
        rope = ops.add_rope_tables(spec, heads.size)
        for index in range(spec.layers):
            name = f"decoder_transformer.layers.{index}"
            *query_and_key, value = layers.project_qkv(x, name, heads.projection_widths[0])
            query, key = (
                ops.rotary_embedding(projection, positions, rope, heads.query_count, heads.size)
                for projection in query_and_key
            )
            attention_output = ops.cached_attention(query, key, value, positions, index, heads)
            attention_output = layers.linear(attention_output, f"{name}.self_attn.o_proj")
            x = ops.add(
                x, ops.add_op("Mul", attention_output, weights[f"{name}.self_attn_layer_scale.scale"])
            )
            feed_forward_output = layers.feed_forward(x, name)
            x = ops.add(x, ops.add_op("Mul", feed_forward_output, weights[f"{name}.mlp_layer_scale.scale"]))
        return x

    def _build_convolution(self, x: Value, name: str) -> Value:
        return self.conv_state.conv1d(x, self._weights.read_linear(f"{name}.conv"))

    def _build_upsampling(self, x: Value, name: str) -> Value:
        """Apply a transposed convolution. Its kernel spans two strides, so two input rows yield one stride."""
        kernel, bias = self._weights[f"{name}.conv.weight"], self._weights[f"{name}.conv.bias"]
        input_count, output_count, kernel_size = kernel.shape
        taps = kernel.reshape(input_count, output_count, 2, kernel_size // 2)
        weight = taps.transpose(3, 1, 2, 0)[:, :, ::-1]
        frames = self.conv_state.conv1d_channels_last(
            x, Linear(name, weight.reshape(-1, 2, input_count), np.tile(bias, kernel_size // 2))
        )
        return self._ops.reshape(frames, 1, -1, output_count)


def export_codec(job: ExportJob) -> ExportResult:
    """Export the codec, which is never quantized."""
    weights = Checkpoint(job.source_path).create_view(RENAMES)
    config = weights.config
    if mismatched_keys := [key for key, value in REQUIRED_CONFIG.items() if config[key] != value]:
        raise ExportError(
            f"{config.path} does not describe a streaming Mimi: `{mismatched_keys[0]}` is unsupported"
        )
    frequencies = compute_inverse_frequencies(config, config["head_dim"]).tolist()
    sizes = config["num_hidden_layers"], config["num_attention_heads"], config["head_dim"]
    decoder = DecoderSpec(*sizes, 2 * config["sliding_window"] + 4 * FRAME_AXIS.max_size, frequencies)
    tables = np.stack([_compute_latents(weights, index) for index in range(CODEBOOKS)])
    codes = np.random.default_rng(0).integers(tables.shape[1], size=(TEST_FRAMES, CODEBOOKS))

    def write_model(directory: Path, target: Target) -> Floats:
        ops = target(directory / runtime.GRAPH_FILE, "float")
        graph = _MimiDecoderGraph(ops, weights)
        graph.build_graph(decoder)
        ops.save()
        np.save(directory / runtime.LATENTS_FILE, tables)
        hop_samples = 2 * int(np.prod(config["upsampling_ratios"]))
        write_spec(
            directory,
            runtime.MimiSpec(decoder, config["sampling_rate"], hop_samples, graph.conv_state.state_size),
        )
        return runtime.MimiStream(runtime.Mimi(job.engine, directory)).decode(codes)

    snr_db = check_snr(
        str(job.source_path),
        write_model(job.scratch_directory, CpuOps),
        [write_model(job.output_directory, job.target)],
    )
    weights.require_all_read("encoder", "downsample", "quantizer.")
    return ExportResult(job.target.get_stored_format("float"), {"match_db": snr_db})


def _compute_latents(weights: Checkpoint, codebook: int) -> Floats:
    """Return the vector that each code of `codebook` adds to the latent of its frame."""
    semantic_count = weights.config["num_semantic_quantizers"]
    quantizer_type, index = (
        ("semantic", codebook) if codebook < semantic_count else ("acoustic", codebook - semantic_count)
    )
    name = f"quantizer.{quantizer_type}_residual_vector_quantizer"
    sums, counts = (
        weights[f"{name}.layers.{index}.codebook.{suffix}"] for suffix in ("embed_sum", "cluster_usage")
    )
    latents: Floats = sums / counts.clip(min=1e-5)[:, None] @ weights[f"{name}.output_proj.weight"][:, :, 0].T
    return latents
