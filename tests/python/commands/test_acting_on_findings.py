"""One finding for one cause; findings within installed packages; and the ways to accept one."""

import importlib
import json
from pathlib import Path

import freebench
import pytest
import torch
from freebench._core.report.changes import changes
from helpers import command, line_of, overflowing, python, read_report
from torch import nn


class Square(nn.Module):
    def forward(self, x):
        return x * x


def findings_of_layers(count, **options):
    model = nn.ModuleList(Square() for _ in range(count))
    with freebench.watch(model, **options) as run:
        _kept = [each(overflowing()) for each in model]
    return run.findings


def test_one_line_in_many_layers_is_one_finding():
    (finding,) = findings_of_layers(3)
    assert (finding.modules, finding.count) == (("0", "1", "2"), 3)
    assert findings_of_layers(3, ignore="module=1")[0].modules == ("0", "2")


def test_a_baseline_knows_which_layers_had_the_fault():
    assert changes(findings_of_layers(3), findings_of_layers(2)).appeared == []
    assert len(changes(findings_of_layers(2), findings_of_layers(4)).appeared) == 1


def test_a_report_in_progress_has_the_one_finding_too():
    model = nn.ModuleList(Square() for _ in range(3))
    with freebench.watch(model) as run:
        for each in model:
            _kept = each(overflowing())
            run.step()
        saved = json.loads(freebench._engine.native.read_report("freebench-out")[0])
    assert [each["modules"] for each in saved["findings"]] == [["0", "1", "2"]]


@pytest.fixture
def library(monkeypatch, request):
    """Installed, as pip leaves it."""
    name, folder = f"squares_{abs(hash(request.node.name))}", Path("site-packages").absolute()
    (folder / "Fine_Squares-1.2.dist-info").mkdir(parents=True)
    (folder / "Fine_Squares-1.2.dist-info/METADATA").write_text("Name: Fine-Squares\nVersion: 1.2\n")
    (folder / "Fine_Squares-1.2.dist-info/RECORD").write_text(f"{name}.py,,\n")
    (folder / f"{name}.py").write_text(
        "def square(x):\n    return x * x\n\ndef ratio(x):\n    return (x - x) / (x - x)\n"
    )
    monkeypatch.syspath_prepend(folder)
    return importlib.import_module(name)


def test_a_finding_in_a_package_says_what_its_user_can_do(library):
    def program():
        return library.square(overflowing()), library.ratio(overflowing())  # culprit

    with freebench.watch() as run:
        _kept = program()
    by_kind = {each.kind: each for each in run.findings}
    assert {(each.package, each.caller.line) for each in run.findings} == {("Fine-Squares 1.2", line_of(program))}
    assert "bfloat16" in by_kind["overflow"].workaround
    assert "freebench rescue" not in by_kind["nan"].workaround
    assert f"in Fine-Squares 1.2, which you call at {__file__}:{line_of(program)}." in run.summary()
    assert "site-packages" not in run.summary()


def test_a_finding_in_a_package_is_accepted_by_name_or_at_the_users_own_line(library):
    with freebench.watch() as run:
        _kept = library.square(overflowing()), library.ratio(overflowing())  # freebench: ignore kind=nan
    assert [each.kind for each in run.findings] == ["overflow"]
    for name, count in (("fine-squares", 0), ("fine", 1)):
        assert len(freebench.check(library.square, overflowing(), ignore=f"package={name}")) == count


@pytest.mark.parametrize(
    ("comment", "is_accepted"),
    [
        ("# freebench: ignore", True),
        ("#Freebench:IGNORE  kind=overflow   # it is clamped later", True),
        ("# noqa: E501  # freebench: ignore op=mul", True),
        ("# freebench: ignore kind=nan", False),
        ("# freebench: ignored by nobody", False),
    ],
)
def test_a_comment_accepts_a_finding(comment, is_accepted):
    Path("program.py").write_text(f"y = x * x  {comment}\n")
    with freebench.watch() as run:
        exec(
            compile(Path("program.py").read_text(), Path("program.py").absolute(), "exec"), kept := {"x": overflowing()}
        )
    assert (len(run.findings), "y" in kept) == (0 if is_accepted else 1, True)
    assert [each.advice for each in run.notes] == [
        "Accepted: the comment at program.py:1 says to ignore it."
    ] * is_accepted


def test_a_comment_that_cannot_be_read_accepts_nothing_and_says_why():
    with pytest.warns(freebench.FreebenchWarning, match="unknown kind 'big'"), freebench.watch() as run:
        _kept = overflowing().square()  # freebench: ignore kind=big
    assert len(run.findings) == 1


@pytest.mark.release
def test_the_gate_and_pytest_honour_the_comment_and_the_file():
    Path("test_it.py").write_text(
        "import torch\n"
        "def test_it():\n"
        "    x = torch.tensor([300.0]).half()\n"
        "    print(x.square().item())  # freebench: ignore\n"
        "    print(x.exp().item())\n"
        "if __name__ == '__main__':\n"
        "    test_it()\n"
    )
    Path("freebench.yaml").write_text("ignore:\n  - test_it.py op=exp\n")
    assert command("run", "--fail-on", "low", "test_it.py").returncode == 3
    assert [each["line"] for each in read_report()["findings"]] == [5]
    assert command("run", "--fail-on", "low", "--config", "freebench.yaml", "test_it.py").returncode == 0
    for flags, status in (([], 1), (["--freebench-config", "freebench.yaml"], 0)):
        assert python("-m", "pytest", "--freebench", *flags, "test_it.py").returncode == status


def test_fix_mode_does_not_report_an_infinity_that_it_has_replaced():
    x = torch.ones(64).half().index_fill(0, torch.tensor(0), 300)
    with freebench.watch(handler="fix") as run:
        mean = x.square().mean()
    assert (mean.item(), run.findings) == (pytest.approx(90063 / 64, rel=1e-3), [])
