"""`python tools/fit_turn_weights.py DIRECTORY` fits the endpointing weights to labelled clips, with cross-validation.

Copy the printed weights into turn_detection/endpointing.py. The printed delays exclude inference time.
"""

import asyncio
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np

from duplexrt import Assistant, Config, open_assistant
from duplexrt.config import Turns
from duplexrt.duplex.signals import EndpointPrediction
from duplexrt.duplex.state_machine import compute_endpoint_delay_samples
from duplexrt.events import UserStateChanged
from duplexrt.turn_detection.endpointing import BIAS, WEIGHTS, EndpointFeatures
from duplexrt.utils.arrays import CLOCK_RATE_HZ, Array
from duplexrt_tools.bench.clips import Clip, read_clips
from duplexrt_tools.bench.scenarios.latency_curve import read_at_clock_rate, simulate_endpoint_s
from duplexrt_tools.conversation_runner import RATE_HZ, split_into_blocks

WEIGHT_NAMES = [*EndpointFeatures._fields, "bias"]
FIXED_WEIGHT_NAMES = "is_dictating", "longest_pause_s", "is_short_answer", "is_detail_requested"
FITTED_MASK = np.ones(len(WEIGHT_NAMES), bool)
FITTED_MASK[[WEIGHT_NAMES.index(name) for name in FIXED_WEIGHT_NAMES]] = False
SHIPPED_WEIGHTS = np.array([*WEIGHTS, BIAS])
RIDGE = 0.1
NEWTON_ITERATIONS = 20
MIN_PAUSE_S = 0.3  # No endpoint delay is this short, so a shorter pause cannot affect the result.


class LabelledPause(NamedTuple):
    clip: Clip
    features: Array  # Ends with a constant 1 for the bias.
    start_s: float
    duration_s: float  # Infinite at the end of the turn.


async def collect_pauses(clips: list[Clip]) -> list[LabelledPause]:
    # The large delay scale keeps every turn open until the end of its clip.
    async with open_assistant(Config(turns=Turns(patience=100))) as assistant:
        return [pause for clip in clips for pause in await collect_clip_pauses(assistant, clip)]


async def collect_clip_pauses(assistant: Assistant, clip: Clip) -> list[LabelledPause]:
    features_by_speech_end: dict[int, EndpointFeatures] = {}
    async with assistant.conversation(RATE_HZ) as conversation:
        listener = vars(vars(conversation)["_supervisor"])["_listener"]
        for block in split_into_blocks([clip.read_samples()]):
            listener.endpoint_features = None
            await conversation.process(block)
            # A pause without a transcript cannot end a turn.
            if listener.endpoint_features and listener._streaming_asr.text:
                features_by_speech_end[listener._speech_end_samples] = listener.endpoint_features
    states = [event async for event in conversation if isinstance(event, UserStateChanged)]
    onsets_s = [event.t for event in states if event.state == "nonidle" and event.t < (clip.speech_end or 0)]
    pauses = []
    for speech_end_samples, features in features_by_speech_end.items():
        start_s = speech_end_samples / CLOCK_RATE_HZ
        duration_s = min((onset_s for onset_s in onsets_s if onset_s > start_s), default=np.inf) - start_s
        if duration_s > MIN_PAUSE_S and (clip.label == "complete" or duration_s < np.inf):
            pauses.append(LabelledPause(clip, np.array([*features, 1.0]), start_s, duration_s))
    return pauses


def fit_weights(pauses: list[LabelledPause]) -> Array:
    """Fit a ridge-regularized logistic regression by Newton's method. The fixed weights keep their values."""
    features = np.array([pause.features for pause in pauses])
    is_turn_end = np.isinf([pause.duration_s for pause in pauses])
    weights: Array = np.where(FITTED_MASK, 0, SHIPPED_WEIGHTS)
    fitted_features = features[:, FITTED_MASK]
    for _ in range(NEWTON_ITERATIONS):
        probabilities = 1 / (1 + np.exp(-features @ weights))
        hessian = fitted_features.T * probabilities * (1 - probabilities) @ fitted_features
        gradient = fitted_features.T @ (is_turn_end - probabilities) - RIDGE * weights[FITTED_MASK]
        weights[FITTED_MASK] += np.linalg.solve(hessian + RIDGE * np.eye(len(hessian)), gradient)
    return weights


def print_metrics(title: str, pauses: list[LabelledPause], logits: Array, clip_count: int) -> None:
    predictions = map(EndpointPrediction, 1 / (1 + np.exp(-logits)))
    delays_samples = [compute_endpoint_delay_samples(prediction, Turns()) for prediction in predictions]
    delays_s = np.array(delays_samples) / CLOCK_RATE_HZ
    is_turn_end = np.isinf([pause.duration_s for pause in pauses])
    cut_in_files = {
        pause.clip.file for pause, delay_s in zip(pauses, delays_s, strict=True) if is_cut_in(pause, delay_s)
    }
    roc_area = (logits[is_turn_end, None] > logits[~is_turn_end]).mean()
    print(
        f"{title}: ROC area {roc_area:.2f}, delay p50 {1000 * np.median(delays_s[is_turn_end]):.0f} ms, "
        f"cut in on {len(cut_in_files)} of {clip_count}"
    )


def is_cut_in(pause: LabelledPause, delay_s: float) -> bool:
    """Return whether an endpoint delay of `delay_s` ends the turn before the speaker resumes."""
    if not delay_s < pause.duration_s < np.inf:
        return False
    endpoint_s = simulate_endpoint_s(read_at_clock_rate(pause.clip), pause.start_s, delay_s)
    return endpoint_s < pause.start_s + pause.duration_s


def main(clips_directory: Path) -> None:
    clips = read_clips(clips_directory)
    pauses = asyncio.run(collect_pauses(clips))
    features = np.array([pause.features for pause in pauses])
    speakers = {pause.clip.speaker for pause in pauses}
    weights_without_speaker = {
        speaker: fit_weights([pause for pause in pauses if pause.clip.speaker != speaker])
        for speaker in speakers
    }
    print(dict(zip(WEIGHT_NAMES, fit_weights(pauses).round(2).tolist(), strict=True)))
    print_metrics("Smart Turn alone", pauses, features[:, 0], len(clips))
    print_metrics("shipped weights", pauses, features @ SHIPPED_WEIGHTS, len(clips))
    logits = np.array([pause.features @ weights_without_speaker[pause.clip.speaker] for pause in pauses])
    print_metrics(f"each of {len(speakers)} speakers left out of the fit", pauses, logits, len(clips))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
