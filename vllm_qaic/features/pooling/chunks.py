"""Prefill a decoder's long texts in chunks, so that memory grows with the length alone."""

import numpy as np
from transformers import PreTrainedConfig

from vllm_qaic.backends.protocol import ChunkedSpec, Run, Shape
from vllm_qaic.config import QaicConfig
from vllm_qaic.features.pooling.batches import Text
from vllm_qaic.models.architectures import is_listed
from vllm_qaic.models.size import ModelSize
from vllm_qaic.planner.shapes import DEFAULT_CHUNK
from vllm_qaic.runtime.batching.pack import pack_rows
from vllm_qaic.runtime.batching.row import Row

# A card computes attention over a shape's whole context, so short texts get shorter ones.
_CONTEXTS = (512, 2048, 8192)


def can_chunk(config: PreTrainedConfig, size: ModelSize) -> bool:
    """Whether the model is a dense, causal decoder whose graph with a KV cache is tested."""
    is_plain = not (size.latent_size or size.experts or size.state_per_slot)
    is_bidirectional = getattr(config, "use_bidirectional_attention", False)
    is_causal = getattr(config, "is_causal", True) and not is_bidirectional
    return is_plain and is_causal and is_listed(config)


def chunked_spec(config: QaicConfig, length: int, vocab_size: int, only_last: bool) -> ChunkedSpec:
    """A program of one slot. With `only_last`, just a text's last hidden state comes back."""
    chunk = min(max(config.prefill_seq_len or DEFAULT_CHUNK, 2), length)
    contexts = [*(context for context in _CONTEXTS if chunk <= context < length), length]
    shapes = [Shape(1, chunk, 1 if only_last else chunk, context) for context in contexts]
    if not only_last:
        # For a chunk of one token, and for the probe of a card.
        shapes.append(Shape(1, chunk, 1, length))
    return ChunkedSpec(length, 1, tuple(shapes), config.mxfp6, vocab_size=vocab_size)


def chunk_runs(text: Text, spec: ChunkedSpec) -> list[Run]:
    """The runs that prefill one text, in order."""
    work, _ = pack_rows([Row(0, 0, list(text.tokens), True, spec.every_token)], spec)
    return [run for run in work if isinstance(run, Run)]


def join_chunks(outputs: list[np.ndarray], spec: ChunkedSpec) -> np.ndarray:
    """A text's hidden states from its runs' outputs: [tokens, width], or [width] for the last."""
    states = np.concatenate(outputs)
    return states if spec.every_token else states[-1]
