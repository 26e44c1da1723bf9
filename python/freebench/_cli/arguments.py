"""The commands' arguments. Nothing here loads torch, so that `--help` answers at once."""

import argparse
import pathlib
from collections.abc import Callable

from freebench._build import FORMATS, OPTIONS, VERSION
from freebench._core.report.results import SEVERITIES
from freebench._tools.agreement import CHECKS

Parser = argparse.ArgumentParser

_OPTION_GROUPS = {
    "where the results go": "out quiet tensorboard reproducer_size trace",
    "what to check": "steps ops modules lines stage ranks eager",
    "to leave it on": "catch_nan stop_on_nan budget fuzz",
    "what counts as a finding": "tolerance ignore explain criterion limits",
    "the second run, and what is done with it": (
        "perturb handler plan twin_dtype twin_memory save_on_host preheat_steps preheat_samples"
    ),
    "with --handler record": "record level sides between tensor_list overflow_nums record_size",
}


def _share(text: str) -> float:
    try:
        return float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected a relative error such as 0.05 or 5%, got {text!r}") from None


def _takes_program(parser: Parser, first: str = "script.py") -> None:
    parser.usage = f"%(prog)s [options] ({first} | -m module) [its arguments]"
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as python -m does")
    parser.add_argument("script", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def _stops_program(parser: Parser, first: str = "script.py") -> None:
    _takes_program(parser, first)
    parser.add_argument("--allow-writes", action="store_true", help="let the script change files, as a plain run does")


def _takes_device(parser: Parser, default: str = "the accelerator, if there is one") -> None:
    parser.add_argument("--device", help=f"such as cpu or cuda:1 (default: {default})")
    parser.add_argument(
        "--import",
        dest="modules",
        action="append",
        default=[],
        metavar="MODULE",
        help="for a custom operator, or a device's backend",
    )


def _run(parser: Parser) -> None:
    _takes_program(parser)
    parser.add_argument("--config", metavar="FILE", help="a YAML or JSON file of options, which flags override")
    known = {name: (text, is_switch) for name, text, is_switch in OPTIONS}
    for title, names in _OPTION_GROUPS.items():
        group = parser.add_argument_group(title)
        for name in names.split():
            text, is_switch = known[name]
            flags = dict.fromkeys([f"--{name.replace('_', '-')}", f"--{name}"])
            action = "store_true" if is_switch else "append"
            group.add_argument(*flags, action=action, default=argparse.SUPPRESS, help=text.replace("%", "%%"))
    gate = parser.add_argument_group("in CI")
    gate.add_argument(
        "--fail-on",
        choices=SEVERITIES,
        help="exit 3 on a finding of this severity or above; 4 if something was not seen or did not fit",
    )
    gate.add_argument("--baseline", metavar="REPORT", help="an earlier report or its folder; its findings do not fail")
    gate.add_argument("--allow-unseen", action="store_true", help="pass although something was not seen or did not fit")


def _rescue(parser: Parser) -> None:
    _stops_program(parser)
    parser.add_argument(
        "--step",
        type=int,
        default=0,
        help="the step to rescue, counted from 0; the next 7 supply more batches (default: 0)",
    )
    parser.add_argument("--tolerance", type=_share, help="the relative error allowed (default: by the dtype)")
    parser.add_argument("--out", default="freebench-out", help="the folder for plan.yaml (default: freebench-out)")


def _advise(parser: Parser) -> None:
    _stops_program(parser)
    parser.add_argument(
        "--to", default="float8_e4m3fn", metavar="FORMAT", help=f"one of {', '.join(FORMATS)} (default: float8_e4m3fn)"
    )
    parser.add_argument("--step", type=int, default=0, help="the optimizer step to study, counted from 0 (default: 0)")
    parser.add_argument(
        "--tolerance", type=_share, default=0.05, help="the output's relative error allowed (default: 5%%)"
    )
    parser.add_argument("--kl", type=float, help="for a language model, the KL per token allowed, in place of that")
    parser.add_argument(
        "--out", default="freebench-out", help="the folder for the plan and the page (default: freebench-out)"
    )


def _fuzz(parser: Parser) -> None:
    _stops_program(parser)
    parser.add_argument("--step", type=int, default=0, help="the step whose model and batch to take (default: 0)")
    parser.add_argument("--reach", type=float, default=4, help="how much values may grow (default: 4)")
    parser.add_argument("--seconds", type=float, default=30, help="the time for the search (default: 30)")
    parser.add_argument("--seed", type=int, default=0, help="for the random trials (default: 0)")
    parser.add_argument("--out", default="freebench-out", help="the folder for the page (default: freebench-out)")


def _invariances(parser: Parser) -> None:
    parser.add_argument("model", help="a folder, or a name on Hugging Face's hub")
    parser.add_argument("--checks", default=",".join(CHECKS), help=f"some of {', '.join(CHECKS)} (default: all)")
    parser.add_argument(
        "--dtype", default="auto", choices=["auto", "float32", "bfloat16", "float16"], help="(default: the model's own)"
    )
    parser.add_argument("--device", default="cpu", help="such as cuda:0 (default: cpu)")
    parser.add_argument("--attention", help="transformers' attn_implementation, such as eager or sdpa")
    parser.add_argument(
        "--tokens", type=int, default=16, help="the sequence's length; let it pass any sliding window (default: 16)"
    )
    parser.add_argument("--out", default="freebench-out", help="the folder for the pages (default: freebench-out)")


def _verify(parser: Parser) -> None:
    _stops_program(parser, "record | dump | script.py")
    _takes_device(parser)
    parser.add_argument(
        "--steps", help="the steps of a script to verify, such as 0,4-6; it stops after them (default: 0)"
    )
    parser.add_argument("--ops", default="", help="only these: names or globs, such as linear,*norm*")
    parser.add_argument("--without", default="", metavar="OPS", help="not these")
    parser.add_argument("--save-inputs", action="store_true", help="keep the inputs of the calls that fail")
    parser.add_argument(
        "--out",
        type=pathlib.Path,
        default="freebench-verification",
        help="the folder for the tables and the page (default: freebench-verification)",
    )


def _run_ut(parser: Parser) -> None:
    parser.add_argument(
        "-api_info", "--api_info_file", dest="dump", type=pathlib.Path, required=True, help="a dump.json"
    )
    parser.add_argument("-o", "--out_path", dest="out", type=pathlib.Path, default=".", help="(default: this folder)")
    parser.add_argument("-d", "--device", dest="indices", type=int, nargs="+", default=[0], help="the first is used")
    parser.add_argument("-csv_path", "--result_csv_path", dest="resumed", type=pathlib.Path, help="go on in its folder")
    parser.add_argument("-config", "--config_path", dest="config", help="for its white_list and black_list")
    parser.add_argument("-save_error_data", dest="save_inputs", action="store_true", help="as verify's --save-inputs")
    ignored = parser.add_argument_group("accepted and ignored", argument_default=argparse.SUPPRESS)
    ignored.add_argument("-j", "--jit_compile", "-f", "--filter_api", dest="ignored", action="store_true")
    ignored.add_argument("-n", "--num_splits", dest="ignored", metavar="N")


def _compare(parser: Parser) -> None:
    parser.add_argument(
        "a", metavar="A", type=pathlib.Path, help="a run's `out`, msprobe's dump_path, or a part of one"
    )
    parser.add_argument(
        "b", metavar="B", type=pathlib.Path, help="of records, the reference; of reports, the later one"
    )
    parser.add_argument("--mapping", metavar="FILE", type=pathlib.Path, help="YAML, from A's module paths to B's")
    parser.add_argument(
        "--out", type=pathlib.Path, help="the folder for the table and the page (default: freebench-comparison)"
    )


def _same(parser: Parser) -> None:
    parser.add_argument(
        "first", metavar="A", type=pathlib.Path, help="the `out` of a run with --trace, such as the sampler's"
    )
    parser.add_argument("second", metavar="B", type=pathlib.Path, help="that of another, such as the trainer's")
    parser.add_argument("--out", default="freebench-same", help="the folder for the page (default: freebench-same)")


def _report(parser: Parser) -> None:
    parser.add_argument("folder", type=pathlib.Path, help="the run's `out`")


def _replay(parser: Parser) -> None:
    parser.add_argument("file")
    _takes_device(parser, "the recorded one")
    parser.add_argument("--script", dest="source", metavar="FILE", help="also write a plain PyTorch script")


_COMMANDS: dict[str, tuple[Callable[[Parser], None], str]] = {
    "run": (_run, "run a Python script: how wrong is each step, and which line is to blame?"),
    "rescue": (
        _rescue,
        "find the modules, lines and updates of a script that must be kept wide, and confirm that plan",
    ),
    "advise": (_advise, "find the modules of a script's model that can go to fewer bits"),
    "fuzz": (_fuzz, "try a script's model on the batches that it may meet later, and say how much each line may grow"),
    "invariances": (_invariances, "check a causal language model against itself: cache, padding, packing and more"),
    "same": (_same, "tell whether two traced runs compute the same: rounding, or a bug?"),
    "verify": (_verify, "run each call by itself on a device, against float64 on the CPU"),
    "run_ut": (_run_ut, "verify, as msprobe spells it"),
    "compare": (_compare, "find where two records part; or what appeared, went or got worse between two reports"),
    "report": (_report, "merge a run's ranks, and write its page and tables"),
    "replay": (_replay, "run a reproducer, to see whether its fault is still there"),
    "doctor": (_takes_device, "test freebench on this machine's device"),
    "build": (lambda _: None, "compile and cache the engine, for a torch that the wheel does not know"),
}
_ALIASES = {"run_ut": ["acc_check", "multi_run_ut", "multi_acc_check"]}


def parsers() -> tuple[Parser, dict[str, Parser]]:
    parser = Parser(
        prog="freebench",
        description="Find the numerical faults of a PyTorch program, without a reference run.",
        epilog="Exit status: 2 for bad input, 3 if a fault is found or remains, 4 if nothing could be checked. "
        "`run` has its program's own, unless it is given --fail-on or --baseline.",
    )
    parser.add_argument("--version", action="version", version=f"freebench {VERSION}")
    parser.add_argument("-f", "--framework", choices=["pytorch"], help=argparse.SUPPRESS)  # as msprobe 8 begins
    subparsers = parser.add_subparsers(required=True, title="commands", metavar="COMMAND")
    commands = {}
    for name, (add_arguments, text) in _COMMANDS.items():
        command = commands[name] = subparsers.add_parser(
            name, aliases=_ALIASES.get(name, []), allow_abbrev=False, help=text, description=text[0].upper() + text[1:]
        )
        command.set_defaults(command=name)
        command.add_argument("--json", action="store_true", help="print the result as JSON, and all else to stderr")
        add_arguments(command)
    return parser, commands
