"""Runs a program as a child that gets each signal once.

A signal to the process group, from the terminal or a scheduler, reaches the program by itself. One to this process
alone must be passed on. Nothing in a signal tells the two apart, so a second child, the witness, reports the signals
that it gets too.
"""

import contextlib
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence

from .interpreter import die_with_parent

_NAMES = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGXCPU")
_FORWARDED = [signal.Signals[name] for name in _NAMES]
_SECONDS_APART = 0.25
"""A scheduler may signal the processes of a job one after the other."""
_WITNESS = f"import os, signal\nwhile True: os.write(1, bytes([signal.sigwait({list(map(int, _FORWARDED))})]))"


@contextlib.contextmanager
def _witness(command: Sequence[str]) -> Iterator[int]:
    """Yields a descriptor with a byte for each signal. Its arguments are the program's, for the sake of pkill -f."""

    def prepare() -> None:
        die_with_parent()
        signal.pthread_sigmask(signal.SIG_BLOCK, _FORWARDED)

    own = [sys.executable, "-I", "-S", "-c", _WITNESS, *command]
    with subprocess.Popen(own, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, preexec_fn=prepare) as process:
        assert process.stdout is not None
        try:
            yield process.stdout.fileno()
        finally:
            process.kill()


@contextlib.contextmanager
def _own_signals() -> Iterator[int]:
    """The same for this process, and for its children's ends."""
    reading, writing = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, reading)
        stack.callback(os.close, writing)
        stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writing))
        heard = [each for each in _FORWARDED if signal.getsignal(each) != signal.SIG_IGN]  # as under nohup
        for number in (*heard, signal.SIGCHLD):
            stack.callback(signal.signal, number, signal.signal(number, lambda *_: None))
        yield reading


def supervise(command: Sequence[str], environment: Mapping[str, str]) -> int:
    """The child cannot outlive this process. Returns its status as Popen does."""
    with _witness(command) as witnessed, _own_signals() as own:
        child = subprocess.Popen(command, env=environment, close_fds=False, preexec_fn=die_with_parent)
        sources, waiting = [own, witnessed], list[tuple[float, int]]()
        last_witnessed: dict[int, float] = {}
        while child.poll() is None:
            timeout = max(0, waiting[0][0] + _SECONDS_APART - time.monotonic()) if waiting else 1
            for source in select.select(sources, [], [], timeout)[0]:
                if not (numbers := os.read(source, 256)):
                    sources.remove(source)
                elif source == own:
                    waiting += [(time.monotonic(), each) for each in numbers if each in _FORWARDED]
                elif os.getpgid(child.pid) == os.getpgrp():
                    last_witnessed |= dict.fromkeys(numbers, time.monotonic())
            while waiting and waiting[0][0] + _SECONDS_APART <= time.monotonic():
                came, number = waiting.pop(0)
                if last_witnessed.get(number, -_SECONDS_APART) < came - _SECONDS_APART:
                    child.send_signal(number)
        return child.returncode
