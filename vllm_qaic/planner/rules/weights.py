"""The rules for weights: which stay 4-bit, which are refined, and what stays float32."""

import math
from dataclasses import replace

from vllm_qaic.config.corrections import with_correction
from vllm_qaic.config.schema import Formats
from vllm_qaic.cost.memory import MemoryPlan, four_bit_saving
from vllm_qaic.errors import ConfigError
from vllm_qaic.features.refine.graph import Refine
from vllm_qaic.features.refine.rule import added_weights
from vllm_qaic.graph.passes.base import Pass
from vllm_qaic.graph.passes.float32 import Float32Residuals, Float32Routing
from vllm_qaic.graph.passes.four_bit import FourBitWeights
from vllm_qaic.models.info import ModelInfo
from vllm_qaic.planner.records import Facts, ProgramPlan


def resize(facts: Facts, memory: MemoryPlan) -> MemoryPlan:
    """The memory with the 4-bit weights at their own size, or with the refined ones."""
    mxfp6 = facts.config.formats.mxfp6
    more = 0 if mxfp6 else -four_bit_saving(facts.model, facts.footprint)
    if facts.config.passes.mxfp6_refine:
        # A precompiled program has its own formats.
        if not (mxfp6 or facts.precompiled):
            error = ConfigError('mxfp6_refine needs quantization="mxfp6". Set that, or remove it.')
            raise with_correction(error, quantization="mxfp6")
        more = math.ceil(added_weights(facts.model) * facts.footprint.matmul_weight)
    return replace(memory.with_weights(more), matmul_weights=memory.matmul_weights + more)


def choose(facts: Facts, program: ProgramPlan) -> ProgramPlan:
    """The program with the passes for its weights."""
    refine = Refine() if facts.config.passes.mxfp6_refine else None
    return program.with_passes(refine, *passes_for_weights(facts.model, facts.config.formats))


def passes_for_weights(model: ModelInfo, formats: Formats) -> list[Pass]:
    """Those that any program of this model needs, whatever its task."""
    passes = {
        FourBitWeights(): model.stored.is_quantised and not formats.mxfp6,
        Float32Routing(): model.size.experts,
        Float32Residuals(): model.overflows,
    }
    return [own for own, is_needed in passes.items() if is_needed]
