"""Checks of GPU start-up that need neither a GPU nor the emulated CUDA module."""

from duplexrt.engines.gpu import ort_cuda_backend
from duplexrt.engines.ort_loader import import_onnx_runtime
from duplexrt.models import whisper
from duplexrt.models.decoder import TOKEN_BUCKETS, DecoderStream


def test_library_load_warnings_are_written_to_stderr(monkeypatch, capsys):
    monkeypatch.setattr(ort_cuda_backend, "PROVIDER", "CPUExecutionProvider")
    monkeypatch.setattr(import_onnx_runtime(), "preload_dlls", lambda: print("Failed to load libcufft.so"))
    ort_cuda_backend.OrtCudaBackend(gpu=None)
    assert capsys.readouterr() == ("", "Failed to load libcufft.so\n")


def test_whisper_warm_up_runs_lm_head_at_every_draft_length(engine, bundle, monkeypatch):
    model = whisper.Whisper(engine, bundle.get_model_directory("recogniser"))
    model.encoder.prefers_fixed_shapes = model.decoder.graph.prefers_fixed_shapes = True
    monkeypatch.setattr(whisper, "SAMPLE_BUCKETS", whisper.SAMPLE_BUCKETS[:1])
    row_counts, run_on_device = set(), DecoderStream.run_on_device

    def record_row_count(*arguments):
        (logits,) = run_on_device(*arguments)
        row_counts.add(len(logits))

    monkeypatch.setattr(DecoderStream, "run_on_device", record_row_count)
    whisper.WhisperStream(model, "en").warm_up_buckets()
    assert row_counts == set(TOKEN_BUCKETS)
