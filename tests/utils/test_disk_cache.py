"""The disk cache of computed arrays."""

import numpy as np
import pytest

from duplexrt.utils.disk_cache import MAX_CACHE_FILES, load_or_compute


@pytest.fixture(autouse=True)
def isolated_cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def load_cached_value(cache_key, computed_value):
    return load_or_compute(cache_key, lambda: np.full(1000, computed_value))[500]


def test_load_or_compute_computes_each_key_once_and_evicts_oldest_files(tmp_path):
    assert [load_cached_value("a", 1), load_cached_value("b", 2), load_cached_value("a", 3)] == [1, 2, 1]
    for index in range(2 * MAX_CACHE_FILES):
        load_cached_value(str(index), index)
    assert len(list(tmp_path.rglob("*.npz"))) == MAX_CACHE_FILES


@pytest.mark.parametrize(
    "corrupt_data",
    [lambda data: b"", lambda data: data[:4000], lambda data: data[:4000] + bytes(500) + data[4500:]],
    ids=["empty", "truncated", "zeroed"],
)
def test_load_or_compute_recomputes_corrupted_file(tmp_path, corrupt_data):
    load_cached_value("a", 1)
    (path,) = tmp_path.rglob("*.npz")
    path.write_bytes(corrupt_data(path.read_bytes()))
    assert [load_cached_value("a", 2), load_cached_value("a", 3)] == [2, 2]


def test_load_or_compute_returns_result_when_cache_is_unwritable(tmp_path):
    (tmp_path / "duplexrt").touch()
    assert [load_cached_value("a", 1), load_cached_value("a", 2)] == [1, 2]
