"""Verifies the calls of a script within its own process, where its custom operators and their references are known."""

import concurrent.futures
import contextlib
import importlib
import multiprocessing.util
import os
import pathlib
import sys
import threading
from collections.abc import Sequence
from typing import Any

import torch

from freebench._capture.host import Host
from freebench._capture.run import Run
from freebench._capture.steps import on_step_end
from freebench._core import dumps
from freebench._core.options import updated
from freebench._core.patches import patched
from freebench._core.scratch import scratch_folder
from freebench._core.script import ScriptError
from freebench._core.script.trial import Script, TrialProcess
from freebench._engine import native

from .journal import Journal
from .tables import Verification
from .verify import Settings, verified, verify_dumps


def _options(steps: str, out: object) -> native.Options:
    asked = {"handler": "record", "record": "tensors", "steps": steps, "out": out, "quiet": True, "eager": True}
    return updated(native.Options(), asked)


def verify_script(script: Script, modules: Sequence[str], steps: str, settings: Settings) -> Verification:
    script.require_guard(_options(steps, settings.out).last_step)

    def work(journal: Journal) -> tuple[list[str], bool]:
        with scratch_folder(settings.out) as scratch:
            file = journal.file.absolute()
            task: dict[str, object] = {
                "steps": steps,
                "modules": modules,
                "journal": [str(file), journal.subject],
                "folder": os.getcwd(),
            }
            task |= {"settings": vars(settings) | {"device": str(settings.device), "out": str(scratch)}}
            try:
                notes, is_whole = script.run(__name__, task, [scratch, file], shows_output=True)
            except (KeyboardInterrupt, ScriptError) as error:
                if isinstance(error.__cause__ or error, KeyboardInterrupt):
                    journal.excuse_last()
                raise
            finally:
                for kept in scratch.glob("error_data/*.safetensors"):
                    native.write_own(settings.out / kept.relative_to(scratch), kept.read_bytes())
        return notes, is_whole

    return verified([*script.program, steps], settings, work)


class Process(TrialProcess):
    def __init__(self, settings: str, main: int) -> None:
        super().__init__(settings, main)
        sys.path.insert(0, self.task["folder"])
        for module in self.task["modules"]:
            importlib.import_module(module)
        sys.path.remove(self.task["folder"])
        given = self.task["settings"]
        self._asked = Settings(**given | {"device": torch.device(given["device"]), "out": pathlib.Path(given["out"])})
        self._begin()
        self._inherited: list[object] = []
        multiprocessing.util.register_after_fork(self, Process._begin_in_child)

    def _begin(self) -> None:
        self._record = self._asked.out / f"record{os.getpid()}"
        self._options, self._steps = _options(self.task["steps"], self._record), 0
        self._watch = contextlib.ExitStack()
        self._run = self._watch.enter_context(Run(self._options, Host(None)))
        self._run._writes_page, self._run._host.is_silent = False, True
        self._counting = on_step_end(self._count_step)

    def _begin_in_child(self) -> None:
        """A forked rank has a record of its own, from when it makes its optimizer."""
        self._counting.close()
        self._inherited.append(self._watch)

        def begin_first(original: Any, *args: Any, **kwargs: Any) -> None:
            waiting.close()
            self._begin()
            original(*args, **kwargs)

        waiting = self._watch = contextlib.ExitStack()
        waiting.enter_context(patched(torch.optim.Optimizer, "__init__", begin_first))

    def _count_step(self) -> None:
        self._steps += 1
        if self._options.last_step is not None and self._steps > self._options.last_step:
            self.stop()

    def has_trained(self) -> bool:
        return self._steps > 0

    def _verify(self) -> tuple[list[str], bool]:
        if not dumps.find(self._record):
            raise ValueError(
                f"steps: the script called no operator in {self.task['steps']}; "
                f"it took {self._steps} steps, counted from 0"
            )
        file, subject = self.task["journal"]
        with contextlib.closing(Journal(pathlib.Path(file), subject)) as journal:
            notes = verify_dumps(self._record, journal, self._asked, is_trusted=True)
        report = self._run._report()
        return report["warnings"] + notes, not notes and "record is full" not in report["coverage"]["skipped"]

    def conclude(self) -> object:
        self._watch.close()
        if not threading.main_thread().is_alive():  # the script has ended, and has left all of its contexts
            return self._verify()
        with concurrent.futures.ThreadPoolExecutor() as thread:  # which is outside its autocast and its modes
            return thread.submit(self._verify).result()
