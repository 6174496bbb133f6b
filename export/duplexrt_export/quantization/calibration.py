"""Runs an LLM in float32 one layer at a time, so that only one layer is in memory.

The calibration passages yield the statistics that guide quantization. The validation passages yield the
reference logits for the exported graph.
"""

from collections.abc import Callable
from pathlib import Path

import msgspec
import numpy as np

from duplexrt.engines.protocols import Engine
from duplexrt.utils.arrays import Array, Floats
from duplexrt_export.architectures.llama import LlamaGraph
from duplexrt_export.graph.builder import Value
from duplexrt_export.graph.cpu_ops import CpuOps
from duplexrt_export.graph.ops import TOKEN_AXIS, Linear

CalibrationStatistics = tuple[
    dict[str, Floats], dict[str, float]
]  # `GraphOps.hessians` and `activation_peaks`.


class ObserverOps(CpuOps):
    """Builds a float graph that also outputs the input of each linear layer, and the peaks of activations."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, "float")
        self.linear_inputs: dict[str, Value] = {}
        self._peaks: dict[str, Value] = {}

    def linear(self, x: Value, layer: Linear) -> Value:
        self.linear_inputs[layer.name] = x
        return self._observe_peak(layer.name, super().linear(x, layer))

    def linear_with_residual(self, x: Value, layer: Linear, residual: Value) -> Value:
        return self._observe_peak(layer.residual_name, super().linear_with_residual(x, layer, residual))

    def swiglu(self, x: Value, gate_up: Linear) -> Value:
        return self._observe_peak(gate_up.swiglu_name, super().swiglu(x, gate_up))

    def save_with_observers(self, result: Value) -> Path:
        """Save a graph whose outputs are `result`, the values of `linear_inputs`, and the peaks."""
        self.add_output("result", result)
        for prefix, values in ("input", self.linear_inputs), ("peak", self._peaks):
            for name, value in values.items():
                self.add_output(f"{prefix}_{name}", value)
        return self.save()

    def update_peaks(self, observations: list[Array], peaks: dict[str, float]) -> None:
        """Update `peaks` from `observations`, which are the outputs of one run that follow its result."""
        for name, values in zip([*self.linear_inputs, *self._peaks], observations, strict=True):
            peaks[name] = max(peaks.get(name, 0.0), float(np.abs(values).max()))

    def _observe_peak(self, name: str, x: Value) -> Value:
        self._peaks[name] = self.add_op("ReduceMax", self.add_op("Abs", x))
        return x


class LayerwiseCalibrator:
    def __init__(
        self,
        model: LlamaGraph,
        embedding_table: Array,
        engine: Engine,
        scratch_directory: Path,
        calibration_passages: list[list[int]],
        validation_passages: list[list[int]],
    ) -> None:
        self._model = model
        self._engine = engine
        self._path = scratch_directory / "float.onnx"
        self._calibration_states = [
            embedding_table[tokens][None].astype(np.float32) for tokens in calibration_passages
        ]
        self._validation_states = [
            embedding_table[tokens][None].astype(np.float32) for tokens in validation_passages
        ]
        self._max_tokens = max(map(len, calibration_passages + validation_passages))

    @property
    def logits(self) -> Floats:
        """The logits of the validation passages. Valid after `run_head`."""
        return np.concatenate([passage[0] for passage in self._validation_states])

    def run_layer(self, index: int) -> CalibrationStatistics:
        """Run layer `index` on every passage, and return its statistics."""
        ops = ObserverOps(self._path)
        x, positions = ops.add_decoder_inputs(self._model.width)
        result = self._model.build_layer(
            ops, x, positions, self._model.add_rope_tables(ops), index, cache_index=0
        )
        layer_spec = msgspec.structs.replace(self._model.spec, layers=1)
        graph = self._engine.load(ops.save_with_observers(result)).bind_cache(layer_spec, self._max_tokens)
        return self._run_passages(
            ops, lambda x: graph.run({"embeddings": x, "positions": np.arange(x.shape[1])[None]})
        )

    def run_head(self) -> CalibrationStatistics:
        ops = ObserverOps(self._path)
        result = self._model.build_head(ops, ops.add_input("x", [1, TOKEN_AXIS, self._model.width]))
        graph = self._engine.load(ops.save_with_observers(result))
        return self._run_passages(ops, lambda x: graph.run({"x": x}), keep_calibration=False)

    def _run_passages(
        self, ops: ObserverOps, run_graph: Callable[[Floats], list[Array]], keep_calibration: bool = True
    ) -> CalibrationStatistics:
        inputs: dict[str, list[Floats]] = {}
        peaks: dict[str, float] = {}
        for states in self._validation_states, self._calibration_states:
            for index, x in enumerate(states):
                result, *observations = run_graph(x)
                if keep_calibration or states is self._validation_states:
                    states[index] = result
                ops.update_peaks(observations, peaks)
                if states is self._calibration_states:
                    for name, activations in zip(ops.linear_inputs, observations, strict=False):
                        inputs.setdefault(name, []).append(activations[0])
        concatenated_inputs = {name: np.concatenate(activations) for name, activations in inputs.items()}
        return {
            name: activations.T @ activations / np.float32(len(activations))
            for name, activations in concatenated_inputs.items()
        }, peaks
