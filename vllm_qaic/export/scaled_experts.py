"""A mixture of experts in which the router scales each expert's input, and not its result."""

import functools

import torch

from vllm_qaic.export.gates import PARTS, split_gate_and_up
from vllm_qaic.export.markers import mark
from vllm_qaic.graph import names
from vllm_qaic.models.size import scales_expert_inputs


def mark_scaled_experts(model: torch.nn.Module) -> None:
    """Make each such block emit ExpertMatMul nodes. Its own code applies every expert."""
    for block in filter(scales_expert_inputs, model.modules()):
        split_gate_and_up(block.experts, axis=2)
        block.forward = functools.partial(_forward, block)


def _forward(block: torch.nn.Module, states: torch.Tensor) -> tuple[torch.Tensor, None]:
    """Turn `states` [batch, tokens, width] into [batch * tokens, width]."""
    tokens = states.flatten(0, 1)
    best, chosen = block.router(tokens)[1].topk(block.top_k)

    def project(rows: torch.Tensor, bank: torch.Tensor) -> torch.Tensor:
        return mark(names.EXPERTS, [rows, bank, chosen], (*chosen.shape, bank.shape[2]))

    # With no bias, the share can wait until after the first product, whose rows are then alike.
    rows = tokens[:, None].expand(-1, block.top_k, -1)
    shares = best.sigmoid()[..., None]
    gate, up = (project(rows, getattr(block.experts, name)) * shares for name in PARTS)
    routed = project(block.experts.act_fn(gate) * up, block.experts.down_proj)
    return block.shared_expert(tokens) + routed.sum(1), None
