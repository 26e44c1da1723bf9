"""The models that the benchmarks train, and the clock."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
import transformers

PRECISIONS = ("float32", "bfloat16", "autocast")
Work = Callable[[], object]
_Built = tuple[torch.nn.Module, dict[str, torch.Tensor]]


def llama(hidden: int, layers: int = 2, length: int | None = None) -> _Built:
    config = transformers.LlamaConfig(
        vocab_size=1000,
        hidden_size=hidden,
        intermediate_size=4 * hidden,
        num_hidden_layers=layers,
        num_attention_heads=4,
    )
    tokens = torch.randint(1000, (2, length or (32 if hidden < 256 else 128)))
    return transformers.LlamaForCausalLM(config), {"input_ids": tokens, "labels": tokens}


def resnet() -> _Built:
    config = transformers.ResNetConfig(
        depths=[2, 2, 2, 2], hidden_sizes=[32, 64, 128, 256], embedding_size=32, layer_type="basic", num_labels=10
    )
    batch = {"pixel_values": torch.randn(16, 3, 64, 64), "labels": torch.randint(10, (16,))}
    return transformers.ResNetForImageClassification(config), batch


def distilgpt2() -> _Built:
    tokens = torch.randint(50000, (2, 64))
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    for weight in model.parameters():
        weight.data = weight.data.clone()  # out of the mapped file, so that it counts as memory
    return model, {"input_ids": tokens, "labels": tokens}


MODELS: dict[str, Callable[..., _Built]] = {
    "llama-64": lambda **sizes: llama(64, **sizes),
    "llama-512": lambda **sizes: llama(512, **sizes),
    "resnet": resnet,
    "distilgpt2": distilgpt2,
}


@dataclass
class Workload:
    """A seeded model with AdamW. `precision` is one of PRECISIONS, or float64."""

    name: str
    precision: str = "float32"
    sizes: dict[str, int] | None = None

    def __post_init__(self) -> None:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        torch.manual_seed(0)
        dtype = getattr(torch, "float32" if self.precision == "autocast" else self.precision)
        model, batch = MODELS[self.name](**self.sizes or {})
        self.model = model.to(dtype).train()
        self.batch = {key: each.to(dtype) if each.is_floating_point() else each for key, each in batch.items()}
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-5)

    def forward(self) -> torch.Tensor:
        with torch.autocast("cpu", torch.bfloat16, enabled=self.precision == "autocast"):
            return self.model(**self.batch).loss

    def step(self) -> None:
        self.forward().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()


def seconds(work: Work, repeats: int = 1) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        work()
    return (time.perf_counter() - start) / repeats
