"""Every private name of torch and Triton that freebench looks up, and what goes unchecked without it.

A name counts as missing if it is gone, or if its parameters are no longer those that freebench passes or takes.
"""

import contextlib
import functools
import importlib.machinery
import inspect
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from .patches import patched


class Private(NamedTuple):
    module: str
    without: str
    """What then goes unchecked."""
    parameters: str | None = None
    """Their names. A final "..." stands for any others."""
    is_for_watch: bool = True


_HIGHER_ORDER = "torch.cond and flex_attention"
_REGIONS = "compiled regions"
_RECOMPILES = "functions that were compiled before the watch"
_SAVED = "tensors that are saved"
_TRIALS = "that a pipeline's first pass is only a trial"
_CHILDREN = "child processes that train"

NAMES = {
    "_parse_dispatch_key": Private("torch._C", _HIGHER_ORDER),
    "_HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS": Private("torch._ops", _HIGHER_ORDER),
    "_higher_order_ops": Private("torch._ops", _HIGHER_ORDER),
    "Module._call_impl": Private("torch.nn.modules.module", "the names of modules", "self args kwargs"),
    "_engine_run_backward": Private("torch.autograd", "the lines of backward passes", "..."),
    "Optimizer.profile_hook_step": Private("torch.optim.optimizer", "optimizers within optimizers", "func"),
    "_get_sequence_nr": Private("torch._C._autograd", "optimizers that are stepped once for each group"),
    "_disable_dynamo": Private("torch._compile", "the ends of compiled steps", "fn ..."),
    "DisableTorchFunction": Private("torch._C", f"{_SAVED}, and {_REGIONS}"),
    "_disable_current_modes": Private("torch.utils._python_dispatch", f"{_SAVED}, and {_REGIONS}", ""),
    "_DisableAutocast": Private("torch._C", _REGIONS),
    "_len_torch_dispatch_stack": Private("torch._C", "tensor subclasses"),
    "BackwardCFunction.__init__": Private("torch.autograd.function", "the backwards of autograd Functions"),
    "_update_default_pg": Private("torch.distributed.distributed_c10d", _CHILDREN, "pg"),
    "CUDAGraph.replay": Private("torch.cuda.graphs", "replays of CUDA graphs", "self"),
    "CUDAGraphTreeManager.run": Private("torch._inductor.cudagraph_trees", "compiled CUDA graphs", "self ..."),
    "cached_backends": Private("torch._dynamo.eval_frame", _RECOMPILES),
    "_callback_from_stance": Private("torch._dynamo.eval_frame", _RECOMPILES, "callback"),
    "_stance.stance": Private("torch._dynamo.eval_frame", _RECOMPILES),
    "compute_cache_size": Private("torch._dynamo.convert_frame", _RECOMPILES, "frame ..."),
    "_compile": Private("torch._dynamo.convert_frame", _REGIONS, "..."),
    "error_on_recompile": Private("torch._dynamo.config", _RECOMPILES),
    "donated_buffer": Private("torch._functorch.config", "the lines of NaNs in compiled backwards"),
    "FxGraphHashDetails.__init__": Private("torch._inductor.codecache", _REGIONS, "self gm ..."),
    "fx_codegen_and_compile": Private("torch._inductor.compile_fx", _REGIONS, "gm ..."),
    "_compile_fx_inner": Private("torch._inductor.compile_fx", _REGIONS, "..."),
    "CompiledFxGraph.__call__": Private("torch._inductor.output_code", _REGIONS, "self inputs"),
    "get_donated_idxs": Private("torch._inductor.utils", _REGIONS, ""),
    "codegen_config": Private("torch._inductor.config", "scripts for the compiler's faults"),
    "OpOverload": Private("torch._ops", _REGIONS),
    "PipelineScheduleSingle._initialize_stage": Private("torch.distributed.pipelining.schedules", _TRIALS, "self ..."),
    "PipelineScheduleMulti._initialize_stages": Private("torch.distributed.pipelining.schedules", _TRIALS, "self ..."),
    "Autotuner._bench": Private("triton.runtime.autotuner", "Triton kernels that are tuned", "self ..."),
    "InterpretedFunction.run": Private("triton.runtime.interpreter", "Triton kernels", "self ..."),
    "JITFunction.run": Private("triton.runtime.jit", "Triton kernels", "self ..."),
    "_get_default_store": Private(
        "torch.distributed.distributed_c10d", "a trace's collectives", "", is_for_watch=False
    ),
    "_world.pg_names": Private("torch.distributed.distributed_c10d", "a trace's collectives", is_for_watch=False),
    "_current_graph_task_id": Private("torch._C", "checkpointed modules", is_for_watch=False),
    "_amp_update_scale_": Private("torch", "steps that a loss scaler skips", is_for_watch=False),
    "_dispatch_get_all_op_names": Private("torch._C", "a record's operators", is_for_watch=False),
    "OpOverloadPacket": Private("torch._ops", "a record's operators", is_for_watch=False),
    "_VF": Private("torch", "msprobe's VF calls", is_for_watch=False),
}


@functools.lru_cache(256)
def _takes(function: Callable[..., object], parameters: str) -> bool:
    try:
        names = list(inspect.signature(function).parameters)
    except (TypeError, ValueError):
        return False
    expected = parameters.removesuffix("...").split()
    return (names[: len(expected)] if parameters.endswith("...") else names) == expected


def _owner(name: str) -> Any:
    module, (owner, _, _) = sys.modules.get(NAMES[name].module), name.rpartition(".")
    return getattr(module, owner, None) if owner else module


def find(name: str) -> Any:
    """None if it is missing, or its module has not been imported."""
    owner, parameters = _owner(name), NAMES[name].parameters
    found = None if owner is None else getattr(owner, name.rpartition(".")[2], None)
    return found if parameters is None or (callable(found) and _takes(found, parameters)) else None


def require(name: str) -> Any:
    """For work whose failure is counted, or is told to the user."""
    if (found := find(name)) is None:
        raise RuntimeError(f"{NAMES[name].module}.{name} has changed, and freebench needs it for {NAMES[name].without}")
    return found


def patch(name: str, around: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    """As `patched`; nothing if it is missing."""
    return contextlib.nullcontext() if find(name) is None else patched(_owner(name), name.rpartition(".")[2], around)


@functools.cache
def _has_file(package: str, module: str) -> bool:
    return importlib.machinery.PathFinder.find_spec(module, getattr(sys.modules[package], "__path__", [])) is not None


def _is_missing(name: str) -> bool:
    module = NAMES[name].module
    if module in sys.modules:
        is_loading = getattr(getattr(sys.modules[module], "__spec__", None), "_initializing", False)
        return find(name) is None and not is_loading
    while (package := module.rpartition(".")[0]) and package not in sys.modules:
        module = package
    return bool(package) and not _has_file(package, module)


def missing() -> dict[str, str]:
    """What a watch lacks by now: each name in full, with what goes unchecked."""
    return {
        f"{each.module}.{name}": each.without for name, each in NAMES.items() if each.is_for_watch and _is_missing(name)
    }


def is_in_backward() -> bool:
    current_task = find("_current_graph_task_id")
    return current_task is not None and current_task() != -1
