"""Traces of jobs on gloo, against one device. FREEBENCH_TEST_RANKS=4 runs the Llamas on four ranks."""

import json
import os

import freebench
import pytest
from helpers import ROOT, python, read_report, torchrun

pytestmark = [pytest.mark.release, pytest.mark.xdist_group("traced job")]  # so that each job runs once
SUPPORT = ROOT / "tests/python/support"
RANKS = int(os.environ.get("FREEBENCH_TEST_RANKS", 2))
WAYS = ["ddp", "fsdp", "tensor", "sliced", "pipeline"]
PATTERNS = {
    "summing": ("lm_head", f"{RANKS} times the first's, which goes with the number of ranks"),
    "one_shard": ("lm_head", "Only the shard of rank 1"),
    "unsummed": ("model.layers.2.post_attention_layernorm", "hold the same weight but not the same gradient"),
}


@pytest.fixture(scope="module")
def llamas(tmp_path_factory):
    folder, job = tmp_path_factory.mktemp("llamas"), SUPPORT / "parallel_job.py"
    ways = [*WAYS, *(f"{each}_epsilon" for each in WAYS), *PATTERNS]
    for result in (python(job, "single", cwd=folder), torchrun(RANKS, job, *ways, cwd=folder)):
        assert result.returncode == 0, result.stderr[-6000:]
    return folder


@pytest.mark.parametrize("way", WAYS)
def test_a_sound_job_differs_by_rounding_and_is_quiet(way, llamas):
    assert freebench.same(llamas / "single", llamas / way, quiet=True).verdict == "rounding"
    alone, reports = read_report(llamas / "single"), [read_report(each) for each in (llamas / way).glob("rank*")]
    assert [(each["findings"], each["coverage"]["failed"]) for each in reports] == [([], {})] * RANKS
    (error,) = {each["accuracy"][0]["gradient_error"] for each in reports}
    assert error == pytest.approx(alone["accuracy"][0]["gradient_error"], rel=0.3)


@pytest.mark.parametrize("way", WAYS)
def test_a_bug_below_the_noise_is_named_at_its_module(way, llamas):
    result = freebench.same(llamas / "single", llamas / f"{way}_epsilon", quiet=True)
    assert [each.module for each in result.findings] == ["model.layers.2.post_attention_layernorm"]


@pytest.mark.parametrize("way", PATTERNS)
def test_a_bug_in_the_gradients_has_its_pattern(way, llamas):
    (finding,), (module, pattern) = freebench.same(llamas / "single", llamas / way, quiet=True).findings, PATTERNS[way]
    assert (finding.module, pattern in finding.evidence) == (module, True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("crossing")
    result = torchrun(2, SUPPORT / "crossing_job.py", cwd=folder)
    assert result.returncode == 0, result.stderr[-6000:]
    return folder


@pytest.fixture(scope="module")
def ranks(folder):
    return [json.loads((folder / f"rank{rank}.json").read_text()) for rank in (0, 1)]


def test_a_twin_that_has_crossed_a_collective_is_that_of_float64(ranks):
    for distances in (each["distances"] for each in ranks):
        assert {name: each for name, each in distances.items() if each and each != pytest.approx(0, abs=1e-14)} == {}


@pytest.mark.parametrize("event", ["sound", "twin fails", "other steps", "never answers"])
def test_the_job_goes_on_whatever_becomes_of_the_twins(event, ranks):
    assert [(each[event]["is_unchanged"], each[event]["warnings"] <= 2) for each in ranks] == [(True, True)] * 2
    assert any(gaps for each in ranks for _, gaps in each[event]["steps"]) == (event != "sound")


@pytest.mark.parametrize("event", ["twin fails", "never answers"])
def test_such_a_trace_is_not_called_different(event, folder):
    assert freebench.same(folder / "sound", folder / event, quiet=True).verdict in ("identical", "unknown")


def test_a_killed_rank_ends_the_job_and_leaves_its_whole_steps(folder):
    assert torchrun(2, SUPPORT / "crossing_job.py", "kill", cwd=folder, timeout=120).returncode == 1
    result = freebench.same(folder / "sound", folder / "killed", quiet=True)
    assert (result.verdict, "cut short" in result.remarks[0], "2 steps" in result.remarks[1]) == ("unknown", True, True)
