"""Replacements for the functions through which a hybrid's layers see earlier tokens.

transformers names them alike in every model that has them, so that kernels can replace them.
"""

import contextlib
import sys

import onnx_ir as ir
import torch
from transformers import PreTrainedModel
from transformers.activations import ACT2FN

from vllm_qaic.errors import UnsupportedError
from vllm_qaic.export.markers import mark, refuse_arguments
from vllm_qaic.export.swap import swapped
from vllm_qaic.graph import names
from vllm_qaic.models.architectures import text_config
from vllm_qaic.models.recurrent import (
    convolutions,
    layers_without_attention,
    recurrences,
    recurrent_layers,
)


def retained_recurrences(decoder: torch.nn.Module) -> contextlib.AbstractContextManager[None]:
    """Within this context, the decoder's convolutions and scans are traced as marker nodes."""
    return swapped(
        sys.modules[type(decoder).__module__],
        missing_ok=True,
        causal_conv1d_fn=_convolve,
        torch_chunk_gated_delta_rule=_gated_delta,
        chunk_kimi_delta_attention=_gated_delta,
        mamba2_chunk_scan=_mamba2,
        mamba_selective_scan=_mamba,
    )


def _refuse(caller: str, arguments: dict[str, object]) -> None:
    # A hybrid's layer may hand RoPE's angles to whichever mixer it has.
    refuse_arguments(caller, arguments | {"position_embeddings": None})


def _convolve(
    states: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    activation: str | None = None,
    **others: object,
) -> torch.Tensor:
    """Emit a CausalConv marker for `states` [batch, channels, tokens]."""
    _refuse("The convolution", others)
    result = mark(names.CONVOLUTION, [states.transpose(1, 2), weight.T])
    result = result if bias is None else result + bias
    return (ACT2FN[activation](result) if activation else result).transpose(1, 2)


def _gated_delta(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    use_qk_l2norm_in_kernel: bool = False,
    **others: object,
) -> tuple[torch.Tensor, None]:
    """Emit a Recurrence marker with the delta rule. Inputs are [batch, tokens, heads, ...].

    The decay `g` is one number for a head, or one for each element of its key.
    """
    _refuse("The gated delta rule", others)
    if use_qk_l2norm_in_kernel:
        query = _unit_length(query)
        key = _unit_length(key)
    query, key = (_for_each_head(x, value) for x in (query * query.shape[-1] ** -0.5, key))
    inputs = [query, key, value, g if g.ndim == key.ndim else g[..., None], beta[..., None]]
    return mark(names.RECURRENCE, inputs, value.shape), None


def _unit_length(x: torch.Tensor) -> torch.Tensor:
    """L2-normalise the last axis as an RMS norm: one node, whose steps would underflow fp16."""
    width = x.shape[-1]
    weight = torch.full((width,), width**-0.5, device=x.device)
    return weight * (x * (x.pow(2).mean(-1, keepdim=True) + 1e-6 / width).rsqrt())


def _mamba2(
    states: torch.Tensor,
    dt: torch.Tensor,
    A: torch.Tensor,
    B: torch.Tensor,
    C: torch.Tensor,
    chunk_size: int,
    D: torch.Tensor,
    dt_bias: torch.Tensor,
    dt_softplus: bool,
    dt_limit: tuple[float, float] = (0.0, torch.inf),
    **others: object,
) -> torch.Tensor:
    """Emit a Recurrence marker for Mamba 2: C is the query, B the key, and no delta rule."""
    _refuse("The Mamba 2 scan", others)
    step = torch.nn.functional.softplus(dt + dt_bias) if dt_softplus else dt + dt_bias
    step = step.clamp(dt_limit[0], None if dt_limit[1] == torch.inf else dt_limit[1])[..., None]
    inputs = [_for_each_head(C, states), _for_each_head(B, states), states * step]
    return mark(names.RECURRENCE, [*inputs, step * A[:, None]], states.shape) + D[:, None] * states


def _mamba(
    states: torch.Tensor,
    dt: torch.Tensor,
    A: torch.Tensor,
    B: torch.Tensor,
    C: torch.Tensor,
    D: torch.Tensor,
    z: torch.Tensor,
    delta_bias: torch.Tensor,
    delta_softplus: bool,
    use_mambapy: bool = False,
    use_associative_scan: bool = False,
    **others: object,
) -> torch.Tensor:
    """Emit a SelectiveScan marker for Mamba, whose tensors are [batch, width, tokens].

    The two `use_` flags choose among transformers' ways to the same result.
    """
    _refuse("The Mamba scan", others)
    x, step, key, query, gate = (tensor.transpose(1, 2) for tensor in (states, dt, B, C, z))
    step = torch.nn.functional.softplus(step + delta_bias) if delta_softplus else step + delta_bias
    scanned = mark(names.SELECTIVE_SCAN, [query, key, x * step, step, A.T], x.shape)
    return (torch.nn.functional.silu(gate) * (scanned + D * x)).transpose(1, 2)


def _for_each_head(shared: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Repeat [batch, tokens, groups, width] along axis 2, for each head of `values`."""
    repeats = values.shape[2] // shared.shape[2]
    return shared[:, :, :, None].expand(-1, -1, -1, repeats, -1).flatten(2, 3)


def require_state_in_each_layer(model: ir.Model, lm: PreTrainedModel) -> None:
    """Refuse a traced decoder in which a layer has left no marker."""
    kinds = [node.op_type for node in model.graph]
    text = text_config(lm.config)
    decoder = lm.get_decoder()
    # A layer that looks back in some other way would forget all but the tokens of one run.
    needed: dict[tuple[str, ...], int] = {
        (names.ATTENTION,): text.num_hidden_layers - layers_without_attention(text)
    }
    if recurrent_layers(text):
        needed[names.CONVOLUTION,] = max(recurrent_layers(text), len(convolutions(decoder)))
        needed[names.RECURRENCE, names.SELECTIVE_SCAN] = len(recurrences(decoder))
    if any(sum(map(kinds.count, markers)) < count for markers, count in needed.items()):
        raise UnsupportedError(
            f"In this release of transformers, {type(lm).__name__} has layers that do not use "
            "its attention interface or its shared recurrent functions."
        )
