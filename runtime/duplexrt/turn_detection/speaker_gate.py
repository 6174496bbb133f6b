"""A VAD gate that passes the user's speech, and rejects echo and quieter background speakers."""

import math
from collections import deque
from typing import NamedTuple

import numpy as np

from duplexrt.models.silero_vad import FRAME_SAMPLES, WINDOW_SAMPLES, SileroVad, VadStream
from duplexrt.utils.arrays import Floats, ms_to_samples, samples_to_seconds

START_PROBABILITY = 0.5
STOP_PROBABILITY = 0.35
HYSTERESIS_FRAMES = 2  # After a longer unvoiced gap, START_PROBABILITY applies again.
PHRASE_GAP_FRAMES = 7  # After a longer unvoiced gap, speech must pass the level threshold again.
# Silero misses speech that follows digital silence, which noise gates and echo cancellers produce.
DITHER = np.random.default_rng(0).normal(0, 1e-4, WINDOW_SAMPLES).astype(np.float32)
# A speaker's phrases peak within about 6 dB of the speaker's level, the LEVEL_PERCENTILE of frame levels.
LEVEL_MARGIN_DB = 10
LEVEL_PERCENTILE = 90
LEVEL_FRAMES = 150
# A background speaker's loudest syllable can be within that margin, so the turn's mean level is compared too.
MEAN_MARGIN_DB = 9
MEAN_MARGIN_WITH_BACKGROUND_DB = 6
# Speech that stays below the threshold for longer than this is not the end of the user's own phrase.
MAX_QUIET_FRAMES = 28
MAX_QUIET_WITH_BACKGROUND_FRAMES = 13
# These frames before and after speech at the user's level are attributed to the user.
LEADING_FRAMES = 8
TRAILING_FRAMES = 8
# A turn that starts with this many quiet frames was opened by another speaker.
MIN_BACKGROUND_PREFIX_FRAMES = 45
RECENT_BACKGROUND_SAMPLES = ms_to_samples(1500)
MAX_ONSET_FRAMES = 10
HISTORY_FRAMES = 2000
# While the wake gate is closed, speech this far above the level of the preceding speech is a nearer speaker's.
FOREGROUND_MARGIN_DB = 7
FOREGROUND_WINDOW_FRAMES = 6  # Half of these voiced frames must exceed that margin.
MIN_AMBIENT_FRAMES = 25
AMBIENT_WINDOW_FRAMES = 250
# The margins above that background's level at which the user's speech starts, and continues.
START_MARGIN_DB = 6
CONTINUE_MARGIN_DB = 4


class VadStats(NamedTuple):
    """The duration of a turn's voiced frames, and their highest speech probability."""

    duration_s: float
    peak_probability: float


