"""Fuzzing beyond the small cases: margins against real scaling, and other libraries' losses and layers.

Usage: fuzzing.py (mild | margins | libraries | liger)
The last two need `pip install kornia timm torchmetrics liger-kernel`.
"""

import collections
import contextlib
import os
import pathlib
import runpy
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from typing import Any

os.environ.setdefault("TRITON_INTERPRET", "1")

import freebench
import torch
from torch.overrides import TorchFunctionMode

TEXT = "The quick brown fox jumps over the lazy dog, and then it runs away."
Subject = tuple[str, Callable[..., Any], tuple[torch.Tensor, ...]]


class Scaling(TorchFunctionMode):
    """Really makes the inputs of one call larger, one at a time, and notes whether a result then is not finite."""

    def __init__(self, margin: freebench.Margin, factor: float) -> None:
        super().__init__()
        self.margin, self.factor, self.has_failed = margin, factor, False

    def is_at_line(self) -> bool:
        frame = sys._getframe(2)
        while f"{os.sep}torch{os.sep}" in frame.f_code.co_filename:
            frame = frame.f_back
        return (frame.f_code.co_filename, frame.f_lineno) == (self.margin.file, self.margin.line)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = [each for each in (*args, *kwargs.values()) if torch.is_tensor(each) and each.is_floating_point()]
        for chosen in given if self.is_at_line() and all(each.isfinite().all() for each in given) else ():
            if (chosen * self.factor).isfinite().all():
                larger = {id(chosen): chosen * self.factor}
                keywords = {name: larger.get(id(each), each) for name, each in kwargs.items()}
                result = func(*(larger.get(id(each), each) for each in args), **keywords)
                self.has_failed |= torch.is_tensor(result) and not bool(result.isfinite().all())
        return func(*args, **kwargs)


def milder(given: tuple[torch.Tensor, ...]) -> Iterator[list[torch.Tensor]]:
    """Without the odd values and the masks; or smaller; or both."""

    def ordinary(each: torch.Tensor) -> torch.Tensor:
        if each.dtype == torch.bool:
            return torch.rand(each.shape).lt(0.8)
        if not each.is_floating_point() or each.numel() < 2:
            return each
        values = each.detach().double().nan_to_num(0, 0, 0)
        drawn = torch.lerp(values.min(), values.max(), 0.1 + 0.8 * torch.rand_like(values))
        return drawn.to(each.dtype)

    def smaller(each: torch.Tensor) -> torch.Tensor:
        return each / 3 if each.is_floating_point() else each

    for change in (ordinary, smaller, lambda each: smaller(ordinary(each))):
        yield [change(each.detach()).requires_grad_(each.requires_grad) for each in given]


def mild(out: str) -> None:
    """Each fault that shows on its own inputs and not on milder ones. Those are made blindly, as above."""
    totals = collections.Counter[str]()
    for path in sorted(pathlib.Path(__file__).parent.glob("cases/faults/[ep]*/*.py")):
        case, culprits = runpy.run_path(str(path)), path.read_text().splitlines()
        faulty, healthy, given = case["faulty"], case["healthy"], case["inputs"]()
        torch.manual_seed(0)
        for inputs in milder(given) if freebench.check(faulty, *given) else ():
            with contextlib.suppress(RuntimeError):  # they are no legal inputs
                if not freebench.check(faulty, *inputs) and not freebench.check(healthy, *inputs):
                    break
        else:
            continue
        bad, good = (
            freebench.fuzz(each, *inputs, seconds=5, out=out, quiet=True).findings for each in (faulty, healthy)
        )
        is_located = any(each.file == str(path) and "# culprit" in culprits[each.line - 1] for each in bad)
        is_own = any(not freebench.check(healthy, *each.witness) for each in bad)  # the sound version takes its witness
        totals.update(cases=1, found=bool(bad), located=is_located, own=is_own, false=bool(good))
        print(path.stem, *(f"  faulty: {each.change}" for each in bad[:1]), sep="\n")
        print(*(f"  sound: {each.change}. {each.evidence}\n" for each in good[:1]), end="", flush=True)
    print(dict(totals))


def margins(out: str) -> None:
    import transformers

    kinds = {"distilbert/distilgpt2": "AutoModelForCausalLM", "google/flan-t5-small": "AutoModelForSeq2SeqLM"}
    for name, kind in kinds.items():
        model = getattr(transformers, kind).from_pretrained(name, dtype=torch.float16).requires_grad_(False)
        tokens = transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids
        batch = {"input_ids": tokens, "labels": tokens}
        for margin in freebench.fuzz(model, batch, seconds=1, out=out, quiet=True).margins[:3]:
            failed = []
            for factor in (margin.factor / 2, margin.factor * 1.01):
                with Scaling(margin, factor) as scaling:
                    model(**batch)
                failed.append(scaling.has_failed)
            verdict = "confirmed" if failed == [False, True] else f"not confirmed: {failed}"
            print(f"{name}: {margin.factor:.3g} at {margin.api} in {margin.module}: {verdict}", flush=True)


def trained(*shape: int) -> torch.Tensor:
    return torch.randn(shape).requires_grad_()


