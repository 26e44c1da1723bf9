"""Trains under each stack: plainly, watched, on one device and with a fault. Writes what each run showed."""

import contextlib
import functools
import json
import os
import pathlib

import freebench
import stacks
import torch
from helpers import assert_same_bits


def report_of(train, dtype, is_faulty=False, **options):
    run = freebench.watch(quiet=True, **options)
    results = train(stacks.llama(dtype, is_faulty), dtype, run)
    return run._report(), results


def study(train, dtype, alone):
    plain = train(stacks.llama(dtype, False), dtype, contextlib.nullcontext())
    watched, results = report_of(train, dtype)
    assert_same_bits(results, plain)
    return {"watched": watched, "alone": report_of(alone, dtype)[0], "faulty": report_of(train, dtype, True)[0]}


def with_scale_too_large(stage, **options):
    report, results = report_of(functools.partial(stacks.zero, stage=stage, scale_power=21), torch.float16, **options)
    return report | {"skipped": int(results["skipped"])}


if __name__ == "__main__":
    torch.set_num_threads(1)
    is_job = "RANK" in os.environ
    if is_job:
        torch.distributed.init_process_group("gloo")
    seen = {name: study(*stack) for name, stack in (stacks.ON_TWO_RANKS if is_job else stacks.ON_ONE_RANK).items()}
    for stage in (1, 2, 3) * is_job:
        seen[f"overflowing {stage}"] = [with_scale_too_large(stage), with_scale_too_large(stage, stop_on_nan=True)]
    pathlib.Path(f"rank{os.environ.get('RANK', '')}.json").write_text(json.dumps(seen))
