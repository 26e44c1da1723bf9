import json
from pathlib import Path

import freebench
import pytest
import torch
from helpers import read_report

# A layer whose effect on the ratio is known, so that the expected limits follow from the rule by hand.
freebench.register_layer("a_tenth_more", lambda x: x * 1.1)


def learnt(watch, program, steps, **options):
    with watch(perturb="a_tenth_more", handler="preheat", **options) as run:
        for _ in range(steps):
            program()
            run.step()
    (limit,) = read_report()["limits"]
    return run, limit


def test_the_limit_halves_while_it_is_loose_and_doubles_once_a_sound_call_passes_it(watch):
    x = torch.ones(4)
    excesses = [learnt(watch, x.neg, steps)[1]["limit"] - 1 for steps in range(1, 8)]
    assert excesses == pytest.approx([1.05 / n for n in (1, 2, 4, 8, 16, 8, 16)])


def test_it_stops_learning_after_preheat_steps_and_never_goes_below_the_dtypes_limit(watch):
    x = torch.zeros(4, dtype=torch.bfloat16)
    assert learnt(watch, x.neg, 9, preheat_steps=3)[1]["limit"] == pytest.approx(1 + 1.05 / 4)
    assert learnt(watch, x.neg, 14)[1] == {
        "api": "aten.neg",
        "stage": "forward",
        "dtype": "bfloat16",
        "limit": 1.004,
        "frozen": False,
    }


def test_a_call_that_disagrees_with_the_cpu_sets_the_limit_and_freezes_it(watch):
    @torch.library.custom_op("preheat::skewed", mutates_args=())
    def skewed(x: torch.Tensor) -> torch.Tensor:
        return x * (2 if x.dtype == torch.float16 else 1)

    x = torch.full((4,), 10.0, dtype=torch.float16)
    limit = learnt(watch, lambda: skewed(x), 6)[1]
    assert (limit["limit"], limit["frozen"]) == (pytest.approx(1.1), True)


def test_each_step_samples_other_calls(watch):
    references = []

    @torch.library.custom_op("preheat::noting", mutates_args=())
    def noting(x: torch.Tensor) -> torch.Tensor:
        if x.dtype == torch.float32:
            references.append(int(x))
        return x.clone()

    inputs = [torch.tensor(float(n), dtype=torch.float16) for n in range(10)]
    learnt(watch, lambda: [noting(x) for x in inputs], 6, preheat_steps=4, preheat_samples=2)
    assert references == [0, 1, 2, 3, 4, 5]


def test_a_later_run_judges_by_the_saved_limits(watch):
    x = torch.ones(4)
    learnt(watch, x.neg, 3)
    with watch(perturb="a_tenth_more", limits="freebench-out/report.json", out="later") as run:
        x.neg()
        x.abs()
    assert [finding.api for finding in run.findings] == ["aten.abs.0.forward"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"format": 1, "lim', "is truncated"),
        (json.dumps({"format": 2, "limits": []}), "format 2"),
        (json.dumps({"format": 1, "coverage": {}, "limits": []}), "holds no limits"),
    ],
)
def test_a_bad_file_of_limits_is_refused(watch, text, message):
    Path("report.json").write_text(text)
    with pytest.raises(ValueError, match=f"limits: 'report.json' .*{message}"), watch(limits="report.json"):
        pytest.fail("the program started")
