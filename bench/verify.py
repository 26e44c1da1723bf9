"""`freebench verify` beside msprobe's checker, on a dump that msprobe wrote; and our references beside its own."""

import argparse
import collections
import contextlib
import csv
import importlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy
import peer
import torch
from freebench._cli import main
from torch.utils._pytree import tree_leaves, tree_map_only


def _dump(folder: Path, out: Path) -> None:
    """Within a process of its own, as is the checker."""
    import transformers

    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "vocab_size": 1000}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=1, **sizes))
    model, tokens = model.to(getattr(torch, out.name.split("-")[1])), torch.randint(1000, (4, 64))
    task = out.name.split("-")[0]
    config = {"task": task, "dump_path": f"{out}/dump", "rank": [], "step": [], "level": "L1"}
    (out / "config.json").write_text(json.dumps(config | {task: {"scope": [], "list": [], "data_mode": ["all"]}}))
    debugger = peer.debugger(folder, out / "config.json")
    debugger.start(model)
    model(tokens, labels=tokens).loss.backward()
    debugger.stop()
    debugger.step()


def _check(folder: Path, out: Path) -> None:
    sys.path.append(str(folder))
    numpy.unicode_ = numpy.str_
    torch.jit.script = torch.jit._script.script
    checker = importlib.import_module("msprobe.pytorch.api_accuracy_checker.run_ut.run_ut")
    checker.current_device = sys.modules[f"{checker.__name__}_utils"].current_device = "cpu"
    torch.cuda.set_device = lambda _: None
    sys.argv[1:] = ["-api_info", str(next(out.rglob("dump.json"))), "-o", str(out / "theirs")]
    start = time.perf_counter()
    checker._run_ut()
    (out / "seconds").write_text(str(time.perf_counter() - start))


def _table(folder: Path, kind: str) -> list[list[str]]:
    with next(folder.glob(f"accuracy_checking_{kind}_*.csv")).open(encoding="utf-8-sig") as stream:
        return list(csv.reader(stream))


def checkers(folder: Path, out: Path) -> None:
    """Neither time includes the imports."""
    out.mkdir()
    for role in ("dump", "check"):
        subprocess.run(
            [sys.executable, __file__, "--msprobe", folder, f"--{role}", out], check=True, capture_output=True
        )
    importlib.import_module("freebench._cli.commands")
    start = time.perf_counter()
    with contextlib.suppress(SystemExit), open(os.devnull, "w") as nowhere, contextlib.redirect_stderr(nowhere):
        main(["verify", str(out / "dump"), "--device", "cpu", "--out", str(out / "ours")])
    ours, theirs = time.perf_counter() - start, float((out / "seconds").read_text())
    columns = all(_table(out / "ours", kind)[0] == _table(out / "theirs", kind)[0] for kind in ("result", "details"))
    own = {row[0]: row[1:] for row in _table(out / "ours", "result")[1:]}
    pairs = collections.Counter(
        (row[1 + stage], own[row[0]][stage])
        + (row[0].rpartition(".")[0], ("forward", "backward")[stage]) * (row[1 + stage] != own[row[0]][stage])
        for row in _table(out / "theirs", "result")[1:]
        for stage in (0, 1)
        if row[1 + stage].strip() or own[row[0]][stage]
    )
    print(f"{out.name}: {len(own)} calls in {ours:.2f} s, {theirs / ours:.1f} times as fast; same columns: {columns}")
    for (their, our, *which), count in pairs.most_common():
        print(f"  {count:4} msprobe {their or '-'}, freebench {our or '-'}", *which)


def references(folder: Path) -> None:
    sys.path += [str(folder), str(Path(__file__).parents[1] / "tests/accelerator")]
    numpy.unicode_ = numpy.str_
    torch.jit.script = torch.jit._script.script
    ascend = importlib.import_module("ascend")
    theirs = importlib.import_module("msprobe.pytorch.function_factory").npu_custom_functions
    for title, (name, arguments, keywords) in ascend.cases().items():
        ours = ascend.as_reference(getattr(ascend.npu, name), *arguments, **keywords)
        arguments, keywords = tree_map_only(torch.Tensor, torch.clone, (arguments, keywords))
        try:
            made = theirs[name.replace("fast", "npu_fast")](
                *arguments, **{"out": [*keywords.values()]} if "adam" in name else keywords
            )
            gaps = [(a.double() - b.double()).abs().max().item() for a, b in zip(ours, tree_leaves(made), strict=True)]
            print(f"{title}: largest difference {max(gaps):.1g}")
        except Exception as error:
            print(f"{title}: msprobe raises {error!r:.80}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--msprobe", type=Path, required=True)
    parser.add_argument("--dump", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--check", type=Path, help=argparse.SUPPRESS)
    given = parser.parse_args()
    torch.manual_seed(0)
    if given.dump or given.check:
        (_dump if given.dump else _check)(given.msprobe, given.dump or given.check)
    else:
        with tempfile.TemporaryDirectory() as scratch:
            for name in ("statistics-float32", "statistics-bfloat16", "tensor-bfloat16"):
                checkers(given.msprobe.absolute(), Path(scratch, name))
        references(given.msprobe)
