"""Warnings and text for the user, which never raise into the program."""

import contextlib
import sys
import warnings

from .report.terminal import coloured


class FreebenchWarning(UserWarning):
    """freebench could not do something that it was asked to. The program goes on."""


def print_text(text: str) -> None:
    """The program may have closed or replaced either stream, or given it any encoding."""
    with contextlib.suppress(Exception):
        sys.stdout.flush()
    with contextlib.suppress(Exception):
        encoding = getattr(sys.stderr, "encoding", None) or "utf-8"
        sys.stderr.write(coloured(text).encode(encoding, "backslashreplace").decode(encoding))
        sys.stderr.flush()


def warn(message: str) -> None:
    try:
        warnings.warn_explicit(message, FreebenchWarning, "freebench", 0)
    except Exception:  # the program has made warnings errors, or closed their stream
        print_text(f"freebench: warning: {message}\n")
