"""Gander in a conversation. Its tiny checkpoint has random weights, so most tests script its tokens."""

import json
import re
from collections import deque
from contextlib import asynccontextmanager

import numpy as np
import psutil
import pytest
from helpers.cli import read_events, read_wav, run_cli, run_cli_expect_error, write_wav
from helpers.export import GANDER_CONFIG
from helpers.fake_openai import make_text_response, make_tool_call_response, serve_fake_openai
from helpers.harness import make_silence, open_harness, trim_silence
from tokenizers import Tokenizer

from duplexrt import Config, open_assistant
from duplexrt._kernels import MEDIA_ID
from duplexrt.config import BrainSettings, Models, Visitors
from duplexrt.events import ReplyEnded, ReplyStarted, TaskEnded, TaskStarted, TaskUpdated, UserTurn
from duplexrt.models.decoder import DecoderStream
from duplexrt.models.gander import talker
from duplexrt.models.gander.thinker import Thinker
from duplexrt.pipelines.gander.constrained_sampler import ConstrainedSampler
from duplexrt.pipelines.gander.thinker_loop import ThinkerLoop
from duplexrt.utils.steps import run_to_completion
from duplexrt.video.frames import Frame

UNIT_PATTERN = re.compile(
    r"<unit>(<image>@{64}</image>)?@{10}(<tool_response>[^<]*</tool_response>)?(<\|listen\|>|<\|interrupt\|>"
    r"|(<\|(speak|backchannel|tts_bos)\|>t{0,8}(<\|turn_eos\|>)?|<tool_call>(t|</?tool_call>)*)<\|chunk_eos\|>)</unit>"
)


class ScriptedSampler:
    """Samples the queued tokens wherever the grammar allows them, and records the thinker's input tokens."""

    def __init__(self, tokenizer):
        self.tokenizer, self.queued_tokens, self.input_tokens = tokenizer, deque(), []

    def queue_text(self, text):
        self.queued_tokens += self.tokenizer.encode(text).ids

    def queue_tool_call(self, name, /, **arguments):
        call_json = json.dumps({"name": name, "arguments": arguments})
        self.queue_text(f"<tool_call>\n{call_json}\n</tool_call><|chunk_eos|>")

    def sample_token(self, logits, control_tokens, *, allow_text=False):
        if self.queued_tokens and (allow_text or self.queued_tokens[0] in control_tokens):
            return self.queued_tokens.popleft()
        return control_tokens[0]

    @property
    def input_text(self):
        text_tokens = [token for token in self.input_tokens if token != MEDIA_ID]
        return self.tokenizer.decode(text_tokens, skip_special_tokens=False)


@pytest.fixture
def sampler(gander_directory, monkeypatch):
    sampler = ScriptedSampler(Tokenizer.from_file(str(gander_directory / "tiny/thinker/tokenizer.json")))
    build_inputs = DecoderStream.build_inputs

    def record_inputs(stream, tokens, *arguments):
        if stream.graph.cache.shape[2] == 2:  # Only the thinker has two KV heads.
            sampler.input_tokens += tokens
        return build_inputs(stream, tokens, *arguments)

    monkeypatch.setattr(DecoderStream, "build_inputs", record_inputs)
    monkeypatch.setattr(talker, "MAX_FINAL_UNIT_CODES", 20)
    return sampler


@pytest.fixture
def open_gander(gander_bundle, sampler, monkeypatch):
    @asynccontextmanager
    async def open_conversation(**settings):
        config = Config(models=Models(bundle=str(gander_bundle.directory)), **settings)
        async with open_assistant(config) as assistant, open_harness(assistant) as harness:
            yield harness

    monkeypatch.setattr(ConstrainedSampler, "sample_token", sampler.sample_token)
    return open_conversation


def test_talk_command_runs_gander_bundle(gander_bundle, synthesize_user, tmp_path):
    question = write_wav(
        tmp_path / "question.wav",
        np.concatenate([make_silence(2.5), synthesize_user("Why is the sky blue?")]),
    )
    options = "--greeting", "Hi.", "--tail", 15, "-o", tmp_path / "out"
    run_cli("talk", question, "--bundle", gander_bundle.directory, *options)
    assert read_events(tmp_path / "out", "user.transcript")[-1]["text"] == "Why is the sky blue?"
    assert np.abs(read_wav(tmp_path / "out/question.wav")[0][1]).max() > 0.01


