"""MiniMind-O against upstream's outputs on the same tiny checkpoints."""

import json
import shutil
from functools import partial

import numpy as np
import pytest
import torch
from helpers.export import RecordingEngine, assert_close, export_models
from helpers.listener_harness import ListenerHarness
from PIL import Image

from duplexrt._kernels import MEDIA_ID
from duplexrt.audio.files import read_audio
from duplexrt.duplex import state_machine
from duplexrt.errors import ExportError
from duplexrt.events import UserTurn
from duplexrt.models import sense_voice, siglip
from duplexrt.models.asr import AsrResult
from duplexrt.models.mel import compute_kaldi_fbank
from duplexrt.models.minimind import MiniMind, MiniMindStream, Speaker
from duplexrt.models.silero_vad import SileroVad
from duplexrt.pipelines.minimind.generation import MiniMindSampler, generate_steps
from duplexrt.pipelines.minimind.vad_listener import STEP_SAMPLES, VadListener
from duplexrt.utils.steps import run_to_completion, wrap_as_step

CASES = "text", "audio", "image", "voice", "voice_long", "mixed", "thinking"
UPSTREAM_FILLER_TOKEN, NEWLINE_TOKEN = 201, 234
MEDIA_TOKENS = 12, 16


@pytest.fixture(scope="module")
def golden(minimind_directory):
    readers = {
        ".npz": np.load,
        ".json": lambda path: json.loads(path.read_bytes()),
        ".wav": lambda path: read_audio(path, 16_000),
        ".png": lambda path: np.asarray(Image.open(path).convert("RGB")),
    }
    return lambda name: readers[(path := minimind_directory / "golden" / name).suffix](path)


@pytest.fixture(scope="module")
def encoder_outputs(golden, tiny_bundle, engine):
    audio_encoder = sense_voice.SenseVoice(engine, tiny_bundle.get_model_directory("audio_encoder"))
    vision_encoder = siglip.Siglip(engine, tiny_bundle.get_model_directory("vision_encoder"))
    return audio_encoder.encode(golden("speech.wav")), vision_encoder.encode(golden("image.png"))


@pytest.fixture(scope="module")
def moe_bundle(tiny_sources, minimind_directory, tmp_path_factory):
    sources = {"audio_encoder": tiny_sources["audio_encoder"], "omni": minimind_directory / "minimind-3o-moe"}
    return export_models(tmp_path_factory.mktemp("moe"), **sources)


def build_case_prompt(model, case, arrays, name, encoder_outputs):
    text = case["user_content"].replace("<|audio_pad|>", "").replace("<|image_pad|>", "")
    message = [model.encode(text)]
    if "audio_inputs" in case["inputs"]:
        message.insert(0, model.project_audio(encoder_outputs[0]))
    if "pixel_values" in case["inputs"]:
        message.append(model.project_image(encoder_outputs[1]))
    frames, embedding = (
        arrays.get(f"{name}.{key}", np.zeros(0)).T.tolist() for key in ("ref_codes", "spk_emb")
    )
    return model.build_prompt(
        message, speaker=Speaker(frames, embedding), is_thinking="open_thinking" in case["inputs"]
    )


class TeacherForcedStream(MiniMindStream):
    """Records the inputs after the prompt, and feeds upstream's inputs instead."""

    def __init__(self, model, upstream_inputs):
        super().__init__(model)
        self.recorded_inputs, self._upstream_inputs = None, iter(upstream_inputs)

    def feed_tokens(self, tokens, codec_embeddings, media, needs_text_logits):
        if self.recorded_inputs is None:
            self.recorded_inputs = []
        else:
            self.recorded_inputs.append((tokens[0], codec_embeddings[0]))
            row = next(self._upstream_inputs)
            tokens, codec_embeddings = [row[8]], self.model.embed_codes(row[None, :8])
        return super().feed_tokens(tokens, codec_embeddings, media, True)


