"""Converts the default profile's checkpoints for faster-whisper and llama.cpp."""

from pathlib import Path

import llama_cpp
from ctranslate2.converters import TransformersConverter
from gguf_file import write_gguf
from rich.progress import Progress

from duplexrt.bundles.profile import load_profile
from duplexrt_export.checkpoints.download import download_model


def download_checkpoint(model_name: str) -> Path:
    profile = load_profile("default")
    return download_model(model_name, profile.models[model_name], profile, Progress(disable=True)).path


def convert_whisper(output_directory: Path) -> Path:
    if not (path := output_directory / "faster-whisper").exists():
        TransformersConverter(str(download_checkpoint("recogniser")), copy_files=["tokenizer.json"]).convert(
            str(path), quantization="int8"
        )
    return path


def convert_llm(output_directory: Path, quantization: str = "Q4_0") -> Path:
    if not (path := output_directory / f"{quantization}.gguf").exists():
        if not (float_path := output_directory / "F16.gguf").exists():
            output_directory.mkdir(parents=True, exist_ok=True)
            write_gguf(download_checkpoint("language_model"), float_path)
        parameters = llama_cpp.llama_model_quantize_default_params()
        parameters.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{quantization}")
        if llama_cpp.llama_model_quantize(bytes(float_path), bytes(path), parameters):
            raise RuntimeError(f"llama.cpp could not write {path}")
    return path
