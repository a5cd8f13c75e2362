"""A mixture of experts with no shape that depends on the routing."""

import functools

import torch

from vllm_qaic.export.gates import PARTS, GateAndUp, interleaves, split_gate_and_up
from vllm_qaic.export.markers import mark, refuse_arguments
from vllm_qaic.graph import names
from vllm_qaic.models.size import holds_experts


def mark_experts(model: torch.nn.Module) -> None:
    """Make each module of experts emit ExpertMatMul nodes when it is traced."""
    for module in filter(holds_experts, model.modules()):
        unmet = {"a norm after each expert": getattr(module, "has_post_expert_norm", False)}
        refuse_arguments(type(module).__name__, unmet)
        # LongCat gives each choice that is no expert the index of some expert, with a share of 0.
        module.repeats_choices = bool(getattr(model.config, "zero_expert_num", 0))
        if getattr(module, "has_gate", True):
            is_interleaved = interleaves(module._apply_gate)
            split_gate_and_up(module, 2 if module.is_transposed else 1, is_interleaved)
        module.forward = functools.partial(_forward, module)


def _forward(
    module: torch.nn.Module, states: torch.Tensor, chosen: torch.Tensor, shares: torch.Tensor
) -> torch.Tensor:
    """Run the experts on `states` [tokens, width], and sum their results by `shares`.

    `chosen` and `shares` are [tokens, experts of a token]. The model's own gate is traced.
    """

    def project(rows: torch.Tensor, name: str) -> torch.Tensor:
        if module.repeats_choices:
            # A body may add up the rows that one expert gets of one token.
            rows = torch.where(shares[..., None] > 0, rows, 0.0)
        weight = getattr(module, name)
        weight = weight if module.is_transposed else weight.transpose(1, 2)
        result = mark(names.EXPERTS, [rows, weight, chosen], (*chosen.shape, weight.shape[2]))
        if module.has_bias:
            return result + torch.nn.functional.embedding(chosen, getattr(module, f"{name}_bias"))
        return result

    rows = states[:, None].expand(-1, chosen.shape[1], -1)
    if getattr(module, "has_gate", True):
        inner = module._apply_gate(GateAndUp(*(project(rows, name) for name in PARTS)))
    else:
        inner = module.act_fn(project(rows, "up_proj"))
    return (project(inner, "down_proj") * shares[..., None]).sum(1)
