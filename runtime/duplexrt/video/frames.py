"""Image decoding, and a buffer of a conversation's recent frames."""

import io
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from duplexrt.errors import PictureError
from duplexrt.utils.arrays import Array, ms_to_samples

MAX_SIDE_PIXELS = 768
MAX_PIXELS = 50_000_000
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP")
MAX_BUFFERED_FRAMES = 32
FRAME_INTERVAL_SAMPLES = ms_to_samples(500)  # The buffer keeps the newest frame of each interval.
MAX_TASK_FRAMES = 3

ImageInput = Array | Image.Image | bytes


@dataclass(frozen=True, eq=False)
class Frame:
    timestamp_samples: int
    pixels: Array = field(repr=False)  # uint8 RGB, with shape [height, width, 3].


class FrameBuffer:
    """Holds the latest MAX_BUFFERED_FRAMES frames. A frame is current until the next one arrives."""

    def __init__(self) -> None:
        self._frames: deque[Frame] = deque(maxlen=MAX_BUFFERED_FRAMES)
        # Never replaced, because a Responder may have prefilled it.
        self._last_returned_frame: Frame | None = None

    def add_frame(self, frame: Frame) -> None:
        if self._frames and (previous := self._frames[-1]) is not self._last_returned_frame:
            previous_interval = previous.timestamp_samples // FRAME_INTERVAL_SAMPLES
            if previous_interval == frame.timestamp_samples // FRAME_INTERVAL_SAMPLES:
                self._frames.pop()
        self._frames.append(frame)

    def clear(self) -> None:
        self._frames.clear()
        self._last_returned_frame = None

    def get_frames_since(self, start_sample: int) -> tuple[Frame, ...]:
        """Return the frame that was current at `start_sample`, and all later frames."""
        frames = tuple(self._frames)
        self._last_returned_frame = frames[-1] if frames else None
        earlier_count = sum(frame.timestamp_samples <= start_sample for frame in frames)
        return frames[max(earlier_count - 1, 0) :]


def decode_image(source: ImageInput) -> Array:
    """Return RGB pixels, at most MAX_SIDE_PIXELS on a side, with EXIF rotation applied and transparency on white."""
    try:
        image = _open_image(source)
        if not 0 < image.width * image.height <= MAX_PIXELS:
            raise ValueError(f"it has {image.width} x {image.height} pixels, and the limit is {MAX_PIXELS}")
        image = ImageOps.exif_transpose(image)
        if image.mode.startswith("I;16"):
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
        image.thumbnail((MAX_SIDE_PIXELS,) * 2)
    except UnidentifiedImageError as error:
        raise PictureError(f"the image format is not one of {', '.join(FORMATS)}") from error
    except Exception as error:  # Pillow raises many exception types for a damaged file.
        raise PictureError(f"cannot read the image: {error}") from error
    if image.mode == "RGBA":
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    return np.asarray(image)


def encode_jpegs(frames: Sequence[Frame]) -> list[bytes]:
    """Encode at most MAX_TASK_FRAMES of `frames`, evenly spaced from the first to the last."""
    jpegs = []
    for index in np.linspace(0, len(frames) - 1, min(len(frames), MAX_TASK_FRAMES), dtype=int):
        buffer = io.BytesIO()
        Image.fromarray(frames[index].pixels).save(buffer, "JPEG", quality=85)
        jpegs.append(buffer.getvalue())
    return jpegs


def _open_image(source: ImageInput) -> Image.Image:
    if isinstance(source, bytes):
        image = Image.open(io.BytesIO(source), formats=FORMATS)
        image.draft(None, (MAX_SIDE_PIXELS,) * 2)  # Decodes a large JPEG at a reduced scale.
        return image
    if isinstance(source, Image.Image):
        return source
    if source.dtype != np.uint8 or not (source.ndim == 2 or source.shape[2:] in ((3,), (4,))):
        raise ValueError(f"an array must be uint8 [height, width, 3], not {source.dtype} {source.shape}")
    return Image.fromarray(source)
