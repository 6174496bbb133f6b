"""Input generators for the kernel tests."""

import numpy as np
from hypothesis import strategies as st

seeds = st.integers(0, 2**32 - 1)


def make_noise(seed, *shape):
    return np.random.default_rng(seed).uniform(-1, 1, shape).astype(np.float32)


def make_ramp(start, count):
    """Return nonzero samples whose values identify their positions."""
    return np.arange(start + 1, start + count + 1, dtype=np.float32)


def make_nan_buffer(*shape):
    """Return an output buffer in which unwritten elements are detectable."""
    return np.full(shape, np.nan, np.float32)


def make_read_only(array):
    array.flags.writeable = False
    return array
