"""The cost of `same`: a Llama's full pass against decoding it token by token."""

import contextlib
import statistics
import tempfile

import freebench
import torch
from workloads import Work, llama, seconds


def programs(hidden: int, tokens: int) -> tuple[Work, Work, Work]:
    model, batch = llama(hidden, length=tokens)
    ids, norm = batch["input_ids"][:1], model.eval().model.layers[1].input_layernorm

    def decoded(eps: float) -> torch.Tensor:
        logits, cache, norm.variance_epsilon = [], None, eps
        for token in ids.split(1, 1):
            output = model(token, None, None, cache)
            logits, cache = [*logits, output[0]], output[1]
        norm.variance_epsilon = 1e-6
        return torch.cat(logits, 1)

    return lambda: model(ids).logits, lambda: decoded(1e-6), lambda: decoded(1e-5)


def measure(hidden: int, tokens: int, out: str) -> tuple[float, ...]:
    full, sound, faulty = programs(hidden, tokens)

    def shadowed() -> None:
        for program in (full, sound):
            with freebench.watch(out=out, quiet=True):
                program()

    def same(second: Work, verdict: str) -> None:
        assert freebench.same(full, second, out=out, quiet=True).verdict == verdict

    works = (shadowed, lambda: same(sound, "rounding"), lambda: same(faulty, "different"))
    rounds = [[seconds(work) for work in works] for _ in range(3)]
    return tuple(map(statistics.median, zip(*rounds, strict=True)))


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_num_threads(1)
    with contextlib.ExitStack() as stack, torch.no_grad():
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        times = {sizes: measure(*sizes, folder) for sizes in ((64, 32), (64, 320), (512, 32))}
    for (width, count), (base, rounding, different) in times.items():
        print(f"Llama {width}, {count} tokens: rounding {rounding / base:.2f}, different {different / base:.2f}")
    print("ten times the tokens:", *(f"{b / a:.1f}" for a, b in zip(times[64, 32], times[64, 320], strict=True)))
