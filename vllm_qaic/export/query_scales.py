"""Queries that are scaled by their position, from a table. fp16 cannot hold a large position."""

import contextlib
import sys
from collections.abc import Iterator

import torch

from vllm_qaic.export.swap import swapped

# The name of the table, which is a buffer of the decoder.
_TABLE = "query_scales"
# Ministral 3 and its kin give this function the positions.
_FUNCTION = "get_llama_4_attn_scale"
# Llama 4 counts from the start of the run, and so is switched off and scaled by `attention`.
_SWITCH = "attn_temperature_tuning"


def tabulate_query_scales(decoder: torch.nn.Module, positions: int) -> None:
    """Give a decoder that scales its queries a table of [positions, 1]."""
    every = torch.arange(positions)
    if function := getattr(sys.modules[type(decoder).__module__], _FUNCTION, None):
        rope = decoder.config.rope_parameters
        period = rope["original_max_position_embeddings"]
        scales = function(every[None], rope["llama_4_scaling_beta"], period)
    elif tuned := _tuned(decoder):
        scales = 1 + tuned[0].attn_scale * ((every + 1) // tuned[0].floor_scale).log1p()
    else:
        return
    decoder.register_buffer(_TABLE, scales.reshape(-1, 1))


@contextlib.contextmanager
def scaled_queries(decoder: torch.nn.Module) -> Iterator[None]:
    """Within this context, the decoder's layers take their scales from the table, if it has one."""
    # One look-up serves every layer: [batch, 1, tokens, 1].
    found: list[torch.Tensor] = []

    def look_up(_: object, __: object, given: dict[str, torch.Tensor]) -> None:
        table = getattr(decoder, _TABLE)
        found[:] = [torch.nn.functional.embedding(given["position_ids"], table)[:, None]]

    def scales(*_: object) -> torch.Tensor:
        return found[0]

    with contextlib.ExitStack() as stack:
        if hasattr(decoder, _TABLE):
            stack.enter_context(decoder.register_forward_pre_hook(look_up, with_kwargs=True))
            source = sys.modules[type(decoder).__module__]
            stack.enter_context(swapped(source, missing_ok=True, **{_FUNCTION: scales}))
            for module in _tuned(decoder):
                setattr(module, _SWITCH, False)
                module.scale_by_position = scales
        yield


def _tuned(decoder: torch.nn.Module) -> list[torch.nn.Module]:
    return [part for part in decoder.modules() if getattr(part, _SWITCH, 0) and not part.use_rope]
