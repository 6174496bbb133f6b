"""Gander's models against upstream's outputs on the tiny checkpoint."""

import json
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest
from helpers.export import RecordingEngine, assert_close, export_models

from duplexrt.audio.files import read_audio
from duplexrt.models.gander import encoders, flow
from duplexrt.models.gander.hift import OVERLAP_SAMPLES, HiftStream
from duplexrt.models.gander.talker import Talker, TalkerChunk, TalkerStream
from duplexrt.models.gander.thinker import Thinker, ThinkerStream
from duplexrt.pipelines.gander.thinker_loop import ThinkerLoop
from duplexrt.utils.steps import run_to_completion
from duplexrt_export.exporters.gander.reference_voice import compute_mel_spectrogram


@pytest.fixture(scope="module")
def golden(gander_directory):
    return lambda name: dict(np.load(gander_directory / f"golden/{name}.npz"))


@pytest.fixture(scope="module")
def talker_directory(golden, gander_directory, tmp_path_factory):
    arrays, directory = golden("token2wav"), tmp_path_factory.mktemp("talker")
    voice = flow.ReferenceVoice(
        *(arrays[name].tolist() for name in ("prompt_tokens", "speaker", "prompt_mel"))
    )
    (directory / "voice.json").write_bytes(msgspec.json.encode(voice))
    return export_models(
        directory, talker=gander_directory / "tiny", reference_voice=directory / "voice.json"
    ).get_model_directory("talker")


def test_audio_encoder_matches_upstream_across_clamp_change_and_cache_clear(golden, gander_bundle):
    engine, audio = RecordingEngine(), golden("audio")
    model = Thinker(engine, gander_bundle.get_model_directory("thinker"), False)
    stream = encoders.AudioEncoderStream(model.audio_encoder, model.spec.audio_encoder)
    for unit, pcm in enumerate(audio["pcm16"]):
        assert_close(stream.encode(pcm / np.float32(32768)), audio["embeds"][unit], 1e-4)
        assert stream.graph.window.length == audio["cache_len"][unit]
    first_mel, *later_mels = engine.recorded["hearing.mel"]
    assert_close(first_mel[:, 2:], audio["mel_first"], 5e-4)
    assert_close(later_mels, audio["mel_rest"], 5e-4)
    assert_close(engine.recorded["hearing.hidden"], audio["encoder_out"], 1e-4)


@pytest.mark.parametrize("name", ["img0", "img1"])
def test_vision_encoder_matches_upstream(golden, gander_bundle, name):
    engine, vision = RecordingEngine(), golden("vision")
    model = Thinker(engine, gander_bundle.get_model_directory("thinker"), False)
    assert_close(model.encode_image(vision[f"{name}_image"]), vision[f"{name}_embeds"], 1e-4)
    recorded = {
        key: engine.recorded[f"sight.{key}"][0] for key in ("patches", "places", "columns_and_rows", "hidden")
    }
    strip = recorded["patches"].reshape(-1, 3, 14, 14).transpose(1, 2, 0, 3).reshape(3, 14, -1)
    assert np.array_equal(np.rint((strip + 1) * 127.5), vision[f"{name}_strip_u8"])
    assert (recorded["columns_and_rows"][-1, ::-1] + 1).tolist() == vision[f"{name}_grid"].tolist()
    assert np.array_equal(recorded["places"], vision[f"{name}_pos_ids"])
    assert_close(recorded["hidden"], vision[f"{name}_tower_out"], 1e-4)


def test_thinker_stream_evicts_units_and_keeps_slate_on_overflow(
    golden, gander_bundle, gander_directory, engine, monkeypatch
):
    script, arrays = json.loads((gander_directory / "golden/thinker.json").read_bytes()), golden("thinker")
    audio_embeddings, vision, talker = golden("audio")["embeds"], golden("vision"), golden("talker")
    monkeypatch.setattr("duplexrt.engines.onnx_runtime.MAX_UNITS", script["max_units"])
    thinker_loop = ThinkerLoop(
        model := Thinker(engine, gander_bundle.get_model_directory("thinker"), False), 1024, None
    )
    stream, logits, states = ThinkerStream(model, 1024), [], []
    assert model.prefix_tokens == script["prefix_ids"]
    for unit, lengths in zip(script["units"], script["modes"]["slate_eager"], strict=True):
        if unit["slate"]:
            stream.set_slate(unit["slate"])
        assert stream.window.length == lengths["cache_len_before"]
        if unit["text"]:
            assert (
                thinker_loop.encode_tool_response(json.loads(unit["text"].split("\n")[1])) == unit["text_ids"]
            )
        image_embeddings = None if unit["image"] is None else vision[f"img{unit['image']}_embeds"]
        logits.append(
            stream.open_unit(audio_embeddings[unit["audio_unit"]], image_embeddings, unit["text_ids"])
        )
        *output_tokens, last_token = unit["output_ids"]
        if output_tokens:
            step_logits, hidden = stream.feed_tokens(output_tokens)
            logits += list(step_logits)
            states.append(hidden[1:])
        stream.close_unit([last_token])
        assert stream.window.length == lengths["cache_len_after"]
    assert_close(logits, arrays["slate_eager_logits"], 1e-4)
    for kv_index, name in enumerate("kv"):
        assert_close(
            stream.graph.cache[-1, kv_index, :, : stream.window.length],
            arrays[f"slate_eager_final_{name}"],
            1e-4,
        )
    for index in range(3):
        assert_close(states[1 + index], talker[f"u{index}_thinker_hidden"], 1e-4)


