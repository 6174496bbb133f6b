"""Imports the published ONNX graph of Silero VAD, and checks that it detects speech."""

import numpy as np
import onnx

from duplexrt.errors import ExportError
from duplexrt.models.silero_vad import (
    FRAME_SAMPLES,
    GRAPH_FILE,
    STATE_SHAPE,
    WINDOW_SAMPLES,
    SileroVad,
    VadStream,
)
from duplexrt_export.job import ExportJob, ExportResult, wrap_export_error
from duplexrt_export.validation import synthesize_test_audio

MIN_SPEECH_PROBABILITY = 0.5


def export_vad(job: ExportJob) -> ExportResult:
    windows = np.lib.stride_tricks.sliding_window_view(synthesize_test_audio(job), WINDOW_SAMPLES)
    shapes = {"input": [1, WINDOW_SAMPLES], "h": STATE_SHAPE, "c": STATE_SHAPE}
    with wrap_export_error(f"{job.source_path} is not Silero's 16 kHz sequence model"):
        job.target.import_onnx(onnx.load(job.source_path), job.output_directory / GRAPH_FILE, shapes)
        stream = VadStream(SileroVad(job.engine, job.output_directory))
        probability = max(map(stream.predict_speech, windows[::FRAME_SAMPLES]))
    if probability < MIN_SPEECH_PROBABILITY:
        raise ExportError(
            f"{job.source_path} does not detect synthesized speech: its peak probability is {probability:.2f}"
        )
    return ExportResult(job.target.get_stored_format("float"), {"speech_probability": probability})
