"""Attention with ALiBi, whose modules in transformers do not use its attention interface."""

import functools
from collections.abc import Callable

import torch

from vllm_qaic.errors import UnsupportedError
from vllm_qaic.export.markers import mark
from vllm_qaic.graph import names
from vllm_qaic.graph.attention.kind import AttentionKind


def mark_alibi(model: torch.nn.Module) -> None:
    """Make each attention module of BLOOM's or MPT's layout emit a marker when it is traced."""
    forwards: dict[str, Callable[..., object]] = {
        "BloomAttention": _head_by_head,
        "MptAttention": _part_by_part,
    }
    for module in model.modules():
        if forward := forwards.get(type(module).__name__):
            module.register_buffer("slopes", _slopes(module.hidden_size // module.head_dim))
            module.forward = functools.partial(forward, module)


def _slopes(heads: int) -> torch.Tensor:
    """A geometric series down to 1/256. Heads beyond a power of two fall between its terms."""
    whole = 1 << (heads.bit_length() - 1)
    steps = torch.cat([torch.arange(whole) + 1.0, torch.arange(heads - whole) + 0.5])
    return 2 ** (-8 * steps / whole)


def _head_by_head(
    module: torch.nn.Module, states: torch.Tensor, residual: torch.Tensor, **_: object
) -> tuple[torch.Tensor, None]:
    """For a projection that gives the query, key and value of one head, then those of the next."""
    if module.slow_but_exact and module.pretraining_tp > 1:
        raise UnsupportedError("slow_but_exact is not implemented. Unset it with hf_overrides.")
    fused = module.query_key_value(states).unflatten(2, (-1, 3 * module.head_dim))
    attended = _attend(module, fused.chunk(3, dim=3), module.inv_norm_factor)
    return residual + module.dense(attended), None


def _part_by_part(
    module: torch.nn.Module, states: torch.Tensor, **_: object
) -> tuple[torch.Tensor, None]:
    """For a projection that gives all the queries, then all the keys, then all the values."""
    fused = module.Wqkv(states)
    if limit := module.clip_qkv:
        fused = fused.clamp(-limit, limit)
    parts = fused.unflatten(2, (-1, module.head_dim)).chunk(3, dim=2)
    return module.out_proj(_attend(module, parts, module.softmax_scale)), None


def _attend(module: torch.nn.Module, parts: tuple[torch.Tensor, ...], scale: float) -> torch.Tensor:
    """Turn queries, keys and values [batch, tokens, heads, size] into [batch, tokens, width]."""
    inputs = [*(part.transpose(1, 2) for part in parts), module.slopes]
    attributes = AttentionKind(float(scale), alibi=True).attributes()
    return mark(names.ATTENTION, inputs, None, **attributes).transpose(1, 2).flatten(2)
