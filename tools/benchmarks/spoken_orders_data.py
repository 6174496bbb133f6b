"""Splits the clips of Picovoice's speech-to-intent benchmark, and mixes them with noise as that benchmark does."""

import json
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from duplexrt.audio.files import read_audio
from duplexrt.utils.arrays import CLOCK_RATE_HZ, Floats

SEED = 17
TEST_CLIP_COUNT = 100
NOISE_NAMES = "cafe", "kitchen"
SNRS_DB = range(6, 25, 3)
ENERGY_FRAME_SAMPLES = 2048


class OrderClip(NamedTuple):
    path: str  # Relative to the benchmark's repository.
    slots: dict[str, str]
    noise_name: str
    snr_db: int
    noise_offset_fraction: float


def load_splits(index_path: Path) -> dict[str, list[OrderClip]]:
    """Return the `test` and `development` clips, each with one seeded noise condition."""
    rows = [json.loads(line) for line in index_path.read_text().splitlines()]
    generator = np.random.default_rng(SEED)
    conditions = [(name, snr_db) for snr_db in SNRS_DB for name in NOISE_NAMES]
    clips = [
        OrderClip(
            rows[row]["path"], rows[row]["slots"], *conditions[index % len(conditions)], generator.random()
        )
        for index, row in enumerate(generator.permutation(len(rows)))
    ]
    return {"test": clips[:TEST_CLIP_COUNT], "development": clips[TEST_CLIP_COUNT:]}


def mix_clip(clip: OrderClip, repository_directory: Path, trailing_samples: int = 0) -> Floats:
    """Return the noisy clip at 16 kHz, followed by `trailing_samples` more of the same noise."""
    speech = read_audio(repository_directory / clip.path, CLOCK_RATE_HZ)
    noise = _load_noise(repository_directory / "data" / "noise" / f"{clip.noise_name}.wav")
    sample_count = len(speech) + trailing_samples
    start = int(clip.noise_offset_fraction * (len(noise) - sample_count))
    noise = noise[start : start + sample_count]
    energy_ratio = _compute_peak_energy(speech) / _compute_peak_energy(noise[: len(speech)])
    mixture: Floats = noise * (energy_ratio / 10 ** (clip.snr_db / 10)) ** 0.5
    mixture[: len(speech)] += speech
    return mixture / (2 * float(np.abs(mixture).max()))


@cache
def _load_noise(path: Path) -> Floats:
    return read_audio(path, CLOCK_RATE_HZ)


def _compute_peak_energy(samples: Floats) -> float:
    frames = samples[: len(samples) - len(samples) % ENERGY_FRAME_SAMPLES].reshape(-1, ENERGY_FRAME_SAMPLES)
    return float(np.square(frames).sum(axis=1).max())
