"""Splits a Piper voice before its vocoder, so that the vocoder can run in windows.

The voice is not quantized. Its acoustic model always runs on the CPU, because its shapes depend on its data.
"""

from collections.abc import Sequence
from pathlib import Path

import msgspec
import numpy as np
import onnx
from google.protobuf.message import DecodeError

from duplexrt.bundles.manifest import write_spec
from duplexrt.engines.onnx_runtime import create_session_options
from duplexrt.engines.ort_loader import import_onnx_runtime
from duplexrt.errors import ExportError
from duplexrt.models.piper import (
    ACOUSTIC_FILE,
    VOCODER_FILE,
    WINDOW_FRAMES,
    PiperSpec,
    build_acoustic_inputs,
    run_vocoder,
)
from duplexrt.text.phonemizer import Phonemizer
from duplexrt_export.checkpoints.reader import CheckpointConfig
from duplexrt_export.graph.builder import DynamicAxis, Shape, find_dependencies
from duplexrt_export.graph.cpu_ops import CpuOps
from duplexrt_export.job import ExportJob, ExportResult
from duplexrt_export.validation import TEST_SENTENCE, check_snr, compute_snr_db

CANDIDATE_CONTEXT_FRAMES = range(8, 33, 2)
MIN_STREAMING_SNR_DB = 70


def export_tts(job: ExportJob) -> ExportResult:
    task = job.progress.add_task("Exporting the voice", total=2)
    config = CheckpointConfig(job.source_path.with_name(f"{job.source_path.name}.json"))
    if config.get("phoneme_type", "espeak") != "espeak":
        raise ExportError(f"{config.path} describes a voice that does not use eSpeak NG's phonemes")
    acoustic, vocoder_model = _split_at_vocoder(job.source_path)
    CpuOps.import_onnx(
        _fold_constants(acoustic, job.scratch_directory / ACOUSTIC_FILE),
        job.output_directory / ACOUSTIC_FILE,
        {},
    )
    onnx.save(vocoder_model, job.scratch_directory / VOCODER_FILE)
    job.progress.advance(task)

    inference = config["inference"]
    espeak_voice = config["espeak"]["voice"]
    spec = PiperSpec(
        language=config.get("language", {}).get("family") or espeak_voice.split("-")[0],
        espeak_voice=espeak_voice,
        rate_hz=config["audio"]["sample_rate"],
        phoneme_ids=config["phoneme_id_map"],
        scales=(inference["noise_scale"], inference["length_scale"], inference["noise_w"]),
        channels=0,
        hop_samples=0,
        context_frames=0,
    )
    inputs, _ = build_acoustic_inputs(
        spec.make_deterministic(), Phonemizer(espeak_voice).phonemize_words(TEST_SENTENCE)
    )
    speaker = {"sid": np.zeros(1, np.int64)} if config.get("num_speakers", 1) > 1 else {}
    reference_audio = job.engine.load(job.source_path).run(inputs | speaker)[0].ravel()
    latent = job.engine.load(job.output_directory / ACOUSTIC_FILE).run(inputs)[0][0]
    vocoder = job.engine.load(job.scratch_directory / VOCODER_FILE)
    spec = msgspec.structs.replace(
        spec, channels=len(latent), hop_samples=len(reference_audio) // latent.shape[1]
    )
    # The vocoder's receptive field depends on the voice's quality level, so it is measured.
    for context_frames in CANDIDATE_CONTEXT_FRAMES:
        spec = msgspec.structs.replace(spec, context_frames=context_frames)
        if compute_snr_db(reference_audio, run_vocoder(vocoder, spec, latent)) >= MIN_STREAMING_SNR_DB:
            break
    else:
        raise ExportError(f"{job.source_path} cannot be streamed: windowed output differs from whole output")
    max_frames = WINDOW_FRAMES + 2 * context_frames
    shapes: dict[str, Shape] = {
        "latent": [1, spec.channels, DynamicAxis("frames", 1, max_frames, max_frames)]
    }
    job.target.import_onnx(vocoder_model, job.output_directory / VOCODER_FILE, shapes)
    target_vocoder = job.engine.load(job.output_directory / VOCODER_FILE)
    snr_db = check_snr(str(job.source_path), reference_audio, run_vocoder(target_vocoder, spec, latent))
    write_spec(job.output_directory, spec)
    job.progress.advance(task)
    return ExportResult(job.target.get_stored_format("float"), {"streamed_match_db": snr_db})


def _split_at_vocoder(source: Path) -> tuple[onnx.ModelProto, onnx.ModelProto]:
    try:
        model = onnx.load(source, load_external_data=False)
    except DecodeError as error:
        raise ExportError(f"{source} is damaged ({error}); download it again") from error
    graph = model.graph
    vocoder_input = next((node for node in graph.node if "dec.conv_pre.weight" in node.input), None)
    durations = next((node for node in graph.node if node.op_type == "Ceil"), None)
    if vocoder_input is None or durations is None:
        raise ExportError(f"{source} is not a Piper voice")
    if any(value.name == "sid" for value in graph.input):
        graph.initializer.append(onnx.numpy_helper.from_array(np.zeros(1, np.int64), "sid"))
    inputs = [value for value in graph.input if value.name != "sid"]
    outputs = [_make_float_info(vocoder_input.input[0]), _make_float_info(durations.output[0])]
    acoustic = _extract_subgraph(model, inputs, outputs)
    vocoder_input.input[0] = "latent"
    return acoustic, _extract_subgraph(model, [_make_float_info("latent")], graph.output)


def _extract_subgraph(
    model: onnx.ModelProto, inputs: list[onnx.ValueInfoProto], outputs: Sequence[onnx.ValueInfoProto]
) -> onnx.ModelProto:
    """Extract the nodes that `outputs` depend on. onnx.utils needs inferred shapes, which Piper's graphs lack."""
    nodes, weights = find_dependencies(model.graph, outputs)
    graph = onnx.helper.make_graph(nodes, "voice", inputs, outputs, weights)
    return onnx.helper.make_model(graph, opset_imports=model.opset_import, ir_version=model.ir_version)


def _fold_constants(model: onnx.ModelProto, scratch_path: Path) -> onnx.ModelProto:
    """Fold the constant nodes, which are over half of the graph. The basic level is portable across CPUs."""
    ort = import_onnx_runtime()
    options = create_session_options(1)
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(scratch_path)
    ort.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    graph = onnx.load(scratch_path).graph
    return onnx.helper.make_model(graph, opset_imports=model.opset_import, ir_version=model.ir_version)


def _make_float_info(name: str) -> onnx.ValueInfoProto:
    return onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)
