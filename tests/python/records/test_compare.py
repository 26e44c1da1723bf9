"""`freebench compare` on records."""

import csv
import json
import pickle
from pathlib import Path

import freebench
import numpy
import pytest
import torch
from freebench._cli import main
from torch import nn
from torch.nn import functional


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.up, self.down = (
            nn.LayerNorm(16),
            nn.Linear(16, 48),
            nn.Linear(16, 32),
            nn.Linear(32, 16),
        )
        self.activation, self.extra = nn.GELU(), None

    def forward(self, x):
        if self.extra:
            x = self.extra(x)
        x = x + functional.scaled_dot_product_attention(*self.qkv(self.norm(x)).chunk(3, -1))
        return x + self.down(self.activation(self.up(x)))


def record(out, change=None, dtype=torch.float32, steps=2, **options):
    torch.manual_seed(0)
    model = nn.ModuleDict({"layers": nn.Sequential(*(Layer() for _ in range(4)))}).to(dtype)
    with torch.no_grad():
        model = (change and change(model)) or model
    optimizer = torch.optim.AdamW(model.parameters())
    with freebench.watch(model, handler="record", out=out, quiet=True, **options):
        for _ in range(steps):
            optimizer.zero_grad()
            next(iter(model.values()))(torch.randn(2, 6, 16).to(dtype)).square().mean().backward()
            optimizer.step()


@pytest.fixture
def compare(capsys):
    def run(*arguments):
        main(["compare", *map(str, arguments or "ab")])
        with open("freebench-comparison/comparison.csv", encoding="utf-8-sig", newline="") as stream:
            return capsys.readouterr().err, list(csv.DictReader(stream))

    return run


@pytest.mark.parametrize("kind", ["statistics", "checksums", "tensors"])
def test_two_identical_runs_show_no_difference(compare, kind):
    for out in "ab":
        record(out, record=kind, level="mix")
    printed, rows = compare()
    assert printed.startswith("freebench: no difference\n")
    assert {row["result"] for row in rows} <= {"same", "not compared"}
    assert {row["step"] for row in rows} == {"0", "1"}


ALTERATIONS = {
    "formula": (
        lambda layer: setattr(layer, "activation", nn.GELU("tanh")),
        "layers.2.activation",
        "inputs agree, and its output",
    ),
    "operator": (lambda layer: setattr(layer, "activation", nn.SiLU()), "layers.2.activation", "in its place"),
    "constant": (lambda layer: setattr(layer.norm, "eps", 0.01), "layers.2.norm", "inputs agree, and its output"),
    "weight": (lambda layer: layer.up.weight.mul_(1.01), "layers.2.up", "nothing before it did"),
}


@pytest.mark.parametrize("options", [{}, {"level": "L0"}, {"level": "mix", "record": "tensors", "steps": 1}], ids=str)
@pytest.mark.parametrize("alteration", ALTERATIONS)
def test_the_altered_layer_is_named_first_despite_an_extra_operator(compare, alteration, options):
    alter, module, words = ALTERATIONS[alteration]

    def change(model):
        alter(model.layers[2])
        model.layers[1].extra = lambda x: x + torch.zeros_like(x)  # it shifts the count of every later addition

    record("a", **options)
    record("b", change, **options)
    printed, rows = compare()
    assert "the runs part at" in printed
    assert f"module {module}," in printed
    assert words in printed
    assert next(row["module"] for row in rows if row["event"]) == module
    alone = {row["module"] for row in rows if row["result"] == "only in B" and not row["tensor"]}
    assert alone == (set() if options == {"level": "L0"} else {"layers.1"})


def test_a_16_bit_run_is_paired_with_a_float32_one_and_rounding_is_not_blamed(compare):
    record("a", dtype=torch.bfloat16, stage="forward", modules="layers", steps=1)
    record("b", stage="forward", modules="layers", steps=1)
    printed, rows = compare()
    assert "differ only slightly" in printed
    assert {row["event"] for row in rows} == {""}


def test_a_mapping_pairs_renamed_modules(compare):
    record("a", level="L0")
    record("b", lambda model: nn.ModuleDict({"blocks": model.layers}), level="L0")
    Path("names.yaml").write_text("layers: blocks\nnowhere: else\n")
    printed, rows = compare("a", "b", "--mapping", "names.yaml")
    assert {(row["call A"].replace("layers", "blocks") == row["call B"], row["result"]) for row in rows} == {
        (True, "same")
    }
    assert "mapping: 'nowhere' matched nothing" in printed


def write_dump(folder, arrays, name="Mint.add.0.forward", **fields):
    """As msprobe writes one under MindSpore."""
    tensors = Path(folder, "step0/rank0/dump_tensor_data")
    tensors.mkdir(parents=True)
    outputs = []
    for index, array in enumerate(arrays):
        numpy.save(tensors / f"{index}.npy", array)
        described = {"type": "mindspore.Tensor", "dtype": "BFloat16", "shape": list(array.shape)}
        outputs.append(described | {"data_name": f"{index}.npy"} | fields)
    dump = {
        "task": "tensor",
        "framework": "mindspore",
        "dump_data_dir": "/elsewhere",
        "data": {name: {"output": outputs}},
    }
    (tensors.parent / "dump.json").write_text(json.dumps(dump, indent=1))
    return tensors


