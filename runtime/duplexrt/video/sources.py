"""Reads frames from a camera, a video file or an image file, synchronized to a clock."""

import itertools
import logging
import math
import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import av
import numpy as np

from duplexrt.errors import PictureError
from duplexrt.utils.arrays import Array
from duplexrt.utils.files import open_regular_file
from duplexrt.video.frames import MAX_SIDE_PIXELS

FRAME_INTERVAL_S = 0.25
POLL_INTERVAL_S = 0.02
RETRY_INTERVAL_S = 1.0
JOIN_TIMEOUT_S = 1.0
logger = logging.getLogger("duplexrt")


@contextmanager
def stream_video(
    source: str | Path, on_frame: Callable[[Array | None], None], get_time_s: Callable[[], float]
) -> Iterator[None]:
    """Pass RGB frames from `source` to `on_frame`, on a background thread, until the context exits.

    `source` is a file, which is paced by `get_time_s`, or a V4L2 device such as /dev/video0. The first frame is
    delivered before the context is entered. After a read error `on_frame` receives None, and a device is reopened.
    """
    path, stop_event = Path(source), threading.Event()
    initial_frames, is_camera, start_s = _decode_frames(path), path.is_char_device(), get_time_s()
    on_frame(_convert_frame(next(initial_frames)))

    def deliver_frames(frames: Iterator[av.VideoFrame]) -> None:
        last_delivery_s = -math.inf
        for frame in frames:
            due_s = get_time_s() if is_camera else start_s + (frame.time or 0)
            while get_time_s() < due_s and not stop_event.wait(POLL_INTERVAL_S):
                pass
            if stop_event.is_set():
                return
            if due_s >= last_delivery_s + FRAME_INTERVAL_S:
                last_delivery_s = due_s
                on_frame(_convert_frame(frame))

    def deliver_with_retry() -> None:
        for attempt in itertools.count():
            try:
                deliver_frames(_decode_frames(path) if attempt else initial_frames)
            except PictureError as error:
                if not attempt:
                    logger.warning("%s", error)
                on_frame(None)
            if not is_camera or stop_event.wait(RETRY_INTERVAL_S):
                return

    thread = threading.Thread(target=deliver_with_retry, name="duplexrt-video", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join(JOIN_TIMEOUT_S)


def check_video(path: Path) -> None:
    """Raise PictureError unless a frame can be decoded from `path`."""
    with closing(_decode_frames(path)) as frames:
        next(frames)


def has_video(path: Path) -> bool:
    """Return whether `path` has a video stream other than cover art."""
    with _open_container(path) as container:
        streams = container.streams.video
        return any(not stream.disposition & stream.disposition.attached_pic for stream in streams)


def _convert_frame(frame: av.VideoFrame) -> Array:
    """Return upright RGB pixels, at most MAX_SIDE_PIXELS on a side."""
    scale = min(MAX_SIDE_PIXELS / max(frame.width, frame.height), 1)
    width, height = (math.ceil(side * scale) for side in (frame.width, frame.height))
    pixels = frame.to_ndarray(width=width, height=height, format="rgb24", interpolation="AREA")
    return np.rot90(pixels, round(frame.rotation / 90))


def _decode_frames(path: Path) -> Generator[av.VideoFrame, None, None]:
    """Yield the frames of the first video stream, with timestamps that start at zero."""
    with _open_container(path) as container:
        first_pts = None
        for frame in container.decode(video=0) if container.streams.video else ():
            if first_pts is None:
                first_pts = frame.pts or 0
            frame.pts = (frame.pts or 0) - first_pts
            yield frame
        if first_pts is None:
            raise PictureError(f"{path} contains no video frames")


@contextmanager
def _open_container(path: Path) -> Iterator[av.container.InputContainer]:
    try:
        with ExitStack() as stack:
            if path.is_char_device():
                yield stack.enter_context(av.open(str(path), "r", "v4l2"))
            else:  # FFmpeg gets a file object, so that it cannot interpret `path` as a URL.
                file = stack.enter_context(open_regular_file(path))
                yield stack.enter_context(av.open(file, "r", options={"protocol_whitelist": "none"}))
    except (av.FFmpegError, OSError) as error:
        raise PictureError(f"cannot read video from {path}: {error.strerror}") from error
