"""The disk and the host memory that building a model's program takes."""

from typing import NamedTuple

from vllm_qaic.cost.memory import MemoryPlan
from vllm_qaic.cost.timing import Placement
from vllm_qaic.models.info import ModelInfo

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


def stored_bytes(model: ModelInfo, is_float32: bool, mxfp6: bool, refined: bool) -> StoredBytes:
    """Estimate them. `is_float32` tells of the checkpoint's weights."""
    stored = model.stored
    everything = model.size.matmul_weights + model.size.other_weights
    if is_float32:
        whole = _FLOAT32_BYTES * everything
        return StoredBytes(whole, whole * refined, _FLOAT32_BYTES * stored.largest)
    packed = sum(layout.elements for layout in stored.four_bit)
    export = _FP16_BYTES * (stored.distinct - packed)
    export += int(sum(layout.size(_FLOAT32_BYTES) for layout in stored.four_bit))
    # The compiler needs a tied head as a matrix of its own, and fp16 weights to round to MXFP6.
    # A refined weight is a new matrix too.
    written = everything if refined else everything - stored.distinct + (packed if mxfp6 else 0)
    # A bank of experts is held beside the tensors that it is stacked from.
    held = _FP16_BYTES * stored.largest_stacked
    unpacking = _UNPACKING_BYTES * stored.largest_in_layers * stored.is_quantised
    return StoredBytes(export, _FP16_BYTES * written, max(held, unpacking))


def export_needs(
    model: ModelInfo, memory: MemoryPlan, placement: Placement, refined: bool
) -> ExportNeeds:
    """The peak of one build, beside the checkpoint itself."""
    stored = stored_bytes(model, model.stored.is_float32, placement.mxfp6, refined)
    # On a card, each chip of a stage has had its own copy of what is no matmul's weight.
    copies = placement.chips // placement.stages
    matmuls = memory.matmul_weights + memory.expert_copy
    program = matmuls + copies * (memory.weights - matmuls) + _CODE_BYTES
    disk = stored.export + stored.while_compiling + program
    return ExportNeeds(disk, _BASE_MEMORY + stored.largest, program)
