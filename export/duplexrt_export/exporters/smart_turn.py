"""Imports the published ONNX graph of Smart Turn, and compares the result with the original."""

import onnx

from duplexrt.errors import ExportError
from duplexrt.models.smart_turn import FEATURES_SHAPE, GRAPH_FILE, SmartTurn
from duplexrt_export.job import ExportJob, ExportResult, wrap_export_error
from duplexrt_export.validation import synthesize_test_audio

# The published graph quantizes its activations to 8 bits, and a float16 target does not.
MAX_PROBABILITY_DIFFERENCE = 0.15


def export_smart_turn(job: ExportJob) -> ExportResult:
    speech = synthesize_test_audio(job)
    with wrap_export_error(f"{job.source_path} is not a Smart Turn v3 model"):
        model = onnx.load(job.source_path)
        onnx.save(model, job.scratch_directory / GRAPH_FILE)
        job.target.import_onnx(model, job.output_directory / GRAPH_FILE, {"input_features": FEATURES_SHAPE})
        reference = SmartTurn(job.engine, job.scratch_directory).predict_end_of_turn(speech)
        actual = SmartTurn(job.engine, job.output_directory).predict_end_of_turn(speech)
    difference = abs(actual - reference)
    if not difference <= MAX_PROBABILITY_DIFFERENCE:
        raise ExportError(
            f"the exported turn model predicts {actual:.2f}, but {job.source_path} predicts {reference:.2f}"
        )
    return ExportResult(job.target.get_stored_format("int8_rows"), {"probability_difference": difference})
