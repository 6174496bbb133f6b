import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from kernel_inputs import make_nan_buffer, make_noise, make_read_only, seeds
from numpy.testing import assert_array_equal

from duplexrt._kernels import MEDIA_ID, flatten


@given(
    seeds,
    st.sampled_from([np.float16, np.float32]),
    st.integers(1, 40),
    st.lists(st.just(MEDIA_ID) | st.integers(0, 9), max_size=30),
)
def test_flatten_interleaves_table_and_media_rows_in_order(seed, dtype, width, id_list):
    table, ids = make_noise(seed, 10, width).astype(dtype), np.array(id_list, np.int64)
    media = make_noise(seed + 1, id_list.count(MEDIA_ID), width)
    expected = table[ids].astype(np.float32)
    expected[ids == MEDIA_ID] = media
    out = make_nan_buffer(len(ids), width)
    flatten(table, ids, out, media)
    assert_array_equal(out, expected)


def test_flatten_converts_every_float16_value():
    table = np.arange(2**16, dtype=np.uint16).view(np.float16).reshape(256, 256)
    out = np.zeros((256, 256), np.float32)
    flatten(table, np.arange(256), out)
    with np.errstate(invalid="ignore"):  # some processors flag the signalling NaNs
        assert_array_equal(out, table.astype(np.float32))
    assert_array_equal(np.signbit(out), np.signbit(table))  # equality cannot tell -0 from 0


def test_flatten_reads_read_only_memory_mapped_table(tmp_path):
    table = make_noise(0, 5, 3).astype(np.float16)
    np.save(tmp_path / "table.npy", table)
    out = make_nan_buffer(2, 3)
    flatten(np.load(tmp_path / "table.npy", mmap_mode="r"), np.array([4, 0], np.int32), out)
    assert_array_equal(out, table[[4, 0]])


def test_flatten_into_slice_leaves_other_rows_unchanged():
    table, buffer = make_noise(0, 5, 3), make_nan_buffer(4, 3)
    flatten(table, np.array([1, 2]), buffer[1:3])
    assert_array_equal(buffer, np.vstack([make_nan_buffer(3), table[1:3], make_nan_buffer(3)]))


@pytest.mark.parametrize(
    ("overrides", "error", "message"),
    [
        ({"ids": np.array([0, 5])}, IndexError, "outside the table"),
        ({"ids": np.array([0, -2])}, IndexError, "outside the table"),
        ({"ids": np.array([0.5, 1])}, TypeError, "int64"),
        ({"ids": np.array([[0, 1]])}, ValueError, "ids has shape"),
        ({"ids": np.array([0, MEDIA_ID])}, ValueError, "one media row for each"),
        ({"media": make_noise(0, 1, 3)}, ValueError, "one media row for each"),
        ({"media": make_noise(0, 0, 4)}, ValueError, r"media has shape \(0, 4\), expected \(any, 3\)"),
        ({"table": np.zeros((5, 3))}, ValueError, "float16 or float32"),
        ({"table": make_noise(0, 3, 5).T}, ValueError, "contiguous"),
        ({"table": np.ones((5, 3), ">f2")}, ValueError, "native byte order"),
        ({"table": np.ones((5, 3), ">f4")}, ValueError, "native byte order"),
        ({"table": make_noise(0, 15)}, ValueError, "table has shape"),
        ({"out": make_nan_buffer(1, 3)}, ValueError, r"out has shape \(1, 3\), expected \(2, 3\)"),
        ({"out": np.full((2, 3), np.nan)}, TypeError, "float32"),
        ({"out": make_read_only(make_nan_buffer(2, 3))}, ValueError, "not writeable"),
    ],
)
def test_flatten_with_invalid_argument_raises_before_writing(overrides, error, message):
    arguments = {
        "table": make_noise(0, 5, 3),
        "ids": np.array([0, 1]),
        "out": make_nan_buffer(2, 3),
    } | overrides
    with pytest.raises(error, match=message):
        flatten(**arguments)
    assert np.isnan(arguments["out"]).all()
