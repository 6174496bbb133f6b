"""Replaces a bundle directory atomically."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from duplexrt.bundles.manifest import Bundle
from duplexrt.errors import BundleError, ExportError


@contextmanager
def replace_directory_atomically(destination: Path, *, is_cache_entry: bool) -> Iterator[tuple[Path, Path]]:
    """Yield a staging directory, which replaces `destination` on success, and a scratch directory.

    Unless `is_cache_entry` is set, raises ExportError if `destination` contains files that are not part of a
    bundle.
    """
    destination = destination.resolve()
    destination.parent.mkdir(parents=True, exist_ok=True)
    work_directory = destination.with_name(f".{destination.name}.partial")
    with _lock_directory(work_directory):
        try:
            for leftover in list(work_directory.iterdir()):  # Left by an export that was killed.
                shutil.rmtree(leftover)
            if not is_cache_entry and destination.exists():
                _require_only_bundle_files(destination)
            for name in "new", "scratch":
                (work_directory / name).mkdir()
            yield work_directory / "new", work_directory / "scratch"
            for path in (work_directory / "new").rglob("*"):
                with _open_descriptor(path) as descriptor:
                    os.fsync(descriptor)  # The files must survive a power loss after the rename.
            if destination.exists():
                destination.rename(work_directory / "old")
            (work_directory / "new").rename(destination)
        finally:
            if (work_directory / "old").exists() and not destination.exists():
                (work_directory / "old").rename(destination)
            shutil.rmtree(work_directory, ignore_errors=True)


def _require_only_bundle_files(directory: Path) -> None:
    if not directory.is_dir():
        raise ExportError(f"{directory} is a file; choose a directory for the bundle")
    try:
        bundle_files = set(Bundle(directory).list_files())
    except BundleError:
        bundle_files = set()
    if foreign_file := next(
        (path for path in directory.rglob("*") if not path.is_dir() and path not in bundle_files), None
    ):
        raise ExportError(
            f"{directory} contains {foreign_file.name}, which is not part of a bundle; choose an empty directory"
        )


@contextmanager
def _open_descriptor(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    """Create and lock `directory`. Another export that holds the lock removes the directory when it ends."""
    while True:
        directory.mkdir(exist_ok=True)
        with ExitStack() as stack, suppress(FileNotFoundError):
            fcntl.flock(descriptor := stack.enter_context(_open_descriptor(directory)), fcntl.LOCK_EX)
            if os.path.samestat(os.fstat(descriptor), directory.stat()):
                lock = stack.pop_all()
                break
    with lock:
        yield