def test_talker_codes_match_upstream(golden, talker_directory):
    model, arrays = Talker(engine := RecordingEngine(), talker_directory), golden("talker")
    stream = TalkerStream(model, SimpleNamespace(gumbel=lambda size: 0))
    stream.start_turn()
    for index in range(3):
        unit = {name.removeprefix(f"u{index}_"): array for name, array in arrays.items()}
        chunk = TalkerChunk(unit["token_ids"].tolist(), unit["thinker_hidden"], is_last=index == 2)
        assert_close(model.build_condition(chunk), unit["condition"], 1e-5)
        engine.recorded.clear()
        codes = list(stream.generate_codes(chunk))
        assert codes == unit["codes"].tolist()
        assert engine.recorded["decoder.positions"][0][-len(unit["condition"])] == unit["start_pos"]
        logits = np.concatenate(engine.recorded["decoder.result"])
        assert_close(np.concatenate(engine.recorded["decoder.hidden"]), unit["hidden"][: len(logits)], 1e-4)
        assert_close(logits[:4], unit["logits_first4"], 2e-4)
        for step, row in enumerate(logits):
            weights = np.exp(model.compute_scores(row, codes[:step], chunk.is_last))
            assert_close(weights[unit["top8_ids"][step]] / weights.sum(), unit["top8_probs"][step], 1e-4)


def test_token2wav_audio_matches_upstream(golden, talker_directory, gander_directory, monkeypatch):
    arrays = golden("token2wav")
    assert_close(
        compute_mel_spectrogram(read_audio(gander_directory / "tiny/talker/assets/ref_audio.wav", 24_000)),
        arrays["prompt_mel"],
    )
    monkeypatch.setattr(flow, "make_initial_noise", lambda _: arrays["flow_noise"].T.astype(np.float32))
    model = Talker(engine := RecordingEngine(), talker_directory)
    codes, frames, *steps = model.flow.primed_stream.stages

    def to_upstream_layout(cache):
        return np.concatenate([cache[:, 0], cache[:, 1]], axis=-1)

    encoder_caches = np.concatenate(
        [np.tile(to_upstream_layout(codes.graph.cache), (1, 1, 2, 1)), to_upstream_layout(frames.graph.cache)]
    )
    assert_close(encoder_caches, arrays["prompt_conformer_att_cache"], 5e-4)
    assert_close(
        np.hstack([codes.conv_state, frames.conv_state]).reshape(6, -1).T,
        arrays["prompt_conformer_cnn_cache"],
        5e-4,
    )
    mirrored = arrays["prompt_estimator_att_cache_step9"][..., ::-1, :]
    assert_close(to_upstream_layout(steps[-1].graph.cache).reshape(mirrored.shape), mirrored, 5e-4)
    conv_states = np.stack(
        [step.conv_state.reshape(2, 2, 2, 2, -1).transpose(1, 0, 2, 4, 3) for step in steps]
    )
    assert_close(conv_states.reshape(10, 2, 2, -1, 2), arrays["prompt_estimator_cnn_cache"][:10], 5e-4)

    noise = SimpleNamespace(
        standard_normal=lambda shape, dtype: arrays["vocoder_noise"][: shape[0]].astype(dtype)
    )
    stream, vocoder = flow.FlowStream(model.flow), HiftStream(model.hift, noise)
    stream.reset()
    for index in range(6):
        call = {name.removeprefix(f"c{index}_"): array for name, array in arrays.items()}
        mel = run_to_completion(stream.generate_mel(call["tokens"].tolist(), is_last=index == 5))
        assert engine.recorded["flow_step.positions"][-1][0] == call["noise_offset"]
        assert_close(engine.recorded["flow_frames.result"][-1].T, call["mu"], 1e-4)
        (wave,) = vocoder.decode(mel, is_last=index == 5)
        assert_close(engine.recorded["pitch.mel"][-1], call["vocoder_mel"], 2e-4)
        assert_close(np.abs(engine.recorded["pitch.result"][-1]), call["f0"], 1e-2)
        assert_close(engine.recorded["vocoder.source"][-1][0, 8:-8], call["source"], 1e-2)
        if index < 2:
            assert_close(engine.recorded["vocoder.result"][-1], call["vocoder_out"], 4e-3)
        leading_zero_count = OVERLAP_SAMPLES if index == 0 else 0  # Only upstream emits them.
        assert_close(wave, call["wave"][leading_zero_count:], 4e-3)
