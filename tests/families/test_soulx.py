"""SoulX-Duplug against upstream's outputs on the same tiny checkpoint."""

import json
import shutil
from functools import partial

import numpy as np
import pytest
import torch
from helpers.export import RecordingEngine, assert_close, export_models
from helpers.listener_harness import ListenerHarness

from duplexrt._kernels import LogMel
from duplexrt.audio.files import read_audio
from duplexrt.errors import ExportError
from duplexrt.events import UserStateChanged, UserTurn, UserWords
from duplexrt.models import soulx
from duplexrt.models.asr import AsrResult
from duplexrt.models.soulx import CHUNK_SAMPLES, WINDOW_SAMPLES, Soulx, SoulxStream
from duplexrt.pipelines.soulx.listener import SoulxListener
from duplexrt.pipelines.soulx.transcript_diff import align_units, split_units
from duplexrt.utils.steps import wrap_as_step
from duplexrt_export.checkpoints.reader import Checkpoint, CheckpointConfig
from duplexrt_export.exporters.soulx import build_audio_tokenizer
from duplexrt_export.graph.cpu_ops import CpuOps

WEIGHTS_FILE = "SoulX-Duplug/SoulX-Duplug-0.6B-Bilingual.pth"
HUNG_TURN_END_INDEX = 67  # Upstream never ends this turn.
# Upstream strips punctuation before it parses numbers, spells English ones in Chinese, and drops other scripts.
CORRECTED_UNITS = {
    "I have 25 cats": ["I", "have", "25", "cats"],
    "价格是12.5元": [*"价格是十二点五元"],
    "50%的人": [*"百分之五十的人"],
    "café naïve": ["café", "naïve"],
    "こんにちは 世界": ["こんにちは", "世", "界"],
}


@pytest.fixture(scope="module")
def golden(soulx_directory):
    def load_golden(name):
        path = soulx_directory / "golden" / name
        return np.load(path) if path.suffix == ".npz" else json.loads(path.read_bytes())

    return load_golden


@pytest.fixture(scope="module")
def clip(soulx_directory):
    return read_audio(soulx_directory / "golden/clip.wav", 16_000)


class ScriptedAsrStream:
    """Returns the transcripts that were used to generate the golden files."""

    guidance_text = final_text = ""

    def __init__(self):
        self.absolute_sums = []

    def transcribe_steps(self, samples, draft_tokens=()):
        self.absolute_sums.append(np.abs(samples).sum())
        text, self.guidance_text = self.guidance_text or self.final_text, ""
        return wrap_as_step(lambda: AsrResult(text))


def test_audio_tokenizer_features_match_upstream(golden, tiny_bundle, soulx_directory, tmp_path):
    frontend, release, engine = (
        golden("frontend.npz"),
        soulx_directory / "pretrained_models",
        RecordingEngine(),
    )
    weights = Checkpoint(
        release / WEIGHTS_FILE, CheckpointConfig(release / "glm-4-voice-tokenizer/config.json")
    )
    ops = CpuOps(tmp_path / "all.onnx", "float")
    ops.add_output("result", build_audio_tokenizer(ops, weights, output_code_count=14))
    graph = engine.load(ops.save())
    for index, window in enumerate(frontend["window"]):
        mel = soulx.extract_features(LogMel(128), window)
        assert_close(mel, frontend["log_mel"][index], 1e-4)
        codes, is_unambiguous = (
            graph.run({"mel": mel})[0][0].argmax(axis=1),
            frontend["vq_margin"][index, :14] > 1e-3,
        )
        assert_close(engine.recorded["all.pooled"][-1], frontend["pooled"][index])
        assert (codes == frontend["vq_ids"][index, :14])[is_unambiguous].all()


