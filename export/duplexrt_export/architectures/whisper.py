"""The Whisper architecture, with an encoder that skips the padding to 30 s.

Whisper was trained on 30 s windows, and repeats itself if its input is truncated. The padding is always
silence, so the exporter encodes one padded window and stores the keys and values of its silent positions. At
run time only the utterance is encoded, and each attention layer also attends to the stored positions after
it.
"""

from dataclasses import dataclass

import numpy as np
import onnx

from duplexrt.engines.protocols import DecoderSpec, get_cache_names
from duplexrt.errors import ExportError
from duplexrt.models.whisper import MEMORY_BIAS
from duplexrt.utils.arrays import Floats
from duplexrt_export.architectures.transformer import TransformerLayers
from duplexrt_export.checkpoints.reader import Checkpoint
from duplexrt_export.graph.builder import DynamicAxis, Shape, Value
from duplexrt_export.graph.ops import MASKED_SCORE, AttentionHeads, GraphOps, Linear

WINDOW_POSITIONS = 1500
FRAME_AXIS = DynamicAxis("frames", 200, 600, 2 * WINDOW_POSITIONS)
MEMORY_AXIS = DynamicAxis("memory", 100, 400, 2 * WINDOW_POSITIONS)


@dataclass(frozen=True)
class PaddingKvCache:
    """Sampled positions of a padded window. The bias of a row lets it represent several similar positions."""

    keys_and_values: list[Floats]  # [1, heads, rows, head_size], in the order of the padded encoder's outputs
    bias: Floats  # [rows]: the log of the number of positions that each row represents.
    positions: Floats  # [rows]


class _PaddingAppender:
    """Appends the stored padding to the keys and values of each attention layer, in order."""

    def __init__(self, ops: GraphOps, x: Value, padding_cache: PaddingKvCache) -> None:
        self._ops = ops
        self._remaining_tensors = iter(padding_cache.keys_and_values)
        length = ops.get_sequence_length(x)
        is_covered = ops.add_op(
            "Less", padding_cache.positions, ops.add_op("Cast", length, to=onnx.TensorProto.FLOAT)
        )
        speech_bias = ops.add_op("Expand", np.zeros(1, np.float32), length)
        self.bias = ops.add_op(
            "Concat", speech_bias, ops.add_op("Where", is_covered, MASKED_SCORE, padding_cache.bias), axis=0
        )

    def __call__(self, heads: Value) -> Value:
        return self._ops.add_op(
            "Concat", heads, self._ops.cast_to_compute_dtype(next(self._remaining_tensors)), axis=2
        )


