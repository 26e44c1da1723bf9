"""`freebench verify` on a record of PyTorch's own samples of its operators."""

import contextlib
import itertools
import sys
import tempfile
import warnings
from pathlib import Path

import freebench
import torch
from freebench._cli import main
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves


def _record(out: Path) -> None:
    torch.manual_seed(0)
    calls = []
    for entry, dtype in itertools.product(op_db, (torch.float32, torch.bfloat16)):
        if entry.supports_dtype(dtype, "cpu") and not any(word in entry.name for word in ("empty", "resize")):
            has_backward = entry.supports_autograd and dtype in entry.supported_backward_dtypes("cpu")
            samples = entry.sample_inputs("cpu", dtype, requires_grad=has_backward)
            calls += [(entry, sample) for sample in itertools.islice(samples, 2)]
    with freebench.watch(handler="record", record="tensors", out=out, quiet=True):
        for entry, sample in calls:
            with contextlib.suppress(AssertionError, RuntimeError, TypeError, ValueError):
                results = tree_leaves(entry(sample.input, *sample.args, **sample.kwargs))
                outputs = [each for each in results if isinstance(each, torch.Tensor) and each.requires_grad]
                torch.autograd.backward(outputs, [torch.randn_like(each) for each in outputs])


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder:
        _record(Path(folder, "record"))
        main(["verify", f"{folder}/record", "--device", "cpu", "--out", f"{folder}/verification", *sys.argv[1:]])