def test_encode_audio_codes_and_embeddings_match_upstream(golden, tiny_bundle, clip):
    frontend, engine, start = golden("frontend.npz"), RecordingEngine(), 0
    model = Soulx(engine, tiny_bundle.get_model_directory("turn_state"))
    for index, step in enumerate(golden("trace_rollback.json")["steps"]):
        samples = np.pad(clip[start : CHUNK_SAMPLES * (index + 1)], (WINDOW_SAMPLES, 0))
        codes = model.encode_audio(samples[-WINDOW_SAMPLES:])[-1]
        assert codes.tolist() == step["vq_ids"]
        assert_close(engine.recorded["tokenizer.pooled"][-1][12:14], frontend["all_pooled_kept"][index])
        assert_close(
            model.decoder.embeddings.flatten(codes + model.spec.first_code), frontend["all_projected"][index]
        )
        if step["reset"]:
            start = CHUNK_SAMPLES * (index + 1)  # Upstream discards its look-back on a reset.


def test_soulx_listener_matches_upstream_trace(golden, tiny_bundle, clip):
    trace, arrays, asr_stream = (
        golden("trace_rollback.json"),
        golden("trace_rollback.npz"),
        ScriptedAsrStream(),
    )
    model = Soulx(engine := RecordingEngine(), tiny_bundle.get_model_directory("turn_state"))
    harness, selected = (
        ListenerHarness(partial(SoulxListener, model), asr_stream),
        trace["selected_token_ids"],
    )
    selected = list(selected.values()) if isinstance(selected, dict) else selected
    words, expected_cache = None, {}  # The embeddings in upstream's KV cache, by position.
    actual_cache = dict(enumerate(engine.recorded["decoder.embeddings"][0]))
    for index, step in enumerate(trace["steps"][: HUNG_TURN_END_INDEX + 1]):
        model.encode_audio = lambda _, step=step: np.array([step["vq_ids"]])
        guidance_calls = [call for call in step["asr_calls"] if call["num_samples"] == 53_760]
        asr_stream.guidance_text, asr_stream.final_text = (
            "".join(call["text"] for call in guidance_calls),
            "The turn.",
        )
        engine.recorded.clear()
        asr_stream.absolute_sums.clear()
        actions = harness.push_audio(clip[CHUNK_SAMPLES * index :][:CHUNK_SAMPLES])
        for positions, embeddings in zip(
            engine.recorded["decoder.positions"], engine.recorded["decoder.embeddings"], strict=True
        ):
            actual_cache = {
                position: row for position, row in actual_cache.items() if position < positions[0]
            } | dict(zip(positions, embeddings, strict=True))
        for call in step["llm_calls"]:
            embeddings = arrays["inputs_embeds"][slice(*arrays["call_offsets"][call["index"] :][:2])]
            expected_cache = {
                position: expected_cache[position] for position in range(call["past_length"])
            } | dict(enumerate(embeddings, call["past_length"]))
        assert_close(list(actual_cache.values()), list(expected_cache.values()))
        for call, run, row in (step["llm_calls"][0], 0, 0), (step["llm_calls"][-1], -1, -1):
            logits = engine.recorded["decoder.result"][run][row]
            assert_close(engine.recorded["decoder.hidden"][run][row], arrays["last_hidden"][call["index"]])
            assert_close(logits[selected], arrays["selected_logits"][call["index"]])
            assert_close(np.sort(logits)[:-3:-1], arrays["top2_logits"][call["index"]])
        assert len(engine.recorded["decoder.result"]) <= 2
        if guidance_calls and index < 16:
            assert asr_stream.absolute_sums[0] == pytest.approx(guidance_calls[0]["abs_sum"], rel=1e-4)
        # The endpoint delay can expire before its last step finishes, which discards that step's words.
        words = next((action for action in actions if isinstance(action, UserWords)), words)
        has_turn_ended = any(isinstance(action, UserTurn) for action in actions)
        state = "speak" if has_turn_ended else "nonidle" if harness.state.user_state == "nonidle" else "idle"
        reply = step["reply"] | ({"state": "speak"} if index == HUNG_TURN_END_INDEX else {})
        assert (state, words.new, words.recent) == (
            reply["state"],
            reply["asr_segment"],
            reply["asr_buffer"],
        ), index
        if (label := step["state"].removeprefix("<|user_").removesuffix("|>")) in ("complete", "incomplete"):
            states = [action.state for action in actions if isinstance(action, UserStateChanged)]
            assert label in states or step["note"].startswith("complete before any speech")
        if step["note"].startswith("backchannel before"):
            assert harness.state.user_state == "backchannel"


