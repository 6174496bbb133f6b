"""The `soulx` and `minimind-o` profiles, end to end."""

import base64
import json
from unittest.mock import create_autospec

import numpy as np
import pytest
import torch
from helpers.cli import read_events, read_wav, run_cli, run_cli_expect_error
from helpers.harness import make_silence, open_harness, run_conversation
from helpers.tiny_models import write_chat_model
from websockets.asyncio.client import connect

from duplexrt import Config, open_assistant
from duplexrt.audio.files import read_audio
from duplexrt.config import Devices, Models, Omni
from duplexrt.errors import ConfigError
from duplexrt.events import ReplyEnded, ReplyStarted, UserTurn
from duplexrt.models.asr import AsrResult
from duplexrt.models.minimind import MiniMind
from duplexrt.pipelines.bundle_resolver import get_model_sources
from duplexrt.pipelines.load_context import LoadContext
from duplexrt.server import turn_service
from duplexrt.server.app import serving
from duplexrt.utils.steps import wrap_as_step
from duplexrt_export.checkpoints.discovery import discover_checkpoints


@pytest.fixture(scope="module")
def soulx_bundle(soulx_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("soulx")
    write_chat_model(directory / "chat")
    (directory / "config.toml").write_text(
        '[models]\nlanguage_model = "chat"\nrecogniser = "openai/whisper-tiny"'
    )
    options = "--precision", "float", "--config", directory / "config.toml", "-o", directory / "bundle"
    run_cli("export", "soulx", "--from", soulx_directory / "pretrained_models", *options)
    return directory / "bundle"


@pytest.fixture(scope="module")
def minimind_bundle(bundle, minimind_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("minimind")
    voice = {
        "ref_codes": torch.randint(2048, (8, 80), generator=torch.manual_seed(0)),
        "spk_emb": torch.ones(192),
    }
    torch.save({"dylan": voice}, directory / "voices.pt")
    (directory / "config.toml").write_text('models.speakers = "voices.pt"')
    run_cli(
        "export",
        "minimind-o",
        "--from",
        minimind_directory,
        "--config",
        directory / "config.toml",
        "-o",
        directory / "bundle",
    )
    return directory / "bundle"


def test_talk_command_runs_soulx_bundle(soulx_bundle, soulx_directory, tmp_path):
    run_cli(
        "talk",
        soulx_directory / "golden/clip.wav",
        "--bundle",
        soulx_bundle,
        "--greeting",
        "Hello.",
        "--tail",
        1,
        "-o",
        tmp_path,
    )
    assert read_events(tmp_path, "user.words")
    assert read_events(tmp_path, "reply.started")


def test_talk_command_runs_minimind_bundle(minimind_bundle, minimind_directory, tmp_path):
    run_cli(
        "talk",
        minimind_directory / "golden/speech.wav",
        "--bundle",
        minimind_bundle,
        "--tail",
        4,
        "-o",
        tmp_path,
    )
    assert [turn["text"][:6] for turn in read_events(tmp_path, "user.turn")] == ["Why is"]
    assert len(read_events(tmp_path, "reply.started")) == 1
    assert np.abs(read_wav(tmp_path / "speech.wav")[0][1]).max() > 0.01


async def test_minimind_with_configured_speaker_force_decodes_and_stops_on_barge_in(
    minimind_bundle, synthesize_user
):
    omni = Omni(speaker="Dylan", overlap_frames=2, history_turns=2)
    config = Config(models=Models(bundle=str(minimind_bundle)), omni=omni, facts=("The shop closes at six.",))
    async with open_assistant(config) as assistant:
        question = synthesize_user("When does the shop close?")
        harness = await run_conversation(
            assistant, make_silence(0.3), question, initial_reply="Welcome to the museum. " * 9
        )
    assert harness.get_texts(UserTurn) == ["When does the shop close?"]
    greeting, answer = harness.get_events(ReplyEnded)
    assert (greeting.interrupted, answer.text) == (True, "The shop closes at six.")
    assert harness.get_events(ReplyStarted)[1].latency_s == pytest.approx(0.84, abs=0.03)
    with pytest.raises(ConfigError, match="no speaker `bob`; it has dylan"):
        async with open_assistant(Config(models=config.models, omni=Omni(speaker="bob"))):
            pass


def test_talk_error_names_missing_model_of_configured_listener(minimind_bundle, minimind_directory, tmp_path):
    (tmp_path / "config.toml").write_text('models.listener = "SoulX"')
    arguments = "--bundle", minimind_bundle, "--config", tmp_path / "config.toml"
    assert "has no turn_state" in run_cli_expect_error(
        "talk", minimind_directory / "golden/speech.wav", *arguments
    )


def test_discover_checkpoints_selects_dense_model_unless_config_names_moe(minimind_directory):
    for choice, expected in ("", "minimind-3o"), ("minimind-3o-moe", "minimind-3o-moe"):
        sources = get_model_sources(Config(models=Models(profile="minimind-o", omni=choice)))
        discovered = discover_checkpoints(minimind_directory, sources)
        assert (discovered["omni"], discovered["recogniser"]) == (
            str(minimind_directory.resolve() / expected),
            sources["recogniser"],
        )
    assert discover_checkpoints(minimind_directory, get_model_sources(Config()))["recogniser"].endswith(
        "SenseVoiceSmall"
    )


async def test_turn_service_responses_match_upstream_server(tiny_bundle, soulx_directory, monkeypatch):
    golden = soulx_directory / "golden"
    steps = json.loads((golden / "trace_rollback.json").read_bytes())["steps"]
    transcripts = (call["text"] for step in steps for call in step["asr_calls"])

    class ScriptedAsrStream:
        def transcribe_steps(self, samples, draft_tokens=()):
            return wrap_as_step(lambda: AsrResult(next(transcripts)))

    monkeypatch.setattr(LoadContext, "load_asr", lambda _: ScriptedAsrStream)
    monkeypatch.setattr(turn_service, "MAX_LAG_S", 60)
    config = Config(
        models=Models(bundle=str(tiny_bundle.directory)), devices=Devices(echo_cancellation=False)
    )
    clip = read_audio(golden / "clip.wav", 16_000)
    async with (
        open_assistant(config, silent=True) as assistant,
        serving(assistant, "127.0.0.1", 0) as port,
        connect(f"ws://127.0.0.1:{port}/turn") as connection,
    ):
        for message in json.loads((golden / "protocol.json").read_bytes())["messages"]:
            audio = base64.b64encode(clip[message["start"] :][: message["num_samples"]]).decode()
            await connection.send(json.dumps({"type": "audio", "session_id": "s1", "audio": audio}))
            if not audio:  # Upstream takes one step for each message, and here drains its backlog.
                message["response"]["state"]["state"] = "blank"
            assert json.loads(await connection.recv()) | {"ts": 0.0} == message["response"]


async def test_minimind_encodes_frame_only_for_vision_query(minimind_bundle, monkeypatch):
    project_image = create_autospec(MiniMind.project_image, side_effect=MiniMind.project_image)
    monkeypatch.setattr(MiniMind, "project_image", project_image)
    async with (
        open_assistant(Config(models=Models(bundle=str(minimind_bundle)))) as assistant,
        open_harness(assistant) as harness,
    ):
        harness.conversation.see(np.zeros((48, 64, 3), np.uint8))
        for count, text in enumerate(["Good morning.", "What am I holding?"]):
            harness.conversation.send_text(text)
            # Random weights may produce no audio, so the test does not wait for a reply.
            await harness.push_audio(make_silence(0.5))
            assert project_image.call_count == count
