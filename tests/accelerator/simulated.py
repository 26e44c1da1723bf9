"""Makes "sim" a device of torch's. It is a backend like Ascend's, so it needs a process of its own.

Counters: launches; waits of the host; allocated and peak bytes; races between streams; failed_assertions;
misreads of a dtype; reseeds of the default generator. Switches: capacity in bytes, capturing, unordered additions.
"""

import collections
import contextlib
import ctypes
import os
import pathlib
import types

import freebench._engine  # noqa: F401  (the backend uses its library)
import torch

PLAIN, WITHOUT_FLOAT64, WITH_FUSED_KERNEL, WITH_BROKEN_KERNEL = (f"sim:{index}" for index in range(4))
HARMS = ("races", "failed_assertions", "misreads")

_build = pathlib.Path(os.environ.get("FREEBENCH_BUILD", pathlib.Path(__file__).parents[2] / "build"))
torch.utils.rename_privateuse1_backend("sim")
_library = ctypes.CDLL(str(_build / "tests/libfreebench_simulated.so"))
_library.simulated_number.restype = ctypes.POINTER(ctypes.c_int64)


def number(name):
    return _library.simulated_number(name.encode()).contents


@contextlib.contextmanager
def setting(name, value):
    before, number(name).value = number(name).value, value
    try:
        yield
    finally:
        number(name).value = before


@contextlib.contextmanager
def counting():
    """What the counters gain within the block. "peak" is the most memory beyond what was in use before."""
    names = ("launches", "waits", "peak", "reseeds", *HARMS)
    number("peak").value = number("allocated").value
    before, gained = {name: number(name).value for name in names}, collections.Counter()
    yield gained
    gained.update({name: number(name).value - before[name] for name in names})


def _exchange_state(state, is_new):
    """Python cannot reach a backend's default generator in every torch. Its state is like the CPU's."""
    _library.simulated_generator_state(ctypes.c_void_p(state.data_ptr()), is_new)
    return state


_module = types.ModuleType("torch.sim")
vars(_module).update(
    is_available=lambda: True,
    is_initialized=lambda: True,
    device_count=lambda: 4,
    current_device=torch.accelerator.current_device_index,
    device=lambda device: torch.accelerator.device_index(torch.device(device).index),
    get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
    _is_in_bad_fork=lambda: False,
    manual_seed_all=lambda seed: _library.simulated_seed(ctypes.c_uint64(seed)),
    get_rng_state=lambda device=None: _exchange_state(torch.get_rng_state(), False),
    set_rng_state=lambda state, device=None: _exchange_state(state, True),
)
torch._register_device_module("sim", _module)
torch.utils.generate_methods_for_privateuse1_backend()

# On an accelerator torch's LSTM asks for these two.
_kernels = torch.library.Library("aten", "IMPL")


def _lstm_cell(from_input, from_hidden, cell, *biases):
    terms = [each for each in (from_input, from_hidden, *biases) if each is not None]
    sums = sum(each.to(torch.promote_types(each.dtype, torch.float32)) for each in terms)
    i, f, g, o = sums.chunk(4, 1)
    i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
    next_cell = f * cell + i * g
    return tuple(each.to(cell.dtype) for each in (o * next_cell.tanh(), next_cell, torch.cat([i, f, g, o], 1)))


def _lstm_cell_backward(of_hidden, of_cell, cell, next_cell, gates, has_bias):
    i, f, g, o = gates.chunk(4, 1)
    of_hidden, of_cell = (torch.zeros_like(cell) if each is None else each for each in (of_hidden, of_cell))
    squashed = next_cell.tanh()
    of_cell = of_cell + of_hidden * o * (1 - squashed * squashed)
    parts = [of_cell * g * i * (1 - i), of_cell * cell * f * (1 - f), of_cell * i * (1 - g * g)]
    of_sums = torch.cat([*parts, of_hidden * squashed * o * (1 - o)], 1)
    return of_sums, of_cell * f, of_sums.sum(0) if has_bias else None


_kernels.impl("_thnn_fused_lstm_cell", _lstm_cell, "PrivateUse1")
_kernels.impl("_thnn_fused_lstm_cell_backward_impl", _lstm_cell_backward, "PrivateUse1")
