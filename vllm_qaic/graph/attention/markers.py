"""The attention markers of a graph, and what the passes have chosen for each."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir

from vllm_qaic.graph import names
from vllm_qaic.graph.attention.addressing import SLOTS, Addressing
from vllm_qaic.graph.attention.kind import AttentionKind
from vllm_qaic.graph.editor import Editor, inputs_of, static_dim

# A marker's attribute: the number in the names of its caches.
_NUMBER = "number"
_META = "attention"


class BatchLayout(NamedTuple):
    """For runs in which a row is not simply a sequence."""

    # Builds the layer's body, from its kind and a body that only reads the caches.
    body: Callable[[AttentionKind, ir.Function], ir.Function]
    # What that takes after the usual inputs.
    inputs: Sequence[ir.Value]


@dataclass
class AttentionLayer:
    """One marker. Passes set its choices, and `lower_attention` carries them out."""

    node: ir.Node
    kind: AttentionKind
    number: int
    # Its sinks or its slopes, if it has either.
    by_head: Sequence[ir.Value]
    addressing: Addressing = SLOTS
    # In how many blocks it reads its keys.
    blocks: int = 1
    # Above 1, a run has one row, and so many groups of heads take the place of the rows.
    groups: int = 1
    layout: BatchLayout | None = None
    # The graph's inputs for its keys and values, once it is lowered.
    caches: Sequence[ir.Value] = ()

    @property
    def projections(self) -> list[ir.Value]:
        """The run's queries, keys and values, each [batch, heads, tokens, size]."""
        return inputs_of(self.node)[:3]

    def replace_keys_and_values(self, key: ir.Value, value: ir.Value) -> None:
        """Make it cache these instead."""
        self.node.replace_input_with(1, key)
        self.node.replace_input_with(2, value)


def attention_layers(editor: Editor) -> list[AttentionLayer]:
    """The graph's attention layers, in order. Every call gives the same objects."""
    nodes = editor.nodes(names.ATTENTION)
    for node in nodes:
        if _META not in node.meta:
            number = node.attributes[_NUMBER].as_int()
            by_head = inputs_of(node)[3:]
            node.meta[_META] = AttentionLayer(node, AttentionKind.of(node), number, by_head)
    return [node.meta[_META] for node in nodes]


def number_markers(editor: Editor, looks_ahead: Callable[[int], bool]) -> None:
    """Complete the markers with what only the whole traced graph shows.

    `looks_ahead` says, given a layer's window, whether it heeds the input `lookahead`.
    """
    numbers: dict[tuple[object, ...], int] = {}
    for node in editor.nodes(names.ATTENTION):
        _, key, value, *_ = inputs_of(node)
        kind = AttentionKind.of(node)
        # Layers share a cache if they attend over the very same tensors, with the same window.
        cached = (key, value, kind.window)
        kind = kind._replace(
            uneven=not kind.latent and static_dim(key, 3) != static_dim(value, 3),
            shared=cached in numbers,
            looks_ahead=looks_ahead(kind.window) and editor.has_input(names.LOOKAHEAD),
        )
        attributes = kind.attributes() | {_NUMBER: numbers.setdefault(cached, len(numbers))}
        for attribute in ir.convenience.convert_attributes(attributes):
            node.attributes[attribute.name] = attribute
