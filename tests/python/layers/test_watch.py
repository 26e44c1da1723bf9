import warnings
from pathlib import Path

import freebench
import pytest
import torch
from helpers import line_of, overflowing, read_report
from torch import nn


class Square(nn.Module):
    def forward(self, x):
        return x * x  # culprit


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.left = nn.Sequential(nn.ReLU(), Square())
        self.right = Square()

    def forward(self, x):
        return self.left(x), self.right(x), x.pow(2)


def sites(run):
    return sorted((finding.api, finding.module) for finding in run.findings)


@pytest.mark.parametrize("named", [True, False])
def test_a_finding_has_its_module_and_line_and_stands_once(watch, named):
    model = Branches()
    with watch(model if named else None) as run:
        for _ in range(3):
            model(overflowing())
            run.step()

    assert sites(run) == [("aten.mul.0.forward", "left.1"), ("aten.pow.0.forward", "")]
    assert run.findings[0].modules == ("left.1", "right")
    first = run.findings[0]
    assert (first.file, first.line, first.count, first.step, first.rank) == (__file__, line_of(Square), 6, 0, 0)
    assert (first.kind, first.stage, first.error, first.dtype) == ("overflow", "forward", float("inf"), "float16")
    assert read_report()["findings"][0]["advice"] == first.advice != ""


def test_several_models_are_named_by_their_keys(watch):
    model = Branches()
    with watch({"teacher": model}, ops="mul") as run:
        model.left(overflowing())
    assert sites(run) == [("aten.mul.0.forward", "teacher.left.1")]


def test_a_sound_program_is_quiet_and_nothing_is_logged_per_call(watch, capfd):
    with watch() as run:
        for _ in range(50):
            Branches()(overflowing() / 10)
    assert run.findings == []
    printed = capfd.readouterr()
    assert printed.out == ""
    assert printed.err.startswith("freebench: no findings\n  checked 250 of")
    assert printed.err.count("\n") < 7


def test_a_fault_in_the_first_of_millions_of_elements_is_found(watch):
    """msprobe's fault 3."""
    x = torch.ones(8 << 20, dtype=torch.float16)
    x[0] = 300
    with watch() as run:
        x.square()
    assert [finding.kind for finding in run.findings] == ["overflow"]


def test_a_nan_does_not_agree_with_a_number(watch):
    """msprobe's fault 4."""
    tiny = torch.full((1, 4), 1e-4, dtype=torch.float16)
    with watch() as run:
        assert torch.cosine_similarity(tiny * 0, tiny).isnan().all()
    assert [finding.kind for finding in run.findings] == ["nan"]


def test_a_fault_after_an_operator_raised_is_found(watch):
    """msprobe's fault 7."""
    with watch() as run:
        with pytest.raises(RuntimeError, match="must match the size"):
            overflowing() + torch.ones(3)
        overflowing().square()
    assert len(run.findings) == run.coverage.skipped["raised"] == 1


def test_the_users_exception_passes_and_the_findings_are_saved(watch):
    mine = KeyError("mine")

    def program():
        with watch():
            overflowing().square()
            raise mine

    with pytest.raises(KeyError) as caught:
        program()
    assert caught.value is mine
    assert len(read_report()["findings"]) == 1


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"ops": ["pow"]}, [""]),
        ({"ops": "aten::m*"}, ["left.1", "right"]),
        ({"ops": ["aten.mul.1.forward"]}, ["right"]),
        ({"ops": ["mul.0"]}, ["left.1"]),
        ({"modules": ["left"]}, ["left.1"]),
        ({"modules": ["*.1", "right"], "ops": ["mul"]}, ["left.1", "right"]),
        ({"ranks": [0]}, ["", "left.1", "right"]),
    ],
)
def test_filters_select(watch, options, expected):
    with watch(**options) as run:
        Branches()(overflowing())
    assert sorted(module for finding in run.findings for module in finding.modules) == expected


