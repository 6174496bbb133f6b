"""Exports individual models, and records values inside their graphs."""

from collections import defaultdict
from pathlib import Path

import numpy as np
import onnx
from rich.progress import Progress

from duplexrt import Config
from duplexrt.bundles.manifest import Bundle
from duplexrt.engines.onnx_runtime import OnnxRuntimeEngine, OnnxRuntimeGraph
from duplexrt.engines.ort_loader import import_onnx_runtime
from duplexrt.pipelines.bundle_resolver import get_model_sources
from duplexrt_export.bundle import export_bundle

INSPECTED_VALUES = "hidden", "input", "pooled"
GANDER_CONFIG = Path(__file__).parents[1] / "data/gander-tiny.toml"


def export_models(directory, precision="float", target="cpu", **sources):
    sources = {"voice": get_model_sources(Config())["voice"]} | {
        model_name: str(path) for model_name, path in sources.items()
    }
    export_bundle(
        "default", sources, directory / "bundle", Progress(disable=True), target=target, precision=precision
    )
    return Bundle(directory / "bundle")


def assert_close(actual, golden, tolerance=1e-3):
    np.testing.assert_allclose(np.squeeze(actual), np.squeeze(golden), rtol=0, atol=tolerance)


class RecordingEngine(OnnxRuntimeEngine):
    """Records the inputs, result and named values of each run under the key "graph.name"."""

    def __init__(self):
        super().__init__()
        self.recorded = defaultdict(list)

    def load(self, path, *, single_threaded=False):
        model = onnx.load(path)
        output_names = [output.name for output in model.graph.output]
        names = [
            node.output[0]
            for node in model.graph.node
            if node.output[0] in INSPECTED_VALUES and node.output[0] not in output_names
        ]
        result_index = next(
            index for index, name in enumerate(output_names) if not name.startswith("present_")
        )
        for name in reversed(names):
            model.graph.output.insert(result_index + 1, onnx.ValueInfoProto(name=name))
        graph = OnnxRuntimeGraph(import_onnx_runtime().InferenceSession(model.SerializeToString()))
        bind = graph.bind_cache

        def record_calls(run):
            def run_and_record(inputs):
                outputs = run(inputs)
                for name, array in (*inputs.items(), *zip(["result", *names], outputs, strict=False)):
                    self.recorded[f"{path.stem}.{name}"].append(np.array(array[0]))
                return [outputs[0], *outputs[1 + len(names) :]]

            return run_and_record

        def bind_and_record(*arguments):
            cached = bind(*arguments)
            cached.run = record_calls(cached.run)
            return cached

        graph.run, graph.run_on_device, graph.bind_cache = (
            record_calls(graph.run),
            record_calls(graph.run),
            bind_and_record,
        )
        return graph
