"""Whole passes of a two-layer float32 Llama, watched and plain in turn. Prints the median of their ratios."""

import statistics
import tempfile
import time
from collections.abc import Callable

import freebench
import torch
from transformers import LlamaConfig, LlamaForCausalLM

ROUNDS = 7
SECONDS_PER_ROUND = 0.3
MODES: list[tuple[str, dict[str, object]]] = [
    ("forward", {"perturb": "no_change", "stage": "forward"}),
    ("step", {"perturb": "no_change", "stage": "backward"}),
    ("step", {}),
]


def workloads(hidden: int) -> dict[str, Callable[[], object]]:
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=1000, hidden_size=hidden, intermediate_size=4 * hidden, num_hidden_layers=2, num_attention_heads=4
    )
    model = LlamaForCausalLM(config)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    tokens = torch.randint(1000, (2, hidden // 2 if hidden < 256 else 128))

    def step() -> None:
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return {"forward": lambda: model(tokens, labels=tokens), "step": step}


def seconds(work: Callable[[], object], repeats: int) -> float:
    work()
    start = time.perf_counter()
    for _ in range(repeats):
        work()
    return (time.perf_counter() - start) / repeats


def main() -> None:
    torch.set_num_threads(1)
    print(f"torch {torch.__version__}, 1 thread")
    for hidden in (64, 512):
        for name, options in MODES:
            work = workloads(hidden)[name]
            repeats = max(2, round(SECONDS_PER_ROUND / seconds(work, 2)))
            plain, ratios = [], []
            for _ in range(ROUNDS):
                plain.append(seconds(work, repeats))
                with tempfile.TemporaryDirectory() as out, freebench.watch(out=out, quiet=True, **options):
                    ratios.append(seconds(work, repeats) / plain[-1])
            mode = " ".join(f"{key}={value}" for key, value in options.items())
            print(
                f"hidden {hidden:3} {name:7} plain {1e3 * statistics.median(plain):6.1f} ms  "
                f"{statistics.median(ratios):4.2f} times ({min(ratios):.2f} to {max(ratios):.2f})  {mode}"
            )


if __name__ == "__main__":
    main()
