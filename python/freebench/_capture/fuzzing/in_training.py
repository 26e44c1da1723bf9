"""The option `fuzz`: between two steps of a run, trials on the model and the batch of the step that has ended."""

import pathlib
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack

import torch
from torch.nn.modules.module import register_module_forward_pre_hook

from freebench._core.failures import counting_failure
from freebench._core.messages import warn

from .fuzzer import Fuzzer
from .model_call import ModelCall, after_this_call
from .plan import REACH
from .result import Fuzzing

SHARE_WITHOUT_BUDGET = 0.05
_LEAST_TRIALS = 8
"""Of one round, which has its own cost."""


class InTraining:
    def __init__(
        self,
        out: pathlib.Path,
        share: float,
        is_checking: Callable[[], bool],
        paused: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self._fuzzer, self._share, self._is_checking, self._paused = Fuzzer(out, REACH), share, is_checking, paused
        self._earned, self._since = 0.0, time.monotonic()
        self._waiting = ExitStack()
        self._call: ModelCall | None = None
        self._has_stopped = False
        self.result: Fuzzing | None = None
        self._wait_for_model()

    def _wait_for_model(self) -> None:
        def before(module: torch.nn.Module, _arguments: object) -> None:
            is_trained = not torch.compiler.is_compiling() and torch.is_grad_enabled()
            if is_trained and any(each.requires_grad for each in module.parameters()):
                self._waiting.close()
                self._waiting.enter_context(after_this_call(module, lambda call: setattr(self, "_call", call)))

        self._waiting.close()
        if self._is_checking() and self._earned >= _LEAST_TRIALS * self._fuzzer.seconds_of_trial:
            self._waiting.enter_context(register_module_forward_pre_hook(before))

    def end_step(self) -> None:
        call, self._call = self._call, None
        self._waiting.close()
        if self._has_stopped:
            return
        self._has_stopped = True  # unless all goes well
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            return warn("fuzz: a trial's collectives would stall the other ranks, so none is made; run one process")
        began = time.monotonic()
        self._earned += self._share * (began - self._since)
        with counting_failure("trials of the option fuzz"):
            if call is not None:
                with self._paused():
                    seconds = max(self._earned, 1e-9)
                    self._fuzzer.search(call.subject(), seconds, quiet=True, least=_LEAST_TRIALS, with_given=False)
                    self.result = self._fuzzer.result()
            self._since = time.monotonic()
            self._earned -= self._since - began
            self._has_stopped = False
            self._wait_for_model()

    def close(self) -> None:
        """A program without steps has one."""
        if self.result is None:
            self.end_step()
        self._waiting.close()
        if self.result is None and not self._has_stopped:
            warn("fuzz: no checked step trained a module outside torch.compile, so nothing was tried")
