"""Decodes an audio file in any format that FFmpeg supports into mono samples."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import av
import numpy as np

from duplexrt.errors import AudioError
from duplexrt.utils.arrays import Floats
from duplexrt.utils.files import open_regular_file

DURATION_TOLERANCE_S = 0.25  # Lossy formats declare an approximate duration.
# A WAV file that was written to a pipe has a placeholder outside this range as its RIFF size.
VALID_RIFF_SIZES = range(37, 0x7FFF0000)
MAX_PIPE_BYTES = 1 << 30
PIPE_CHUNK_BYTES = 1 << 16


def stream_audio(path: Path, rate_hz: int) -> Iterator[Floats]:
    """Yield chunks of mono samples. Raises AudioError on reaching damage, which can be at the end of the file."""
    try:
        # FFmpeg gets a file object, so that it cannot interpret `path` as a URL.
        with open_regular_file(path) as file:
            header = file.peek(8)[:8]
            if not header:
                raise AudioError(f"{path} is empty")
            is_unsized_wav = (
                header[:4] == b"RIFF" and int.from_bytes(header[4:], "little") not in VALID_RIFF_SIZES
            )
            with av.open(file, "r", options={"protocol_whitelist": "none"}) as container:
                if not container.streams.audio:
                    raise AudioError(f"{path} contains no audio")
                stream = container.streams.audio[0]
                resampler = av.AudioResampler("fltp", rate=rate_hz)
                sample_count = 0
                for frame in _decode_frames(container, stream, path, is_unsized_wav):
                    for output_frame in resampler.resample(frame):
                        sample_count += output_frame.samples
                        yield output_frame.to_ndarray().mean(axis=0, dtype=np.float32)
                declared_s = _get_declared_duration_s(container, stream)
    except av.FFmpegError as error:
        raise AudioError(f"{path} is not audio, or is damaged ({error.strerror})") from error
    except OSError as error:
        raise AudioError(f"cannot read {path}: {error.strerror}") from error
    if not sample_count:
        raise AudioError(f"{path} contains no audio")
    if sample_count / rate_hz < declared_s - DURATION_TOLERANCE_S:
        raise AudioError(f"{path} is truncated: it has {sample_count / rate_hz:.1f} s of {declared_s:.1f} s")


def read_audio(path: Path, rate_hz: int) -> Floats:
    return np.concatenate(list(stream_audio(path, rate_hz)))


@contextmanager
def spool_if_pipe(path: Path) -> Iterator[Path]:
    """Yield `path`, or if it is a pipe, a temporary file with the same name and all of its content.

    This blocks until the writer closes the pipe. Call it on the main thread outside an event loop, where a signal
    interrupts it.
    """
    if not path.is_fifo():
        yield path
        return
    with TemporaryDirectory(prefix="duplexrt-") as spool_directory:
        spool_path = Path(spool_directory) / path.name
        _copy_pipe(path, spool_path)
        try:
            yield spool_path
        except AudioError as error:  # The user knows only the pipe's path.
            raise AudioError(str(error).replace(str(spool_path), str(path))) from error


def _copy_pipe(pipe_path: Path, output_path: Path) -> None:
    try:
        with pipe_path.open("rb", buffering=0) as pipe, output_path.open("wb") as output:
            while chunk := pipe.read(PIPE_CHUNK_BYTES):
                if output.tell() + len(chunk) > MAX_PIPE_BYTES:
                    raise AudioError(
                        f"the pipe {pipe_path} has more than {MAX_PIPE_BYTES} bytes; save it to a file"
                    )
                output.write(chunk)
    except OSError as error:
        raise AudioError(f"cannot copy the pipe {pipe_path} to {output_path}: {error.strerror}") from error


def _get_declared_duration_s(container: av.container.InputContainer, stream: av.AudioStream) -> float:
    """Return the container's duration, or 0 if FFmpeg estimates it from the bit rate or it covers other streams."""
    format_name = container.format.name
    if format_name == "aac" or (format_name == "mp3" and not stream.start_time) or len(container.streams) > 1:
        return 0
    return (container.duration or 0) / av.time_base


def _decode_frames(
    container: av.container.InputContainer, stream: av.AudioStream, path: Path, allow_partial_packet: bool
) -> Iterator[av.AudioFrame | None]:
    """Yield the decoded frames, and then None to flush the resampler."""
    for packet in container.demux(stream):
        if packet.is_corrupt and not allow_partial_packet:
            raise AudioError(f"{path} is truncated or damaged")
        yield from packet.decode()
    yield None
