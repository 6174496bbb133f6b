"""Mimi, with its real weights."""

import numpy as np
import pytest
import torch
from helpers.export import assert_close
from transformers import MimiModel

from duplexrt.bundles.profile import load_profile
from duplexrt.models.mimi import CHUNK_FRAMES, Mimi, MimiOverlapStream, MimiStream
from duplexrt.utils.arrays import to_int16
from duplexrt_export.validation import compute_snr_db


@pytest.fixture(scope="module")
def mimi(tiny_bundle, engine):
    return Mimi(engine, tiny_bundle.get_model_directory("codec"))


@pytest.fixture(scope="module")
def golden(minimind_directory):
    return np.load(minimind_directory / "golden/mimi_chunks.npz")


def split_chunks(frames):
    return np.split(frames, range(CHUNK_FRAMES, len(frames), CHUNK_FRAMES))


def test_mimi_overlap_stream_matches_upstream(mimi, golden):
    audio_chunks = list(map(MimiOverlapStream(mimi, 2).decode, split_chunks(golden["frames"])))
    assert list(map(len, audio_chunks)) == golden["chunk_samples"].tolist()
    assert_close(to_int16(np.concatenate(audio_chunks)), golden["pcm_chunked"], 2)


def test_mimi_stream_matches_one_shot_decode_and_overlap_stream_does_not(mimi, golden, record_metric):
    expected = MimiStream(mimi).decode(golden["frames"])
    assert_close(to_int16(expected), golden["pcm_whole"], 2)
    streams = MimiStream(mimi), MimiOverlapStream(mimi, 2), MimiOverlapStream(mimi, 4)
    stateful_db, overlap_2_db, overlap_4_db = (
        compute_snr_db(expected, map(stream.decode, split_chunks(golden["frames"]))) for stream in streams
    )
    record_metric(
        f"Mimi SNR against one-shot decoding: stateful {stateful_db:.0f} dB, "
        f"overlap 2 {overlap_2_db:.0f} dB, overlap 4 {overlap_4_db:.0f} dB"
    )
    assert overlap_2_db < overlap_4_db < 60 < stateful_db


def test_mimi_stream_matches_transformers_after_kv_eviction(mimi, golden, record_metric):
    profile, rng = load_profile("minimind-o"), np.random.default_rng(0)
    frames = np.concatenate([golden["frames"][rng.integers(9) :] for _ in range(26)])
    assert 2 * len(frames) > mimi.spec.decoder.max_positions + 64
    reference = MimiModel.from_pretrained(name := profile.models["codec"], revision=profile.revisions[name])
    with torch.no_grad():
        expected = reference.decode(torch.tensor(frames.T[None])).audio_values.numpy().ravel()
    split_indices = np.cumsum(rng.integers(1, 9, len(frames)))
    snr_db = compute_snr_db(
        expected.clip(-1, 1),
        map(MimiStream(mimi).decode, np.split(frames, split_indices[split_indices < len(frames)])),
    )
    record_metric(f"Mimi in uneven chunks for {len(frames) * 0.08:.0f} s: {snr_db:.0f} dB from transformers")
    assert snr_db > 60