class SpeakerGate:
    def __init__(self, model: SileroVad) -> None:
        self._vad = VadStream(model)
        self._frame_index = -1
        self._user_level_db = self._user_mean_db = -math.inf  # Set by `confirm_speaker`.
        self._background_frames: deque[int] = deque(maxlen=HISTORY_FRAMES)
        self._first_voiced_frame = self._last_voiced_frame = self._last_loud_frame = -HYSTERESIS_FRAMES - 1
        self._is_speaking = False
        self.is_awaiting_wake_phrase = False
        self._ambient_levels: deque[tuple[int, float]] = deque()  # As `_turn_levels`, but across turns.
        self._background_level_db = -math.inf  # Set by `_detect_foreground_speaker`.
        self.close_turn()

    def close_turn(self) -> None:
        if self.is_awaiting_wake_phrase:  # The turn had no wake phrase, so its speaker is not the user.
            self._user_level_db = self._user_mean_db = self._background_level_db = -math.inf
        self._turn_levels: deque[tuple[int, float]] = deque(maxlen=LEVEL_FRAMES)  # (frame index, level in dB)
        self._is_confirmed = self._turn_has_background = False
        self._peak_probability = 0.0

    def process_frame(self, window: Floats, is_echo: bool, is_replying: bool) -> bool:
        """Return whether the frame at the end of `window` is the user's speech."""
        self._frame_index += 1
        # The VAD gets no residual echo, after which it is slow to detect speech and can miss a short word.
        probability = self._vad.predict_speech(DITHER if is_echo else window + DITHER)
        gap_frames = self._frame_index - self._last_voiced_frame
        is_continuation = gap_frames <= HYSTERESIS_FRAMES
        if probability < (STOP_PROBABILITY if is_continuation else START_PROBABILITY):
            return False
        if not is_continuation:
            self._first_voiced_frame = self._frame_index
        if gap_frames > PHRASE_GAP_FRAMES:
            self._is_speaking = False
        self._last_voiced_frame = self._frame_index
        if is_echo:
            return False
        if not (is_replying or self._turn_levels or self._has_recent_background()):
            # A speaker at any level can open a turn.
            self._user_level_db = self._user_mean_db = self._background_level_db = -math.inf
        level_db = 10 * math.log10(float(np.square(window).mean()) + 1e-12)
        if self.is_awaiting_wake_phrase and self._background_level_db == -math.inf:
            self._detect_foreground_speaker(level_db)
        self._apply_level_threshold(level_db)
        if self._is_speaking:
            self._turn_has_background |= self._has_recent_background()
            self._turn_levels.append((self._frame_index, level_db))
            self._peak_probability = max(self._peak_probability, probability)
        return self._is_speaking

    @property
    def onset_sample(self) -> int:
        """The sample at which voicing began, which can precede the first frame that passed the gate."""
        return max(self._first_voiced_frame, self._frame_index - MAX_ONSET_FRAMES) * FRAME_SAMPLES

    @property
    def vad_stats(self) -> VadStats:
        return VadStats(samples_to_seconds(len(self._turn_levels) * FRAME_SAMPLES), self._peak_probability)

    @property
    def is_background_speaker(self) -> bool:
        """Whether the open turn as a whole is too quiet to be the user's."""
        margin_db = MEAN_MARGIN_WITH_BACKGROUND_DB if self._turn_has_background else MEAN_MARGIN_DB
        return not self._is_confirmed and self._compute_turn_mean_db() < self._user_mean_db - margin_db

    def correct_speech_end(self, speech_end_samples: int) -> int:
        """Return `speech_end_samples`, or an earlier sample if the last speech was a background speaker's."""
        if self._is_speaking:
            return speech_end_samples
        return min(speech_end_samples, (self._last_loud_frame + TRAILING_FRAMES) * FRAME_SAMPLES)

    def confirm_speaker(self) -> None:
        """Adopt the open turn's level as the user's. Call this once ASR has found words in the turn."""
        frames, levels_db = np.array(self._turn_levels).T
        self._user_level_db = float(np.percentile(levels_db, LEVEL_PERCENTILE))
        self._user_mean_db, self._is_confirmed = self._compute_turn_mean_db(), True
        first_loud_index = int((levels_db >= self._user_level_db - LEVEL_MARGIN_DB).argmax())
        if first_loud_index >= MIN_BACKGROUND_PREFIX_FRAMES:
            prefix = range(int(frames[0]) - LEADING_FRAMES, int(frames[first_loud_index]) - LEADING_FRAMES)
            self._background_frames = deque(sorted({*self._background_frames, *prefix}), HISTORY_FRAMES)

    def mute_background_speech(self, samples: Floats, start_sample: int) -> Floats:
        """Zero the background speaker's frames in `samples`, which begins at `start_sample`, and return it."""
        while self._background_frames and self._frame_index - self._background_frames[0] >= HISTORY_FRAMES:
            self._background_frames.popleft()
        for frame_index in self._background_frames:
            offset = frame_index * FRAME_SAMPLES - start_sample
            samples[max(offset, 0) : max(offset + FRAME_SAMPLES, 0)] = 0
        return samples

    def _detect_foreground_speaker(self, level_db: float) -> None:
        """If the level has jumped above that of continuing speech, mark that earlier speech as background."""
        ambient_levels = self._ambient_levels
        ambient_levels.append((self._frame_index, level_db))
        while self._frame_index - ambient_levels[0][0] > AMBIENT_WINDOW_FRAMES:
            ambient_levels.popleft()
        if len(ambient_levels) < MIN_AMBIENT_FRAMES + FOREGROUND_WINDOW_FRAMES:
            return
        frames, levels_db = np.array(ambient_levels).T
        background_level_db = float(np.percentile(levels_db[:-FOREGROUND_WINDOW_FRAMES], LEVEL_PERCENTILE))
        is_loud = levels_db[-FOREGROUND_WINDOW_FRAMES:] > background_level_db + FOREGROUND_MARGIN_DB
        if not is_loud[-1] or is_loud.mean() < 0.5:
            return
        onset_frame = int(frames[-FOREGROUND_WINDOW_FRAMES:][is_loud.argmax()]) - LEADING_FRAMES
        self._background_level_db = background_level_db
        self._background_frames = deque(range(onset_frame - HISTORY_FRAMES, onset_frame), HISTORY_FRAMES)
        self._turn_levels = deque(
            (item for item in self._turn_levels if item[0] >= onset_frame), LEVEL_FRAMES
        )
        ambient_levels.clear()

    def _apply_level_threshold(self, level_db: float) -> None:
        """Attribute the current voiced frame to the user or to a background speaker."""
        frame_index, background_frames = self._frame_index, self._background_frames
        max_quiet_frames = MAX_QUIET_WITH_BACKGROUND_FRAMES if background_frames else MAX_QUIET_FRAMES
        background_margin_db = CONTINUE_MARGIN_DB if self._is_speaking else START_MARGIN_DB
        if level_db >= max(
            self._user_level_db - LEVEL_MARGIN_DB, self._background_level_db + background_margin_db
        ):
            self._last_loud_frame, self._is_speaking = frame_index, True
            while background_frames and background_frames[-1] >= frame_index - LEADING_FRAMES:
                background_frames.pop()
        elif not self._is_speaking:
            background_frames.append(frame_index)
        elif frame_index - self._last_loud_frame > max_quiet_frames:
            self._is_speaking = False
            background_frames.extend(range(self._last_loud_frame + TRAILING_FRAMES, frame_index + 1))

    def _has_recent_background(self) -> bool:
        if not self._background_frames:
            return False
        return (self._frame_index - self._background_frames[-1]) * FRAME_SAMPLES < RECENT_BACKGROUND_SAMPLES

    def _compute_turn_mean_db(self) -> float:
        total_power = sum(10 ** (level_db / 10) for _, level_db in self._turn_levels)
        return 10 * math.log10(total_power / len(self._turn_levels))
