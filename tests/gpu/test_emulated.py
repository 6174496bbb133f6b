"""The CUDA kernels' source and the GPU engines' logic, run on the CPU."""

import fakes
import numpy as np
import pytest
from decoder_check import check_decoder
from helpers.tiny_models import export_test_bundle, write_chat_model

from duplexrt import Config
from duplexrt.config import Devices
from duplexrt.engines.cpu_kernels import CpuKernels
from duplexrt.engines.factory import create_engine
from duplexrt.engines.gpu.device import Gpu, open_gpu
from duplexrt.engines.gpu.graph import GpuCachedGraph
from duplexrt.models.chat_context import ChatContext, PromptPrefix
from duplexrt.models.decoder import TOKEN_BUCKETS
from duplexrt.models.llm import LanguageModel
from duplexrt.models.whisper import Whisper, WhisperStream
from duplexrt_tools.commands import doctor


@pytest.mark.parametrize("target", ["tensorrt", "cuda", "hybrid"])
def test_gpu_decoder_matches_cpu(emulated_gpu, target, tmp_path):
    assert check_decoder(target, tmp_path)


def test_asr_allocates_no_device_memory_after_load(emulated_gpu, tensorrt_bundle, synthesize_user):
    asr = WhisperStream(
        Whisper(create_engine("tensorrt"), tensorrt_bundle.get_model_directory("recogniser")), "en"
    )
    fakes.allocations.clear()
    for text in "What is the capital of France?", "Thank you very much.":
        assert asr.transcribe(synthesize_user(text)).text == text
    assert not fakes.allocations


def test_doctor_reports_device_and_error_of_each_model(emulated_gpu, tensorrt_bundle, monkeypatch, capsys):
    monkeypatch.setattr(doctor, "TIMED_STEPS", 1)
    assert doctor.run_doctor(Config(devices=Devices(compute="tensorrt")), sound=False), (
        capsys.readouterr().out
    )
    lines = [line for line in capsys.readouterr().out.splitlines() if "from the CPU's result" in line]
    assert ["TensorRT 10.3.0 on Emulator" in line for line in lines] == [
        False,
        True,
        False,
        True,
        True,
        True,
        True,
    ]


def test_fakes_define_only_attributes_of_real_libraries(trt):
    import cupy

    pairs = [
        (fakes.Engine, trt.ICudaEngine),
        (fakes.Context, trt.IExecutionContext),
        (fakes.Array, cupy.ndarray),
        (fakes.Stream, cupy.cuda.Stream),
        (fakes.MemoryPointer, cupy.cuda.MemoryPointer),
        (fakes.cupy.cuda, cupy.cuda),
        (fakes.cupy.cuda.runtime, cupy.cuda.runtime),
    ]
    assert not [
        name
        for fake, real in pairs
        for name in vars(fake)
        if name[0] != "_" and name != "ptr" and not hasattr(real, name)
    ]


def test_select_tokens_kernel_matches_numpy_with_ties_and_suppressed_tokens(emulated_gpu):
    from duplexrt.engines.gpu.kernels import GpuKernels

    kernels, rng = GpuKernels(open_gpu()), np.random.default_rng(0)
    for width in 1, 255, 256, 257, 1000, 5003:
        logits = rng.integers(-3, 3, (rng.integers(1, 5), width)).astype(np.float32)
        bias = rng.choice(np.array([0, 1, -np.inf], np.float32), rng.integers(1, width + 1))
        expected = CpuKernels().select_tokens(logits, bias)
        assert kernels.select_tokens(kernels.copy_to_device(logits), kernels.copy_to_device(bias)) == expected


def test_chat_on_gpu_runs_only_warmed_shapes_and_copies_only_token_ids(emulated_gpu, tmp_path, monkeypatch):
    write_chat_model(tmp_path / "chat")
    bundle = export_test_bundle({"language_model": tmp_path / "chat"}, tmp_path / "bundle", target="hybrid")
    model_directory = bundle.get_model_directory("language_model")
    cpu_context, gpu_context = (
        ChatContext(PromptPrefix(LanguageModel(create_engine(target), model_directory), "Be brief.", []))
        for target in ("cpu", "hybrid")
    )
    assert "ONNX Runtime" in gpu_context.model.decoder.graph.device
    token_counts, copied_shapes = set(), set()
    run_on_device, copy_to_host = GpuCachedGraph.run_on_device, Gpu.copy_to_host

    def record_run(graph, inputs):
        token_counts.add(inputs["positions"].size)
        return run_on_device(graph, inputs)

    monkeypatch.setattr(GpuCachedGraph, "run_on_device", record_run)
    monkeypatch.setattr(
        Gpu, "copy_to_host", lambda gpu, tensor: copied_shapes.add(tensor.shape) or copy_to_host(gpu, tensor)
    )
    gpu_context.model.decoder.warm_up_buckets()
    warmed_token_counts, penalties = set(token_counts), {256: 99, 257: 99}
    for text in "Hi", "What time is it?", "Where is the nearest station, please?":
        expected, actual = (
            "".join(context.generate_reply(text, penalties, 6)) for context in (cpu_context, gpu_context)
        )
        assert actual == expected
    assert token_counts == warmed_token_counts == set(TOKEN_BUCKETS)
    assert copied_shapes == {(1,)}
