"""Rescues three models from a few batches, and holds each plan to data that the rescue has not seen.

Usage: rescue.py [t5 | updates | advice]... The truth comes from plain float32 runs, without freebench. The text is
Python's own documentation.
"""

import copy
import pydoc_data.topics
import random
import statistics
import sys
import tempfile
from typing import Any

import freebench
import harm
import torch
import transformers
from cases.fast_products import fast_products

WORDS = " ".join(pydoc_data.topics.topics.values()).split()
PASSES = 200


def words(seed: int, count: int) -> list[str]:
    first = random.Random(seed).randrange(len(WORDS) - count)
    return WORDS[first : first + count]


def gradients(model: torch.nn.Module, batch: dict[str, torch.Tensor], seed: int) -> list[torch.Tensor]:
    model.zero_grad()
    torch.manual_seed(seed)
    model(**batch).loss.backward()
    return [each.grad for each in model.parameters()]


def t5(out: str) -> None:
    name = "google/flan-t5-small"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name).half().train()
    wide = copy.deepcopy(model).float()
    torch.manual_seed(0)

    def batch(seed: int) -> dict[str, torch.Tensor]:
        rows, options = [words(2 * seed + row, 28) for row in (0, 1)], {"padding": True, "truncation": True}
        asked = tokenizer(["summarize: " + " ".join(each[:20]) for each in rows], max_length=32, **options)
        labels = torch.tensor(tokenizer([" ".join(each[20:]) for each in rows], max_length=12, **options).input_ids)
        return dict(asked.convert_to_tensors("pt"), labels=labels.masked_fill(labels == tokenizer.pad_token_id, -100))

    with fast_products():
        result = freebench.rescue(model, batches=map(batch, range(8)), out=out)
        freebench.apply(model, result.file)
        whole, worst = [], []
        for seed in range(100, 100 + PASSES):
            pairs = zip(gradients(model, batch(seed), seed), gradients(wide, batch(seed), seed), strict=True)
            errors, sizes = torch.tensor([((ours - true).norm(), true.norm()) for ours, true in pairs]).T
            whole.append(errors.norm() / sizes.norm())
            worst.append((errors / sizes).max())
    within = [sum(bool(each <= result.tolerance) for each in errors) for errors in (whole, worst)]
    print(
        f"{name}: {sum(not each.isfinite() for each in whole)} of {PASSES} passes have a NaN; the gradient is within "
        f"{result.tolerance:.1%} in {within[0]}, and every parameter's in {within[1]}; its median error is "
        f"{statistics.median(whole):.2%}; "
        f"the plan moves {result.bytes_cost / result.all_wide_bytes_cost:.2f} of the bytes of the whole model wide"
    )


def updates(out: str) -> None:
    mode = harm.MODES["bfloat16, small rate"]

    def rescued(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> None:
        def step(model: torch.nn.Module, batch: Any) -> torch.Tensor:
            (loss := model(*batch)).backward()
            optimizer.step()
            return loss

        batches = [harm.batch(torch.Generator().manual_seed(seed)) for seed in range(100, 108)]
        freebench.apply(model, freebench.rescue(model, batches=batches, step=step, out=out).plan)

    plain = [harm.train(harm.Mode(mode.rate), seed)[0] for seed in range(4)]
    gap = statistics.mean(abs(a - b) for i, a in enumerate(plain) for b in plain[:i])
    for title, prepare in (("as it is", None), ("under its plan", rescued)):
        loss, forecast = harm.train(mode, is_watched=True, prepare=prepare)
        print(f"bfloat16 {title}: {forecast.verdict}; {(loss - plain[0]) / gap:+.2f} gaps of {gap:.3f} from float32")


def advice(out: str) -> None:
    name = "distilbert/distilgpt2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name).eval()

    def batch(seed: int) -> dict[str, torch.Tensor]:
        tokens = torch.tensor([tokenizer(" ".join(words(2 * seed + row, 64))).input_ids[:64] for row in (0, 1)])
        return {"input_ids": tokens, "labels": tokens}

    @torch.no_grad()
    def log_probabilities(seed: int) -> torch.Tensor:
        return model(**batch(seed)).logits.log_softmax(-1).flatten(0, 1)

    exact = [log_probabilities(seed) for seed in range(100, 116)]
    for to, kl in (("float8_e4m3fn", None), ("int8", None), ("int4", None), ("int4", 0.02)):
        advised = freebench.advise(model, batches=map(batch, range(8)), to=to, kl=kl, out=out)
        undo = freebench.apply(model, advised.plan)
        lowered = map(log_probabilities, range(100, 116))
        true = statistics.fmean(float((a.exp() * (a - b)).sum(-1).mean()) for a, b in zip(exact, lowered, strict=True))
        undo()
        first_order = sum(each.kl for each in advised.modules if (each.module, to) in advised.plan.lowered)
        print(
            f"{name}, {to}, kl={kl}: the KL on other text is {true:.3g}; the prediction is "
            f"{advised.predicted_kl / true:.2f} of that, and the sum over the modules {first_order / true:.2f}"
        )


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    for part in sys.argv[1:] or ["t5", "updates", "advice"]:
        with tempfile.TemporaryDirectory() as folder:
            {"t5": t5, "updates": updates, "advice": advice}[part](folder)
