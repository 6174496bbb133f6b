"""Keeps the sound devices streaming, and reopens them after they stall or disappear."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from duplexrt.audio.devices import AudioCallback, AudioDevices
from duplexrt.config import Devices
from duplexrt.errors import AudioError
from duplexrt.utils.arrays import Floats

STALL_TIMEOUT_S = 0.75
RETRY_INTERVAL_S = 0.5
CLOSE_TIMEOUT_S = 2.0  # A driver can hang while it closes a disconnected device.


@contextmanager
def stream_with_reconnect(
    initial_devices: AudioDevices,
    settings: Devices,
    audio_callback: AudioCallback,
    on_connection_change: Callable[[bool], None],
) -> Iterator[None]:
    """Stream until the context exits. Takes ownership of `initial_devices`, and closes it.

    `on_connection_change` receives False when the stream stalls, and True when audio arrives again.
    """
    has_new_audio, is_closing, is_disconnected = threading.Event(), threading.Event(), threading.Event()

    def on_block(input_samples: Floats) -> Floats:
        has_new_audio.set()
        if is_disconnected.is_set():
            is_disconnected.clear()
            on_connection_change(True)
        return audio_callback(input_samples)

    def open_stream(devices: AudioDevices) -> ExitStack:
        with ExitStack() as stack:
            stack.enter_context(devices)
            stack.enter_context(devices.open_streams(on_block))
            has_new_audio.set()  # Some devices take a second to start, so the first timeout is skipped.
            return stack.pop_all()

    def monitor_stream(stream: ExitStack | None) -> None:
        while stream or not is_closing.wait(RETRY_INTERVAL_S):
            with (
                suppress(AudioError, OSError),
                stream or open_stream(AudioDevices(settings, [initial_devices.rate_hz])),
            ):
                while not is_closing.wait(STALL_TIMEOUT_S) and has_new_audio.is_set():
                    has_new_audio.clear()
                if not is_closing.is_set() and not is_disconnected.is_set():
                    is_disconnected.set()
                    on_connection_change(False)
            stream = None

    thread = threading.Thread(
        target=monitor_stream, args=[open_stream(initial_devices)], name="duplexrt-devices", daemon=True
    )
    thread.start()
    try:
        yield
    finally:
        is_closing.set()
        thread.join(CLOSE_TIMEOUT_S)
