"""`stages.py CLIPS WORK_DIRECTORY`: times ASR, TTS and the LLM against their peers, first audio, and idle CPU use."""

import asyncio
import itertools
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import llama_cpp
import numpy as np
import peer_models
from faster_whisper import WhisperModel
from piper import PiperVoice
from timing import ENGINE, compare_timings

from duplexrt import Config, open_assistant
from duplexrt.audio.resample import resample_audio
from duplexrt.audio.types import SpeechChunk
from duplexrt.bundles.manifest import Bundle
from duplexrt.events import ReplyStarted
from duplexrt.models.decoder import DecoderStream
from duplexrt.models.llm import LanguageModel
from duplexrt.models.piper import Piper
from duplexrt.models.whisper import Whisper, WhisperStream
from duplexrt.pipelines.bundle_resolver import open_bundle
from duplexrt.text.clause_splitter import split_clauses
from duplexrt.turn_detection.streaming_asr import INTERIM_INTERVAL_SAMPLES
from duplexrt.utils.arrays import CLOCK_RATE_HZ, Floats, log_softmax
from duplexrt.utils.steps import run_to_completion
from duplexrt_tools.bench.clips import read_clips
from duplexrt_tools.bench.context import BenchContext
from duplexrt_tools.bench.systems import LocalSystem
from duplexrt_tools.bench.trial import Trial
from duplexrt_tools.commands.export import ensure_bundle
from duplexrt_tools.conversation_runner import RATE_HZ, generate_silence_while
from duplexrt_tools.synthetic_user import synthesize_user_speech

SENTENCES = (
    "The museum has three floors, with paintings on the first and a small garden on the roof above the cafe.",
    "You will find the ticket office just past the long stairs beside the flower shop near the main west door.",
)
QUESTIONS = (
    "Why is the sky blue?",
    "How do bees make honey?",
    "Who wrote Pride and Prejudice?",
    "Can you tell me a joke?",
)
PREAMBLE = (
    "I was walking through the park with my daughter this morning and we had a long talk about all the things that she "
    "has been learning at school this year and there was one question that I could not answer for her at all and"
)
GGUF_QUANTIZATIONS = "Q4_0", "Q4_K_M", "Q8_0"
PASSAGE_TOKENS = 256


