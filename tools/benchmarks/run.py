"""Benchmarks the non-default model families at their real sizes, most against PyTorch. See docs/benchmarks.md."""

import argparse
import os
import time
from functools import partial
from importlib import import_module
from itertools import islice
from pathlib import Path
from typing import Any

import eager
import numpy as np
import releases
import torch
from gander import bench_gander
from timing import ENGINE, Cases, compare_timings, export_and_measure
from transformers import DynamicCache, MimiModel
from vision import bench_vision

from duplexrt import Config
from duplexrt._kernels import LogMel
from duplexrt.audio.files import read_audio
from duplexrt.audio.types import SpeechChunk
from duplexrt.bundles.profile import load_profile
from duplexrt.config import Omni
from duplexrt.dialogue.reply_policy import DialogueResources
from duplexrt.duplex.signals import Turn
from duplexrt.models import sense_voice, soulx
from duplexrt.models.asr import AsrResult
from duplexrt.models.mimi import CHUNK_FRAMES, Mimi, MimiStream
from duplexrt.models.minimind import CODEBOOKS, MiniMind
from duplexrt.models.sentence_encoder import SentenceEncoder
from duplexrt.models.siglip import Siglip
from duplexrt.models.whisper import Whisper, WhisperStream
from duplexrt.pipelines.minimind.responder import MiniMindModels, MiniMindResponder
from duplexrt.pipelines.soulx.listener import GUIDANCE_SAMPLES
from duplexrt.utils.arrays import CLOCK_RATE_HZ, Floats
from duplexrt.utils.steps import run_to_completion

PROMPT_TOKENS = 17  # text tokens around the audio embeddings
FIRST_CHUNK_STEPS = 11  # decode steps after prefill until upstream has four codec frames