@pytest.mark.parametrize("steps", [[2, "4-5"], "2,4-5", [2, range(4, 6)]])
@pytest.mark.parametrize("by_hand", [True, False])
def test_steps_end_by_hand_or_at_the_optimizer(watch, steps, by_hand):
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))])
    with watch(steps=steps) as run:
        for _ in range(7):
            overflowing().square()
            optimizer.step()
            if by_hand:
                run.step()
    assert [(finding.step, finding.count) for finding in run.findings] == [(2, 3)]
    assert read_report()["steps"] == 7


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ops": ["mull"]}, "ops: 'mull' matched nothing.*nearest that ran is 'mul'"),
        ({"modules": ["rigth"]}, "modules: 'rigth' matched nothing.*nearest that ran is 'right'"),
        ({"steps": [5]}, "steps: 5 matched nothing"),
        ({"ranks": [1]}, "ranks: nothing was checked"),
    ],
)
def test_a_filter_that_matched_nothing_warns_and_the_report_says_so(watch, options, message):
    """msprobe's fault 8."""
    with pytest.warns(freebench.FreebenchWarning, match=message), watch(**options) as run:
        Branches()(overflowing())
    assert "nothing was checked" in run.summary()
    assert len(read_report()["warnings"]) == 1


def test_each_rank_writes_its_own_report(watch, monkeypatch):
    monkeypatch.setenv("RANK", "3")
    with watch(ranks="2-3"):
        overflowing().square()
    assert read_report("freebench-out/rank3")["findings"][0]["rank"] == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pertrub": "to_cpu"}, "pertrub: unknown option; did you mean 'perturb'"),
        ({"perturb": "tocpu"}, "perturb: unknown value 'tocpu'; did you mean 'to_cpu'"),
        ({"steps": [1.5]}, "steps: '1.5' is neither"),
        ({"model": "net"}, "model: expected a torch.nn.Module"),
        ({"config": "absent.yaml"}, "cannot read 'absent.yaml'"),
    ],
)
def test_a_bad_option_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        freebench.watch(**options)


def test_keywords_override_the_file(watch):
    Path("options.yaml").write_text("ops: [neg]\nout: from-file\n")
    with watch(config="options.yaml", ops=["square"]):
        overflowing().square()
    assert len(read_report("from-file")["findings"]) == 1


def test_an_unwritable_out_fails_before_the_program_starts(watch):
    Path("taken").touch()
    with pytest.raises(ValueError, match="out: cannot write in 'taken/out'"), watch(out=Path("taken/out")):
        pytest.fail("the program started")


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: torch.ones(2, dtype=torch.complex64), "complex"),
        (lambda: torch.ones(2).to(torch.float8_e4m3fn), "float8"),
        (lambda: torch.ones(2).to_sparse(), "sparse or nested"),
        (lambda: torch.ones(2, device="meta"), "no data"),
    ],
)
def test_what_cannot_be_measured_is_counted(watch, make, reason):
    x = make()
    with watch(perturb="no_change") as run:
        x.clone()
    assert run.coverage == freebench.Coverage(seen=1, checked=0, skipped={reason: 1}, failed={})


def test_a_python_layer_perturbs_the_second_run_alone(watch):
    freebench.register_layer("one_percent", lambda x: x.mul_(1.01))
    x = torch.full((3,), 2.0, dtype=torch.float64)
    with watch(perturb="one_percent") as run:
        cube = x.pow(3)
    assert run.findings[0].error == pytest.approx(1.01**3 - 1)
    assert (x.tolist(), cube.tolist()) == ([2] * 3, [8] * 3)


@pytest.mark.parametrize("layer", [lambda _: 1 / 0, lambda _: "text", lambda x: x[:1]])
def test_a_failing_layer_is_one_warning_and_counted_failures(watch, layer):
    freebench.register_layer("failing", layer)
    with pytest.warns(freebench.FreebenchWarning) as caught, watch(perturb="failing") as run:
        assert overflowing().neg().abs().tolist() == [1, 300]
    assert len(caught) == 1
    assert sum(run.coverage.failed.values()) == 2


def test_warnings_as_errors_do_not_end_the_program(watch, capfd):
    freebench.register_layer("failing", lambda _: 1 / 0)
    with warnings.catch_warnings(), watch(perturb="failing"):
        warnings.simplefilter("error")
        overflowing().neg()
    assert "warning: could not check" in capfd.readouterr().err
