"""catch_nan where the numbers come late."""

import freebench
import pytest
import torch
from costs import counts_of_steps, mlp
from nan_training import KNOBS, place_of, train


@pytest.mark.parametrize("fault", [*KNOBS, "optimizer", "data"])
def test_a_bad_step_is_named_at_its_line(fault, device):
    (finding,) = train(fault, 12, 7, device=device)[0].findings
    assert finding.step == 7
    assert "with the batch" in finding.evidence if fault == "data" else finding.line == place_of(fault)
    assert finding.batch


def test_no_step_waits_and_each_result_takes_one_launch(sim):
    plain, scanned = (counts_of_steps(sim, mlp, True, options, 4) for options in (None, {"catch_nan": True}))
    assert [each["waits"] for each in scanned] == [each["waits"] for each in plain]
    assert scanned[-1]["launches"] <= 2.3 * plain[-1]["launches"]  # some calls have several results


def test_a_stop_comes_before_the_weights_are_spoilt(device):
    with pytest.raises(FloatingPointError, match=f"step 3, .*:{place_of('backward')}") as stopped:
        train("backward", 6, 3, device=device, stop_on_nan=True)
    assert all(each.isfinite().all() for each in stopped.traceback[1].locals["model"].parameters())


def test_each_stream_is_scanned_on_itself(device):
    x, side = torch.ones(8, device=device, requires_grad=True), torch.Stream(device)
    main = torch.accelerator.current_stream()
    with freebench.watch(catch_nan=True) as run:
        side.wait_stream(main)
        with side:
            y = (x - 2).log()
        x.detach().exp()
        run.step()
        main.wait_stream(side)
        y.sum().backward()
    assert [(each.api, each.step) for each in run.findings] == [("aten.log.0.forward", 0)]
