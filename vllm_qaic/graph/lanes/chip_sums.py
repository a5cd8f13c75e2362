"""Sum the chips' results with Adds. On a card, a ReduceSum of that axis ends on one core."""

import itertools

import onnx_ir as ir

from vllm_qaic.graph.editor import Editor


def add_chips(editor: Editor, parts: ir.Value, chips: int) -> ir.Value:
    """Turn [chips, tokens, width] into [1, tokens, width], by adding them in pairs."""
    if chips == 1:
        return parts
    terms = [editor.slice(parts, chip, chip + 1, axis=0) for chip in range(chips)]
    while len(terms) > 1:
        pairs = zip(terms[::2], terms[1::2], strict=False)
        terms = [*(editor.op("Add", *pair) for pair in pairs), *terms[len(terms) // 2 * 2 :]]
    return terms[0]


def token_tiles(
    editor: Editor, data: ir.Value, axis: int, tokens: ir.Value, count: int
) -> list[ir.Value]:
    """Cut an axis of the length `tokens` [1] into `count` tiles, which different cores can take."""
    op = editor.op
    multiples = (op("Mul", tokens, editor.integers(tile)) for tile in range(count + 1))
    bounds = [op("Div", multiple, editor.integers(count)) for multiple in multiples]
    return [editor.slice(data, *pair, axis=axis) for pair in itertools.pairwise(bounds)]
