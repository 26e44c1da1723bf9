"""Two ranks under torchrun, with gloo on loopback. The job itself asserts that watched runs are bit-identical."""

import json

import freebench
import pytest
import torch
from distributed_job import Block
from helpers import ROOT, command, line_of, read_report, scalars_in, torchrun

pytestmark = pytest.mark.xdist_group("job")  # so that it runs once
WRAPPERS = ["ddp", "ddp_in_bfloat16", "fsdp", "tensor_parallel"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    result = torchrun(2, ROOT / "tests/python/support/distributed_job.py", cwd=folder)
    assert result.returncode == 0, result.stderr[-6000:]
    return folder


@pytest.fixture(scope="module")
def ranks(folder):
    return [json.loads((folder / f"rank{rank}.json").read_text()) for rank in (0, 1)]


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_healthy_job_is_quiet_and_its_local_shards_are_checked(ranks, wrapper):
    for seen in ranks:
        for way in ("shadow", "layer", "uneven", "scan", "record"):
            assert seen[f"{wrapper} {way}"]["coverage"]["failed"] == {}
        shadow = seen[f"{wrapper} shadow"]
        assert shadow["findings"] == seen[f"{wrapper} scan"]["findings"] == []
        assert shadow["coverage"]["skipped"]["collective"] > 0
        assert {"aten.linear", "aten.add_"} <= set(shadow["operators"])  # the second is the optimizer's


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_fault_on_rank_1_alone_is_reported_there(ranks, wrapper):
    healthy, faulty = (seen[f"{wrapper} faulty"]["findings"] for seen in ranks)
    assert healthy == []
    assert (faulty[0]["kind"], faulty[0]["line"], faulty[0]["rank"]) == ("overflow", line_of(Block), 1)


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_catch_nan_names_the_rank_that_had_it_first(ranks, folder, wrapper):
    step = 217 if wrapper == "ddp" else 7
    healthy, faulty = (seen[f"{wrapper} nan"]["findings"] for seen in ranks)
    assert (healthy, [(each["line"], each["step"]) for each in faulty]) == ([], [(line_of(Block), step)])
    assert (
        f"rank 1 had a NaN or an infinity first, in step {step}" in command("report", folder / f"{wrapper} nan").stderr
    )


def test_both_ranks_stop_in_the_same_step(ranks):
    assert [("in step 7" in seen["stopped"], "received" in seen["stopped"]) for seen in ranks] == [
        (True, True),
        (True, False),
    ]


def test_a_sums_figures_are_in_tensorboard(folder):
    assert scalars_in(folder / "board/rank1")["collectives/overflowed_values"] == {0: 64}


def test_the_merged_report_names_the_rank(folder):
    assert "rank 1 stands out: overflow" in command("report", folder / "fsdp faulty").stderr


def test_a_nan_that_a_rank_only_receives_is_not_its_finding(ranks):
    assert [(seen["nan"]["is_nan"], len(seen["nan"]["findings"])) for seen in ranks] == [(True, 0), (True, 1)]


@pytest.mark.parametrize(
    ("name", "kinds"),
    [
        ("sound", [[], []]),
        ("float32", [[], []]),
        ("overflow", [["overflow"], ["overflow"]]),
        ("overflow layer", [["overflow"], ["overflow"]]),
        ("scattered", [["overflow"], ["overflow"]]),
        ("absorption", [[], ["absorption"]]),
        ("cancellation", [["cancellation"], ["cancellation"]]),
    ],
)
def test_precision_lost_in_a_16_bit_reduction_is_a_finding(ranks, name, kinds):
    found = [[each["kind"] for each in seen[name]["findings"] if "c10d." in each["api"]] for seen in ranks]
    assert found == kinds


def test_a_collective_runs_once_and_is_not_waited_for(ranks):
    assert [(seen["float32"]["sum"], seen["late check"], seen["late record"]) for seen in ranks] == [(8e4, 2, 2)] * 2


def test_a_collective_is_recorded_before_and_after(folder):
    def entry(name, rank):
        data = json.loads((folder / name / f"step0/rank{rank}/dump.json").read_text())["data"]
        return data["c10d.allreduce_.0.forward"]

    for rank in (0, 1):
        recorded = entry("recorded", rank)
        assert (recorded["input_args"][0]["Max"], recorded["output"][0]["Max"]) == (rank + 1, 3)
    assert entry("late record", 0)["is_unfinished"]


def test_two_equal_jobs_show_no_difference(folder):
    assert command("compare", folder / "fsdp record", folder / "fsdp again").stderr.startswith(
        "freebench: no difference\n"
    )


def test_1024_ranks_are_merged_and_the_odd_one_is_shown(monkeypatch, tmp_path):
    for rank, scale in ((0, 1), (777, 300)):
        monkeypatch.setenv("RANK", str(rank))
        with freebench.watch(quiet=True):
            (torch.ones(8) * scale).half().square().sum().item()
    sound = read_report("freebench-out/rank0")
    for rank in set(range(1024)) - {0, 777}:
        (tmp_path / f"freebench-out/rank{rank}").mkdir()
        text = json.dumps(sound).replace('"rank": 0', f'"rank": {rank}')
        (tmp_path / f"freebench-out/rank{rank}/report.json").write_text(text)
    printed = command("report", "freebench-out").stderr
    assert "merged 1024 ranks" in printed
    assert "rank 777 stands out: overflow" in printed
    assert f"checked {1024 * sound['coverage']['checked']} of" in printed
