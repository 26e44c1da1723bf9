"""Runs freebench on pretrained models in 16 bits, and checks what it says against a float64 run without it.

It needs transformers and timm, and downloads the models. Name some of them to run only those.
"""

import copy
import statistics
import sys
import tempfile
from collections.abc import Callable

import freebench
import torch
import transformers

TEXTS = [
    "The tower is 324 metres tall, about the same height as an 81-storey building, and the tallest in Paris.",
    "Rounding errors usually cancel, but not always.",
]
Loss = Callable[[torch.nn.Module], torch.Tensor]


def language_model(name: str, kind: type) -> tuple[torch.nn.Module, Loss]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    batch = tokenizer(TEXTS, return_tensors="pt", padding=True)
    labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
    return kind.from_pretrained(name), lambda model: model(**batch, labels=labels).loss


def resnet18() -> tuple[torch.nn.Module, Loss]:
    import timm

    blobs = torch.nn.functional.interpolate(torch.randn(2, 3, 8, 8), 64, mode="bilinear")
    images = blobs.bfloat16().half()  # values that every dtype holds

    def loss(model: torch.nn.Module) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(model(images.to(model.fc.weight.dtype)), torch.tensor([1, 2]))

    return timm.create_model("resnet18.a1_in1k", pretrained=True), loss


MODELS = {
    "distilgpt2": lambda: language_model("distilbert/distilgpt2", transformers.AutoModelForCausalLM),
    "bert-base-uncased": lambda: language_model("google-bert/bert-base-uncased", transformers.AutoModelForMaskedLM),
    "t5-small": lambda: language_model("google-t5/t5-small", transformers.AutoModelForSeq2SeqLM),
    "resnet18": resnet18,
}


def examine(name: str, dtype: torch.dtype) -> None:
    torch.manual_seed(0)
    model, loss = MODELS[name]()
    model = model.eval().to(dtype)
    exact = copy.deepcopy(model).double()
    loss(exact).backward()
    with tempfile.TemporaryDirectory() as out, freebench.watch(model, out=out, quiet=True) as run:
        loss(model).backward()

    pairs = zip(model.named_parameters(), exact.parameters(), strict=True)
    errors = {
        path: float((ours.grad - true.grad).norm() / true.grad.norm())
        for (path, ours), true in pairs
        if ours.grad is not None
    }
    print(f"{name} in {dtype}: median gradient error against float64 {statistics.median(errors.values()):.2%}")
    for finding in run.findings:
        print(f"  {finding.kind} {finding.api} {finding.module} {finding.error:.2%} {finding.reached}")
        print(f"    {finding.file.rpartition('/')[2]}:{finding.line} {finding.evidence}")
        within = [path for path in errors if path.startswith(finding.module + ".")] or errors
        worst = sorted(within, key=errors.__getitem__)[-2:]
        print("    float64:", ", ".join(f"{path} {errors[path]:.2%}" for path in worst))


if __name__ == "__main__":
    for chosen in sys.argv[1:] or MODELS:
        for narrow in (torch.float16, torch.bfloat16):
            examine(chosen, narrow)
