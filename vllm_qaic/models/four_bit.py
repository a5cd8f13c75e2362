"""Which of a checkpoint's weights can stay 4-bit, as far as its config tells."""

import math
import re
from collections.abc import Mapping
from typing import Any

import torch
from transformers import PreTrainedConfig

from vllm_qaic.graph.stored_weights import FourBitLayout
from vllm_qaic.models.architectures import meta_model
from vllm_qaic.models.quant_config import scheme_of
from vllm_qaic.models.size import holds_experts, projections

# The outputs of an MLP. Where it has no gate, AWQ divides their inputs.
MLP_OUTPUTS = ("c_proj", "dense_4h_to_h", "down_proj", "fc_out", "fc2")
# The blocks of MatMulNBits are a power of two. A larger group repeats its scale.
SMALLEST_BLOCK = 16
LARGEST_BLOCK = 128
# Quantisers leave these alone, whether or not the config says so.
_ROUTERS = ("gate", "router", "shared_expert_gate")


def largest_bank_block(depth: int) -> int:
    """A column's zero points must fill whole bytes, so it has an even number of blocks."""
    return math.gcd(2 * LARGEST_BLOCK, depth) // 2 or 1


def four_bit_layouts(config: PreTrainedConfig) -> dict[str, FourBitLayout]:
    """The decoder's weights that stay 4-bit, by name, as far as config.json tells."""
    scheme = scheme_of(config)
    if not scheme or scheme["quant_method"] not in _GROUPINGS:
        return {}
    model = meta_model(config)
    linears = projections(model)
    layouts = {}
    for module, (depth, width) in linears.items():
        parent, _, kind = module.rpartition(".")
        has_gate = any(f"{parent}.{gate}" in linears for gate in ("gate_proj", "gate_up_proj"))
        is_attention = re.search("attn|attention", parent) is not None
        is_divided = kind in MLP_OUTPUTS and not (has_gate or is_attention)
        if kind in _ROUTERS or (scheme["quant_method"] == "awq" and is_divided):
            continue
        if grouping := _GROUPINGS[scheme["quant_method"]](module, scheme):
            size, reordered = grouping
            block = math.gcd(LARGEST_BLOCK, depth, max(size, 0))
            if block >= SMALLEST_BLOCK:
                is_reordered = reordered and 0 < size < depth
                layouts[f"{module}.weight"] = FourBitLayout(depth, width, block, is_reordered)
    return layouts | _bank_layouts(model, scheme)


def _bank_layouts(model: torch.nn.Module, scheme: Mapping[str, Any]) -> dict[str, FourBitLayout]:
    grouping = _GROUPINGS[scheme["quant_method"]]
    layouts = {}
    for name, bank in model.named_parameters():
        owner = model.get_submodule(name.rpartition(".")[0])
        if bank.ndim != 3 or not holds_experts(owner) or owner.is_transposed:
            continue
        experts, width, depth = bank.shape
        modules = _saved_modules(model.config.get_text_config().model_type, name, experts)
        blocks = {_bank_block(grouping(module, scheme), depth) for module in modules}
        if len(blocks) == 1 and (block := blocks.pop()) >= SMALLEST_BLOCK:
            layouts[name] = FourBitLayout(depth, width, block, experts=experts)
    return layouts


def _bank_block(grouping: tuple[int, bool] | None, depth: int) -> int:
    """The block of one expert's weight, or 0 if it is not 4-bit or its groups are out of order."""
    if grouping is None or (grouping[1] and 0 < grouping[0] < depth):
        return 0
    return math.gcd(largest_bank_block(depth), max(grouping[0], 0))


def _saved_modules(model_type: str, bank: str, experts: int) -> list[str]:
    """The linear modules that transformers stacks into a bank, as a checkpoint names them."""
    # This imports much of transformers' modelling code.
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping

    owner, _, projection = bank.rpartition(".")
    kinds = []
    for step in get_checkpoint_conversion_mapping(model_type) or ():
        sources = " ".join(step.source_patterns)
        if "block_sparse_moe" in sources:
            owner = re.sub(r"\.(mlp|feed_forward)\.", ".block_sparse_moe.", owner)
        if any(target.endswith(f"experts.{projection}") for target in step.target_patterns):
            kinds += re.findall(r"\*\.(\w+)\.weight", sources)
    return [f"{owner}.{expert}.{kind}" for expert in range(experts) for kind in kinds]


def gptq_changes(module: str, dynamic: Mapping[str, Any]) -> Mapping[str, Any]:
    """The overrides in `dynamic` for a module: those of the first pattern that matches.

    A pattern that starts with "-:" leaves the module as it was.
    """
    return dynamic.get(_first_match(module, dynamic)) or {}


def _first_match(module: str, dynamic: Mapping[str, Any]) -> str:
    return next((key for key in dynamic if re.match(re.sub(r"^[+-]:", "", key), module)), "")


def _is_left_out(module: str, scheme: Mapping[str, Any]) -> bool:
    listed = [name for names in scheme.get("modules_in_block_to_quantize") or () for name in names]
    if listed and not module.endswith(tuple(listed)):
        return True
    return any(name in module for name in scheme.get("modules_to_not_convert") or ())


# Each of these gives a 4-bit module's group size, and whether its groups are out of order.
def _awq(module: str, scheme: Mapping[str, Any]) -> tuple[int, bool] | None:
    size = scheme.get("group_size", scheme.get("q_group_size", 128))
    return None if _is_left_out(module, scheme) else (size, False)


def _gptq(module: str, scheme: Mapping[str, Any]) -> tuple[int, bool] | None:
    dynamic = scheme.get("dynamic") or {}
    own = {**scheme, **gptq_changes(module, dynamic)}
    is_skipped = _first_match(module, dynamic).startswith("-:") or _is_left_out(module, scheme)
    if is_skipped or own.get("bits") != 4:
        return None
    return own.get("group_size", 128), bool(own.get("desc_act") and not own.get("static_groups"))


def _compressed(module: str, scheme: Mapping[str, Any]) -> tuple[int, bool] | None:
    def matches(target: str) -> bool:
        if target.startswith("re:"):
            return re.match(target.removeprefix("re:"), module) is not None
        return target in (module, "Linear")

    by_target: dict[str, Mapping[str, Any]] = {}
    for name, group in (scheme.get("config_groups") or {}).items():
        if isinstance(group, list):
            preset = {"num_bits": 4, "group_size": 128} if name.upper().startswith("W4A16") else {}
            by_target |= dict.fromkeys(group, preset)
        else:
            by_target |= dict.fromkeys(group.get("targets") or (), group.get("weights") or {})
    # A name comes before a pattern, and a pattern before a class.
    found = sorted(filter(matches, by_target), key=lambda t: (t == "Linear", t != module, t))
    if not found or any(map(matches, scheme.get("ignore") or ())):
        return None
    weights = by_target[found[0]]
    is_integer = weights.get("num_bits") == 4 and weights.get("type", "int") == "int"
    is_packed = scheme.get("format") in (None, "pack-quantized", "mixed-precision")
    if not (is_integer and is_packed) or weights.get("strategy") in ("tensor", "block"):
        return None
    return weights.get("group_size") or -1, weights.get("actorder") in (True, "group", "dynamic")


_GROUPINGS = {"awq": _awq, "gptq": _gptq, "compressed-tensors": _compressed}
