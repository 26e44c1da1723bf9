"""`compare` on dumps in the layout of Ascend's runtime. They are made here, since no such runtime is at hand."""

import json
from pathlib import Path

import numpy as np
import pytest
from freebench._cli import main

HEAD = ["Op Type", "Op Name", "Task ID", "Stream ID", "Timestamp", "IO", "Slot", "Data Size", "Data Type", "Shape"]


def tensors(slope):
    x = np.random.default_rng(0).normal(size=(4, 8)).astype(np.float32)
    for index, (kind, function) in enumerate([("Neg", np.negative), ("Mul", lambda x: slope * x), ("Exp", np.exp)]):
        for side, values in (("input", x), ("output", x := function(x))):
            yield [kind, f"Default_net_{kind}-op{index}", 0, 0, 1000 * slope + index, side, 0], values


def arrays(folder, slope):
    folder.mkdir(parents=True)
    for index, (keys, values) in enumerate(tensors(slope)):
        name = ".".join(map(str, [*keys, "DefaultFormat", "float32", "npy"]))
        if index == 3:  # as for a name that is too long
            (folder / "mapping.csv").write_text(f"8817.npy,{name}\n")
        np.save(folder / ("8817.npy" if index == 3 else name), values)


def table(folder, slope, separator=",", before=""):
    folder.mkdir(parents=True)
    rows = [[*keys, 128, "float32", '"(4,8)"', x.max(), x.min(), np.linalg.norm(x)] for keys, x in tensors(slope)]
    lines = [separator.join(map(str, row)) for row in ([*HEAD, "Max Value", "Min Value", "L2Norm Value"], *rows)]
    (folder / "statistic.csv").write_text(before + "\n".join(lines))


def saved_again(folder, slope):
    table(folder, slope, ";", "\ufeffMy dump, of Monday\n\n")


@pytest.mark.parametrize("layout", ["rank_1/Net/0/3", "20260101120000/1/ge_model/7/3"])
@pytest.mark.parametrize("write", [arrays, table, saved_again])
@pytest.mark.parametrize(
    ("slope", "verdict"),
    [
        (2, "no difference"),
        (3, "the runs part at Kernel.Mul.Default_net_Mul-op1"),
    ],
)
def test_the_first_kernel_that_differs_is_named(capsys, layout, write, slope, verdict):
    write(Path("a", layout), slope)
    write(Path("b", layout), 2)
    main(["compare", "a", "b", "--json"])
    result = json.loads(capsys.readouterr().out)["result"]
    assert (result["verdict"], result["calls"]) == (verdict, {"paired": 3})
    assert {(each["step"], each["rank"]) for each in result["events"]} <= {(3, 1)}
