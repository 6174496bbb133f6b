"""Records a conversation incrementally to NAME.wav (left: input; right: output) and NAME.jsonl (events)."""

import logging
import wave
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from duplexrt.errors import AudioError
from duplexrt.events import Event
from duplexrt.utils.arrays import Floats, to_int16
from duplexrt_tools.output_files import reserve_output_path

LOG_SUFFIX = ".jsonl"
PLOT_SUFFIX = ".png"  # the demo saves its timeline beside the recording
MAX_WAV_FRAMES = (2**32 - 1024) // 4
logger = logging.getLogger("duplexrt")


def write_wav(path: Path, samples: Floats, rate_hz: int) -> None:
    with wave.open(str(path), "wb") as wav:
        wav.setparams((1, 2, rate_hz, 0, "NONE", ""))
        wav.writeframes(to_int16(samples).tobytes())


def get_recording_paths(output_directory: Path, name: str) -> tuple[Path, Path]:
    return output_directory / f"{name}.wav", output_directory / f"{name}{LOG_SUFFIX}"


class ConversationRecorder:
    """Queues audio and events, and writes them in `flush`, so the audio thread never blocks on the disk."""

    def __init__(self, output_directory: Path, name: str) -> None:
        # `open_files` replaces this with a numbered path if an earlier recording has the name.
        self.wav_path, _ = get_recording_paths(output_directory, name)
        self._blocks: deque[tuple[Floats, Floats]] = deque()
        self._lines: deque[str] = deque()
        self._write_error: AudioError | None = None

    def record_audio(self, microphone: Floats, speaker: Floats) -> None:
        self._blocks.append((microphone, speaker))

    def record_event(self, event: Event) -> None:
        self._lines.append(f"{event.to_json()}\n")

    @contextmanager
    def open_files(self, rate_hz: int) -> Iterator[None]:
        """Open the WAV file and the log. A write error stops only the recording, and is raised on exit."""
        with self._translate_os_error():
            self.wav_path = reserve_output_path(self.wav_path, LOG_SUFFIX, PLOT_SUFFIX)
            self._log = self.wav_path.with_suffix(LOG_SUFFIX).open("x", encoding="utf-8")
            self._wav_file = self.wav_path.open("wb")
        self._wav = wave.open(self._wav_file, "wb")  # noqa: SIM115
        self._wav.setparams((2, 2, rate_hz, 0, "NONE", ""))
        try:
            yield
        finally:
            try:
                self.flush()
            finally:
                for file in self._wav, self._wav_file, self._log:
                    with suppress(OSError):  # flush has already stored the error
                        file.close()
        if self._write_error:
            raise self._write_error

    def flush(self) -> None:
        """Write what is queued. Both files are valid afterwards, so a crash loses only what came later."""
        if self._write_error:
            self._blocks.clear()
            self._lines.clear()
            return
        try:
            self._write_queues()
        except AudioError as error:
            self._write_error = error
            logger.error("the recording has stopped: %s", error)

    def _write_queues(self) -> None:
        with self._translate_os_error():
            for _ in range(len(self._blocks)):
                frames = np.stack(self._blocks.popleft(), axis=1)
                if self._wav.getnframes() + len(frames) > MAX_WAV_FRAMES:
                    raise AudioError(f"{self.wav_path} has reached the 4 GB that a WAV file can hold")
                self._wav.writeframesraw(to_int16(frames).tobytes())
            self._wav.writeframes(b"")  # updates the length in the header
            self._log.writelines(self._lines.popleft() for _ in range(len(self._lines)))
            self._wav_file.flush()
            self._log.flush()

    @contextmanager
    def _translate_os_error(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise AudioError(f"cannot write {self.wav_path}: {error.strerror}") from error
