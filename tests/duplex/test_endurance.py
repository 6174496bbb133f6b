"""Long runs, faster than real time. `--full-length` runs them for the documented durations."""

import gc
import threading
import time

import numpy as np
import psutil
import pytest
from helpers.harness import LONG_REPLY, RATE_HZ, make_silence, open_harness, scale_to_level, trim_silence

from duplexrt.config import Config
from duplexrt.dialogue.reply_policy import DialogueResources
from duplexrt.events import UserTurn
from duplexrt.models.chat_context import ChatContext, PromptPrefix
from duplexrt.models.decoder import DecoderStream
from duplexrt.models.llm import LanguageModel
from duplexrt.models.sentence_encoder import SentenceEncoder

pytestmark = pytest.mark.slow

COUNTRIES = ("France", "Japan", "Peru", "Kenya", "Norway", "India", "Canada")


def measure_rss_mb():
    gc.collect()
    return psutil.Process().memory_info().rss / 1e6


async def push_in_bursts(conversation, samples):
    for start in range(0, len(samples), 30 * RATE_HZ):
        conversation.exchange(samples[start : start + 30 * RATE_HZ])
        await conversation.process(make_silence(0))


@pytest.mark.parametrize("noise_type", ["silence", "fan", "typing", "music_jazz"])
async def test_long_noise_without_speech_gives_no_turn(assistant, request, noise_type, full_length):
    if noise_type == "silence":
        noise = make_silence(10)
    elif noise_type == "fan":
        hiss = np.random.default_rng(0).normal(size=10 * RATE_HZ)
        hum = np.sin(2 * np.pi * 120 * np.arange(len(hiss)) / RATE_HZ)
        noise = scale_to_level(np.convolve(hiss, np.ones(12), "same") + 3 * hum, -30)
    else:
        noises = request.getfixturevalue("load_recordings")("noise")
        noise = next(samples for samples, entry in noises if entry["label"] == noise_type)
    async with open_harness(assistant) as harness:
        await push_in_bursts(
            harness.conversation, np.resize(noise, (600 if full_length else 90) * RATE_HZ).astype(np.float32)
        )
        await harness.run_until_idle()
    assert not harness.get_events(UserTurn)


async def test_long_conversation_keeps_memory_threads_and_descriptors_constant(
    assistant, synthesize_user, full_length, record_metric
):
    questions = [synthesize_user(f"What is the capital of {country}?") for country in COUNTRIES] + [
        synthesize_user(LONG_REPLY)
    ]
    total_s, measurements, elapsed_s = 7200 if full_length else 240, [], 0
    async with assistant.conversation() as conversation:
        while elapsed_s < total_s or len(measurements) < 4:
            for question in questions:
                elapsed_s += (
                    len(await conversation.process(np.concatenate([question, make_silence(5)]))) / RATE_HZ
                )
            measurements.append((measure_rss_mb(), threading.active_count(), psutil.Process().num_fds()))
    after_warm_up, at_end = measurements[1], measurements[-1]
    record_metric(
        f"after warm-up {after_warm_up[0]:.0f} MB, after {elapsed_s / 60:.0f} minutes {at_end[0]:.0f} MB"
    )
    assert at_end[0] < 1.05 * after_warm_up[0]
    assert at_end[1:] == after_warm_up[1:]


async def test_monologue_is_fully_transcribed_in_bounded_memory(
    assistant, synthesize_user, full_length, record_metric
):
    sentence = trim_silence(synthesize_user(LONG_REPLY.replace(",", "").replace(".", " and")))
    repeat_count = (600 if full_length else 100) * RATE_HZ // len(sentence)
    async with open_harness(assistant) as harness:
        await push_in_bursts(harness.conversation, np.tile(sentence, 4))
        before_mb = measure_rss_mb()
        for _ in range(repeat_count - 4):
            await push_in_bursts(harness.conversation, sentence)
        growth_mb = measure_rss_mb() - before_mb
        await harness.run_until_idle()
    (text,) = harness.get_texts(UserTurn)
    expected_word_count = repeat_count * (len(LONG_REPLY.split()) + 1)
    record_metric(
        f"monologue: {len(text.split())} words for {expected_word_count} spoken, {growth_mb:.0f} MB more"
    )
    assert len(text.split()) == pytest.approx(expected_word_count, rel=0.05)
    assert growth_mb < 50


def test_prefill_before_first_token_does_not_grow_with_history(
    bundle, engine, monkeypatch, full_length, record_metric
):
    model = LanguageModel(engine, bundle.get_model_directory("language_model"))
    resources = DialogueResources(Config(), SentenceEncoder(engine, bundle.get_model_directory("retriever")))
    context = ChatContext(PromptPrefix(model, resources.build_system_prompt(""), resources.examples))
    fed_tokens, run_on_device, costs = [], DecoderStream.run_on_device, []

    def record_tokens(self, tokens):
        fed_tokens.extend(tokens)
        return run_on_device(self, tokens)

    monkeypatch.setattr(DecoderStream, "run_on_device", record_tokens)
    for index in range(200 if full_length else 45):
        question = f"What is the capital of {COUNTRIES[index % len(COUNTRIES)]}?"
        fed_tokens.clear()
        start_time = time.perf_counter()
        answer = "".join(context.generate_reply(question, {}, max_tokens=1))
        costs.append((len(fed_tokens), 1000 * (time.perf_counter() - start_time)))
        context.append_exchange(question, answer)
        list(context.prefill(""))
    early_p95, late_p95 = (np.percentile(window, 95, axis=0) for window in (costs[:20], costs[20:]))
    record_metric(
        f"time to first token, p95: {early_p95[1]:.0f} ms in the first 20 turns, "
        f"{late_p95[1]:.0f} ms in the next {len(costs) - 20}"
    )
    assert late_p95[0] <= early_p95[0]
