"""Runs freebench on pretrained models in 16 bits, and checks what it says against a float64 run without it.

It needs transformers and timm, and downloads the models. Name some of them to run only those.
"""

import copy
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


def language_model(name: str, kind: type, texts: list[str] = TEXTS) -> tuple[torch.nn.Module, Loss]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    batch = tokenizer(texts, return_tensors="pt", padding=True)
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


def gradient(model: torch.nn.Module, loss: Loss) -> list[torch.Tensor]:
    model.zero_grad()
    loss(model).backward()
    return [each.grad for each in model.parameters() if each.grad is not None]


def distance(got: list[torch.Tensor], true: list[torch.Tensor]) -> float:
    squares = sum(float((ours - exact).square().sum()) for ours, exact in zip(got, true, strict=True))
    return (squares / sum(float(exact.square().sum()) for exact in true)) ** 0.5


def examine(name: str, dtype: torch.dtype) -> None:
    torch.manual_seed(0)
    model, loss = MODELS[name]()
    model = model.eval().to(dtype)
    exact = gradient(copy.deepcopy(model).double(), loss)
    with tempfile.TemporaryDirectory() as out, freebench.watch(model, out=out, quiet=True) as run:
        narrow = gradient(model, loss)
    print(f"{name} in {dtype}: true {distance(narrow, exact):.2%}\n{run.summary()}", flush=True)


if __name__ == "__main__":
    for chosen in sys.argv[1:] or MODELS:
        for dtype in (torch.float16, torch.bfloat16):
            examine(chosen, dtype)
