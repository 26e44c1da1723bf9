"""Holds `advise` to lowering each module of a pretrained model in turn. That is done here with torch's own casts."""

import statistics
import tempfile

import freebench
import torch
import transformers
from workloads import seconds

MODELS = {
    "distilbert/distilgpt2": transformers.AutoModelForCausalLM,
    "google-bert/bert-base-uncased": transformers.AutoModelForMaskedLM,
}
TEXT = (
    "The river rose through the night, and by morning the lower town had moved its boats, its bread and its children "
    "up the hill. Nobody had given an order. The old people remembered the last flood, and the young ones did as they "
    "saw them do, so that when the water came over the wall at noon it found the houses empty and the doors left open."
)


def rounded(rows: torch.Tensor, to: str) -> torch.Tensor:
    if to == "int4":
        groups = rows.reshape(-1, 32)
        scale = groups.abs().amax(1, keepdim=True).clamp_min(1e-30) / 7
        return ((groups / scale).round() * scale).reshape(rows.shape)
    scale = rows.abs().max() / 448
    return (rows / scale).to(torch.float8_e4m3fn).float() * scale


@torch.no_grad()
def logits_with(model: torch.nn.Module, batch: dict[str, torch.Tensor], names: list[str], to: str) -> torch.Tensor:
    def lowered(module: torch.nn.Module, given: tuple[torch.Tensor], _output: object) -> torch.Tensor:
        weight = module.weight if isinstance(module, torch.nn.Linear) else module.weight.T
        x = given[0] if to == "int4" else rounded(given[0], to)
        return torch.nn.functional.linear(x, rounded(weight, to), module.bias)

    hooks = [model.get_submodule(name).register_forward_hook(lowered) for name in names]
    logits = model(**batch).logits
    for hook in hooks:
        hook.remove()
    return logits


def ranks(values: list[float]) -> list[float]:
    return torch.tensor(values).argsort().argsort().tolist()


def compare(model: torch.nn.Module, batch: dict[str, torch.Tensor], to: str) -> str:
    exact = logits_with(model, batch, [], to)

    def error(names: list[str]) -> float:
        return float((logits_with(model, batch, names, to) - exact).norm() / exact.norm())

    def step() -> None:
        model(**batch).loss.backward()
        model.zero_grad()

    made = []
    everything = [name for name, each in model.named_modules() if type(each).__name__ in ("Linear", "Conv1D")]
    options = {"to": to, "tolerance": error(everything) / 2, "quiet": True}
    with tempfile.TemporaryDirectory() as out:
        plain = min(seconds(step) for _ in range(3))
        cost = seconds(lambda: made.append(freebench.advise(model, batch, out=out, **options))) / plain
    (advice,) = made
    predicted, true = [each.error for each in advice.modules], [error([each.module]) for each in advice.modules]
    work, in_order = {each.module: each.work for each in advice.modules}, []
    for name, _ in model.named_modules():
        if name in work and sum(map(work.get, in_order)) < advice.work - 1e-9:
            in_order.append(name)
    return (
        f"Spearman {statistics.correlation(ranks(predicted), ranks(true)):.2f}, "
        f"median ratio {statistics.median(a / b for a, b in zip(predicted, true, strict=True)):.2f}, "
        f"{cost:.1f} plain steps; {advice.work:.0%} of the work: predicted {advice.predicted_error:.1%}, "
        f"true {error([name for name, _ in advice.plan.lowered]):.1%}, in layer order {error(in_order):.1%}"
    )


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    for name, kind in MODELS.items():
        tokens = transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids[:, :64]
        tokens = torch.cat([tokens.roll(16 * row) for row in range(4)])
        loaded = kind.from_pretrained(name).eval()
        for to in ("float8_e4m3fn", "int4"):
            print(f"{name}, {to}: {compare(loaded, {'input_ids': tokens, 'labels': tokens}, to)}", flush=True)
