import pytest
import torch
import torch.distributed
from helpers import overflowing, same_bits

calls = torch.zeros(())
own_generator = torch.Generator()


@torch.library.custom_op("subject::energy", mutates_args=())
def energy(x: torch.Tensor) -> torch.Tensor:
    return (x * x).div_(torch.tensor(500.0).mul_(2))


@torch.library.custom_op("subject::jitter_", mutates_args=["x"])
def jitter_(x: torch.Tensor) -> None:
    x.add_(torch.rand(x.shape))


@torch.library.custom_op("subject::counting", mutates_args=())
def counting(x: torch.Tensor) -> torch.Tensor:
    return x * calls.add_(1)


@torch.library.custom_op("subject::own_noise", mutates_args=())
def own_noise(x: torch.Tensor) -> torch.Tensor:
    return x + torch.rand(x.shape, generator=own_generator)


@torch.library.custom_op("subject::reduced", mutates_args=())
def reduced(x: torch.Tensor) -> torch.Tensor:
    total = x.clone()
    torch.distributed.all_reduce(total)
    return total


def test_a_custom_operator_is_checked_as_one_call(watch):
    with watch() as run:
        energy(overflowing())
    assert [(finding.api, finding.kind) for finding in run.findings] == [("subject.energy.0.forward", "overflow")]


def test_one_that_writes_and_draws_does_so_once(watch):
    expected = torch.rand(4), torch.get_rng_state()
    torch.manual_seed(0)
    x = torch.zeros(4)
    with watch(perturb="no_change") as run:
        jitter_(x)
    assert same_bits(x, expected[0])
    assert same_bits(torch.get_rng_state(), expected[1])
    assert (run.coverage.checked, run.findings) == (1, [])


def test_one_with_state_that_its_schema_hides_is_not_run_again(watch):
    calls.zero_()
    expected = torch.rand(4, generator=own_generator.manual_seed(1))[2:]
    own_generator.manual_seed(1)
    with watch(perturb="no_change") as run:
        counting(torch.ones(2))
        own_noise(torch.ones(2))
    assert calls == 1
    assert same_bits(torch.rand(2, generator=own_generator), expected)
    assert run.coverage.skipped["side effects"] == 2


@pytest.fixture
def process_group(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    yield torch.distributed.group.WORLD
    torch.distributed.destroy_process_group()


def test_a_collective_runs_once_even_inside_a_custom_operator(watch, process_group):
    before = process_group._get_sequence_number_for_group()
    with watch(perturb="no_change") as run:
        torch.distributed.all_reduce(torch.ones(2))
        reduced(torch.ones(2))
    assert process_group._get_sequence_number_for_group() - before == 2
    assert run.coverage.skipped["collective"] == 2
