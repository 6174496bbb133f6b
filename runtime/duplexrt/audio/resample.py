"""Streaming sample rate conversion, with a delay of about one millisecond."""

import av
import numpy as np

from duplexrt.utils.arrays import Floats


class Resampler:
    def __init__(self, from_hz: int, to_hz: int) -> None:
        self._from_hz, self._to_hz = from_hz, to_hz
        self._resampler = av.AudioResampler("flt", "mono", to_hz)

    def push(self, samples: Floats) -> Floats:
        if not len(samples) or self._from_hz == self._to_hz:
            return samples
        frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
        frame.sample_rate = self._from_hz
        return self._resample_frame(frame)

    def flush(self) -> Floats:
        """End the stream, and return the samples that remain in the filter."""
        return self._resample_frame(None)

    def _resample_frame(self, frame: av.AudioFrame | None) -> Floats:
        chunks = [output_frame.to_ndarray()[0] for output_frame in self._resampler.resample(frame)]
        return np.concatenate([np.zeros(0, np.float32), *chunks])


def resample_audio(samples: Floats, from_hz: int, to_hz: int) -> Floats:
    resampler = Resampler(from_hz, to_hz)
    return np.concatenate([resampler.push(samples), resampler.flush()])
