"""What each command does. Each returns what `--json` prints, and the exit status."""

import contextlib
import importlib
import json
import os
import pathlib
import sys
from collections.abc import Sequence
from typing import Any

import torch

from freebench._capture.host import Host
from freebench._capture.trials.script_step import ScriptStep
from freebench._core.messages import print_text
from freebench._core.options import load, updated
from freebench._core.ranks import current_rank
from freebench._core.report.changes import changes, findings_in
from freebench._core.report.folder import publish
from freebench._core.report.results import SEVERITIES
from freebench._core.scratch import scratch_folder
from freebench._core.script.trial import Script
from freebench._engine import native
from freebench._tools.advise.advise import advise_step
from freebench._tools.agreement import agreement, causal
from freebench._tools.compare.comparison import Comparison, find
from freebench._tools.doctor import checks
from freebench._tools.fuzz import fuzz_step
from freebench._tools.replay import Reproducer
from freebench._tools.rescue.rescue import rescue_step
from freebench._tools.verify.script import verify_script
from freebench._tools.verify.tables import Verification
from freebench._tools.verify.verify import Settings, verify_record

from . import gate, launch

Result = tuple[object, int]


def _open_files(options: native.Options) -> None:
    """A bad plan or file of limits must be refused before the program starts."""
    out = options.out
    with scratch_folder() as scratch:
        host = Host(None)
        host.is_silent = True
        native.Session(updated(options, {"out": scratch}), host).finish()
    updated(options, {"out": out})


def run(
    program: list[str],
    may_replace_process: bool,
    baseline: str | None,
    fail_on: str | None,
    allow_unseen: bool,
    config: str | None,
    **flags: Any,
) -> Result:
    # A flag that is given twice adds to a list.
    flags = {key: ",".join(value) if isinstance(value, list) else value for key, value in flags.items()}
    known = findings_in(baseline) if baseline else None  # before this run may replace it
    options = updated(load(config), flags)
    if isinstance(options, native.Options) and (options.plan or options.limits):
        _open_files(options)
    out, lock = launch.claim(options.out, current_rank())
    settings = launch.Settings(config, flags, out, os.getcwd(), program, current_rank())
    has_gate = bool(fail_on or baseline)
    if may_replace_process and not has_gate:
        launch.become(settings)
    try:
        status = launch.supervise(settings)
        if has_gate and not status:
            status, reason = gate.verdict(settings, fail_on or SEVERITIES[0], known, allow_unseen)
            print_text(f"freebench: failing {reason}\n" * bool(status))
        with contextlib.suppress(OSError, ValueError):
            return json.loads(native.read_report(settings.report)[0]), status
        return None, status
    finally:
        os.close(lock)


def report(folder: pathlib.Path) -> Result:
    print_text(publish(folder))
    return json.loads(native.read_report(folder)[0]), 0


def _import(modules: Sequence[str]) -> None:
    sys.path.insert(0, os.getcwd())
    for module in modules:
        importlib.import_module(module)


def doctor(device: str | None, modules: Sequence[str]) -> Result:
    _import(modules)
    lines = checks.examine(checks.find_device(device))
    return [{"verdict": verdict, "text": text} for verdict, text in lines], gate.FAULT_REMAINS * any(
        verdict == "FAIL" for verdict, _ in lines
    )


def replay(file: str, device: str | None, modules: Sequence[str], source: str | None) -> Result:
    _import(modules)
    reproducer = Reproducer(file, device)
    replayed = reproducer.replay()
    print_text(replayed.summary())
    if source:
        print_text(f"  script: {native.write_own(pathlib.Path(source), reproducer.script().encode())}\n")
    return replayed, gate.FAULT_REMAINS * replayed.is_still_there


def compare(a: pathlib.Path, b: pathlib.Path, mapping: pathlib.Path | None, out: pathlib.Path | None) -> Result:
    if not (mapping or out or find(a) or find(b)):
        changed = changes(findings_in(a), findings_in(b))
        print_text(changed.summary())
        return changed, 0
    comparison, out = Comparison((a, b), mapping), out or pathlib.Path("freebench-comparison")
    comparison.run(out)
    print_text(comparison.summary() + f"  table: {comparison.table}\n  page: {comparison.page}\n")
    return comparison.data(), 0


def invariances(
    model: str, checks: str, dtype: str, device: str, attention: str | None, tokens: int, out: str
) -> Result:
    models = importlib.import_module("transformers").AutoModelForCausalLM
    loaded = models.from_pretrained(
        model, dtype=dtype, attn_implementation=attention, use_safetensors=True, trust_remote_code=False
    )
    results = causal.invariances(loaded.to(device), tokens, checks=checks, out=out)
    if all(each.holds for each in results.values()):
        return results, 0
    return results, gate.FAULT_REMAINS if any(each.findings for each in results.values()) else gate.NOT_CHECKED


def same(first: pathlib.Path, second: pathlib.Path, out: str) -> Result:
    result = agreement.same(first, second, out=out)
    return result, {"different": gate.FAULT_REMAINS, "unknown": gate.NOT_CHECKED}.get(result.verdict, 0)


def _verified(result: Verification) -> Result:
    print_text(result.summary())
    if result.counts["error"]:
        return result.data(), gate.FAULT_REMAINS
    return result.data(), 0 if result.verified and result.is_whole else gate.NOT_CHECKED


def verify(
    program: list[str],
    is_record: bool,
    device: str | None,
    modules: Sequence[str],
    steps: str | None,
    ops: str,
    without: str,
    save_inputs: bool,
    allow_writes: bool,
    out: pathlib.Path,
) -> Result:
    _import(modules)
    only, never = (each.replace(",", " ").split() for each in (ops, without))
    settings = Settings(checks.find_device(device), out, only, never, save_inputs)
    if is_record and steps is not None:
        raise ValueError(f"steps: it is for a script; name one step of the record, such as {program[0]}/step0")
    return _verified(
        verify_record(pathlib.Path(program[0]), settings)
        if is_record
        else verify_script(Script(program, allow_writes), modules, steps or "0", settings)
    )


def run_ut(
    dump: pathlib.Path,
    out: pathlib.Path,
    indices: list[int],
    resumed: pathlib.Path | None,
    config: str | None,
    save_inputs: bool,
) -> Result:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    device = checks.find_device(f"{accelerator.type}:{indices[0]}" if accelerator else "cpu")
    only, never = native.load_msprobe_lists(config) if config else ([], [])
    return _verified(
        verify_record(dump, Settings(device, resumed.parent if resumed else out, only, never, save_inputs))
    )


def advise(
    program: list[str], allow_writes: bool, step: int, to: str, tolerance: float, kl: float | None, out: str
) -> Result:
    return advise_step(ScriptStep(Script(program, allow_writes), step), to, tolerance, kl, out, quiet=False), 0


def fuzz(program: list[str], allow_writes: bool, step: int, out: str, **settings: Any) -> Result:
    data = fuzz_step(ScriptStep(Script(program, allow_writes), step), out, **settings)
    return data, gate.FAULT_REMAINS if data["findings"] else gate.NOT_CHECKED * bool(data["missed"])


def rescue(program: list[str], allow_writes: bool, step: int, tolerance: float | None, out: str) -> Result:
    result = rescue_step(ScriptStep(Script(program, allow_writes), step), tolerance, out, quiet=False)
    if result.missed:
        return result, gate.NOT_CHECKED
    return result, gate.FAULT_REMAINS * (result.outcome not in ("rescued", "not needed"))
