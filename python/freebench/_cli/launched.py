"""Within each process of a program that `freebench run` has started, from when it has imported torch."""

import contextlib
import itertools
import json
import multiprocessing
import os
import pathlib
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from freebench._capture.monitor import GradientMonitor
from freebench._capture.run import Run, observer
from freebench._capture.scope import let_higher_order_operators_pass
from freebench._core import _torch
from freebench._core.messages import print_text, warn
from freebench._core.models import ModelFinder, named_modules
from freebench._core.options import AnyOptions
from freebench._core.patches import patched
from freebench._core.plans.plan import Plan, require_modules
from freebench._core.ranks import current_rank
from freebench._core.report.folder import publish
from freebench._engine import native

from .launch import SECONDS_FOR_LAST_RANK, Settings
from .workers import end_with_worker


class Process:
    """The main process is watched at once. Any other is from when it joins a process group, makes an optimizer or
    computes with floating tensors, unless it is a DataLoader's worker."""

    def __init__(self, settings: str, main: int) -> None:
        self._settings, self._main = Settings(**json.loads(settings)), main
        self._watch, self._signs = contextlib.ExitStack(), contextlib.ExitStack()
        self._inherited: list[contextlib.ExitStack] = []
        self._observer: Run | GradientMonitor | None = None
        self._joining = contextlib.ExitStack()
        self._joining.enter_context(_torch.patch("_update_default_pg", self._join))
        os.register_at_fork(after_in_child=self._wait_for_work)
        if os.getpid() == main:
            self._begin()
        else:
            self._wait_for_work()

    def _wait_for_work(self) -> None:
        def begin_first(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            self._begin()
            return original(*args, **kwargs)

        def begin_unless_starting() -> None:
            # A spawned child runs its parent's top level before it knows what it is for.
            if not hasattr(multiprocessing.current_process(), "_inheriting"):
                self._begin()

        self._inherited.append(self._watch.pop_all())  # a forked child must not end its parent's watch
        self._observer = None
        self._signs.close()
        self._signs.enter_context(patched(torch.optim.Optimizer, "__init__", begin_first))
        let_higher_order_operators_pass()
        native.before_first_computation(begin_unless_starting)
        self._signs.callback(native.before_first_computation, None)

    def _join(self, original: Callable[[Any], None], group: Any) -> None:
        original(group)
        if group is None:
            return
        self._begin()
        if isinstance(self._observer, Run):  # the group may be gone by the time that the engine asks
            self._observer._host.job = group.rank(), group.size()

    def _options(self) -> AnyOptions:
        """A child has a folder of its own, and so has a process in its next life after `exec`."""
        options, rank = self._settings.options(), current_rank()
        if not isinstance(options, native.Options):
            return options
        if os.getpid() == self._main and not _has_report(self._settings.report):
            return options
        if rank is not None and not pathlib.Path(options.out, f"rank{rank}").exists():
            return self._settings.options(quiet=True)
        folders = (os.path.join(options.out, f"process{os.getpid()}{'0' * life}") for life in itertools.count())
        return self._settings.options(quiet=True, out=next(each for each in folders if not os.path.exists(each)))

    def _begin(self) -> None:
        self._signs.close()
        if self._observer is not None or torch.utils.data.get_worker_info() is not None:
            return
        settings = self._settings
        try:
            self._observer = watched = observer(
                None, self._options(), settings.config and settings.path(settings.config)
            )
            if isinstance(watched, Run):
                watched._program, watched._host.has_prepared_out = settings.program, True
                if watched._options.plan:
                    _check_plan_before_first_update(watched._options.plan, self._watch)
            self._watch.enter_context(watched)
        except (OSError, ValueError, RuntimeError) as error:
            return warn(f"this process is not watched ({error})")
        if threading.current_thread() is not threading.main_thread():
            native.watch_main_thread()
        if os.getpid() != self._main:
            end_with_worker(self.end)

    def end(self) -> None:
        run = self._observer
        self._signs.close()
        children = _children(self._settings) if os.getpid() == self._main and isinstance(run, Run) else []
        if children and isinstance(run, Run):
            run._host.is_silent = True  # one summary speaks for all
            run._host.watched_children = len(children)
        self._watch.close()
        if children:
            _conclude(self._settings)


def _check_plan_before_first_update(file: str, stack: contextlib.ExitStack) -> None:
    """A script's model is not known until it has been called."""
    plan, finder = Plan.load(file), ModelFinder()

    def check(*_: object) -> None:
        if finder.models:
            finder.stop()
            modules = named_modules(("", model) for model in finder.models)
            finder.models.clear()
            try:
                require_modules(plan, modules)
            except ValueError as error:
                print_text(f"freebench: {error}\n")
                raise SystemExit(2) from None

    stack.callback(finder.stop)
    stack.enter_context(register_optimizer_step_pre_hook(check))


def _has_report(folder: pathlib.Path) -> bool:
    return bool(native.own_versions(folder / "report.json"))


def _children(settings: Settings) -> list[pathlib.Path]:
    folders = [each for name in ("rank", "process") for each in settings.report.glob(f"{name}[0-9]*")]
    return [each for each in folders if any(map(_has_report, [each, *each.glob("rank[0-9]*")]))]


def _conclude(settings: Settings) -> None:
    out = pathlib.Path(settings.path(settings.out))
    try:
        text = publish(out, settings.program, SECONDS_FOR_LAST_RANK)
    except (OSError, ValueError) as error:
        return warn(f"out: cannot merge the reports in {out} ({error})")
    if not getattr(settings.options(), "quiet", False):
        print_text(text)


def conclude_unwatched(text: str) -> None:
    """For a main process that never imported torch."""
    settings = Settings(**json.loads(text))
    if _children(settings) or _has_report(settings.report):
        return _conclude(settings)
    with observer(None, settings.options(), None):
        pass
