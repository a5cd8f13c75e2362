"""Trace one layer of each kind, and copy its nodes for the others.

Tracing costs over a second a layer. Two layers are of one kind when a dry run shows them doing
the same operations on the same arguments, so nothing here knows any architecture.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import onnx_ir as ir
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from vllm_qaic.export.markers import mark
from vllm_qaic.export.swap import swapped
from vllm_qaic.graph import names
from vllm_qaic.graph.editor import Editor, inputs_of

_ENTER = "EnterLayer"
_OWN_INPUT = "LayerInput"
_LEAVE = "LeaveLayer"
_REPEAT = "RepeatLayer"

# A layer gives its hidden states, alone or first in a tuple.
_Output: TypeAlias = torch.Tensor | tuple[torch.Tensor | None, ...]
_Forward = Callable[..., _Output]


class _Recorder(TorchDispatchMode):
    """Records the operators that one call of a layer runs, in terms that do not name the layer."""

    def __init__(
        self, layer: torch.nn.Module, states: torch.Tensor, inputs: dict[int, torch.Tensor]
    ) -> None:
        super().__init__()
        own = [("states", states), *layer.named_parameters(), *layer.named_buffers()]
        own += [(f"argument {place}", tensor) for place, tensor in inputs.items()]
        self.own_places = list(inputs)
        # The ids of the tensors that the layer makes, and of those that it reads from elsewhere.
        self.made: set[int] = set()
        self.borrowed: set[int] = set()
        self._labels = {id(tensor): (name, tensor.shape) for name, tensor in own}
        # Holding every tensor keeps its id from being reused.
        self.held: list[object] = []
        self.steps: list[str] = []
        # How many entries follow the hidden states, if the layer gives a tuple.
        self.others: int | None = None

    def __torch_dispatch__(
        self,
        func: torch._ops.OpOverload,
        types: object,
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        result = func(*args, **(kwargs or {}))
        arguments = [
            self._labels.get(id(leaf), id(leaf)) if isinstance(leaf, torch.Tensor) else leaf
            for leaf in tree_leaves((args, kwargs))
        ]
        self.steps.append(f"{func}{arguments}")
        tensors = (leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor))
        self.borrowed.update(id(leaf) for leaf in tensors if id(leaf) not in self._labels)
        for index, leaf in enumerate(tree_leaves(result)):
            if id(leaf) not in self.borrowed:
                self.made.add(id(leaf))
            self._labels[id(leaf)] = (f"step {len(self.steps)}", index)
        self.held.append((args, kwargs, result))
        return result


class LayerStack:
    """A model's layers, set up so that a trace enters only the first of each kind."""

    def __init__(
        self, model: torch.nn.Module, layered: torch.nn.Module, dry_run: Callable[[], object]
    ) -> None:
        lists = (part for part in layered.modules() if isinstance(part, torch.nn.ModuleList))
        layers = next(lists, torch.nn.ModuleList())
        self._prefix = next((name for name, part in model.named_modules() if part is layers), "")
        forwards = [layer.forward for layer in layers]
        recorders: list[_Recorder] = []
        with contextlib.ExitStack() as swaps:
            for layer, forward in zip(layers, forwards, strict=True):
                swaps.enter_context(swapped(layer, forward=_recorded(layer, forward, recorders)))
            dry_run()
        if len(recorders) != len(layers):
            return  # A layer is used twice, or not at all.
        first_of_kind: dict[tuple[str, ...], int] = {}
        borrowed = {tensor for recorder in recorders for tensor in recorder.borrowed}
        for index, (layer, recorder) in enumerate(zip(layers, recorders, strict=True)):
            like = first_of_kind.setdefault(tuple(recorder.steps), index)
            # A layer that hands its keys and values to later ones has to run.
            like = index if recorder.made & borrowed else like
            layer.forward = _marked(forwards[index], index, like, recorder)

    def expand(self, editor: Editor, weight: Callable[[str, ir.Value], ir.Value]) -> list[ir.Value]:
        """Copy a traced layer's nodes to each layer like it, and remove the markers.

        `weight(name, like)` declares one of the copy's weights. Returns the values that enter each
        layer, and then the one that leaves the last.
        """
        entries = {_index(node): [node] for node in editor.nodes(_ENTER)}
        for node in editor.nodes(_OWN_INPUT):
            entries[_index(node)].append(node)
        exits = {_index(node): node for node in editor.nodes(_LEAVE)}
        bodies = {index: list(self._body(editor, entries[index], exits[index])) for index in exits}
        for index, body in bodies.items():
            for node in body:
                node.metadata_props[names.LAYER] = str(index)
        results = {index: inputs_of(node)[0] for index, node in exits.items()}
        for repeat in editor.nodes(_REPEAT):
            index = _index(repeat)
            like = repeat.attributes["like"].as_int()
            old = f"{self._prefix}.{like}."
            new = f"{self._prefix}.{index}."
            given = inputs_of(repeat)
            copies = {n.outputs[0]: given[n.attributes.get_int("input", 0)] for n in entries[like]}
            for node in bodies[like]:
                for value in inputs_of(node):
                    if value not in copies and self._is_weight(value, like):
                        copies[value] = weight(str(value.name).replace(old, new, 1), value)
                copy = _copy(node, copies, f"layer{index}/")
                copy.metadata_props[names.LAYER] = str(index)
                editor.graph.insert_before(repeat, copy)
            results[index] = copies[inputs_of(exits[like])[0]]
            editor.replace(repeat.outputs[0], results[index])
        # The optimiser drops a layer whose result nothing reads.
        is_whole = 0 in entries and sorted(results) == list(range(len(results)))
        between = (
            [inputs_of(entries[0][0])[0], *(results[at] for at in sorted(results))]
            if is_whole
            else []
        )
        for marker in itertools.chain(*entries.values(), exits.values()):
            if marker.outputs[0].is_graph_output():
                editor.replace(marker.outputs[0], editor.op("Identity", inputs_of(marker)[0]))
            else:
                marker.outputs[0].replace_all_uses_with(inputs_of(marker)[0])
        return between

    def _is_weight(self, value: ir.Value, index: int) -> bool:
        return value.producer() is None and str(value.name).startswith(f"{self._prefix}.{index}.")

    def _body(self, editor: Editor, entries: list[ir.Node], leave: ir.Node) -> Iterator[ir.Node]:
        """The nodes up to `leave` that depend on a layer's inputs or on its weights."""
        dependent = {entry.outputs[0] for entry in entries}
        for node in editor.graph:
            if node is leave:
                return
            if any(v in dependent or self._is_weight(v, _index(leave)) for v in inputs_of(node)):
                dependent.update(node.outputs)
                yield node


