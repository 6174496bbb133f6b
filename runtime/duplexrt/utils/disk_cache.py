"""The user's cache directory, and a cache in it for arrays that would otherwise be computed at every start."""

import hashlib
import tempfile
import zipfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np
import platformdirs

from duplexrt.utils.arrays import Array

MAX_CACHE_FILES = 8


def get_cache_directory() -> Path:
    return platformdirs.user_cache_path("duplexrt")


def compute_file_sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def load_or_compute(cache_key: str, compute: Callable[[], Array]) -> Array:
    """Return the array cached under `cache_key`, which must cover every input of `compute`."""
    directory = get_cache_directory() / "computed"
    path = directory / f"{hashlib.sha256(cache_key.encode()).hexdigest()[:16]}.npz"
    # A ZIP archive has a checksum, so a file corrupted by a power failure is detected and recomputed.
    with suppress(OSError, ValueError, EOFError, KeyError, zipfile.BadZipFile), path.open("rb") as file:
        return np.asarray(np.load(file)["array"])
    array = compute()
    with suppress(OSError):  # The file system may be read-only.
        directory.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=directory) as temporary_directory:
            temporary_path = Path(temporary_directory) / path.name
            np.savez(temporary_path, array=array)
            temporary_path.replace(path)
        cached_paths = sorted(directory.glob("*.npz"), key=lambda cached: cached.stat().st_mtime_ns)
        for stale_path in cached_paths[:-MAX_CACHE_FILES]:
            stale_path.unlink()
    return array
