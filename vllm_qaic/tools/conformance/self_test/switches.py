"""Probes of the graphs that no card has shown, and that are off until a user asks for them."""

import numpy as np

from vllm_qaic.backends.paged import PagedDevice
from vllm_qaic.graph.passes.pages import Pages
from vllm_qaic.graph.shape import Shape
from vllm_qaic.tools.conformance.self_test.bench import (
    CHUNK,
    CONTEXT,
    PLAIN_SPEC,
    SLOTS,
    Bench,
    compare,
    feed,
    plain_with,
)

_BLOCK = 16


def paged_kv(bench: Bench) -> str:
    """Check two sequences that lie scattered in the pool, and share their first block."""
    device = bench.device(plain_with(Pages(9, _BLOCK, CONTEXT)))
    assert isinstance(device, PagedDevice)
    device.block_tables[:2] = [[5, 2, 8, 1], [5, 7, 3, 4]]
    first = bench.text(CONTEXT)
    texts = [first, first[:_BLOCK] + bench.text(CONTEXT - _BLOCK)]
    prompt = 2 * _BLOCK + 5
    actual = [feed(device, [(0, 0, first[:prompt]), (1, _BLOCK, texts[1][_BLOCK:prompt])])]
    for at in range(prompt, CONTEXT):
        actual.append(feed(device, [(slot, at, [text[at]]) for slot, text in enumerate(texts)]))
    expected = [bench.expected(text)[prompt - 1 :] for text in texts]
    return compare(np.stack(actual, axis=1), np.stack(expected), bench.tolerance)


def mixed_batches(bench: Bench) -> str:
    """Check a prompt whose chunks, the last of them short, run beside two decode rows."""
    mixed = Shape(CHUNK + SLOTS - 1, 1, chunk_rows=CHUNK)
    device = bench.device(plain_with(shapes=(*PLAIN_SPEC.shapes, mixed)))
    prompt = bench.text(2 * CHUNK + 5)
    others = {slot: bench.text(CHUNK + 3) for slot in (0, 3)}
    feed(device, [(slot, 0, text[:CHUNK]) for slot, text in others.items()])
    actual = []
    expected = []
    for at, start in enumerate(range(0, len(prompt), CHUNK), CHUNK):
        rows = [(slot, at, [text[at]]) for slot, text in others.items()]
        actual += list(feed(device, [*rows, (2, start, prompt[start : start + CHUNK])]))
        expected += [bench.expected(text)[at] for text in others.values()]
        expected.append(bench.expected(prompt[: start + CHUNK])[-1])
    return compare(np.stack(actual), np.stack(expected), bench.tolerance)


PROBES = {
    "paged_kv matches transformers": paged_kv,
    "mixed_batches match transformers": mixed_batches,
}
