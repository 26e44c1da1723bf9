"""What CUDA's libraries and the stacks' kernels do on a device."""

import threading

import freebench
import pytest
import torch
from freebench._engine import native
from torch.nn import functional


def error_of(got, exact):
    return float((got.cpu() - exact).norm() / exact.norm())


def test_a_custom_operator_on_paged_memory_runs_once(device):
    addresses = []

    state = torch.zeros(64)
    with torch.library._scoped_library("subject", "FRAGMENT") as library:
        library.define("paged(Tensor(a!) weight, Tensor(b!) state) -> ()")
        library.impl(
            "paged", lambda _, paged, seen=addresses.append: seen(paged.data_ptr()), "CompositeExplicitAutograd"
        )
        with freebench.watch() as run:
            torch.ops.subject.paged(torch.ones(64, dtype=torch.bfloat16, device=device), state)
    assert (addresses, run.coverage.skipped["side effects"]) == ([state.data_ptr()], 1)


@pytest.mark.usefixtures("_told_of_captures")
def test_a_thread_that_only_uses_the_host_asks_no_device_about_capture(sim):
    with freebench.watch() as run:
        torch.ones(4, device=sim.PLAIN).exp()
        before, worker = sim.number("capture_queries").value, threading.Thread(target=lambda: torch.ones(4).sin())
        worker.start()
        worker.join()
        assert sim.number("capture_queries").value == before > 0
    assert "aten.sin" in {each["api"] for each in run._report()["apis"]}


@pytest.mark.usefixtures("_tf32")
def test_the_twin_of_a_linear_layer_with_a_bias_has_no_tf32(device):
    x, weight, bias = torch.randn(256, 256), torch.randn(256, 256), torch.randn(256)
    given = [each.to(device) for each in (x, weight, bias)]
    with freebench.watch() as run:
        got = functional.linear(*given)
    true = error_of(got, functional.linear(x.double(), weight.double(), bias.double()))
    assert run.accuracy[0].output_error == pytest.approx(true, rel=0.01)
    assert true > 1e-4


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("make", [torch.nn.Conv2d, torch.nn.ConvTranspose2d])
def test_a_convolution_needs_no_float64_to_escape_tf32(make, dtype, device):
    layer, x = make(16, 16, 3).to(dtype), torch.randn(4, 16, 12, 12).to(dtype)

    def gradient(where, dtype):
        layer.to(where, dtype).zero_grad()
        layer(layer(x.to(where, dtype)).tanh()).square().sum().backward()
        return torch.cat([each.grad.flatten() for each in layer.parameters()])

    with freebench.watch(layer, twin_dtype="float32") as run:
        got = gradient(device, dtype)
    assert run.accuracy[0].gradient_error == pytest.approx(error_of(got, gradient("cpu", torch.float64)), rel=0.01)
    layer.to(device, torch.float16)
    with freebench.watch(layer) as run:
        _kept = layer(x.to(device, torch.float16))
    assert run.accuracy[0].wide_dtype == "float32"


@pytest.mark.parametrize(("override", "dtype"), [(None, "tfloat32"), ("0", "float32")])
def test_tf32_is_not_assumed_where_the_device_does_without(override, dtype, sim, monkeypatch):
    if override:
        monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", override)
    x = torch.randn(2, 4, 8, 8).to(sim.PLAIN)
    with freebench.watch() as run:
        _kept = functional.conv2d(x, x)
    assert [each["dtype"] for each in run._report()["apis"]] == [dtype]


def test_record_stream_keeps_a_twin(device):
    x, side = torch.randn(64, 64).to(device, torch.bfloat16), torch.Stream(device)
    with freebench.watch() as run:
        y = (x + 300) - 300
        y.record_stream(side)
        _kept, y = y * 2, None
    assert [each.kind for each in run.findings] == ["cancellation"]


class FirstHalf:
    """A kernel that leaves the rest of its result as it finds it."""

    def run(self, tensors, _bits):
        tensors[0][:32] = tensors[1][:32]
        return []

    def study(self, *_):
        return None


def test_what_a_kernel_leaves_unwritten_is_no_note_in_later_steps(device):
    x, kernel = torch.randn(64).to(device), FirstHalf()
    with freebench.watch() as run:
        for _ in range(3):
            y = torch.empty_like(x)
            if run.accuracy:
                native.run_unseen(lambda y=y: y.data.fill_(torch.nan))
            tensors = ([y], [x], [])
            native.call_opaque(
                "triton.half", native.Sort.KERNEL, tensors, kernel, lambda y=y: kernel.run([y, x], 0), None, ""
            )
            _kept, y, tensors = y[:32] * 0.3, None, None
            run.step()
    assert (run.findings, run.notes, run.coverage.failed) == ([], [], {})


def test_a_flat_buffer_that_has_no_room_for_a_twin_takes_checked_gradients(sim):
    model = torch.nn.Linear(256, 256).to(sim.PLAIN, torch.bfloat16)
    buffer, x = torch.zeros(16 << 20, device=sim.PLAIN), torch.randn(16, 256).to(sim.PLAIN, torch.bfloat16)

    def take(weight):
        buffer[: weight.numel()].view_as(weight).add_(weight.grad)
        weight.grad = None

    for each in model.parameters():
        each.register_post_accumulate_grad_hook(take)
    with freebench.watch(model, twin_memory="32MB") as run, sim.counting() as counts:
        for _ in range(3):
            model(x).float().square().mean().backward()
            run.step()
    assert [1e-3 < each.gradient_error < 1e-2 for each in run.accuracy] == [True] * 3
    assert (run.coverage.skipped.get("memory limit"), run.coverage.failed) == (None, {})
    assert max(counts["peak"], run.memory.on_host) < buffer.nbytes


def test_an_fft_is_checked_in_every_step(device):
    x = torch.randn(8, 256).to(device, torch.bfloat16).requires_grad_()
    with freebench.watch() as run:
        for _ in range(3):
            x.grad = None
            spectrum = torch.fft.rfft((x * 0.3).float())
            (spectrum * spectrum.conj()).real.sqrt().sum().backward()
            run.step()
    wide = x.detach().cpu().double().requires_grad_()
    torch.fft.rfft(wide * 0.3).abs().sum().backward()
    assert [each.gradient_error for each in run.accuracy] == [pytest.approx(error_of(x.grad, wide.grad), rel=0.01)] * 3
