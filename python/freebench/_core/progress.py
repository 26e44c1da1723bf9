"""A line on the terminal while a checked step takes long. tqdm would start a thread within the user's program."""

import contextlib
import os
import time

_PATIENCE = 2.0
_STDERR = 2


class StepProgress:
    def __init__(self) -> None:
        self._began: float | None = None
        self._calls = 0
        self._is_shown = False

    @staticmethod
    def is_wanted() -> bool:
        return os.isatty(_STDERR) and os.environ.get("TERM") != "dumb"

    def advance(self, calls: int) -> None:
        self._began = self._began or time.monotonic()
        self._calls += calls
        if (seconds := time.monotonic() - self._began) > _PATIENCE:
            self._show(f"freebench: checking this step: {self._calls} calls, {seconds:.0f} s")

    def clear(self) -> None:
        if self._is_shown:
            self._show("")

    def end_step(self) -> None:
        self.clear()
        self._began, self._calls = None, 0

    def _show(self, text: str) -> None:
        self._is_shown = bool(text)
        with contextlib.suppress(OSError):
            os.write(_STDERR, f"\r{text}\x1b[K\r".encode())
