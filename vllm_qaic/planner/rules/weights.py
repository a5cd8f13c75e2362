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
    more = -four_bit_saving(facts.model, facts.footprint, four_bit_pass(facts))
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
    return program.with_passes(refine, four_bit_pass(facts), *_float32_passes(facts.model))


def four_bit_pass(facts: Facts) -> FourBitWeights | None:
    """The pass that keeps 4-bit weights, and their banks too if the device can unpack those."""
    if facts.precompiled:
        # Before version 4, program.json did not list this pass.
        return None if facts.precompiled.spec.formats.mxfp6 else FourBitWeights()
    if facts.config.formats.mxfp6 or not facts.model.stored.is_quantised:
        return None
    may_be_dense = facts.config.passes.expert_form in (None, "dense") or not facts.device.pads
    banks = bool(facts.model.size.experts) and facts.device.unpacks_banks and may_be_dense
    return next(filter(facts.allows, (FourBitWeights(banks), FourBitWeights(banks=False))), None)


def passes_for_weights(model: ModelInfo, formats: Formats) -> list[Pass]:
    """Those that any program of this model needs, whatever its task."""
    keeps_four_bit = model.stored.is_quantised and not formats.mxfp6
    banks = bool(model.size.experts)
    return [*([FourBitWeights(banks)] if keeps_four_bit else []), *_float32_passes(model)]


def _float32_passes(model: ModelInfo) -> list[Pass]:
    passes = {Float32Routing(): model.size.experts, Float32Residuals(): model.overflows}
    return [own for own, is_needed in passes.items() if is_needed]
