"""Chooses the names of output files, so that no command overwrites an earlier run's."""

import itertools
import os
from contextlib import suppress
from pathlib import Path

from duplexrt_tools.terminal_view import console


def reserve_output_path(path: Path, *sibling_suffixes: str) -> Path:
    """Create an empty file at `path` or, if that is taken, at STEM.2.SUFFIX, STEM.3.SUFFIX and so on. Return its path.

    A name is also taken if it exists with one of `sibling_suffixes`. Concurrent processes get different names.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    candidate = path
    for number in itertools.count(2):
        if not any(os.path.lexists(candidate.with_suffix(suffix)) for suffix in sibling_suffixes):
            with suppress(FileExistsError):
                candidate.touch(exist_ok=False)
                break
        candidate = path.with_stem(f"{path.stem}.{number}")
    if candidate != path:
        console.print(f"An earlier {path.stem} is kept; this one is {candidate}", soft_wrap=True)
    return candidate
