"""Temporary folders that do not outlast a process that is killed: the next one clears them."""

import contextlib
import fcntl
import pathlib
import shutil
import tempfile
from collections.abc import Iterator

_PREFIX = "freebench-scratch-"
_MARK = ".in-use"
"""It is locked for as long as its folder's process lives."""


def clear_abandoned(parent: pathlib.Path) -> None:
    for mark in parent.glob(f"{_PREFIX}*/{_MARK}"):
        with contextlib.suppress(OSError), mark.open("r+b") as stream:
            fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(mark.parent)


@contextlib.contextmanager
def scratch_folder(parent: pathlib.Path | None = None) -> Iterator[pathlib.Path]:
    parent = (parent or pathlib.Path(tempfile.gettempdir())).absolute()
    clear_abandoned(parent)
    with tempfile.TemporaryDirectory(prefix=_PREFIX, dir=parent, ignore_cleanup_errors=True) as name:
        draft = pathlib.Path(name, ".new")
        with draft.open("wb") as stream:
            with contextlib.suppress(OSError):  # where nothing can be locked, nothing is cleared either
                fcntl.flock(stream, fcntl.LOCK_EX)
            draft.rename(draft.with_name(_MARK))
            yield pathlib.Path(name)