def test_export_error_names_files_missing_from_release(gander_directory, tmp_path):
    command = "export", "gander", "--from", gander_directory / "tiny", "-o", tmp_path / "bundle"
    assert "set `models.system_prompt`" in run_cli_expect_error(*command)
    text = (
        GANDER_CONFIG.read_text()
        .replace('"gander/', f'"{GANDER_CONFIG.parent}/gander/')
        .rpartition("reference")[0]
    )
    (tmp_path / "config.toml").write_text(text)
    assert "needs" in (message := run_cli_expect_error(*command, "--config", tmp_path / "config.toml"))
    assert "speech_tokenizer_v2_25hz.onnx" in message


def test_thinker_loop_follows_unit_grammar_with_bounded_memory(
    gander_bundle, engine, sampler, full_length, monkeypatch
):
    max_units, unit_count = (128, 220) if full_length else (16, 80)
    monkeypatch.setattr("duplexrt.engines.onnx_runtime.MAX_UNITS", max_units)
    rng, model = np.random.default_rng(0), Thinker(engine, gander_bundle.get_model_directory("thinker"), True)
    thinker_loop, resident_bytes, cached_unit_counts = ThinkerLoop(model, 2048, rng), [], []
    control_names = {token: name for name, token in model.spec.controls.items()} | {MEDIA_ID: "@"}
    sample_token = thinker_loop.sampler.sample_token
    # Without this bias, random weights would rarely end a chunk or a tool call before its limit.
    bias = 4 * np.isin(np.arange(618), [model.controls.chunk_end, model.controls.turn_end])
    thinker_loop.sampler.sample_token = lambda logits, *arguments, **options: sample_token(
        logits / 9 + bias, *arguments, **options
    )
    for index in range(unit_count):
        sampler.input_tokens.clear()
        if index % 50 == 1:
            thinker_loop.frame = Frame(0, rng.integers(256, size=(9, 9, 3), dtype=np.uint8))
        run_to_completion(thinker_loop.run_unit(rng.normal(0, 0.1, 16_000).astype(np.float32), False))
        unit_text = "".join(control_names.get(token, "t") for token in sampler.input_tokens)
        if index > 0:  # The first unit also prefills the slate.
            assert UNIT_PATTERN.fullmatch(unit_text), unit_text
        if thinker_loop.model_turn:
            thinker_loop.model_turn.is_claimed = True
        cached_unit_counts.append(thinker_loop.stream.window.unit_count)
        resident_bytes.append(psutil.Process().memory_info().rss)
    assert max(cached_unit_counts) <= max_units
    assert resident_bytes[-1] - resident_bytes[unit_count * 2 // 3] < 5e6


async def test_action_tokens_start_interrupt_and_backchannel_replies(open_gander, sampler, synthesize_user):
    async with open_gander() as harness:
        await harness.push_audio(synthesize_user("Why is the sky blue?"), make_silence(1.5))
        assert not harness.get_events(UserTurn)  # The model has not decided to reply yet.
        sampler.queue_text("<|speak|>it is so<|chunk_eos|><|speak|> and so<|chunk_eos|>")
        await harness.wait_for_event(ReplyStarted)
        assert harness.get_texts(UserTurn) == ["Why is the sky blue?"]
        await harness.push_audio(make_silence(1))
        sampler.queue_text("<|interrupt|>")
        await harness.wait_for_event(ReplyEnded)
        assert harness.get_events(ReplyEnded)[0].interrupted
        assert harness.get_texts(ReplyEnded)[0] in ("it is", "it is so", "it is so and")

        sampler.queue_text("<|speak|>more<|turn_eos|>")  # An unprompted reply.
        await harness.wait_until_spoken("more")

        speech = synthesize_user(
            "I was walking to the station this morning when I saw a very large dog in the road."
        )
        await harness.push_audio(speech[:8000])
        sampler.queue_text("<|backchannel|>ok<|turn_eos|>")
        await harness.push_audio(speech[8000:])
        assert harness.has_spoken("ok")
        await harness.run_until_idle()  # The model decides not to reply.
    assert harness.get_texts(UserTurn)[1].startswith("I was walking")
    assert len(harness.get_events(ReplyStarted)) == 3


async def test_barge_in_interrupts_model_turn_and_fact_is_force_decoded(
    open_gander, sampler, synthesize_user
):
    async with open_gander(facts=("The shop closes at six.",)) as harness:
        harness.conversation.say("Welcome to the museum. " * 9)
        await harness.wait_for_event(ReplyStarted)
        await harness.push_audio(synthesize_user("When does the shop close?"), make_silence(1.2))
        sampler.queue_text("<|speak|>")
        await harness.wait_until_spoken("The shop closes at six.")
    assert harness.get_events(ReplyEnded)[0].interrupted
    assert "<|interrupt|>" in sampler.input_text


async def test_persona_that_gander_ignores_is_logged(gander_bundle, caplog):
    config = Config(models=Models(bundle=str(gander_bundle.directory)), persona="You are a pirate.")
    async with open_assistant(config):
        assert "`persona` is ignored" in caplog.text


async def test_thinker_idles_until_woken_and_reset_drops_buffered_turn(open_gander, sampler, synthesize_user):
    async with open_gander(visitors=Visitors(wake_phrase="Hey robot")) as harness:
        sampler.input_tokens.clear()
        await harness.push_audio(make_silence(3))
        assert not sampler.input_tokens
        harness.conversation.press()
        await harness.push_audio(trim_silence(synthesize_user("Why is the sky blue?")))
        harness.conversation.press(False)
        await harness.wait_for_event(UserTurn)
        sampler.queue_text("<|speak|>so<|turn_eos|>")
        await harness.wait_until_spoken("so")
        sampler.queue_text("<|speak|>secret<|chunk_eos|>")
        await harness.wait_until(lambda: not sampler.queued_tokens, poll_interval_s=0)
        harness.conversation.reset()
        await harness.run_until_idle(max_duration_s=3)
    assert "secret" not in "".join(harness.get_texts(ReplyEnded))


async def test_tool_calls_forward_user_transcript_and_grant_only_on_explicit_consent(
    open_gander, sampler, synthesize_user, tmp_path
):
    def print_ticket() -> str:
        """Prints a ticket."""
        printed.append(1)
        return "Printed."

    async def speak_and_queue_call(text, name, /, **arguments):
        await harness.push_audio(synthesize_user(text), make_silence(0.2))
        sampler.queue_tool_call(name, **arguments)
        await harness.wait_for_event(UserTurn, len(harness.get_events(UserTurn)) + 1)

    printed = []
    with serve_fake_openai() as endpoint:
        endpoint.script = lambda body: (
            make_text_response("Here.")
            if "Printed." in str(body)
            else make_tool_call_response("print_ticket")
        )
        async with open_gander(
            brain=BrainSettings(url=endpoint.url, ledger=str(tmp_path / "ledger"))
        ) as harness:
            harness.conversation.add_tool(print_ticket)
            sampler.queue_tool_call("task_start", name="made up")  # No user turn claims this call.
            await harness.wait_until(lambda: "no_user_turn" in sampler.input_text, poll_interval_s=0)
            await speak_and_queue_call("Please print my ticket.", "task_start", name="ticket")
            for count, answer in enumerate(["I refuse to allow it.", "Yes, go ahead."], 1):
                await harness.wait_until(
                    lambda n=count: sum("that right?" in text for text in harness.get_texts(ReplyEnded)) == n
                )
                assert not printed
                await speak_and_queue_call(answer, "task_resolve", action="allow_once", task="ticket")
            await harness.wait_until_spoken("Here.")
    assert harness.get_texts(TaskStarted) == ["Please print my ticket."]
    assert [event.kind for event in harness.get_events(TaskUpdated)] == [
        "permission",
        "denied",
        "permission",
        "granted",
    ]
    assert (printed, harness.get_events(TaskEnded)[0].status) == ([1], "completed")
    assert "made up" not in str(endpoint.requests)
    for expected_text in (
        "ticket: running",
        '"content":"ticket"',
        '"topic":"interaction"',
        "no_clear_yes",
        "ticket: finished",
    ):
        assert expected_text in sampler.input_text