def test_encoders_match_upstream(golden, tiny_bundle, engine, encoder_outputs):
    audio, vision, speech = golden("audio_encoder.npz"), golden("vision_encoder.npz"), golden("speech.wav")
    spec, model = (
        sense_voice.SenseVoice(engine, tiny_bundle.get_model_directory("audio_encoder")).spec,
        MiniMind(engine, tiny_bundle.get_model_directory("omni")),
    )
    assert_close(compute_kaldi_fbank(speech, 80), audio["fbank"], 2e-3)
    assert_close(sense_voice.extract_features(spec, speech), audio["features"])
    for count in 400, 1200, 1360, 2000:
        assert_close(sense_voice.extract_features(spec, speech[:count]), audio[f"features_first_{count}"])
    assert_close(encoder_outputs[0], audio["encoder_output"])
    assert_close(model.project_audio(encoder_outputs[0]), audio["projected"])
    patches = siglip.extract_patches(
        siglip.Siglip(engine, tiny_bundle.get_model_directory("vision_encoder")).spec.scaling,
        golden("image.png"),
        (8, 8),
    )
    assert_close(
        patches.reshape(8, 8, 3, 32, 32).transpose(2, 0, 3, 1, 4).reshape(3, 256, 256), vision["pixel_values"]
    )
    assert_close(encoder_outputs[1], vision["last_hidden_state"])
    assert_close(model.project_image(encoder_outputs[1]), vision["projected"])


@pytest.mark.parametrize(
    ("name", "is_moe"), [*((name, False) for name in CASES), ("audio", True), ("voice", True)]
)
def test_prompt_and_decode_steps_match_upstream(
    golden, tiny_bundle, moe_bundle, encoder_outputs, name, is_moe
):
    model = MiniMind(
        engine := RecordingEngine(), (moe_bundle if is_moe else tiny_bundle).get_model_directory("omni")
    )
    case, prefill = golden("generation.json")[name], golden("moe.npz" if is_moe else "prefill.npz")
    steps, prefix = (prefill, f"{name}.step_") if is_moe else (golden("generation.npz"), f"{name}.")
    prompt, upstream_inputs = (
        build_case_prompt(model, case, prefill, name, encoder_outputs),
        steps[f"{name}.fed"],
    )
    ids = prefill[f"{name}.input_ids"][8]
    assert prompt.tokens.tolist() == np.where(np.isin(ids, MEDIA_TOKENS), MEDIA_ID, ids).tolist()
    stream = MiniMindStream(model)
    prefill_logits = stream.feed_tokens(
        prompt.tokens.tolist(), prompt.codec_embeddings, prompt.media if len(prompt.media) else None, True
    )
    assert_close(prefill_logits.text, prefill[f"{name}.text_logits"])
    assert_close(prefill_logits.codes, prefill[f"{name}.audio_logits"])
    for row in upstream_inputs:
        stream.feed_tokens([row[8]], model.embed_codes(row[None, :8]), None, True)
    recorded = engine.recorded
    assert_close(recorded["thinker_lower.embeddings"][0], prefill[f"{name}.thinker_input"])
    assert_close(recorded["thinker_lower.result"][0], prefill[f"{name}.bridge"])
    assert_close(recorded["talker.input"][0], prefill[f"{name}.talker_input"])
    assert_close(recorded["thinker_upper.hidden"], steps[f"{prefix}thinker_hidden"])
    assert_close(recorded["talker.hidden"], steps[f"{prefix}talker_hidden"])
    inputs = {"embeddings": recorded["talker.embeddings"][0][None], "logit_rows": np.arange(len(ids))}
    inputs["positions"] = np.arange(len(ids))[None]
    model.upper.bind_cache(model.spec.upper, len(ids)).run(inputs)
    model.talker.bind_cache(model.spec.talker, len(ids)).run(
        inputs | {"codes": prompt.codec_embeddings[None]}
    )
    assert_close(recorded["thinker_upper.hidden"][-1], prefill[f"{name}.thinker_hidden"])
    assert_close(recorded["talker.hidden"][-1], prefill[f"{name}.talker_hidden"])


