"""A few rows of a large table are checked without the rest. bench/scaling.py has the cost."""

import freebench
import pytest
import torch
from helpers import line_of, same_bits
from torch.nn import functional

ROWS = torch.tensor([3, 2900, 17, 3999])
GRID = ROWS[:, None].expand(4, 64)
READS = {
    "embedding": lambda table: functional.embedding(ROWS, table, padding_idx=3),
    "embedding_bag": lambda table: functional.embedding_bag(ROWS[:, None], table),
    "gather": lambda table: table.gather(0, GRID),
    "index_select": lambda table: table.T.index_select(-1, ROWS).T,
    "index": lambda table: table[ROWS - 4000],
    "index in a later dimension": lambda table: table.T[:, ROWS].T,
}
WRITES = {
    "index_copy_": lambda table, values: table.index_copy_(0, ROWS, values),
    "index_add_": lambda table, values: table.index_add_(0, ROWS, values),
    "scatter_": lambda table, values: table.scatter_(0, GRID, values),
    "index_put_": lambda table, values: table.index_put_([ROWS], values),
    "views": lambda table, values: [table[row].copy_(each) for row, each in zip(ROWS.tolist(), values, strict=True)],
}


def variance(x):
    return x.square().mean(-1) - x.mean(-1).square()  # culprit


def through_table(write, read, offset, **options):
    torch.manual_seed(0)
    table, x = torch.zeros(4000, 64), offset + torch.randn(4, 64, 32)
    with freebench.watch(**options) as run:
        WRITES[write](table, variance(x))
        result = READS[read](table) * 1
        written = table.clone()
        table.zero_()
    return run, result, written, variance(x.double())


@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize("write", WRITES)
def test_an_error_is_followed_through_the_table_and_can_be_fixed(write, read):
    run, result, table, _ = through_table(write, read, 0)
    assert (run.findings, run.notes, run.coverage.failed) == ([], [], {})
    _, plain, plain_table, _ = through_table(write, read, 0, steps=[], ops="zero_")
    assert same_bits(result, plain)
    assert same_bits(table, plain_table)
    assert [each.line for each in through_table(write, read, 3000)[0].findings] == [line_of(variance)]
    _, fixed, table, exact = through_table(write, read, 3000, handler="fix")
    torch.testing.assert_close((fixed, table[ROWS]), (exact.float(), exact.float()))
    assert table.count_nonzero() == exact.numel()


@pytest.mark.parametrize("perturb", ["shadow", "improve_precision", "no_change"])
def test_rows_that_were_never_written_or_written_outside_have_no_error(perturb):
    table = torch.randn(4000, 64).bfloat16()
    with freebench.watch(perturb=perturb) as run:
        table.index_copy_(0, ROWS, table[ROWS] * 1.1)
        table.view(torch.int16).numpy()[17] = 0x4000
        _kept = table[ROWS], table[ROWS - 1], table[:, 5] * 1, table * 1
        with pytest.raises(IndexError):
            table[ROWS + 1]
    assert (run.findings, run.notes, run.coverage.failed) == ([], [], {})


def test_an_absorbed_update_of_some_rows_is_found():
    table, rows = torch.ones(4000, 64).bfloat16(), torch.arange(400)
    with freebench.watch() as run:
        for _ in range(3):
            table.index_add_(0, rows, torch.full((400, 64), 1e-3).bfloat16())
            run.step()
    assert [each.kind for each in run.findings] == ["absorption"]
