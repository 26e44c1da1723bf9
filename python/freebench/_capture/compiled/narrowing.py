"""Narrows a fault of the compiler to the fewest statements, and writes those as a plain script.

The search compiles, so it has a process of its own: `python -m freebench._capture.compiled.narrowing FOLDER`.
"""

import bisect
import json
import os
import pathlib
import subprocess
import sys
from collections.abc import Container, Sequence
from typing import Any

import safetensors.torch
import torch

from freebench._core import _torch
from freebench._core.opaque import Explain, Explanation, deadline, source_at
from freebench._core.reproducer_scripts import packed, write_script
from freebench._core.scratch import scratch_folder
from freebench._engine import native

from .eager import IMPORTS, function_of, source_of, widening
from .graphs import Statement

_SCRIPT = """\
# Compiled, this is further from float64 than it is eagerly. It needs torch ({version}) and safetensors.
{imports}
import pathlib

from safetensors.torch import load_file

{settings}
data = load_file(pathlib.Path(__file__).with_suffix(".safetensors"))
inputs = [{inputs}]


{graph}

wide = [each.double() if torch.is_tensor(each) and each.is_floating_point() else each for each in inputs]
exact = graph(*wide, dtype=lambda _: torch.float64)[0]
for name, function in ("eager", graph), ("compiled", torch.compile(graph)):
    print(f"{{name}}: relative error {{(function(*inputs)[0] - exact).norm() / exact.norm():.3g}}")
"""


def copies(values: Sequence[Any], places: Container[int]) -> list[Any]:
    return [each.clone() if torch.is_tensor(each) and index in places else each for index, each in enumerate(values)]


def _ancestors(statements: Sequence[Statement], results: Sequence[str]) -> tuple[list[Statement], list[str]]:
    """The statements that the results need, and the values that those take from elsewhere."""
    needed, kept = dict.fromkeys(results), []
    for each in reversed(statements):
        if each.name in needed:
            kept.append(each)
            del needed[each.name]
            needed |= dict.fromkeys(each.uses)
    return kept[::-1], list(needed)


def later(statements: Sequence[Statement], values: dict[str, Any], result: str) -> Explain:
    """Copies the values now."""
    statements, needed = _ancestors(statements, [result])
    kept = dict(zip(needed, copies([values[name] for name in needed], range(len(needed))), strict=True))
    settings = _torch.require("codegen_config")()

    def explain(script: pathlib.Path | None, room: int) -> Explanation:
        with scratch_folder() as folder:
            data, texts = packed(kept)
            safetensors.torch.save_file(data, folder / "values.safetensors")
            task: dict[str, object] = {"statements": statements, "values": texts}
            task |= {"settings": settings, "script": script and str(script), "room": room}
            (folder / "task.json").write_text(json.dumps(task))
            environment = {key: each for key, each in os.environ.items() if key != "FREEBENCH_RUN"}
            command = [sys.executable, "-m", __name__, str(folder)]
            try:
                subprocess.run(
                    command, env=environment, capture_output=True, timeout=deadline.seconds_left(), check=True
                )
            except subprocess.TimeoutExpired as error:
                raise TimeoutError from error
            fewest = [Statement(*each) for each in json.loads((folder / "fewest.json").read_text())]
        if not fewest:
            return Explanation(evidence="It does not show when its graph is compiled by itself.")
        names = [each.expression.partition("(")[0] for each in fewest]
        blamed = next((each for each in reversed(fewest) if each.frames), fewest[-1])
        shown = ", ".join(names) if len(names) < 6 else f"{len(names)} operators, of which the last is {names[-1]}"
        has_script = script is not None and script.exists()
        return Explanation(source_at(blamed.frames), f"It shows in {shown}, compiled alone.", has_script=has_script)

    return deadline.bounding(explain)


class _Search:
    def __init__(self, statements: list[Statement], given: dict[str, Any]) -> None:
        self._statements = statements
        names = [each.name for each in statements]
        made = function_of(source_of(statements, list(given), names, marks=False))(*given.values())
        self.values = given | dict(zip(names, made, strict=True))

    def _is_floating(self, name: str) -> bool:
        return torch.is_tensor(self.values[name]) and self.values[name].is_floating_point()

    def _shows(self, statements: Sequence[Statement], results: Sequence[str]) -> str | None:
        """The first of the results that the compiler makes worse."""
        statements, needed = _ancestors(statements, results)
        source, inputs = source_of(statements, needed, results, marks=False), [self.values[each] for each in needed]
        wide = [self.values[each].double() if self._is_floating(each) else self.values[each] for each in needed]
        torch.compiler.reset()
        compiled = torch.compile(function_of(source, torch.ops.prims), dynamic=False)(*inputs)
        exact = function_of(source)(*wide, dtype=widening(torch.float64))
        for name, ours, true in zip(results, compiled, exact, strict=True):
            if native.is_jump(*(native.compare_tensors(each, true).error for each in (self.values[name], ours))):
                return name
        return None

    def _whole(self, statements: Sequence[Statement], length: int, result: str) -> list[Statement]:
        """The last `length`, and those whose several results they take apart."""
        several = [each for each in statements[:-length] if isinstance(self.values[each.name], tuple | list)]
        return _ancestors([*several, *statements[-length:]], [result])[0]

    def _first_fault(self, count: int) -> str | None:
        """Among the first `count` statements, in a value that the later ones use."""
        later = {name for each in self._statements[count:] for name in each.uses} | {self._statements[-1].name}
        live = [each.name for each in self._statements[:count] if each.name in later and self._is_floating(each.name)]
        return self._shows(self._statements[:count], live) if live else None

    def fewest(self) -> list[Statement]:
        faults: dict[int, str | None] = {}

        def has_fault(count: int) -> bool:
            return faults.setdefault(count, self._first_fault(count)) is not None

        count = 1 + bisect.bisect_left(range(1, len(self._statements) + 1), True, key=has_fault)
        if (result := faults.get(count)) is None:
            return []
        before, _ = _ancestors(self._statements[:count], [result])

        def is_enough(length: int) -> bool:
            return self._shows(self._whole(before, length, result), [result]) is not None

        length = (
            1 if len(before) == 1 or is_enough(1) else bisect.bisect_left(range(len(before)), True, 2, key=is_enough)
        )
        return self._whole(before, length, result)


def _main(folder: pathlib.Path) -> None:
    task = json.loads((folder / "task.json").read_text())
    names = {"torch": torch, "data": safetensors.torch.load_file(folder / "values.safetensors")}
    settings = "import torch._inductor.config\n" + task["settings"]
    exec(settings, names)
    given = {name: eval(text, names) for name, text in task["values"].items()}
    search = _Search([Statement(*each) for each in task["statements"]], given)
    fewest = search.fewest()
    (folder / "fewest.json").write_text(json.dumps(fewest))
    if fewest and task["script"]:
        script, needed = pathlib.Path(task["script"]), _ancestors(fewest, [fewest[-1].name])[1]
        data, texts = packed({name: search.values[name] for name in needed})
        inputs = ", ".join(texts.values())
        graph = source_of(fewest, needed, [fewest[-1].name], marks=False)
        parts = {"version": torch.__version__, "imports": IMPORTS, "settings": settings, "inputs": inputs}
        write_script(script, _SCRIPT.format(graph=graph, **parts), data, task["room"])


if __name__ == "__main__":
    _main(pathlib.Path(sys.argv[1]))