def test_text_splitting_alignment_and_tokenization_match_upstream(golden, tiny_bundle, engine):
    cases, model = golden("text_cases.json"), Soulx(engine, tiny_bundle.get_model_directory("turn_state"))
    for case in cases["normalise"]:
        assert split_units(case["text"]) == CORRECTED_UNITS.get(case["text"], case["units"])
    for case in cases["lcs"]:
        assert align_units(case["new"], case["old"]) == (case["new_out"], case["old_out"])
    prompt, *texts = cases["tokenise"]
    assert model.spec.prompt == prompt["ids"]
    assert [model.encode_text(case["text"])[:-1] for case in texts] == [case["ids"] for case in texts]
    assert model.spec.states["complete"] not in model.encode_text("<|user_complete|>")


def test_soulx_stream_accepts_corrections_during_kv_eviction(tiny_bundle, engine):
    stream = SoulxStream(Soulx(engine, tiny_bundle.get_model_directory("turn_state")))
    rng = np.random.default_rng(0)
    window, lengths = stream._stream.window, []
    for _ in range(300):
        stream.open_chunk(rng.integers(2048, size=(rng.integers(1, 5), 2)))
        stream.close_chunk("sky blue", "Why is the" if rng.random() < 0.5 else None)
        lengths.append(window.length)
    assert (
        soulx.CAPACITY_TOKENS - 3 * soulx.UNIT_TOKENS < min(lengths[-100:]) <= max(lengths) <= window.capacity
    )


@pytest.mark.parametrize("step_ms", [250, 1500])
def test_soulx_listener_backlog_is_bounded_when_steps_are_slow(tiny_bundle, engine, clip, step_ms):
    harness = ListenerHarness(
        partial(SoulxListener, Soulx(engine, tiny_bundle.get_model_directory("turn_state"))),
        ScriptedAsrStream(),
        16 * step_ms,
    )
    harness.listener._emit_pause = lambda prediction: None  # No ASR job is submitted at a pause.
    for block in np.tile(clip, 3).reshape(-1, 160):
        harness.push_audio(block)
        assert len(harness.queue) <= 2  # One step, and the ASR job of a long turn's finished segment.
        assert (
            harness.state.now_samples - harness.listener._streaming_asr.position_samples
            < 3 * 16 * step_ms + 2 * CHUNK_SAMPLES
        )


@pytest.mark.parametrize(
    ("corrupt_weights", "message"),
    [
        (
            lambda weights: weights.pop("audio_projector.linear2.bias"),
            "lacks the tensor audio_projector.linear2.bias",
        ),
        (lambda weights: weights.update(extra=torch.ones(1)), "unexpected tensors: extra"),
        (lambda weights: weights.update(code=print), "holds more than tensors"),
    ],
)
def test_export_error_names_invalid_checkpoint_tensor(soulx_directory, tmp_path, corrupt_weights, message):
    release = shutil.copytree(
        soulx_directory / "pretrained_models", tmp_path / "release", copy_function=shutil.copyfile
    )
    corrupt_weights(weights := torch.load(release / WEIGHTS_FILE))
    torch.save({"state_dict": weights}, release / WEIGHTS_FILE)
    with pytest.raises(ExportError, match=message):
        export_models(tmp_path, turn_state=release)
    assert not (tmp_path / "bundle").exists()
