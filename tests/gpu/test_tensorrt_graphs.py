"""Checks of the TensorRT target that need no GPU."""

import shutil

import numpy as np
import onnx
import pytest
from operators import assert_tensorrt_10_3_compatible

from duplexrt.engines.onnx_runtime import OnnxRuntimeEngine, OnnxRuntimeGraph
from duplexrt.engines.ort_loader import import_onnx_runtime
from duplexrt.engines.protocols import get_ranges_path
from duplexrt.errors import DeviceError
from duplexrt_tools.model_probes import create_probes

GRAPHS = [
    "voice/vocoder",
    "turn/turn",
    "recogniser/encoder",
    "recogniser/decoder",
    "retriever/encoder",
    "language_model/decoder",
]


def test_tensorrt_bundle_keeps_only_vad_and_acoustic_model_on_cpu(tensorrt_bundle):
    directory = tensorrt_bundle.directory
    names = {
        str(path.relative_to(directory).with_suffix("")): get_ranges_path(path).exists()
        for path in directory.glob("*/*.onnx")
    }
    assert names == dict.fromkeys(GRAPHS, True) | {"vad/vad": False, "voice/acoustic": False}


@pytest.mark.parametrize("name", GRAPHS)
def test_default_graph_is_tensorrt_10_3_compatible_and_builds(tensorrt_bundle, build_tensorrt_engine, name):
    path = tensorrt_bundle.directory / f"{name}.onnx"
    assert_tensorrt_10_3_compatible(path)
    assert build_tensorrt_engine(path) > 0


def test_float16_activations_have_overflow_headroom(tensorrt_bundle, record_metric):
    """ONNX Runtime often keeps float32 between operators, so each float16 value is made a graph output."""
    peaks = {}

    class PeakRecordingEngine(OnnxRuntimeEngine):
        def load(self, path, *, single_threaded=False):
            if not get_ranges_path(path).exists():
                return super().load(path)
            model = onnx.load(path)
            output_count = len(model.graph.output)
            float16_names = [
                node.output[0]
                for node in model.graph.node
                if node.op_type in ("MatMul", "Conv", "ConvTranspose", "Gemm")
            ]
            float16_names += [
                node.output[0]
                for node in model.graph.node
                if node.op_type == "Cast" and node.attribute[0].i == onnx.TensorProto.FLOAT16
            ]
            model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in float16_names)
            session = import_onnx_runtime().InferenceSession(model.SerializeToString())
            run = session.run

            def run_and_record(names, inputs):
                results = run(names, inputs)
                peaks[path] = np.max(
                    [
                        peaks.get(path, 0),
                        *(np.abs(result.astype(np.float32)).max() for result in results[output_count:]),
                    ]
                )
                return results[:output_count]

            session.run = run_and_record
            return OnnxRuntimeGraph(session)

    for probe in create_probes(PeakRecordingEngine(), tensorrt_bundle):
        probe.run_step()
    record_metric(f"largest float16 value: {np.max(list(peaks.values())):.0f}")
    assert len(peaks) == len(GRAPHS)
    assert np.max(list(peaks.values())) < np.finfo(np.float16).max / 8


def test_engine_build_is_logged_and_repeated_only_when_stale(
    tensorrt_bundle, build_tensorrt_engine, tmp_path, capsys
):
    path = shutil.copytree(tensorrt_bundle.get_model_directory("voice"), tmp_path / "voice") / "vocoder.onnx"

    def build_and_read_stderr(**options):
        build_tensorrt_engine(path, **options)
        return capsys.readouterr().err

    assert "Building the TensorRT engine for voice/vocoder" in build_and_read_stderr()
    assert build_and_read_stderr() == ""
    (plan,) = tmp_path.glob("duplexrt/engines/*")
    plan.write_bytes(plan.read_bytes()[:-9])
    assert "stale" in build_and_read_stderr()
    deserialize_results = iter([None, 1])
    assert "stale" in build_and_read_stderr(deserialize=lambda _: next(deserialize_results))
    assert "Building" in build_and_read_stderr(gpu_name="B")
    with path.with_suffix(".weights").open("r+b") as weights:
        weights.write(bytes(8))
    assert "Building" in build_and_read_stderr()
    path.write_bytes(b"rubbish")
    with pytest.raises(DeviceError, match="could not read"):
        build_tensorrt_engine(path)
