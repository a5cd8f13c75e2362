"""The disk and the host memory that building a model's program takes."""

from typing import NamedTuple

import torch
from transformers import PreTrainedConfig

from vllm_qaic.backends.protocol import Footprint
from vllm_qaic.checkpoints.four_bit import four_bit_layouts
from vllm_qaic.checkpoints.quant_config import scheme_of
from vllm_qaic.cost.memory import MemoryPlan
from vllm_qaic.cost.timing import Placement
from vllm_qaic.models.architectures import meta_model

_FLOAT32_BYTES = 4
_FP16_BYTES = 2
# For each element of the quantised tensor that is being unpacked.
_UNPACKING_BYTES = 12
# Python, torch and the tracer.
_BASE_MEMORY = 10**9
# A one-layer program took this much beyond its constants on a card.
_CODE_BYTES = 330 * 2**20


class ExportNeeds(NamedTuple):
    """Estimates, in bytes. What the SDK's compiler itself takes is not known."""

    disk: int
    host_memory: int
    program: int


class StoredBytes(NamedTuple):
    """The bytes of an export, and of the weights that are written out for a card's compiler."""

    export: int
    while_compiling: int
    # Host memory for the largest tensor.
    largest: int


def four_bit_saving(
    config: PreTrainedConfig, footprint: Footprint, only_experts: bool = False
) -> int:
    """The bytes that a device saves by keeping a checkpoint's 4-bit weights as they are."""
    return int(
        sum(
            layout.elements * footprint.matmul_weight
            - layout.size(scale_bytes=footprint.other_weight)
            for layout in four_bit_layouts(config).values()
            if layout.experts or not only_experts
        )
    )


def stored_bytes(
    config: PreTrainedConfig, task: str, is_float32: bool, mxfp6: bool, refined: bool = False
) -> StoredBytes:
    """Estimate them from the config. `is_float32` tells of the checkpoint's weights."""
    model = meta_model(config, task)
    sizes = {name: weight.numel() for name, weight in model.named_parameters()}
    everything = sum(weight.numel() for _, weight in model.named_parameters(remove_duplicate=False))
    if is_float32:
        whole = _FLOAT32_BYTES * everything
        return StoredBytes(whole, whole * refined, _FLOAT32_BYTES * max(sizes.values()))
    layouts = four_bit_layouts(config).values()
    packed = sum(layout.elements for layout in layouts)
    once = sum(sizes.values())
    export = _FP16_BYTES * (once - packed) + sum(layout.size(_FLOAT32_BYTES) for layout in layouts)
    # The compiler needs a tied head as a matrix of its own, and fp16 weights to round to MXFP6.
    # A refined weight is a new matrix too.
    written = everything if refined else everything - once + (packed if mxfp6 else 0)
    # A bank of experts is held beside the tensors that it is stacked from.
    held = (weight.numel() * _FP16_BYTES * max(1, weight.ndim - 1) for weight in model.parameters())
    in_layers = (size for name, size in sizes.items() if ".layers." in name and scheme_of(config))
    largest = max(*held, _UNPACKING_BYTES * max(in_layers, default=0))
    return StoredBytes(int(export), _FP16_BYTES * written, largest)


def export_needs(
    config: PreTrainedConfig,
    task: str,
    memory: MemoryPlan,
    placement: Placement,
    refined: bool = False,
) -> ExportNeeds:
    """The peak of one build, beside the checkpoint itself."""
    is_float32 = config.dtype in (torch.float32, "float32") and not scheme_of(config)
    stored = stored_bytes(config, task, is_float32, placement.mxfp6, refined)
    # On a card, each chip of a stage has had its own copy of what is no matmul's weight.
    copies = placement.chips // placement.stages
    matmuls = memory.matmul_weights + memory.expert_copy
    program = matmuls + copies * (memory.weights - matmuls) + _CODE_BYTES
    disk = stored.export + stored.while_compiling + program
    return ExportNeeds(disk, _BASE_MEMORY + stored.largest, program)