class WhisperGraph:
    def __init__(self, checkpoint: Checkpoint) -> None:
        config = checkpoint.config
        if config["model_type"] != "whisper":
            raise ExportError(f"{config.path} describes a {config['model_type']} model, not Whisper")
        self._weights = checkpoint
        self.width: int = config["d_model"]
        self.mel_bins: int = config["num_mel_bins"]
        self.encoder_layers: int = config["encoder_layers"]
        head_count = config["decoder_attention_heads"]
        self.heads = AttentionHeads(head_count, head_count, self.width // head_count)
        self.spec = DecoderSpec(
            layers=config["decoder_layers"],
            kv_heads=head_count,
            head_size=self.heads.size,
            max_positions=config["max_target_positions"],
            inverse_frequencies=[0.0] * (self.heads.size // 2),
        )

    def read_embeddings(self) -> Floats:
        return self._weights["model.decoder.embed_tokens.weight"]

    def build_encoder(self, ops: GraphOps, padding_cache: PaddingKvCache | None) -> None:
        """Map mel frames to cross-attention keys and values.

        Without `padding_cache`, the graph also outputs the keys and values of its self-attention layers.
        """
        layers = TransformerLayers(ops, self._weights)
        x = embed_mel(layers, ops.add_input("mel", [1, self.mel_bins, FRAME_AXIS]), pads=[1, 1])
        padding = _PaddingAppender(ops, x, padding_cache) if padding_cache else None

        def add_heads_output(heads: Value) -> Value:
            ops.add_output(ops.make_unique_name("own"), heads)
            return heads

        for index in range(self.encoder_layers):
            name, bias = f"model.encoder.layers.{index}", padding.bias if padding else ""
            x = layers.encoder_layer(x, name, self.width, self.heads.size, bias, padding or add_heads_output)

        x = layers.layer_norm(x, "model.encoder.layer_norm")
        for index in range(self.spec.layers):
            key_and_value = layers.linear(x, f"model.decoder.layers.{index}.encoder_attn", "k_proj", "v_proj")
            for output, projection in zip(
                get_cache_names(index, "memory"), ops.split(key_and_value, *[self.width] * 2), strict=True
            ):
                heads = ops.split_heads(projection, self.heads.size)
                ops.add_output(output, padding(heads) if padding else heads, ops.compute_dtype)
        if padding:
            ops.add_output(MEMORY_BIAS, padding.bias)

    def build_decoder(self, ops: GraphOps) -> None:
        x, positions = ops.add_decoder_inputs(self.width)
        x = ops.add(x, ops.add_op("Gather", self._weights["model.decoder.embed_positions.weight"], positions))
        bias = ops.add_input(MEMORY_BIAS, [MEMORY_AXIS])
        memory_shape: Shape = [1, self.heads.query_count, MEMORY_AXIS, self.heads.size]
        layers = TransformerLayers(ops, self._weights)
        for index in range(self.spec.layers):
            name = f"model.decoder.layers.{index}"
            query, key, value = layers.project_qkv(x, name, self.width)
            attention_output = ops.cached_attention(query, key, value, positions, index, self.heads)
            x = layers.add_attention_output(x, attention_output, f"{name}.self_attn")

            query = layers.linear(
                layers.layer_norm(x, f"{name}.encoder_attn_layer_norm"), f"{name}.encoder_attn.q_proj"
            )
            keys, values = (
                ops.add_input(input_name, memory_shape, ops.compute_dtype)
                for input_name in get_cache_names(index, "memory")
            )
            attention_output = ops.attention(query, keys, values, self.heads, bias)
            x = layers.add_attention_output(x, attention_output, f"{name}.encoder_attn")
            x = layers.add_feed_forward(x, name)
        ops.add_output("logits", self._build_head(ops, ops.gather_logit_rows(x)))

    def _build_head(self, ops: GraphOps, x: Value) -> Value:
        gain, bias = (self._weights[f"model.decoder.layer_norm.{name}"] for name in ("weight", "bias"))
        weight = self.read_embeddings()
        if ops.weight_format != "float":
            # This reduces the quantization error without changing the softmax. The mean embedding only shifts
            # the logits, and the uneven gain of the norm is moved from the activations into the weights.
            channel_scales = np.maximum(np.abs(gain), np.median(np.abs(gain)) / 2)
            weight, gain, bias = (
                (weight - weight.mean(axis=0)) * channel_scales,
                gain / channel_scales,
                bias / channel_scales,
            )
        return ops.linear(ops.layer_norm(x, gain, bias, TransformerLayers.epsilon), Linear("head", weight))


def embed_mel(layers: TransformerLayers, x: Value, pads: list[int]) -> Value:
    """Apply the encoder's convolutions and position embeddings."""
    ops = layers.ops
    x = ops.transpose_channels(convolve_mel(layers, convolve_mel(layers, x, 1, pads), 2, pads))
    return ops.add(x, ops.slice_position_table(layers.weights["model.encoder.embed_positions.weight"], x))


def convolve_mel(layers: TransformerLayers, x: Value, stride: int, pads: list[int]) -> Value:
    """Apply `conv1` or `conv2`. The number in the layer's name equals its stride."""
    weight, bias = (layers.weights[f"model.encoder.conv{stride}.{name}"] for name in ("weight", "bias"))
    return layers.ops.gelu(layers.ops.add_compute_op("Conv", x, weight, bias, pads=pads, strides=[stride]))
