"""The real DeepSpeed, FSDP, accelerate, bitsandbytes and TRL, on a CPU. `make test-stacks` installs them."""

import json
import os
import pathlib

import pytest
import stacks
from helpers import ROOT, line_of, python, torchrun

JOB = pathlib.Path(__file__).with_name("job.py")
ALL = [*stacks.ON_TWO_RANKS, *stacks.ON_ONE_RANK]


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    """For each stack, what each of its ranks saw."""
    folder = tmp_path_factory.mktemp("stacks")
    paths = os.pathsep.join([str(ROOT / "tests/python/support"), os.environ.get("PYTHONPATH", "")])
    options = {"cwd": folder, "env": os.environ | {"DS_ACCELERATOR": "cpu", "PYTHONPATH": paths}}
    for result in (torchrun(2, JOB, **options), python(JOB, **options)):
        assert result.returncode == 0, result.stderr[-6000:]
    ranks = [json.loads(each.read_text()) for each in folder.glob("rank*.json")]
    return {name: [each[name] for each in ranks if name in each] for rank in ranks for name in rank}


@pytest.mark.parametrize("name", ALL)
def test_a_healthy_run_is_quiet_and_has_the_users_steps(name, seen):
    for report in (each["watched"] for each in seen[name]):
        assert (report["findings"], report["coverage"]["failed"], report["coverage"]["unseen"]) == ([], {}, {})
        assert [each["step"] for each in report["accuracy"] if each["gradient_error"]] == list(range(stacks.STEPS))
        assert report["steps"] == stacks.STEPS


@pytest.mark.parametrize("name", ALL)
def test_its_error_is_that_of_one_device(name, seen):
    for each in seen[name]:
        first, alone = (each[way]["accuracy"][0] for way in ("watched", "alone"))
        assert first["gradient_error"] == pytest.approx(alone["gradient_error"], rel=0.2)
        assert bool(first["lower_bound"]) == (name == "zero2 accumulating")  # which adds in 16 bits, after the sum


@pytest.mark.parametrize("name", ALL)
def test_a_planted_fault_is_named_at_its_line(name, seen):
    for each in seen[name]:
        found = [(pathlib.Path(one["file"]).name, one["line"]) for one in each["faulty"]["findings"]]
        assert found == [("stacks.py", line_of(stacks.Coarse))]


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_the_steps_that_deepspeeds_scaler_skips_are_notes(stage, seen):
    for report in (each for rank in seen[f"overflowing {stage}"] for each in rank):
        assert (report["findings"], report["steps"]) == ([], stacks.STEPS)
        assert report["skipped"] > 0
