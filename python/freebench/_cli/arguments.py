"""The commands' arguments."""

import argparse
import pathlib

from .._agreement.causal import CHECKS
from .._engine import __version__, native
from .._report.changes import SEVERITIES


def _share(text: str) -> float:
    try:
        return float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected a relative error such as 0.05 or 5%, got {text!r}") from None


def parsers() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    parser = argparse.ArgumentParser(prog="freebench", description="Find the unstable operators of a PyTorch run.")
    parser.add_argument("--version", action="version", version=f"freebench {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True)
    commands = {
        name: subparsers.add_parser(
            name,
            allow_abbrev=False,
            usage=f"freebench {name} [options] (script.py | -m module) [its arguments]",
            help=text,
        )
        for name, text in {
            "run": "run a Python script and check its operators",
            "rescue": "find the fewest modules or lines that must be kept wide in one step of a script",
            "advise": "find the modules of a script's model that can go to fewer bits",
        }.items()
    }

    run = commands["run"]
    run.add_argument("--config", metavar="FILE", help="a YAML or JSON file of options, which flags override")
    for name, text, is_switch in native.option_help():
        flags = dict.fromkeys([f"--{name.replace('_', '-')}", f"--{name}"])
        action = "store_true" if is_switch else "append"
        run.add_argument(*flags, action=action, default=argparse.SUPPRESS, help=text.replace("%", "%%"))

    run.add_argument(
        "--fail-on",
        choices=SEVERITIES,
        help="exit 3 on a finding of this severity or above; 4 if nothing was checked or a rank left no report",
    )
    run.add_argument("--baseline", metavar="REPORT", help="an earlier report or its folder; its findings do not fail")

    rescue = commands["rescue"]
    rescue.add_argument("--step", type=int, default=0, help="the optimizer step to rescue, counted from 0 (default: 0)")
    rescue.add_argument("--tolerance", type=_share, help="the relative error allowed (default: by the dtype)")
    rescue.add_argument("--out", default="freebench-out", help="the folder for plan.yaml (default: freebench-out)")

    advise = commands["advise"]
    advise.add_argument(
        "--to",
        default="float8_e4m3fn",
        metavar="FORMAT",
        help=f"one of {', '.join(native.recipes())} (default: float8_e4m3fn)",
    )
    advise.add_argument("--step", type=int, default=0, help="the optimizer step to study, counted from 0 (default: 0)")
    advise.add_argument(
        "--tolerance", type=_share, default=0.05, help="the output's relative error allowed (default: 5%%)"
    )
    advise.add_argument(
        "--out", default="freebench-out", help="the folder for the plan and the page (default: freebench-out)"
    )

    for command in commands.values():
        command.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as python -m does")
        command.add_argument("script", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    report = commands["report"] = subparsers.add_parser(
        "report", help="merge a run's ranks, and write its page and tables"
    )
    report.add_argument("folder", type=pathlib.Path, help="the run's `out`")
    replay = commands["replay"] = subparsers.add_parser(
        "replay", help="run a reproducer; exit 3 if the fault is still there"
    )
    replay.add_argument("file")
    replay.add_argument("--device", help="run it there instead, such as cpu or cuda:0")
    replay.add_argument(
        "--import", dest="modules", action="append", default=[], metavar="MODULE", help="for a custom operator"
    )
    replay.add_argument("--script", dest="source", metavar="FILE", help="also write a plain PyTorch script")
    compare = commands["compare"] = subparsers.add_parser(
        "compare", help="find where two records part; or what appeared, went or got worse between two reports"
    )
    compare.add_argument(
        "a", metavar="A", type=pathlib.Path, help="a run's `out`, msprobe's dump_path, or a part of one"
    )
    compare.add_argument(
        "b", metavar="B", type=pathlib.Path, help="of records, the reference; of reports, the later one"
    )
    compare.add_argument("--mapping", metavar="FILE", type=pathlib.Path, help="YAML, from A's module paths to B's")
    compare.add_argument(
        "--out", type=pathlib.Path, help="the folder for the table and the page (default: freebench-comparison)"
    )
    doctor = commands["doctor"] = subparsers.add_parser(
        "doctor", help="test freebench on this machine's device; exit 3 if a test fails"
    )
    doctor.add_argument("--device", help="such as cpu or cuda:1 (default: the accelerator, if there is one)")
    doctor.add_argument(
        "--import", dest="modules", action="append", default=[], metavar="MODULE", help="for a device's backend"
    )
    invariances = commands["invariances"] = subparsers.add_parser(
        "invariances",
        help="check a causal language model against itself: cache, padding, packing and more; exit 3 if one fails",
    )
    invariances.add_argument("model", help="a folder, or a name on Hugging Face's hub")
    invariances.add_argument("--checks", default=",".join(CHECKS), help=f"some of {', '.join(CHECKS)} (default: all)")
    invariances.add_argument(
        "--dtype", default="auto", choices=["auto", "float32", "bfloat16", "float16"], help="(default: the model's own)"
    )
    invariances.add_argument("--device", default="cpu", help="such as cuda:0 (default: cpu)")
    invariances.add_argument("--attention", help="transformers' attn_implementation, such as eager or sdpa")
    invariances.add_argument(
        "--tokens", type=int, default=16, help="the sequence's length; let it pass any sliding window (default: 16)"
    )
    invariances.add_argument("--out", default="freebench-out", help="the folder for the pages (default: freebench-out)")
    return parser, commands
