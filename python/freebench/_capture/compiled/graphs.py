"""Keeps the graph of each compiled region, as lines of plain PyTorch with the lines of source that they came from.

It is stored on inductor's own object, in built-in types, and so comes back from inductor's cache.
"""

import hashlib
import re
from collections.abc import Callable
from typing import Any, NamedTuple, TypedDict

import torch

from freebench._core import _torch
from freebench._core.failures import counting_failure
from freebench._core.markers import stack_markers
from freebench._core.opaque import Frame
from freebench._core.reproducer_scripts import literal

ATTRIBUTE = "_freebench_graph"
_VERSION = "3"  # of what is stored; it is part of the cache's key
_DRAWS = ("inductor_seeds", "inductor_lookup_seed", "inductor_random")
_LARGEST_CONSTANT = 1 << 20


class Statement(NamedTuple):
    name: str
    expression: str
    uses: list[str]
    frames: list[Frame]
    module: str | None

    @property
    def draws(self) -> bool:
        return self.expression.startswith("draws.")


class Graph(TypedDict):
    inputs: list[str]
    constants: dict[str, torch.Tensor]
    statements: list[tuple[Any, ...]]
    outputs: list[str | None]
    visible: list[int]
    """The other outputs are saved for backward."""
    updates: list[tuple[int, str]]
    """An input, and the value that is written into it at the end."""
    is_backward: bool
    is_inference: bool
    reuses_inputs: bool
    """As scratch memory."""
    refusal: str
    """What it holds that must not run again, if anything."""


class _RefusalError(Exception):
    pass


def _frames_of(node: torch.fx.Node) -> list[Frame]:
    found = re.findall(r'File "(.+)", line (\d+), in (.+)', node.meta.get("stack_trace") or "")
    return [(file, int(line), function) for file, line, function in found if stack_markers().is_users(file)]


def _module_of(node: torch.fx.Node) -> str | None:
    """Its path below the module or function that was compiled."""
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack")
    if not stack:
        return None
    path = re.sub(r"^[LG]\[[^]]*\]|\._modules", "", list(stack.values())[-1][0])
    return ".".join(re.findall(r"\w+", path))


def _in_graph(value: Any) -> str | None:
    if isinstance(value, torch.fx.Node):
        return f"{value.name}_"
    return f"dtype({value})" if isinstance(value, torch.dtype) and value.is_floating_point else None


def _text_of(value: Any) -> str:
    try:
        return literal(value, _in_graph)
    except TypeError:
        raise _RefusalError("other operators") from None


def _function_of(node: torch.fx.Node) -> str:
    target: Any = node.target
    if not isinstance(target, _torch.require("OpOverload")):
        module = str(getattr(target, "__module__", "")).lstrip("_")
        if module in ("operator", "math") or (module == "torch" and target.__name__.startswith("sym_")):
            return f"{module}.{target.__name__}"
        raise _RefusalError("other operators")
    name = target._opname
    if target.namespace not in ("aten", "prims") or target._schema.is_mutable:
        raise _RefusalError("collectives" if "c10d" in target.namespace else "other operators")
    if name in _DRAWS and node.meta["val"].device.type == "cpu":
        return f"draws.{name}"
    given = dict(zip((each.name for each in target._schema.arguments), node.args, strict=False)) | dict(node.kwargs)
    has_no_dropout = "attention" in name and not given.get("dropout_p")
    if (torch.Tag.nondeterministic_seeded in target.tags and not has_no_dropout) or name.startswith("inductor_rand"):
        raise _RefusalError("random numbers")
    return str(target)


def _expression_of(node: torch.fx.Node) -> str:
    if node.target is torch.ops.prims.convert_element_type.default:
        return f"aten._to_copy.default({_text_of(node.args[0])}, dtype={_text_of(node.args[1])})"
    if node.target in (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default):
        # Inductor chooses its own layouts, also for what forward saves.
        return f"aten.reshape.default({', '.join(map(_text_of, node.args))})"
    arguments = [*map(_text_of, node.args), *(f"{key}={_text_of(each)}" for key, each in node.kwargs.items())]
    return f"{_function_of(node)}({', '.join(arguments)})"


def _add(node: torch.fx.Node, graph: Graph) -> None:
    name = _text_of(node)
    if node.op == "placeholder":
        graph["inputs"].append(name)
    elif node.op == "get_attr":
        constant = getattr(node.graph.owning_module, str(node.target))
        if type(constant) is not torch.Tensor or constant.numel() > _LARGEST_CONSTANT:
            raise _RefusalError("other operators")
        graph["constants"][name] = constant
    elif node.op == "output":
        outputs: Any = node.args[0]
        graph["outputs"] = [_text_of(each) if isinstance(each, torch.fx.Node) else None for each in outputs]
        graph["visible"] = list(node.meta.get("user_visible_output_idxs", range(len(outputs))))
    elif node.target is torch.ops.aten.copy_.default and _text_of(node.args[0]) in graph["inputs"] and not node.users:
        graph["updates"].append((graph["inputs"].index(_text_of(node.args[0])), _text_of(node.args[1])))
    else:
        uses = [_text_of(each) for each in node.all_input_nodes]
        graph["statements"].append((name, _expression_of(node), uses, _frames_of(node), _module_of(node)))


def _donated_inputs() -> list[int]:
    return _torch.require("get_donated_idxs")() or []


def keep_graph(original: Callable[..., Any], module: torch.fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
    """Around inductor's own passes, which change the graph in place."""
    graph = Graph(
        inputs=[],
        constants={},
        statements=[],
        outputs=[],
        visible=[],
        updates=[],
        is_backward=bool(kwargs.get("is_backward")),
        is_inference=bool(kwargs.get("is_inference")),
        reuses_inputs=True,
        refusal="a graph that could not be read",
    )
    with counting_failure("compiled graphs"):
        graph["reuses_inputs"] = graph["is_backward"] and bool(_donated_inputs())
        try:
            for node in module.graph.nodes:
                _add(node, graph)
            graph["refusal"] = ""
        except _RefusalError as refusal:
            graph["refusal"] = str(refusal)
    compiled = original(module, *args, **kwargs)
    with counting_failure("compiled graphs"):
        setattr(compiled, ATTRIBUTE, graph)
    return compiled


def key_by_source_lines(original: Callable[..., None], key: Any, module: Any, *args: Any, **kwargs: Any) -> None:
    """So that the cache gives back neither a region without its graph, nor one with the lines of an earlier edit."""
    original(key, module, *args, **kwargs)
    with counting_failure("compiled graphs"):
        places = [(_frames_of(node), _module_of(node)) for node in module.graph.nodes] if module is not None else []
        key.freebench = _VERSION + hashlib.sha256(ascii([places, _donated_inputs()]).encode()).hexdigest()