@pytest.mark.parametrize("name", [*CASES, "text_max_new_tokens_12"])
def test_generate_steps_matches_upstream_text_and_frames(golden, tiny_bundle, engine, encoder_outputs, name):
    """Two bugs in upstream's decoder inputs are fixed here, so the recorded inputs must differ only in those."""
    model, case, base = (
        MiniMind(engine, tiny_bundle.get_model_directory("omni")),
        golden("generation.json")[name],
        name.split("_max")[0],
    )
    prompt = build_case_prompt(
        model, golden("generation.json")[base], golden("prefill.npz"), base, encoder_outputs
    )
    stream = TeacherForcedStream(model, upstream_inputs := golden("generation.npz")[f"{base}.fed"])
    forced_tokens = case["text_ids"] if case.get("text_is_forced") else ()
    steps = list(
        generate_steps(stream, prompt, MiniMindSampler(None), 512 if name == base else 12, forced_tokens)
    )
    assert [step.token for step in steps if step.token is not None] == case["text_ids"]
    frames = {index: step.frame.tolist() for index, step in enumerate(steps) if step.frame is not None}
    assert frames == dict(zip(case["frame_steps"], case["frames"], strict=True))
    assert len(steps) <= case["forward_calls"]
    stops = (upstream_inputs[:, :8] >= 2048) & (
        np.cumsum(upstream_inputs[:, :8] != model.spec.pad_code, axis=0) > 0
    )
    expected_codes = np.where(
        np.cumsum(stops, axis=0) - stops > 0, model.spec.pad_code, upstream_inputs[:, :8]
    )
    tokens, codec_embeddings = zip(*stream.recorded_inputs, strict=True)
    assert list(tokens) == [
        NEWLINE_TOKEN if token == UPSTREAM_FILLER_TOKEN else token
        for token in upstream_inputs[: len(tokens), 8]
    ]
    assert_close(codec_embeddings, model.embed_codes(expected_codes[: len(tokens)]), 0)


def test_sampler_draws_from_top_candidates_in_proportion():
    sampler, probabilities = MiniMindSampler(np.random.default_rng(0)), np.array([0.05, 0.6, 0.03, 0.32])
    counts = np.bincount(
        [sampler.sample_token(0.7 * np.log(probabilities)) for _ in range(2000)], minlength=4
    )
    assert counts / 2000 == pytest.approx([0, 0.65, 0, 0.35], abs=0.03)
    logits = np.tile(0.2 * np.log(np.pad(probabilities, (0, 60), constant_values=1e-9)), (8, 1))
    codes = np.concatenate([sampler.sample_codes(logits, np.zeros((0, 8), int)) for _ in range(500)])
    assert np.bincount(codes) / len(codes) == pytest.approx(probabilities, abs=0.03)


class FakeAsrStream:
    def transcribe_steps(self, samples, draft_tokens=()):
        return wrap_as_step(lambda: AsrResult("Why is the sky blue?"))


