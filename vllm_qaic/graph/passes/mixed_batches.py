"""Let one run carry a prefill chunk and the decode rows, so that they share the weights.

Such a run has one token a row, and its first `chunk_rows` rows are the chunk. Only attention tells
them apart: it joins those rows into one, which reads its slot once. Other runs have one chunk row.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import onnx_ir as ir

from vllm_qaic.graph import names
from vllm_qaic.graph.attention.bodies import write_cache, written
from vllm_qaic.graph.attention.kind import AttentionKind
from vllm_qaic.graph.attention.markers import BatchLayout, attention_layers
from vllm_qaic.graph.editor import Editor, inputs_of, values_after
from vllm_qaic.graph.ops.builder import Tensors, make_function, new_tape
from vllm_qaic.graph.ops.functions import add_function
from vllm_qaic.graph.passes.base import Pass, Phase
from vllm_qaic.graph.shape import CHUNK_ROWS, Shape

if TYPE_CHECKING:
    from onnxscript import TapeBuilder

_MIXED = "mixed"


@dataclass(frozen=True)
class MixedBatches(Pass):
    """The length of `chunk_rows` is how many of a run's first rows are one prefill chunk."""

    phase = Phase.FORMS
    shown = None

    def symbols(self, shape: Shape) -> dict[str, int]:
        """That length, and how many rows get logits."""
        return {CHUNK_ROWS: shape.chunk_rows, names.LOGITS_ROWS: shape.sequences}

    def apply(self, model: ir.Model) -> None:
        """Choose the layout for attention, and give logits to only the last of a chunk's rows."""
        editor = Editor(model, "mixed")
        chunk_rows = editor.add_input(CHUNK_ROWS, ir.DataType.INT64, [CHUNK_ROWS])
        for layer in attention_layers(editor):
            layer.layout = BatchLayout(_mixed_attention, (chunk_rows,))
        (select,) = editor.nodes(names.SELECT_TOKENS)
        add_function(model, _select_tokens(new_tape()))
        select.overload = _MIXED
        editor.connect(select, [*inputs_of(select), chunk_rows])
        for value, shape in values_after(select):
            value.shape = ir.Shape([names.LOGITS_ROWS, *shape[1:]])


def _select_tokens(op: "TapeBuilder") -> ir.Function:
    t = Tensors("states", "offsets", "chunk_rows")
    one = op.Constant(value_ints=[1])
    selected = op.op(names.SELECT_TOKENS, t.states, t.offsets, _domain=names.OWN_DOMAIN)
    t.kept = op.Slice(selected, op.Sub(op.Shape(t.chunk_rows), one), op.Shape(t.states, end=1))
    return make_function(op, t, names.SELECT_TOKENS, [t.kept], overload=_MIXED)


class _Parts:
    """Cuts a run's tensors into the chunk's part and the other rows' part.

    No tensor may be empty, so the second part begins with the chunk's last row, whose result is
    dropped. If that is all it has, it is cut to one token.
    """

    def __init__(self, op: "TapeBuilder", t: Tensors) -> None:
        self._op = op
        self.zero = op.Constant(value_ints=[0])
        self.one = op.Constant(value_ints=[1])
        self.any = op.Constant(value_ints=[-1])
        self.rows = op.Shape(t.query, end=1)
        self.tokens = op.Shape(t.query, start=2, end=3)
        self.chunk_rows = op.Shape(t.chunk_rows)
        self.last = op.Sub(self.chunk_rows, self.one)
        self._other_tokens = op.Where(op.Greater(self.rows, self.chunk_rows), self.tokens, self.one)

    def chunk(self, x: ir.Value) -> ir.Value:
        """[rows, heads, tokens, width] as [1, heads, all the chunk's tokens, width]."""
        op = self._op
        sizes = (self.one, op.Shape(x, start=1, end=2), self.any, op.Shape(x, start=3))
        by_head = op.Transpose(op.Slice(x, self.zero, self.chunk_rows), perm=[1, 0, 2, 3])
        return op.Reshape(by_head, op.Concat(*sizes, axis=0))

    def last_row(self, x: ir.Value) -> ir.Value:
        """The chunk's last row, which reads all that the chunk does."""
        return self._op.Slice(x, self.last, self.chunk_rows)

    def other_rows(self, x: ir.Value) -> ir.Value:
        """The second part's rows."""
        return self._op.Slice(x, self.last, self.rows)

    def others(self, x: ir.Value) -> ir.Value:
        """The second part of [rows, heads, tokens, width]."""
        axis = self._op.Constant(value_ints=[2])
        return self._op.Slice(self.other_rows(x), self.zero, self._other_tokens, axis)

    def join(self, chunk: ir.Value, others: ir.Value) -> ir.Value:
        """Put the two parts' results back into the run's rows."""
        op = self._op
        heads = op.Shape(chunk, start=1, end=2)
        sizes = op.Concat(heads, self.chunk_rows, self.tokens, self.any, axis=0)
        first = op.Transpose(op.Reshape(chunk, sizes), perm=[1, 0, 2, 3])
        second = op.Expand(others, op.Concat(self.tokens, self.one, axis=0))
        rows = op.Range(op.Squeeze(self.zero), op.Squeeze(self.rows), op.Squeeze(self.one))
        is_other = op.Cast(op.Greater(rows, self.last), to=ir.DataType.INT64)
        return op.Gather(op.Concat(first, second, axis=0), op.Add(rows, is_other))


def _mixed_attention(kind: AttentionKind, reader: ir.Function) -> ir.Function:
    """Write the caches for all the rows, and then call `reader` for each of the two parts."""
    op = new_tape()
    t = write_cache(op, kind)
    t.chunk_rows = ir.Value()
    by_head = [getattr(t, name) for name in ("sinks", "slopes") if hasattr(t, name)]
    mask_type = ir.DataType.INT32 if kind.alibi else ir.DataType.BOOL
    parts = _Parts(op, t)
    # The card cannot slice booleans.
    unread = op.Cast(t.unread, to=ir.DataType.INT32)
    hidden = op.Cast(t.hidden, to=ir.DataType.INT32)
    types = {name: ir.AttributeType.FLOAT for name in reader.attributes}
    types["window"] = ir.AttributeType.INT
    passed = {name: ir.RefAttr(name, name, types[name]) for name in types}

    results = []
    for by_token, by_row in ((parts.chunk, parts.last_row), (parts.others, parts.other_rows)):
        result = op.op(
            reader.name,
            *map(by_token, (t.query, t.key, t.value)),
            *(written(t) or (t.past_key, t.past_value)),
            *map(by_row, (t.batch_index, t.write_at, t.read_at)),
            t.read_count,
            op.Cast(by_row(unread), to=ir.DataType.BOOL),
            op.Cast(by_token(hidden), to=mask_type),
            *by_head,
            _domain=names.OWN_DOMAIN,
            **passed,
        )
        result.producer().overload = reader.overload
        results.append(result)
    t.attended = parts.join(*results)
    outputs = [t.attended, *written(t)]
    overload = f"{_MIXED}_{kind.body_name}_from_{reader.overload}"
    return make_function(op, t, names.ATTENTION, outputs, overload=overload, attributes=list(types))