def test_msprobes_measures_on_a_mindspore_dump(compare):
    b = numpy.random.default_rng(0).normal(size=3_000_000).astype("float32")
    a = b * numpy.linspace(1, 1.01, b.size, dtype="float32")
    write_dump("a", [a, -b[:9], b[:9] * numpy.nan])
    write_dump("b", [b, b[:9], b[:9]], name="Torch.add.4.forward")
    near, opposite, nan = compare()[1]
    a, b = a.astype("float64"), b.astype("float64")
    relative = abs((a - b) / b)
    expected = {
        "Cosine": a @ b / numpy.linalg.norm(a) / numpy.linalg.norm(b),
        "EucDist": numpy.linalg.norm(a - b),
        "MaxAbsErr": abs(a - b).max(),
        "MaxRelativeErr": relative.max(),
        "One Thousandth Err Ratio": (relative < 0.001).mean(),
        "Five Thousandths Err Ratio": (relative < 0.005).mean(),
    }
    assert {name: float(near[name]) for name in expected} == pytest.approx(expected, rel=1e-9)
    assert [row["result"] for row in (near, opposite, nan)] == ["pass", "fail", "fail"]
    assert near["dtype A"] == "bfloat16"


class Trap:
    def __reduce__(self):
        return Path("sprung").touch, ()


def test_each_bad_tensor_file_is_one_marked_row(compare):
    good = [numpy.ones(64, "float32")] * 9
    write_dump("b", good)
    folder = write_dump("a", good)
    (folder / "0.npy").unlink()
    (folder / "1.npy").write_bytes((folder / "1.npy").read_bytes()[:-9])
    numpy.save(folder / "2.npy", numpy.ones(3))
    numpy.save(folder / "3.npy", numpy.array([Trap()]), allow_pickle=True)
    torch.save(Trap(), folder / "4.pt")
    (folder / "5.pt").write_bytes(pickle.dumps(Trap()))
    (folder / "6.npy").unlink()
    (folder / "6.npy").symlink_to(Path("b/step0/rank0/dump_tensor_data/6.npy").absolute())
    dump = folder.parent / "dump.json"
    text = dump.read_text().replace("4.npy", "4.pt").replace("5.npy", "5.pt")
    dump.write_text(text.replace("7.npy", "../../../../b/step0/rank0/dump_tensor_data/7.npy"))
    printed, rows = compare()
    kinds = ["missing", "unreadable", "wrong shape", *["unreadable"] * 3, "refused", "refused", ""]
    assert [row["note"].partition(":")[0] for row in rows] == kinds
    assert [row["result"] for row in rows] == ["bad file"] * 8 + ["same"]
    assert "no difference in what could be compared" in printed
    assert not Path("sprung").exists()


def test_a_record_that_was_cut_off_is_compared_as_far_as_it_goes(compare):
    for out in "ab":
        record(out)
    file = Path("a/step1/rank/dump.json")
    file.write_bytes(file.read_bytes()[:20000])
    printed, rows = compare()
    assert "is cut off or damaged after" in printed
    assert {"same", "only in B"} <= {row["result"] for row in rows if row["step"] == "1"}


def test_names_stay_text_in_the_table(compare):
    for out in "ab":
        write_dump(out, [numpy.ones(2)], name="=cmd|' /C x'!A0.é</script>")
    assert compare()[1][0]["call A"] == "'=cmd|' /C x'!A0.é</script>"


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ('{"freebench_record": 2, "data": {}}', "needs a newer freebench"),
        ('{"x": 1}', "has no `data`"),
        (None, "holds no dump.json"),
    ],
)
def test_what_is_no_record_is_refused(capsys, content, words):
    write_dump("a", [])
    Path("b").mkdir()
    if content:
        Path("b/dump.json").write_text(content)
    with pytest.raises(SystemExit, match="2"):
        main(["compare", "a", "b"])
    assert words in capsys.readouterr().err


X = torch.arange(1.0, 13).view(3, 4)
MASK = torch.full((3, 4), torch.finfo().min).triu(2)
PROGRAMS = {
    "a mask": (lambda run, k: torch.add(MASK, X, alpha=k).softmax(-1), "aten.add.0", "given 1 in A and 2 in B"),
    "a NaN": (lambda run, k: (X.where(X > 1, torch.nan) * k).nan_to_num(), "aten.mul.0", "differs by 0.5"),
    "a number": (lambda run, k: run.save({"loss": 1.0 * k}, "it"), "it.0.debug", "Its loss differs by 0.5"),
    "a shape": (lambda run, k: X.repeat(k, 1), "aten.repeat.0", "the shapes are [3, 4] and [6, 4]"),
}


@pytest.mark.parametrize("kind", ["statistics", "tensors"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_what_could_hide_a_difference_does_not(compare, name, kind):
    program, call, words = PROGRAMS[name]
    for out, k in (("a", 1), ("b", 2)):
        with freebench.watch(handler="record", record=kind, out=out, quiet=True) as run:
            program(run, k)
    printed = compare()[0]
    assert f"part at {call}" in printed
    assert words in printed


def test_checksums_see_another_order_and_not_what_empty_memory_held(compare):
    for out, dim in (("a", 0), ("b", 1)):
        with freebench.watch(handler="record", record="checksums", out=out, quiet=True):
            memory = torch.empty_like(X)
            memory.numpy()[:] = dim
            for rows in ([0], [1, 2]):
                memory.index_copy_(0, torch.tensor(rows), X[rows])
            memory.flip(dim).exp()
    printed = compare()[0]
    assert "part at aten.flip.0" in printed
    assert "as if in another order" in printed
