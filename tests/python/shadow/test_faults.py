"""The everyday faults of bench/cases, each beside a sound version of the same mathematics."""

import pytest
from helpers import EVERYDAY_FAULTS
from scoring import faults, load

# Where freebench falls short, and why. docs/measurements.md counts these as misses.
ALL = {"found", "located", "named"}
SHORT = {
    "adam_beta_bf16": ALL,  # torch.tensor rounds a literal before any operator sees it
    "softplus_low_threshold": ALL,  # an argument chooses another function, in float64 too
    "gelu_negative_tail": {"named"},
    "gram_schmidt_features": {"named"},
    "max_pool_offset_mask": {"named"},
    "noisy_or_rare": {"named"},
    "tanh_saturated_action_grad": {"named"},
}


def marks_of_each_case():
    for path in EVERYDAY_FAULTS:
        for mark in ("found", "located", "named", "false"):
            expected = pytest.mark.xfail(mark in SHORT.get(path.stem, ()), reason="listed in SHORT", strict=True)
            yield pytest.param(path, mark, marks=expected, id=f"{path.stem}-{mark}")


@pytest.mark.parametrize(("path", "mark"), list(marks_of_each_case()))
def test_the_fault_is_found_and_its_sound_version_is_quiet(path, mark):
    if not faults.is_present(load(path)):
        pytest.skip("this torch does not have the fault")
    assert faults.marks_on(path)[mark] == (mark != "false")
