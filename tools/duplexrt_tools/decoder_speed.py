"""Times the LLM's decode step in each form that this machine can run, and in llama.cpp."""

import json
import shutil
import subprocess
import timeit
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, get_args

import numpy as np
from msgspec.structs import replace

from duplexrt import Config, DuplexError
from duplexrt.bundles.manifest import Bundle
from duplexrt.config import Compute
from duplexrt.engines.factory import create_engine
from duplexrt.engines.protocols import get_weights_path
from duplexrt.errors import BundleError, DeviceError
from duplexrt.models.decoder import GRAPH_FILE, DecoderStream
from duplexrt.models.llm import LanguageModel
from duplexrt.pipelines.bundle_resolver import open_bundle

MODEL_NAME = "language_model"
CONTEXT_TOKENS = 128
TIMED_TOKENS = 32
WARM_UP_TOKENS = 2  # The second step is captured as a CUDA graph.


class DecoderSpeed(NamedTuple):
    form: str
    token_duration_s: float
    weight_bytes: int

    def __str__(self) -> str:
        bandwidth_gb_s = self.weight_bytes / self.token_duration_s / 1e9
        return f"{self.form}: {1 / self.token_duration_s:.0f} tokens/s, {bandwidth_gb_s:.1f} GB/s of weights"


def find_decoder_bundles(config: Config, bundle: Bundle) -> tuple[list[Bundle], list[str]]:
    """Return `bundle` and the cached bundles with the same LLM for other usable targets, and the targets with none."""
    bundles, missing_targets = [bundle], []
    for target in get_args(Compute):
        if target == bundle.manifest.target:
            continue
        target_config = replace(
            config, models=replace(config.models, bundle=""), devices=replace(config.devices, compute=target)
        )
        try:
            create_engine(target)
            candidate = open_bundle(target_config)
        except DeviceError:
            continue
        except BundleError:
            missing_targets.append(target)
            continue
        entry = candidate.manifest.models.get(MODEL_NAME)
        if entry and entry.source == bundle.manifest.models[MODEL_NAME].source:
            bundles.append(candidate)
    return bundles, missing_targets


def measure_decoder(bundle: Bundle, threads: int) -> DecoderSpeed:
    """Time greedy decoding, from one token ID on the host to the next."""
    model_directory = bundle.get_model_directory(MODEL_NAME)
    decoder = LanguageModel(create_engine(bundle.manifest.target, threads), model_directory).decoder
    stream, kernels = DecoderStream(decoder, 4 * CONTEXT_TOKENS), decoder.graph.kernels
    bias, tokens = kernels.copy_to_device(np.zeros(decoder.vocabulary_size, np.float32)), [0] * CONTEXT_TOKENS

    def decode_token() -> None:
        tokens[:] = kernels.select_tokens(stream.run_on_device(tokens)[0], bias)

    durations_s = timeit.repeat(decode_token, number=1, repeat=1 + WARM_UP_TOKENS + TIMED_TOKENS)
    weight_bytes = get_weights_path(model_directory / GRAPH_FILE).stat().st_size
    form = f"{bundle.manifest.target} ({decoder.graph.device})"
    return DecoderSpeed(form, float(np.median(durations_s[-TIMED_TOKENS:])), weight_bytes)


def measure_llama_cpp(gguf_path: Path) -> Iterator[DecoderSpeed]:
    if not shutil.which("llama-bench"):
        raise DuplexError("--gguf needs llama.cpp's `llama-bench` on the PATH")
    options = ["-p", "0", "-n", str(TIMED_TOKENS), "-d", str(CONTEXT_TOKENS), "-r", "3", "-o", "json"]
    result = subprocess.run(["llama-bench", "-m", gguf_path, *options], capture_output=True, text=True)
    if result.returncode:
        raise DuplexError(
            f"llama-bench failed on {gguf_path}: {result.stderr.strip().rpartition(chr(10))[2]}"
        )
    for run in json.loads(result.stdout):
        yield DecoderSpeed(
            f"llama.cpp ({run['model_type']}, {run['backends']})", 1 / run["avg_ts"], run["model_size"]
        )
