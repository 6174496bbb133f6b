"""Opens input files without blocking on pipes and devices."""

import errno
import stat
from io import BufferedReader
from pathlib import Path


def open_regular_file(path: Path) -> BufferedReader:
    """Open `path` for binary reading. Raises OSError unless it is a regular file.

    Opening or reading a pipe or a terminal can block indefinitely, and its content can be read only once.
    """
    if not stat.S_ISREG(path.stat().st_mode):
        raise OSError(errno.EINVAL, "not a regular file", str(path))
    return path.open("rb")
