"""Opens the microphone and the speaker through PyAudio."""

import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from duplexrt._kernels import AudioRing
from duplexrt.audio.resample import Resampler
from duplexrt.config import Devices
from duplexrt.errors import AudioError
from duplexrt.utils.arrays import Floats, to_floats, to_int16

# Receives an input block and returns an output block of equal length. It runs on the audio thread and must not block.
AudioCallback = Callable[[Floats], Floats]
DeviceInfo = Mapping[str, Any]

PREFERRED_RATES_HZ = (48_000, 44_100, 32_000, 24_000, 16_000, 96_000, 22_050, 8000)
BUFFER_S = 0.02
OUTPUT_RING_S = 0.3  # The capacity of the ring between the two streams. Samples that do not fit are dropped.
TARGET_BACKLOG_S = 2.5 * BUFFER_S
STDERR_FD = 2


class AudioDevices:
    """A microphone and a speaker, both opened as mono. PortAudio adapts a device that has more channels."""

    def __init__(self, settings: Devices, input_rates_hz: Sequence[int] = PREFERRED_RATES_HZ) -> None:
        try:
            import pyaudio
        except ImportError as error:
            raise AudioError(
                "the microphone needs PyAudio: `apt install portaudio19-dev`, then `pip install pyaudio`"
            ) from error
        self._pyaudio = pyaudio
        with _suppress_stderr():
            self._portaudio = pyaudio.PyAudio()
            try:
                self._microphone = self._find_device(settings.microphone, "microphone", "Input")
                self._speaker = self._find_device(settings.speaker, "speaker", "Output")
                microphone_rates_hz = self._filter_supported_rates(self._microphone, "input", input_rates_hz)
                speaker_rates_hz = self._filter_supported_rates(self._speaker, "output", PREFERRED_RATES_HZ)
            except AudioError:
                self._portaudio.terminate()
                raise
        common_rates_hz = [rate_hz for rate_hz in microphone_rates_hz if rate_hz in speaker_rates_hz]
        self.rate_hz = (common_rates_hz or microphone_rates_hz)[0]
        self._speaker_rate_hz = (common_rates_hz or speaker_rates_hz)[0]
        self.description = (
            f"the microphone `{self._microphone['name']}` and the speaker `{self._speaker['name']}`"
        )

    def __enter__(self) -> "AudioDevices":
        return self

    def __exit__(self, *_: object) -> None:
        self._portaudio.terminate()

    @contextmanager
    def open_streams(self, audio_callback: AudioCallback) -> Iterator[None]:
        """Run `audio_callback` on every input block until the context exits.

        The output stream never stops, because HDMI and Bluetooth sinks suspend when idle and then lose the first word.
        Input and output are separate streams, because a duplex stream on PulseAudio busy-loops after an underrun.
        """
        resampler = Resampler(self.rate_hz, self._speaker_rate_hz)
        output_ring = AudioRing(round(OUTPUT_RING_S * self._speaker_rate_hz))
        last_output_s = time.monotonic()

        def on_input(data: bytes, _frame_count: int) -> None:
            # Input is dropped while output is stalled, so that a lost speaker is also detected as a stall.
            if time.monotonic() - last_output_s > OUTPUT_RING_S:
                return
            output = audio_callback(to_floats(np.frombuffer(data, np.int16)))
            # A backlog left by a stall would delay every later reply, so silent blocks are dropped to drain it.
            if output.any() or output_ring.available_samples < TARGET_BACKLOG_S * self._speaker_rate_hz:
                output_ring.write(resampler.push(output))

        def on_output(_data: bytes, frame_count: int) -> bytes:
            nonlocal last_output_s
            block, last_output_s = np.zeros(frame_count, np.float32), time.monotonic()
            if output_ring.available_samples >= frame_count:
                output_ring.read(block)
            return to_int16(block).tobytes() if block.any() else bytes(2 * frame_count)  # Cheaper while idle.

        with (
            self._open_stream(self._speaker_rate_hz, on_output, output=True),
            self._open_stream(self.rate_hz, on_input, input=True),
        ):
            yield

    @contextmanager
    def _open_stream(
        self, rate_hz: int, on_block: Callable[[bytes, int], bytes | None], **directions: bool
    ) -> Iterator[None]:
        def callback(data: bytes, frame_count: int, *_: Any) -> tuple[bytes | None, int]:
            return on_block(data, frame_count), self._pyaudio.paContinue

        try:
            with _suppress_stderr():
                stream = self._portaudio.open(
                    rate_hz,
                    1,
                    self._pyaudio.paInt16,
                    input_device_index=self._microphone["index"],
                    output_device_index=self._speaker["index"],
                    frames_per_buffer=round(BUFFER_S * rate_hz),
                    stream_callback=callback,
                    **directions,
                )
        except OSError as error:
            raise AudioError(f"cannot open {self.description}: {error.strerror}") from error
        try:
            yield
        finally:
            with _suppress_stderr():
                stream.close()

    def _find_device(self, requested: str | int, role: str, direction: str) -> DeviceInfo:
        """Return the device that `requested` selects by index, name or substring, or the default if it is empty."""
        all_devices = map(self._portaudio.get_device_info_by_index, range(self._portaudio.get_device_count()))
        devices: list[DeviceInfo] = [device for device in all_devices if device[f"max{direction}Channels"]]
        if not devices:
            raise AudioError(f"no {role} was found; connect one, or give `duplexrt talk` an audio file")
        if requested == "":
            default_index = self._portaudio.get_default_host_api_info()[f"default{direction}Device"]
            return next((device for device in devices if device["index"] == default_index), devices[0])
        query = str(requested).lower()
        matches = [device for device in devices if query in (str(device["index"]), device["name"].lower())]
        if not matches and not query.isdigit():
            matches = [device for device in devices if query in device["name"].lower()]
        if matches:
            return matches[0]
        choices = ", ".join(f"{device['index']} `{device['name']}`" for device in devices)
        raise AudioError(f"there is no {role} `{requested}`; the choices are {choices}")

    def _filter_supported_rates(
        self, device: DeviceInfo, direction: str, rates_hz: Sequence[int]
    ) -> list[int]:
        stream_format = {
            f"{direction}_device": device["index"],
            f"{direction}_channels": 1,
            f"{direction}_format": self._pyaudio.paInt16,
        }
        supported_rates_hz = []
        for rate_hz in rates_hz:
            with suppress(ValueError):
                self._portaudio.is_format_supported(rate_hz, **stream_format)
                supported_rates_hz.append(rate_hz)
        if not supported_rates_hz:
            raise AudioError(
                f"`{device['name']}` is busy or supports no standard sample rate; try the `default` or `pulse` device"
            )
        return supported_rates_hz


@contextmanager
def _suppress_stderr() -> Iterator[None]:
    """Discard the warnings that ALSA and JACK write to stderr about unused devices."""
    saved_fd = os.dup(STDERR_FD)
    with open(os.devnull, "wb") as null_file:  # noqa: PTH123
        os.dup2(null_file.fileno(), STDERR_FD)
    try:
        yield
    finally:
        os.dup2(saved_fd, STDERR_FD)
        os.close(saved_fd)
