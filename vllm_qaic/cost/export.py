"""The disk and the host memory that building a model's program takes."""

from typing import NamedTuple

from transformers import PreTrainedConfig

from vllm_qaic.backends.card.timing import Placement
from vllm_qaic.cost.memory import MemoryPlan
from vllm_qaic.models.architectures import meta_model

_FLOAT32_BYTES = 4
# Python, torch and the tracer.
_BASE_MEMORY = 10**9
# A one-layer program took this much beyond its constants on a card.
_CODE_BYTES = 330 * 2**20


class ExportNeeds(NamedTuple):
    """Estimates, in bytes. What the SDK's compiler itself takes is not known."""

    disk: int
    host_memory: int
    program: int


def export_needs(
    config: PreTrainedConfig, task: str, memory: MemoryPlan, placement: Placement
) -> ExportNeeds:
    """The peak of one build, beside the checkpoint itself."""
    named = meta_model(config, task).named_parameters(remove_duplicate=False)
    sizes = [weight.numel() for _, weight in named]
    # On a card, each chip of a stage has had its own copy of what is no matmul's weight.
    copies = placement.chips // placement.stages
    matmuls = memory.matmul_weights + memory.expert_copy
    others = memory.weights - matmuls
    program = matmuls + copies * others + _CODE_BYTES
    # The export is kept, and the compiler gets a copy of it.
    disk = 2 * _FLOAT32_BYTES * sum(sizes) + program
    # One tensor at a time is held as it was saved, and in float32.
    return ExportNeeds(disk, _BASE_MEMORY + (2 + _FLOAT32_BYTES) * max(sizes), program)
