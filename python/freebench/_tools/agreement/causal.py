"""Ready checks for a causal language model of Hugging Face's."""

import inspect
import pathlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from tqdm import tqdm

from freebench._core.messages import print_text
from freebench._core.options import Path
from freebench._core.report.results import Coverage

from . import CHECKS
from .agreement import Agreement, isolated, same

_LEAST_TOKENS = 6
_IGNORED = -100
_CACHES = ("cache", "past_key_values", "cache_params")


@contextmanager
def _restored(model: Any) -> Iterator[None]:
    """Within, it is in eval mode and has no gradients."""
    with ExitStack() as stack:
        for weight in model.parameters():
            stack.callback(setattr, weight, "grad", weight.grad)
            weight.grad = None
        for module in model.modules():
            for name in ("training", "gradient_checkpointing", "_gradient_checkpointing_func"):
                stack.callback(
                    vars(module).__setitem__ if name in vars(module) else vars(module).pop, name, vars(module).get(name)
                )
        model.eval()
        yield


class _Checks:
    """Each method named in CHECKS gives one verdict."""

    def __init__(self, model: Any, ids: torch.Tensor, options: dict[str, Any]) -> None:
        self._model, self._ids, self._options = model, ids, options
        self._other, self._half = ids.flip(1), ids.shape[1] // 2

    def _same(self, first: Callable[[], object], second: Callable[[], object]) -> Agreement:
        return same(first, second, **self._options)

    @torch.no_grad()
    def _logits(self, ids: torch.Tensor, **arguments: Any) -> Any:
        return self._model(input_ids=ids, use_cache=False, **arguments).logits

    def _alone(self) -> Any:
        return self._logits(self._ids)

    def cache(self) -> Agreement:
        @torch.no_grad()
        def decoded() -> torch.Tensor:
            logits = []
            cache: dict[str, Any] = {}
            for part in (self._ids[:, : self._half], *self._ids[:, self._half :].split(1, 1)):
                output = self._model(input_ids=part, use_cache=True, **cache)
                cache = {name: each for name, each in output.items() if name in _CACHES}
                if not cache:
                    raise ValueError("the model returns no cache")
                logits.append(output.logits)
            return torch.cat(logits, 1)

        return self._same(self._alone, decoded)

    def _padded(self, left: int, right: int) -> Agreement:
        ids = torch.nn.functional.pad(
            self._ids, (left, right), value=getattr(self._model.config, "pad_token_id", 0) or 0
        )
        mask = torch.nn.functional.pad(torch.ones_like(self._ids), (left, right))
        given = {"attention_mask": mask}
        if "position_ids" in inspect.signature(self._model.forward).parameters:  # as generate does
            given["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)
        return self._same(self._alone, lambda: self._logits(ids, **given)[:, left : ids.shape[1] - right])

    def left_padding(self) -> Agreement:
        return self._padded(self._half, 0)

    def right_padding(self) -> Agreement:
        return self._padded(0, self._half)

    def batch(self) -> Agreement:
        return self._same(
            self._alone, lambda: self._logits(torch.cat([self._other, self._ids, self._other.roll(1)]))[1:2]
        )

    def packing(self) -> Agreement:
        """As DataCollatorWithFlattening marks documents by default: their positions begin again."""
        positions = torch.arange(self._ids.shape[1], device=self._ids.device).repeat(1, 2)
        packed = torch.cat([self._other, self._ids], 1)
        return self._same(self._alone, lambda: self._logits(packed, position_ids=positions).chunk(2, 1)[1])

    def causality(self) -> Agreement:
        def earlier(ids: torch.Tensor, later: torch.Tensor) -> Any:
            return self._logits(torch.cat([ids, later], 1))[:, : self._half]

        return isolated(earlier, *self._ids.tensor_split([self._half], 1), **self._options)

    def _gradients(self, parts: int) -> dict[str, torch.Tensor | None]:
        """As the Trainer accumulates them, over two rows with different numbers of labels."""
        ids = torch.cat([self._ids, self._other])
        labels = ids.clone()
        labels[0, : self._half] = _IGNORED
        kinds = [each.kind for each in inspect.signature(self._model.forward).parameters.values()]
        takes_count = getattr(self._model, "accepts_loss_kwargs", inspect.Parameter.VAR_KEYWORD in kinds)
        count = {"num_items_in_batch": (labels[:, 1:] != _IGNORED).sum()} if takes_count else {}
        self._model.zero_grad()
        with torch.enable_grad():
            for rows, own in zip(ids.chunk(parts), labels.chunk(parts), strict=True):
                loss = self._model(input_ids=rows, labels=own, use_cache=False, **count).loss
                (loss if takes_count else loss / parts).backward()
        return {name: weight.grad for name, weight in self._model.named_parameters()}

    def accumulation(self) -> Agreement:
        return self._same(lambda: self._gradients(1), lambda: self._gradients(2))

    def checkpointing(self) -> Agreement:
        def gradients(is_on: bool) -> object:
            self._model.train()._set_gradient_checkpointing(is_on, recomputed)
            return self._gradients(1)

        def recomputed(*args: Any, **kwargs: Any) -> Any:
            return torch.utils.checkpoint.checkpoint(*args, use_reentrant=False, **kwargs)

        return self._same(lambda: gradients(False), lambda: gradients(True))


def _tokens(model: Any, input_ids: object) -> torch.Tensor:
    table = model.get_input_embeddings().weight
    if isinstance(input_ids, int):
        input_ids = torch.randint(len(table), [max(input_ids, 0)], generator=torch.Generator().manual_seed(0))
    ids = torch.as_tensor(input_ids, device=table.device).squeeze()
    if ids.dim() != 1 or len(ids) < _LEAST_TOKENS or ids.is_floating_point():
        raise ValueError(
            f"input_ids: expected one sequence of at least {_LEAST_TOKENS} ids, got {ids.dtype} {list(ids.shape)}"
        )
    return ids.long()[None]


def _one(name: str, model: Any, ids: torch.Tensor, options: dict[str, Any]) -> Agreement:
    try:
        with _restored(model):
            result: Agreement = getattr(_Checks(model, ids, options), name)()
            return result
    except Exception as error:  # the model lacks what this check needs; the others may still run
        why = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
        return Agreement("not run", 0, 0, [], [], (why,), Coverage(0, 0, {}, {}), f"freebench: not run: {why}\n")


def invariances(
    model: torch.nn.Module,
    input_ids: object = 16,
    *,
    checks: Sequence[str] = CHECKS,
    out: Path = "freebench-out",
    quiet: bool = False,
    twin_memory: int | str | None = None,
) -> dict[str, Agreement]:
    """Check a causal language model of transformers' against itself: with a cache, padded, batched, packed and so on.

    `input_ids` is one sequence, or a number of random tokens. Each check writes its page into a folder within `out`.
    One that the model cannot run has the verdict "not run". The model is left as it was.
    """
    if not hasattr(model, "get_input_embeddings") or not hasattr(model, "config"):
        raise ValueError(
            f"model: expected a causal language model of transformers, got {type(model).__name__}; use freebench.same"
        )
    names = [
        each.strip().lower().replace("-", "_") for each in (checks.split(",") if isinstance(checks, str) else checks)
    ]
    if unknown := [each for each in names if each not in CHECKS] or not names:
        raise ValueError(f"checks: expected some of {', '.join(CHECKS)}, got {unknown if names else names}")
    ids, results = _tokens(model, input_ids), {}
    for name in tqdm(names, desc="freebench invariances", leave=False, disable=quiet or None):
        options = {"model": model, "out": pathlib.Path(out, name), "quiet": True, "twin_memory": twin_memory}
        results[name] = _one(name, model, ids, options)
    if not quiet:
        print_text(_summary(results, out))
    return results


def _summary(results: dict[str, Agreement], out: Path) -> str:
    lines = [f"freebench: {sum(each.holds for each in results.values())} of {len(results)} checks hold"]
    for name, result in results.items():
        first, *rest = result.summary().removeprefix("freebench: ").splitlines()
        lines.append(f"  {name:15}{first}")
        shown = [each for each in rest if not each.startswith(("  checked ", "  skipped: "))]
        lines += [f"  {each}" for each in shown if not result.holds or "may also hide" in each]
    return "\n".join([*lines, f"  pages: {pathlib.Path(out, 'CHECK', 'report.html')}", ""])
