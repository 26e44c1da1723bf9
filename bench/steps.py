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


def workloads(
    hidden: int, layers: int = 2, dtype: torch.dtype = torch.float32
) -> tuple[torch.nn.Module, dict[str, Callable[[], object]]]:
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=1000,
        hidden_size=hidden,
        intermediate_size=4 * hidden,
        num_hidden_layers=layers,
        num_attention_heads=4,
    )
    model = LlamaForCausalLM(config).to(dtype)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    tokens = torch.randint(1000, (2, hidden // 2 if hidden < 256 else 128))

    def step() -> None:
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return model, {"forward": lambda: model(tokens, labels=tokens), "step": step}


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
            work = workloads(hidden)[1][name]
            repeats = max(2, round(SECONDS_PER_ROUND / seconds(work, 2)))
            plain, ratios = [], []
            for _ in range(ROUNDS):
                plain.append(seconds(work, repeats))
                with tempfile.TemporaryDirectory() as out, freebench.watch(out=out, quiet=True, **options):
                    ratios.append(seconds(work, repeats) / plain[-1])
            mode = " ".join(f"{key}={value}" for key, value in options.items()) or "defaults"
            print(
                f"hidden {hidden:3} {name:7} plain {1e3 * statistics.median(plain):6.1f} ms  "
                f"{statistics.median(ratios):4.2f} times ({min(ratios):.2f} to {max(ratios):.2f})  {mode}"
            )


def applied_plan() -> None:
    """One RMSNorm of a 12-layer Llama kept wide by casts. On a CPU a float32 step is the quickest, so the strictest."""
    for dtype, wide in ((torch.float32, "float64"), (torch.bfloat16, "float32")):
        plan = freebench.Plan((freebench.PlannedModule("model.layers.7.input_layernorm", wide),))
        model, work = workloads(64, layers=12, dtype=dtype)
        ratios = []
        for _ in range(3 * ROUNDS):
            plain = seconds(work["step"], 3)
            undo = freebench.apply(model, plan)
            ratios.append(seconds(work["step"], 3) / plain)
            undo()
        print(f"hidden  64 step    12 layers in {dtype}, one module applied: {statistics.median(ratios):.2f} times")


if __name__ == "__main__":
    main()
    applied_plan()
