import csv
import itertools
import zlib
from pathlib import Path

import freebench
import numpy
import pytest
import torch
from torch import nn


def table(file):
    with open(file, encoding="utf-8-sig", newline="") as stream:
        return list(csv.DictReader(stream))


def record(gradients_by_step, **options):
    model = nn.ParameterDict(
        {name: nn.Parameter(torch.zeros_like(each)) for name, each in gradients_by_step[0].items()}
    )
    optimizer = torch.optim.SGD(model.parameters())
    with freebench.GradientMonitor(model, **options):
        for gradients in gradients_by_step:
            for name, gradient in gradients.items():
                model[name].grad = gradient
            optimizer.step()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_the_levels_agree_with_numpy(dtype):
    gradient = torch.randn(700, 1601).mul(4).round().div(4).to(dtype).T  # several chunks, transposed, with ties
    values = gradient.double().numpy()
    for level in ("L0", "L2"):
        record([{"w": gradient}], level=level, bounds=[-1, 0, 0.5], out=level)

    (checksums,), (intervals,) = (table(f"{level}/rank0/grad_summary_0.csv") for level in ("L0", "L2"))
    assert checksums["MD5"] == f"{zlib.crc32(values.astype('float32').tobytes()):08x}"
    assert [float(checksums[key]) for key in ("max", "min", "norm")] == pytest.approx(
        [values.max(), values.min(), numpy.linalg.norm(values)], rel=1e-12
    )
    assert checksums["shape"] == "[1601, 700]"
    edges = itertools.pairwise([-numpy.inf, -1, 0, 0.5, numpy.inf])
    shares = [((low < values) & (values <= high)).mean() for low, high in edges] + [(values == 0).mean()]
    assert [float(intervals[key]) for key in ("(-inf, -1]", "(-1, 0]", "(0, 0.5]", "(0.5, inf)", "=0")] == shares
    assert numpy.array_equal(numpy.load("L2/rank0/step0/w.npy"), values > 0)
    assert not Path("L0/rank0/step0").exists()


def test_a_nan_shows_and_an_odd_name_stays_text():
    record([{"=cmd()/x": torch.tensor([1.0, torch.nan]), "scalar": torch.tensor(2.0)}])
    odd, scalar = table("freebench-out/rank0/grad_summary_0.csv")
    assert [odd[key] for key in ("param_name", "max", "min", "norm")] == ["'=cmd()/x", "nan", "nan", "nan"]
    assert numpy.load("freebench-out/rank0/step0/=cmd()%2Fx.npy").tolist() == [True, False]
    assert (scalar["shape"], numpy.load("freebench-out/rank0/step0/scalar.npy").shape) == ("[]", ())


def test_main_grad_comes_first_and_filters_select():
    model = nn.Linear(1, 1)
    model.weight.grad, model.weight.main_grad = torch.ones(1, 1), torch.full((1, 1), 7.0)
    optimizer = torch.optim.SGD(model.parameters())
    with (
        pytest.warns(freebench.FreebenchWarning, match="'wieght' matched nothing") as caught,
        freebench.GradientMonitor(model, parameters=["w*", "wieght"], steps="1-2"),
    ):
        [optimizer.step() for _ in range(4)]
    assert len(caught) == 1
    assert sorted(file.name for file in Path("freebench-out/rank0").glob("*.csv")) == [
        "grad_summary_1.csv",
        "grad_summary_2.csv",
    ]
    assert [row["max"] for row in table("freebench-out/rank0/grad_summary_1.csv")] == ["7.0"]


def signs(flipped):
    return {"a": torch.ones(100).index_fill(0, torch.arange(flipped), -1), "b": torch.ones(100)}


@pytest.mark.parametrize(("flips", "suspect"), [([0, 4, 8, 12], None), ([0, 2, 10, 30], 2), ([8, 8, 8, 8], 0)])
def test_two_runs_are_compared_by_their_signs(flips, suspect):
    record([signs(0)] * 5, out="first")
    record([signs(count) for count in flips], out="second")

    result = freebench.compare_gradients("first", "second", "both")[0]

    assert result.parameters == {"a": [(100 - count) / 100 for count in flips], "b": [1] * 4}
    assert result.overall == [(200 - count) / 200 for count in flips]
    assert result.first_suspect_step == suspect
    assert [row["step"] for row in table("both/rank0/similarities.csv")] == ["a", "b", "summary"]
    assert Path("both/rank0/similarities_picture/summary_similarities.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda file: file.write_bytes(file.read_bytes()[:-1]), "a.npy is truncated"),
        (lambda file: numpy.save(file, numpy.array([{}]), allow_pickle=True), "not a NumPy array of booleans"),
        (lambda file: numpy.save(file, numpy.ones((2, 50), bool)), r"has \(2, 50\)"),
        (lambda file: file.parent.rename("elsewhere"), "level L1 or L2"),
    ],
)
def test_a_damaged_record_is_named(damage, message):
    for out in ("first", "second"):
        record([signs(0)], out=out)
    damage(Path("second/rank0/step0/a.npy"))
    with pytest.raises(ValueError, match=message):
        freebench.compare_gradients("first", "second", "both")


@pytest.mark.parametrize(
    ("options", "message"), [({"level": "L3"}, "level: unknown value 'L3'"), ({"bounds": [1, 0]}, "bounds: .* rise")]
)
def test_a_bad_option_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        freebench.GradientMonitor(**options)