@pytest.mark.parametrize("push_samples", [1024, 160])
def test_vad_listener_endpoints_match_upstream_for_any_block_size(golden, bundle, engine, push_samples):
    pushes, clip = golden("realtime_session.json")["push_1024"]["pushes"], golden("vad_clip.wav")
    harness = ListenerHarness(
        partial(VadListener, SileroVad(engine, bundle.get_model_directory("vad"))), FakeAsrStream()
    )
    harness.listener.predict_speech = partial(next, (push["probs"][0] for push in pushes))
    ends, turn_audios = [], []
    for start in range(0, len(clip), push_samples):
        prepared = harness.state.prepared_turn
        if any(isinstance(action, UserTurn) for action in harness.push_audio(clip[start:][:push_samples])):
            ends.append(harness.state.now_samples // STEP_SAMPLES - 1)
            turn_audios.append(prepared.samples)
        if push_samples == STEP_SAMPLES and start + push_samples <= len(clip):
            assert (harness.state.user_state != "idle") == pushes[start // STEP_SAMPLES]["speaking"]
    assert ends == [index for index, push in enumerate(pushes) if push["status"] == "speech_end"]
    for end, turn_audio in zip(ends, turn_audios, strict=True):
        length, total = pushes[end]["audio_samples"], pushes[end]["audio_abs_sum"]
        assert len(turn_audio) == length + 4096  # Upstream's pre-roll is only 64 ms.
        assert np.abs(turn_audio[-length:]).sum() == pytest.approx(total, rel=1e-4)


def test_vad_listener_barge_ins_match_upstream(golden, bundle, engine):
    pushes, clip = golden("realtime_session.json")["push_1024"]["pushes"], golden("vad_clip.wav")
    onsets = np.flatnonzero(np.diff([int(push["speaking"]) for push in pushes]) > 0) + 1
    harness = ListenerHarness(
        partial(VadListener, SileroVad(engine, bundle.get_model_directory("vad"))), FakeAsrStream()
    )
    harness.listener.predict_speech = partial(next, (push["probs"][0] for push in pushes))
    end_actions = {state_machine.ActionType.END_REPLY, state_machine.ActionType.DISCARD_REPLY}
    interrupted = []
    for push in pushes:
        was_replying = harness.state.is_replying
        actions = harness.push_audio(clip[push["start"] :][:STEP_SAMPLES], end_replies=False)
        interrupted.append(was_replying and any(action in end_actions for action in actions))
    assert np.flatnonzero(interrupted).tolist() == onsets[1:].tolist() != []


def test_sense_voice_stream_matches_reference_ctc_decoding(golden, tiny_bundle, engine, tiny_sources):
    """The tiny tokenizer has no words, so each token is mapped to one character."""
    model, speech = (
        sense_voice.SenseVoice(engine, tiny_bundle.get_model_directory("recogniser")),
        golden("speech.wav"),
    )
    encoder = sense_voice.SenseVoice(engine, tiny_bundle.get_model_directory("audio_encoder"))
    weights = torch.load(tiny_sources["recogniser"] / "model.pt")
    hidden_states = torch.tensor(
        encoder.encode(speech, weights["embed.weight"][[4, 1, 2, 14]].float().numpy())
    )[4:]
    logits = torch.nn.functional.linear(
        hidden_states, weights["ctc.ctc_lo.weight"].float(), weights["ctc.ctc_lo.bias"].float()
    )
    model.spec.pieces = ["", *map(chr, range(0x4E00, 0x4E00 + 47))]
    expected = "".join(model.spec.pieces[token] for token in logits.argmax(1).unique_consecutive())
    assert (
        run_to_completion(sense_voice.SenseVoiceStream(model, "en").transcribe_steps(speech)).text
        == expected
        != ""
    )


def test_export_rejects_quantized_model_that_changes_decisions(tiny_sources, tmp_path):
    release = shutil.copytree(tiny_sources["omni"], tmp_path / "release", copy_function=shutil.copyfile)
    weights = torch.load(release / "pytorch_model.bin")
    # An outlier weight on an input that is always zero uses up the quantization range of its block.
    weights["model.norm.weight"][0] = 0
    weights["lm_head.weight"] = weights["lm_head.weight"].index_fill(1, torch.tensor(0), 1e4)
    torch.save(weights, release / "pytorch_model.bin")
    sources = {"omni": release, "audio_encoder": tiny_sources["audio_encoder"]}
    with pytest.raises(ExportError, match=r"changes \d+% of the float graph's text decisions"):
        export_models(tmp_path, "int4", **sources)
    assert (
        export_models(tmp_path, "float", **sources).manifest.models["omni"].checks["text_decisions_changed"]
        == 0
    )