def bench_soulx(reference_directory: Path, work_directory: Path, speech: Floats) -> None:
    baseline = eager.EagerSoulx()
    bundle = export_and_measure(
        "soulx",
        work_directory,
        lambda checkpoint_directory: releases.write_soulx(
            baseline, reference_directory, checkpoint_directory
        ),
    )
    model, cache = soulx.Soulx(ENGINE, bundle.get_model_directory("turn_state")), DynamicCache()
    stream, window = soulx.SoulxStream(model), speech[: soulx.WINDOW_SAMPLES]
    asr, asr_results = (
        WhisperStream(Whisper(ENGINE, bundle.get_model_directory("recogniser")), "en"),
        [AsrResult()],
    )
    end_indices = iter(
        np.resize(np.arange(1, len(speech) // soulx.CHUNK_SAMPLES) * soulx.CHUNK_SAMPLES, 1000)
    )

    def run_step(text: str, with_asr: bool = False, chunk_count: int = 1) -> None:
        stream.open_chunk(model.encode_audio(window)[-chunk_count:])
        if with_asr:
            asr_results.append(
                run_to_completion(
                    asr.transcribe_steps(
                        speech[: next(end_indices)][-GUIDANCE_SAMPLES:], asr_results[-1].tokens
                    )
                )
            )
        stream.close_chunk(text)

    compare_timings(
        "A SoulX step",
        {
            "PyTorch": lambda: baseline.run_step(
                torch.tensor(soulx.extract_features(LogMel(128), window)), cache, 1
            ),
            "with a new word": lambda: run_step("Why"),
            "with none": lambda: run_step(""),
            "with a new word and Whisper": lambda: run_step("Why", with_asr=True),
            "the same, catching up two chunks": lambda: run_step("Why", with_asr=True, chunk_count=2),
            "the encoder alone": lambda: model.encode_audio(window),
        },
    )


def bench_minimind(reference_directory: Path, work_directory: Path, speech: Floats) -> None:
    baseline, baseline_encoder = eager.EagerMiniMind(), eager.EagerSenseVoice()
    bundle = export_and_measure(
        "minimind-o",
        work_directory,
        lambda checkpoint_directory: releases.write_minimind(
            baseline, baseline_encoder, reference_directory, checkpoint_directory
        ),
    )
    profile = load_profile("minimind-o")
    codec: Any = MimiModel.from_pretrained(name := profile.models["codec"], revision=profile.revisions[name])
    encoder, mimi = (
        sense_voice.SenseVoice(ENGINE, bundle.get_model_directory("audio_encoder")),
        Mimi(ENGINE, bundle.get_model_directory("codec")),
    )
    models = MiniMindModels(
        MiniMind(ENGINE, bundle.get_model_directory("omni")),
        encoder,
        Siglip(ENGINE, bundle.get_model_directory("vision_encoder")),
        mimi,
        None,
    )
    resources = DialogueResources(Config(), SentenceEncoder(ENGINE, bundle.get_model_directory("retriever")))
    responder = MiniMindResponder(resources, models, Omni(), "")

    def run_pytorch(samples: Floats) -> None:
        audio_features = baseline_encoder.encode(
            torch.tensor(sense_voice.extract_features(encoder.spec, samples)[None])
        )
        embeddings = torch.cat(
            [
                baseline.model.audio_proj.mlp(audio_features),
                baseline.thinker.embed_tokens.weight[None, :PROMPT_TOKENS],
            ],
            1,
        )
        codes, caches, frames = (
            torch.zeros(CODEBOOKS, embeddings.shape[1], dtype=torch.long),
            [DynamicCache(), DynamicCache()],
            [],
        )
        for _ in range(1 + FIRST_CHUNK_STEPS):
            embeddings, codes = baseline.run_step(embeddings, codes, caches)
            frames.append(codes)
        codec.decode(torch.cat(frames[-CHUNK_FRAMES:], dim=1)[None])

    def run_duplexrt(samples: Floats, chunk_count: int = 1) -> float:
        chunks = (
            chunk for chunk in responder.generate_reply(Turn("", samples)) if isinstance(chunk, SpeechChunk)
        )
        return sum(len(chunk.samples) / chunk.rate_hz for chunk in islice(chunks, chunk_count))

    for samples in speech[: 2 * CLOCK_RATE_HZ], np.resize(speech, 10 * CLOCK_RATE_HZ):
        title = f"MiniMind-O's first audio after {len(samples) // CLOCK_RATE_HZ} s of speech"
        compare_timings(
            title, {"PyTorch": partial(run_pytorch, samples), "duplexrt": partial(run_duplexrt, samples)}
        )
    start_s = time.perf_counter()
    audio_duration_s = run_duplexrt(speech[: 2 * CLOCK_RATE_HZ], chunk_count=32)
    speed = audio_duration_s / (time.perf_counter() - start_s)
    print(f"  {audio_duration_s:.1f} s of reply with Mimi, {speed:.1f}x real time")
    bench_mimi(mimi)


def bench_mimi(mimi: Mimi) -> None:
    # A filename of None gives random weights.
    peer = import_module("moshi.models.loaders").get_mimi(None, num_codebooks=CODEBOOKS)
    stream, frames = MimiStream(mimi), np.random.default_rng(0).integers(2048, size=(CHUNK_FRAMES, CODEBOOKS))
    for _ in range(40):  # fills the attention window
        stream.decode(frames)
    with peer.streaming(1):
        cases: Cases = {
            "moshi": lambda: peer.decode(torch.tensor(frames.T[None])),
            "duplexrt": lambda: stream.decode(frames),
        }
        compare_timings("Four frames of Mimi, streamed", cases)


def main() -> None:
    benchmarks = {
        "soulx": bench_soulx,
        "minimind-o": bench_minimind,
        "gander": bench_gander,
        "vision": bench_vision,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("profile", choices=benchmarks)
    parser.add_argument(
        "reference_directory",
        type=Path,
        help="contains the tiny checkpoints: soulx-duplug, minimind-o and gander",
    )
    parser.add_argument("speech", type=Path, help="a recording of 4 s or more")
    parser.add_argument(
        "work_directory", type=Path, help="for checkpoints and bundles: 7 GB, or 30 for Gander"
    )
    arguments = parser.parse_args()
    os.environ["NO_TORCH_COMPILE"] = "1"  # the baseline is eager mode, and moshi compiles by default
    torch.manual_seed(0)
    torch.set_num_threads(ENGINE.threads)
    with torch.inference_mode():
        benchmarks[arguments.profile](
            arguments.reference_directory,
            arguments.work_directory,
            read_audio(arguments.speech, CLOCK_RATE_HZ),
        )


if __name__ == "__main__":
    main()
