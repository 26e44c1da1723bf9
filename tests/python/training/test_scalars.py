"""The figures of each step, as TensorBoard's own reader finds them."""

import freebench
import pytest
import torch
from helpers import scalars_in
from models import llama, train


def test_accuracy_is_there_for_checked_steps_and_headroom_for_all():
    options = {"steps": [1, 3], "catch_nan": True, "tensorboard": "board"}
    run, _ = train(llama, "bfloat16", 5, lambda model: freebench.watch(model, **options))
    found = scalars_in("board")
    assert found["freebench/gradient_error"] == pytest.approx({each.step: each.gradient_error for each in run.accuracy})
    assert list(found["freebench/headroom"])[:5] == list(range(5))


def test_headroom_is_the_factor_that_is_left_and_no_mask_counts():
    with freebench.watch(catch_nan=True, tensorboard="board"):
        torch.tensor([-1000.0, 1]).half().masked_fill(torch.tensor([False, True]), -65504)
    assert scalars_in("board") == {"freebench/headroom": {0: pytest.approx(65.504)}}


def test_the_gradient_monitors_norms():
    model = torch.nn.Linear(3, 1)
    with freebench.GradientMonitor(model, tensorboard="board"):
        model(torch.tensor([2.0, -2, 4])).backward()
        torch.optim.SGD(model.parameters()).step()
    found = scalars_in("board")
    assert [found[name][0] for name in ("gradients/norm", "gradients/largest", "gradient_norm/bias")] == [5, 4, 1]


def test_a_folder_that_cannot_be_written_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ValueError, match=r"tensorboard: .*file/board"), freebench.watch(tensorboard="file/board"):
        pass
