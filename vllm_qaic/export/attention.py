"""The attention and mask functions that transformers calls while a decoder is traced."""

import contextlib
import inspect
from collections.abc import Callable, Iterator

import torch
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel, masking_utils

from vllm_qaic.export.latent import up_projection
from vllm_qaic.export.markers import mark, refuse_arguments
from vllm_qaic.export.swap import swapped
from vllm_qaic.graph import names
from vllm_qaic.graph.attention.kind import AttentionKind


@contextlib.contextmanager
def cached_attention(lm: PreTrainedModel) -> Iterator[None]:
    """Within this context, the model's attention is traced as marker nodes."""
    AttentionInterface.register(names.OWN_DOMAIN, attention)
    AttentionMaskInterface.register(names.OWN_DOMAIN, _mask)
    lm.set_attn_implementation(names.OWN_DOMAIN)
    # Positions that do not start at 0 would be taken for several sequences in one row.
    with (
        swapped(masking_utils, find_packed_sequence_indices=lambda _: None),
        swapped(masking_utils, chunked_overlay=_chunks),
        # Gemma 4 would cut its masks to the tokens that get logits, which here are all of them.
        swapped(lm.get_decoder(), missing_ok=True, _maybe_slice_kv_shared_inputs=_uncut),
    ):
        yield


def _uncut(*inputs: object, **_: object) -> tuple[object, ...]:
    return inputs[:4]


def attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    is_causal: bool | None = None,
    **others: object,
) -> tuple[torch.Tensor, None]:
    """Emit an attention marker, for transformers' AttentionInterface.

    The inputs are [batch, heads, tokens, size], and the result [batch, tokens, heads, size]. The
    cache is wired in after the trace.
    """
    if length := getattr(module, "encoder_length", None):
        refuse_arguments("Cross-attention", others | {"a mask": attention_mask})
        attended = mark(names.CROSS_ATTENTION, [query], scale=float(scaling or 0), length=length)
        return attended.transpose(1, 2), None
    window = getattr(attention_mask, "window", None)
    causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    is_odd = attention_mask is not None and window is None
    unmet = {
        "a mask that is not causal, sliding or chunked": is_odd,
        "is_causal=False": not causal,
    }
    refuse_arguments(f"The attention of {type(module).__name__}", others | unmet)
    scale = float(query.shape[-1] ** -0.5 if scaling is None else scaling)
    if scale_by_position := getattr(module, "scale_by_position", None):
        query = query * scale_by_position()
    up = up_projection(module)
    kind = AttentionKind(
        scale,
        window=(sliding_window or 0) if window is None else window,
        cap=float(softcap or 0),
        chunked=getattr(attention_mask, "chunked", False),
        sinks=s_aux is not None,
        latent=up is not None,
    )
    attended = mark(
        names.ATTENTION,
        [up.absorb(query) if up else query, key, value, *([] if s_aux is None else [s_aux])],
        (*query.shape[:3], value.shape[3]),
        **kind.attributes(),
    )
    # Some models view the result, as that of transformers' own functions allows.
    return (up.expand(attended) if up else attended).transpose(1, 2).contiguous(), None


def placeholder_mask(window: int | None, chunked: bool = False) -> torch.Tensor:
    """Make a mask whose attribute `window` is the window's length: 0 for none, None if unknown.

    A mask that the model derives from it lacks the attribute, and so is refused.
    """
    mask = torch.zeros(1, 1, 1, 1, device="meta")
    mask.window = window
    mask.chunked = chunked
    return mask


def _mask(
    mask_function: Callable[..., torch.Tensor], local_size: int | None = None, **_: object
) -> torch.Tensor:
    """Make a placeholder for a mask function, for transformers' AttentionMaskInterface."""
    window = local_size or 0
    chunked = _is_chunked(mask_function)
    # The dry run before the export has looked at every mask that is used.
    is_known = torch.compiler.is_exporting() or _is_causal(mask_function, window, chunked)
    return placeholder_mask(window if is_known else None, chunked)


def _is_chunked(mask_function: Callable[..., torch.Tensor]) -> bool:
    parts = inspect.getclosurevars(mask_function).nonlocals.get("mask_functions", ())
    return any(getattr(part, "chunked", False) for part in parts)


def _chunks(chunk_size: int, _: torch.Tensor) -> Callable[..., torch.Tensor]:
    """transformers' overlay of chunks, for rows with no left padding."""

    def same_chunk(*indices: torch.Tensor) -> torch.Tensor:
        return indices[2] // chunk_size == indices[3] // chunk_size

    vars(same_chunk)["chunked"] = True
    return same_chunk


def _is_causal(mask_function: Callable[..., torch.Tensor], window: int, chunked: bool) -> bool:
    keys = torch.tensor([0, 1, 2, window, window + 1, 2 * window, 2 * window + 1, 2**16])
    queries = keys[:, None]
    zero = torch.tensor(0)
    first = queries - (queries % window if chunked else (window or 2**17) - 1)
    expected = (keys <= queries) & (keys >= first)
    with contextlib.suppress(RuntimeError, IndexError):  # It reads a tensor of the run.
        return torch.equal(mask_function(zero, zero, queries, keys), expected)
    return False