def bench_asr(bundle: Bundle, clips_directory: Path, work_directory: Path) -> None:
    """Time the final transcript. As in a conversation, duplexrt gets the last interim transcript as draft tokens."""
    peer = WhisperModel(
        str(peer_models.convert_whisper(work_directory)),
        "cpu",
        compute_type="int8",
        cpu_threads=ENGINE.threads,
    )
    asr = WhisperStream(Whisper(ENGINE, bundle.get_model_directory("recogniser")), "en")
    times_s = []
    for clip in read_clips(clips_directory)[::6]:
        samples = resample_audio(clip.read_samples(), RATE_HZ, CLOCK_RATE_HZ)[
            : round(((clip.speech_end or 0) + 0.1) * CLOCK_RATE_HZ)
        ]
        draft_tokens = asr.transcribe(samples[: -INTERIM_INTERVAL_SAMPLES // 2]).tokens
        timestamps_s = [time.perf_counter()]
        run_to_completion(asr.transcribe_steps(samples, draft_tokens))
        timestamps_s.append(time.perf_counter())
        list(peer.transcribe(samples, "en", beam_size=1, temperature=0, without_timestamps=True)[0])
        times_s.append(np.diff([*timestamps_s, time.perf_counter()]))
        time.sleep(0.2)
    duplexrt_ms, peer_ms = 1000 * np.median(times_s, axis=0)
    print(f"The final transcript of {len(times_s)} turns\n  faster-whisper: {peer_ms:.0f} ms")
    print(f"  duplexrt: {duplexrt_ms:.0f} ms, {peer_ms / duplexrt_ms:.1f}x")


def bench_tts(bundle: Bundle) -> None:
    peer, tts = (
        PiperVoice.load(peer_models.download_checkpoint("voice")),
        Piper(ENGINE, bundle.get_model_directory("voice")),
    )

    def synthesize_first_chunk(text: str) -> SpeechChunk:
        return next(chunk for chunk in tts.synthesize_stream(next(iter(split_clauses(text)))) if chunk)

    for text in SENTENCES:
        cases = {
            "Piper": partial(lambda text: next(iter(peer.synthesize(text))), text),
            "duplexrt": partial(synthesize_first_chunk, text),
        }
        compare_timings(f"First audio of 20 words, which begin `{next(iter(split_clauses(text)))}`", cases)


def bench_llm(bundle: Bundle, work_directory: Path) -> None:
    model = LanguageModel(ENGINE, bundle.get_model_directory("language_model"))
    passages = [model.encode(" ".join(topics[name].split()))[:PASSAGE_TOKENS] for name in sorted(topics)[::6]]
    stream, threads = (
        DecoderStream(model.decoder, 512),
        {"n_threads": ENGINE.threads, "n_threads_batch": ENGINE.threads},
    )

    def compute_perplexity(logits: Iterator[Floats]) -> float:
        scores = [
            log_softmax(passage_logits)[np.arange(len(passage) - 1), passage[1:]]
            for passage, passage_logits in zip(passages, logits, strict=True)
        ]
        return float(np.exp(-np.concatenate(scores).mean()))

    def run_duplexrt(tokens: list[int], position: int = 0, logit_count: int = 1) -> Floats:
        stream.window.rollback(position)
        return stream.feed_tokens(tokens, logit_count)

    def run_llama_cpp(peer: llama_cpp.Llama, tokens: list[int], position: int = 0) -> Floats:
        peer.n_tokens = position
        peer.eval(tokens)
        return np.asarray(peer.scores[: len(tokens)])

    cases, perplexity = (
        {},
        compute_perplexity(run_duplexrt(passage, logit_count=len(passage)) for passage in passages),
    )
    run_duplexrt(context := passages[0][:128])
    for quantization in GGUF_QUANTIZATIONS:
        load = partial(
            llama_cpp.Llama,
            str(peer_models.convert_llm(work_directory, quantization)),
            verbose=False,
            **threads,
        )
        scoring_peer, peer = load(logits_all=True), load()
        peer.eval(context)
        peer_perplexity = compute_perplexity(run_llama_cpp(scoring_peer, passage) for passage in passages)
        cases[f"llama.cpp {quantization}, perplexity {peer_perplexity:.2f}"] = partial(run_llama_cpp, peer)
    cases[f"duplexrt, perplexity {perplexity:.2f}"] = partial(run_duplexrt)
    for token_count in 1, 16:
        timed_cases = {
            name: partial(feed, context[:token_count], len(context)) for name, feed in cases.items()
        }
        compare_timings(
            f"The language model, {token_count} more tokens after {len(context)}", timed_cases, call_count=20
        )


async def bench_first_audio() -> None:
    texts = [f"{prefix} {question}" for prefix, question in itertools.product(["", PREAMBLE], QUESTIONS)]
    utterances = synthesize_user_speech(Config(), texts)
    async with open_assistant() as assistant:
        context = BenchContext(LocalSystem(assistant, lock_step=False), [])
        for group in utterances[: len(QUESTIONS)], utterances[len(QUESTIONS) :]:
            times_ms = []
            for samples in group:

                def generate_input(trial: Trial, samples: Floats = samples) -> Iterator[Floats]:
                    yield samples
                    yield from generate_silence_while(
                        lambda: not trial.find_onset_s(len(samples) / RATE_HZ), 5
                    )

                stages = (await context.run_trial("", generate_input)).get_events(ReplyStarted)[-1].stages
                times_ms.append(
                    1000 * (stages["audio"] - np.flatnonzero(np.abs(samples) > 0.01)[-1] / RATE_HZ)
                )
            duration_s = np.mean([len(samples) for samples in group]) / RATE_HZ
            print(
                f"First audio after {duration_s:.0f} s of synthetic speech: p50 {np.median(times_ms):.0f} ms"
            )
        start_s, start_cpu_s = time.perf_counter(), time.process_time()
        await context.run_trial(
            "",
            lambda _: [np.random.default_rng(0).normal(0, 1e-3, 20 * RATE_HZ).astype(np.float32)],
        )
        print(
            f"A quiet room: {(time.process_time() - start_cpu_s) / (time.perf_counter() - start_s):.1%} of a core"
        )


def main(clips_directory: Path, work_directory: Path) -> None:
    ensure_bundle(Config())
    asyncio.run(bench_first_audio())
    bench_asr(bundle := open_bundle(Config()), clips_directory, work_directory)
    bench_tts(bundle)
    bench_llm(bundle, work_directory)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
