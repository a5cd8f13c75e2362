"""Time a program's runs on a card."""

import statistics
from time import perf_counter

import numpy as np

from vllm_qaic.backends.paged import with_slots
from vllm_qaic.backends.protocol import Device
from vllm_qaic.graph.shape import Shape
from vllm_qaic.runtime.batching.pack import padded_run
from vllm_qaic.runtime.batching.row import Row

_REPEATS = 7
# Every model has so many tokens. Different ones choose different experts.
_TOKENS = 64


def run_seconds(device: Device, shape: Shape) -> float:
    """The median time of a run whose rows all end at the end of the shape's context."""
    spec = device.spec
    random = np.random.default_rng(0)
    lengths = [max(shape.seq_len, shape.chunk_rows), *[shape.seq_len] * (shape.sequences - 1)]
    rows = [
        Row(slot, spec.context_len(shape) - n, random.integers(_TOKENS, size=n).tolist(), True)
        for slot, n in enumerate(lengths)
    ]
    run = padded_run(rows, spec, shape)
    device = with_slots(device)
    seconds = []
    for _ in range(_REPEATS):
        started = perf_counter()
        device.run([run])
        seconds.append(perf_counter() - started)
    return statistics.median(seconds)
