"""Let one run carry a prefill chunk and the decode rows, so that they share the weights.

Such a run has one token a row, and its first `chunk_rows` rows are the chunk. Only attention tells
them apart: it joins those rows into one, which reads its slot once. Other runs have one chunk row.
"""

from typing import TYPE_CHECKING

import onnx_ir as ir

from vllm_qaic.graph import names
from vllm_qaic.graph.editor import Editor, inputs_of
from vllm_qaic.graph.ops.attention import write_cache, written
from vllm_qaic.graph.ops.builder import Tensors, make_function
from vllm_qaic.graph.ops.functions import add_function

if TYPE_CHECKING:
    from onnxscript import TapeBuilder

_MIXED = "mixed"
_READER = "ReadingAttention"


def mix_batches(model: ir.Model) -> None:
    """Add the input `chunk_rows`. Of a chunk's rows, only the last gets logits."""
    from onnxscript import TapeBuilder

    editor = Editor(model, "mixed")
    chunk_rows = editor.add_input(names.CHUNK_ROWS, ir.DataType.INT64, [names.CHUNK_ROWS])
    layers = editor.nodes(names.ATTENTION)
    for identifier in {node.op_identifier() for node in layers}:
        reader = _without_writes(model.functions[identifier])
        add_function(model, reader)
        add_function(model, _mixed_attention(TapeBuilder(), reader))
    add_function(model, _select_tokens(TapeBuilder()))
    (select,) = editor.nodes(names.SELECT_TOKENS)
    for node in (*layers, select):
        node.overload = _mixed(node.overload)
        node.resize_inputs(len(node.inputs) + 1)
        node.replace_input_with(len(node.inputs) - 1, chunk_rows)

    # The list grows as it is walked.
    after = list(select.outputs)
    for value in after:
        if value.shape is not None:
            value.shape = ir.Shape([names.LOGITS_ROWS, *value.shape[1:]])
        after += (output for node in value.consumers() for output in node.outputs)
    editor.finish()


def _mixed(overload: str) -> str:
    return "_".join(filter(None, (overload, _MIXED)))


def _without_writes(attention: ir.Function) -> ir.Function:
    """A copy of any attention body that only reads the caches."""
    reader = attention.clone()
    reader.name = _READER
    while len(reader.outputs) > 1:
        reader.outputs.pop()
    for node in [node for node in reader if node.op_type == names.SCATTER]:
        node.outputs[0].replace_all_uses_with(inputs_of(node)[0])
        reader.remove(node, safe=True)
    return reader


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


def _mixed_attention(op: "TapeBuilder", reader: ir.Function) -> ir.Function:
    """Write the caches for all the rows, and then call `reader` for each of the two parts."""
    t = write_cache(op, reader.overload)
    t.chunk_rows = ir.Value()
    by_head = [getattr(t, name) for name in ("sinks", "slopes") if hasattr(t, name)]
    mask_type = ir.DataType.INT32 if names.ALIBI in reader.overload else ir.DataType.BOOL
    parts = _Parts(op, t)
    # The card cannot slice booleans.
    unread = op.Cast(t.unread, to=ir.DataType.INT32)
    hidden = op.Cast(t.hidden, to=ir.DataType.INT32)
    kinds = {name: ir.AttributeType.FLOAT for name in reader.attributes}
    kinds["window"] = ir.AttributeType.INT
    passed = {name: ir.RefAttr(name, name, kind) for name, kind in kinds.items()}

    results = []
    for by_token, by_row in ((parts.chunk, parts.last_row), (parts.others, parts.other_rows)):
        result = op.op(
            _READER,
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
    return make_function(
        op, t, names.ATTENTION, outputs, overload=_mixed(reader.overload), attributes=list(kinds)
    )