def _recorded(layer: torch.nn.Module, forward: _Forward, recorders: list[_Recorder]) -> _Forward:
    """Wrap a layer's `forward`, so that each call appends a recorder."""

    def record(hidden_states: torch.Tensor, *args: object, **kwargs: object) -> _Output:
        # A slice of one tensor for all layers, such as Gemma's per-layer input, is a layer's own.
        slices = {
            at: x for at, x in enumerate(args) if isinstance(x, torch.Tensor) and _is_slice(x)
        }
        with _Recorder(layer, hidden_states, slices) as recorder:
            result = forward(hidden_states, *args, **kwargs)
        recorder.others = None if isinstance(result, torch.Tensor) else len(result) - 1
        recorders.append(recorder)
        return result

    return record


def _is_slice(tensor: torch.Tensor) -> bool:
    base = tensor._base
    return tensor.is_floating_point() and base is not None and base.numel() > tensor.numel()


def _marked(forward: _Forward, index: int, like: int, recorder: _Recorder) -> _Forward:
    """Wrap a layer's `forward` between two markers, or skip it if it repeats layer `like`."""
    others = recorder.others
    places = recorder.own_places

    def trace(hidden_states: torch.Tensor, *args: Any, **kwargs: object) -> _Output:
        if like != index:
            own = [args[place] for place in places]
            states = mark(_REPEAT, [hidden_states, *own], index=index, like=like)
        else:
            given = list(args)
            for number, place in enumerate(places, 1):
                given[place] = mark(_OWN_INPUT, [args[place]], index=index, input=number)
            result = forward(mark(_ENTER, [hidden_states], index=index), *given, **kwargs)
            states = mark(_LEAVE, [result if others is None else result[0]], index=index)
        return states if others is None else (states, *[None] * others)

    return trace


def _index(marker: ir.Node) -> int:
    return marker.attributes["index"].as_int()


def _copy(node: ir.Node, copies: dict[ir.Value, ir.Value], scope: str) -> ir.Node:
    inputs = [None if value is None else copies.get(value, value) for value in node.inputs]
    outputs = [ir.Value(name=f"{scope}{v.name}", type=v.type, shape=v.shape) for v in node.outputs]
    copies.update(zip(node.outputs, outputs, strict=True))
    attributes = list(node.attributes.values())
    return ir.Node(
        node.domain, node.op_type, inputs, attributes, outputs=outputs, name=f"{scope}{node.name}"
    )
