"""The rule for weights: a 4-bit checkpoint's stay 4-bit, and `mxfp6_refine` adds some."""

import dataclasses
import math

from vllm_qaic.config.corrections import with_correction
from vllm_qaic.cost.memory import MemoryPlan
from vllm_qaic.errors import ConfigError, UnsupportedError
from vllm_qaic.features.refine.channels import added_weights
from vllm_qaic.models.architectures import WHISPER
from vllm_qaic.planner.rules.facts import Facts
from vllm_qaic.program.disk import four_bit_saving


def resize(facts: Facts, memory: MemoryPlan) -> MemoryPlan:
    """The memory with the 4-bit weights at their own size, or with the refined ones."""
    config = facts.config
    more = 0 if config.mxfp6 else -four_bit_saving(facts.model, facts.footprint)
    if config.mxfp6_refine:
        _check_refine(facts)
        more = math.ceil(added_weights(facts.model) * facts.footprint.matmul_weight)
    return dataclasses.replace(
        memory, weights=memory.weights + more, matmul_weights=memory.matmul_weights + more
    )


def _check_refine(facts: Facts) -> None:
    # A precompiled program has its own formats.
    if not (facts.config.mxfp6 or facts.config.qpc_path):
        error = ConfigError('mxfp6_refine needs quantization="mxfp6". Set that, or remove it.')
        raise with_correction(error, quantization="mxfp6")
    if facts.model.model_type == WHISPER:
        raise UnsupportedError("mxfp6_refine does not support Whisper. Remove it.")
