"""Exports HiFT, token2wav's vocoder: a pitch predictor, and a HiFi-GAN with a source signal and an iSTFT."""

from functools import reduce
from pathlib import Path

import numpy as np

from duplexrt.models.gander import hift as runtime
from duplexrt.models.gander.flow import MEL_BINS
from duplexrt.utils.arrays import Array
from duplexrt_export.checkpoints.reader import Checkpoint
from duplexrt_export.graph.builder import DynamicAxis, Value, make_int64_array
from duplexrt_export.graph.ops import GraphOps, Target

# The checkpoint has no config. These are the defaults of upstream's class.
UPSAMPLING = (8, 5, 3)
DILATIONS = (1, 3, 5)
BRANCHES = 3
FFT_HOP_SAMPLES = 4
MAX_MAGNITUDE = 100
MAX_AMPLITUDE = 0.99

FRAME_AXIS = DynamicAxis("frames", 2, 58, runtime.MAX_FRAMES)
SAMPLE_AXIS = DynamicAxis(
    "samples", *(runtime.HOP_SAMPLES * frame_count + runtime.FFT_SAMPLES for frame_count in FRAME_AXIS[1:])
)
WINDOW = np.hanning(runtime.FFT_SAMPLES + 1)[:-1]
BINS = runtime.FFT_SAMPLES // 2 + 1


def write_hift(weights: Checkpoint, directory: Path, target: Target) -> runtime.HiftSpec:
    if "generator.conv_pre.bias" in weights:
        weights = weights.create_view({"": "generator."})
    for filename, build_graph in (
        (runtime.PITCH_FILE, _HiftGraph.build_pitch_predictor),
        (runtime.VOCODER_FILE, _HiftGraph.build_vocoder),
    ):
        ops = target(directory / filename, "float")
        ops.add_output(
            "result", build_graph(_HiftGraph(ops, weights), ops.add_input("mel", [1, MEL_BINS, FRAME_AXIS]))
        )
        ops.save()
    harmonic_weights, bias = (weights[f"m_source.l_linear.{name}"].ravel() for name in ("weight", "bias"))
    weights.require_all_read()
    return runtime.HiftSpec(harmonic_weights.tolist(), bias.item())


class _HiftGraph:
    def __init__(self, ops: GraphOps, weights: Checkpoint) -> None:
        self._ops, self._weights = ops, weights

    def build_pitch_predictor(self, x: Value) -> Value:
        for index in range(0, 10, 2):
            x = self._ops.add_op("Elu", self._build_convolution(x, f"f0_predictor.condnet.{index}"))
        return self._ops.linear(
            self._ops.transpose_channels(x), self._weights.read_linear("f0_predictor.classifier")
        )

    def build_vocoder(self, mel: Value) -> Value:
        ops = self._ops
        angles = 2 * np.pi * np.outer(np.arange(BINS), np.arange(runtime.FFT_SAMPLES)) / runtime.FFT_SAMPLES
        basis = (np.vstack([np.cos(angles), -np.sin(angles)]) * WINDOW)[:, None]
        spectra = ops.add_compute_op(
            "Conv", ops.add_input("source", [1, 1, SAMPLE_AXIS]), basis, strides=[FFT_HOP_SAMPLES]
        )
        x = self._build_convolution(mel, "conv_pre")
        for stage, factor in enumerate(UPSAMPLING):
            x = self._build_convolution(
                ops.add_op("LeakyRelu", x, alpha=0.1), f"ups.{stage}", factor, op_type="ConvTranspose"
            )
            if stage == len(UPSAMPLING) - 1:  # One reflected sample matches the length of the spectra.
                x = ops.add_op(
                    "Concat",
                    ops.add_op("Slice", x, make_int64_array(1), make_int64_array(2), make_int64_array(2)),
                    x,
                    axis=2,
                )
            source = self._build_convolution(
                spectra, f"source_downs.{stage}", int(np.prod(UPSAMPLING[stage + 1 :]))
            )
            x = ops.add(x, self._build_residual_block(source, f"source_resblocks.{stage}"))
            branches = [
                self._build_residual_block(x, f"resblocks.{BRANCHES * stage + branch}")
                for branch in range(BRANCHES)
            ]
            x = ops.add_op("Div", reduce(ops.add, branches), np.array(BRANCHES, np.float32))
        x = self._build_convolution(ops.add_op("LeakyRelu", x), "conv_post")
        magnitudes = ops.add_op(
            "Exp", ops.add_op("Clip", ops.slice_rows(x, 0, BINS), *_make_bounds(-80, np.log(MAX_MAGNITUDE)))
        )
        phases = ops.add_op("Sin", ops.slice_rows(x, BINS))
        components = (
            ops.add_op("Mul", magnitudes, ops.add_op(op_type, phases)) for op_type in ("Cos", "Sin")
        )
        # Each inner bin also represents its conjugate.
        bin_weights = np.tile([1, *[2] * (BINS - 2), 1], 2)[:, None, None]
        overlap_attributes = {"strides": [FFT_HOP_SAMPLES], "pads": [runtime.FFT_SAMPLES // 2] * 2}
        inverse = basis * bin_weights / runtime.FFT_SAMPLES
        summed = ops.add_compute_op(
            "ConvTranspose", ops.add_op("Concat", *components, axis=1), inverse, **overlap_attributes
        )
        ones = ops.add_op("Clip", ops.slice_rows(phases, 0, 1), *_make_bounds(1, 1))
        envelope = ops.add_compute_op(
            "ConvTranspose", ones, np.square(WINDOW)[None, None], **overlap_attributes
        )
        return ops.add_op(
            "Clip", ops.add_op("Div", summed, envelope), *_make_bounds(-MAX_AMPLITUDE, MAX_AMPLITUDE)
        )

    def _build_convolution(
        self, x: Value, name: str, stride: int = 1, dilation: int = 1, op_type: str = "Conv"
    ) -> Value:
        layer = self._weights.read_linear(name)
        assert layer.bias is not None
        pad = (dilation * (layer.weight.shape[2] - 1) + 1 - stride) // 2
        attributes = {"strides": [stride], "dilations": [dilation], "pads": [pad, pad]}
        return self._ops.add_compute_op(op_type, x, layer.weight, layer.bias, **attributes)

    def _build_residual_block(self, x: Value, name: str) -> Value:
        for index, dilation in enumerate(DILATIONS):
            hidden = self._snake(x, f"{name}.activations1.{index}")
            hidden = self._build_convolution(hidden, f"{name}.convs1.{index}", dilation=dilation)
            hidden = self._snake(hidden, f"{name}.activations2.{index}")
            x = self._ops.add(x, self._build_convolution(hidden, f"{name}.convs2.{index}"))
        return x

    def _snake(self, x: Value, name: str) -> Value:
        ops, alpha = self._ops, self._weights[f"{name}.alpha"][None, :, None]
        sine = ops.add_op("Sin", ops.add_op("Mul", x, alpha))
        return ops.add(x, ops.add_op("Div", ops.add_op("Mul", sine, sine), alpha + np.float32(1e-9)))


def _make_bounds(*values: float) -> list[Array]:
    return [np.array(value, np.float32) for value in values]
