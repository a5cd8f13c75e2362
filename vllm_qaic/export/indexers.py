"""Sparse attention, in a context so short that its indexer would select every token."""

import contextlib
import sys
from collections.abc import Iterator

import torch

from vllm_qaic.export.attention import placeholder_mask
from vllm_qaic.export.swap import swapped
from vllm_qaic.models.attention_kinds import indexed_modules


class _EveryToken(torch.nn.Module):
    """Stands for an indexer, and selects nothing in particular."""

    def forward(self, **_: object) -> None:
        """Give no indices."""


@contextlib.contextmanager
def dense_attention(decoder: torch.nn.Module) -> Iterator[None]:
    """Drop the decoder's indexers. Within this context, its masks are plainly causal.

    `check_attention` refuses a context in which that would change a result.
    """
    indexed = indexed_modules(decoder)
    for module in indexed:
        module.indexer = _EveryToken()
    makers = ("create_compression_mask", "build_attention_mask_from_topk") if indexed else ()
    causal = dict.fromkeys(makers, lambda *_, **__: placeholder_mask(0))
    with swapped(sys.modules[type(decoder).__module__], missing_ok=False, **causal):
        yield
