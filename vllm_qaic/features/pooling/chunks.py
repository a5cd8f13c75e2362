"""Prefill a decoder's long texts in chunks, so that memory grows with the length alone."""

import numpy as np

from vllm_qaic.backends.protocol import Run
from vllm_qaic.features.pooling.batches import Text
from vllm_qaic.graph.spec import ChunkedSpec
from vllm_qaic.runtime.batching.pack import pack_rows
from vllm_qaic.runtime.batching.row import Row


def chunk_runs(text: Text, spec: ChunkedSpec) -> list[Run]:
    """The runs that prefill one text, in order."""
    work, _ = pack_rows([Row(0, 0, list(text.tokens), True, spec.every_token)], spec)
    return [run for run in work if isinstance(run, Run)]


def join_chunks(outputs: list[np.ndarray], spec: ChunkedSpec) -> np.ndarray:
    """A text's hidden states from its runs' outputs: [tokens, width], or [width] for the last."""
    states = np.concatenate(outputs)
    return states if spec.every_token else states[-1]