def of_libraries() -> Iterator[Subject]:
    from kornia import color, geometry, losses
    from timm import layers, loss
    from timm.layers import grn
    from torchmetrics import functional

    def image() -> torch.Tensor:
        return torch.rand(2, 3, 16, 16).requires_grad_()

    labels, soft = torch.randint(5, (8,)), torch.randn(8, 5).softmax(-1)
    yield "kornia ssim_loss", lambda a, b: losses.ssim_loss(a, b, 5), (image(), image().detach())
    yield "kornia psnr_loss", lambda a, b: losses.psnr_loss(a, b, 1), (image(), image().detach())
    yield "kornia charbonnier_loss", losses.charbonnier_loss, (image(), image().detach())
    yield "kornia dice_loss", losses.dice_loss, (trained(2, 5, 8, 8), torch.randint(5, (2, 8, 8)))
    yield "kornia focal_loss", lambda x, y: losses.focal_loss(x, y, 0.25, 0.5), (trained(8, 5), labels)
    yield "kornia rgb_to_lab", color.rgb_to_lab, (image(),)
    yield "kornia rgb_to_hsv", color.rgb_to_hsv, (image(),)
    yield "kornia axis_angle_to_rotation_matrix", geometry.axis_angle_to_rotation_matrix, (trained(8, 3),)
    yield "kornia axis_angle_to_quaternion", geometry.axis_angle_to_quaternion, (trained(8, 3),)
    yield "timm LabelSmoothingCrossEntropy", loss.LabelSmoothingCrossEntropy(), (trained(8, 5), labels)
    yield "timm SoftTargetCrossEntropy", loss.SoftTargetCrossEntropy(), (trained(8, 5), soft)
    yield "timm AsymmetricLossMultiLabel", loss.AsymmetricLossMultiLabel(), (trained(8, 5), (soft > 0.2).float())
    yield "timm GlobalResponseNorm", grn.GlobalResponseNorm(8), (trained(2, 4, 4, 8),)
    yield "timm EvoNorm2dS0", layers.EvoNorm2dS0(8, groups=2), (trained(2, 8, 4, 4),)
    yield "timm FilterResponseNormTlu2d", layers.FilterResponseNormTlu2d(8), (trained(2, 8, 4, 4),)
    yield "timm RmsNorm", layers.RmsNorm(16), (trained(4, 16),)
    yield "torchmetrics cosine_similarity", functional.cosine_similarity, (trained(8, 5), torch.randn(8, 5))
    yield "torchmetrics kl_divergence", functional.kl_divergence, (soft.clone().requires_grad_(), soft.flip(0))
    yield "torchmetrics log_cosh_error", functional.log_cosh_error, (10 * torch.randn(32), torch.randn(32))
    yield "torchmetrics r2_score", functional.r2_score, (trained(32), torch.randn(32))
    yield "torchmetrics pairwise distance", functional.pairwise_euclidean_distance, (trained(8, 5), torch.randn(8, 5))
    yield (
        "torchmetrics signal to noise",
        functional.audio.scale_invariant_signal_noise_ratio,
        (trained(4, 64), torch.randn(4, 64)),
    )


def libraries(out: str) -> None:
    for name, function, inputs in of_libraries():
        findings = freebench.fuzz(function, *inputs, seconds=5, out=out, quiet=True).findings
        print(
            name,
            *(f"  {os.path.basename(f.file)}:{f.line}: {f.kind}. When {f.change}. {f.evidence}" for f in findings),
            sep="\n",
            flush=True,
        )


def of_liger() -> Iterator[tuple[str, Callable[..., Any], Callable[..., Any], tuple[torch.Tensor, ...]]]:
    import triton.language
    from liger_kernel.ops import layer_norm, rms_norm
    from liger_kernel.transformers import functional as liger
    from torch.nn import functional

    layer_norm.rsqrt = rms_norm.rsqrt = lambda x: triton.language.rsqrt(x)  # the interpreter lacks libdevice's
    x, weight = trained(4, 24), trained(24)
    yield (
        "rms_norm",
        lambda x, w: liger.liger_rms_norm(x, w, 1e-6),
        lambda x, w: functional.rms_norm(x, w.shape, w, 1e-6),
        (x, weight),
    )
    yield "softmax", liger.liger_softmax, lambda x: x.softmax(-1), (x,)
    yield "cross_entropy", liger.liger_cross_entropy, functional.cross_entropy, (x, torch.tensor([3, -100, 20, 7]))
    yield (
        "layer_norm",
        lambda x, w, b: liger.liger_layer_norm(x, w, b, 1e-5),
        lambda x, w, b: functional.layer_norm(x, w.shape, w, b),
        (x, weight, trained(24)),
    )


def liger(_out: str) -> None:
    for name, kernel, reference, inputs in of_liger():
        try:
            freebench.testing.assert_robust(kernel, *inputs, reference=reference, seconds=10)
            print(f"{name} passes", flush=True)
        except AssertionError as error:
            print(f"{name}: {error}", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        {"mild": mild, "margins": margins, "libraries": libraries, "liger": liger}[sys.argv[1]](folder)
