"""The rule for experts: both forms if the memory allows, or else the cheaper one."""

import dataclasses
import logging
import math
import statistics

from vllm_qaic.backends.protocol import ProgramSpec
from vllm_qaic.cost.memory import MemoryPlan, gib
from vllm_qaic.cost.shapes import ShapeCost, both_forms
from vllm_qaic.graph.passes.experts import ExpertSpec
from vllm_qaic.planner.rules.facts import Facts
from vllm_qaic.program.disk import four_bit_saving

logger = logging.getLogger(f"vllm.{__name__}")

_DENSE = ExpertSpec(0)
_GATHERED = ExpertSpec(None)
# Prompt tokens for each new token, in the traffic that one form is chosen for.
_PREFILL_RATIO = 4


def choose(facts: Facts, spec: ProgramSpec, memory: MemoryPlan) -> tuple[ProgramSpec, MemoryPlan]:
    """The spec with its experts' forms, and the memory with any second copy of their weights."""
    experts = both_forms(facts.size)
    # The simulator's own kernel reads only the chosen experts, in a run of any size.
    if experts is None or facts.backend == "sim":
        return spec, memory
    if facts.config.prefill_only:
        experts = _DENSE
    remark = ""
    forms = {experts.gathers(shape.batch_size * shape.seq_len) for shape in spec.shapes}
    # A card's compiler may pack the weights once for each form. onnxruntime shares them.
    if len(forms) > 1 and facts.backend != "reference":
        copy = math.ceil(facts.size.expert_weights * facts.footprint.matmul_weight)
        if not facts.config.mxfp6:
            copy -= four_bit_saving(facts.model, facts.footprint, only_experts=True)
        if memory.with_weights(copy).fits(spec.ctx_len, spec.slots) and not facts.leaves_room:
            memory = dataclasses.replace(memory.with_weights(copy), expert_copy=copy)
            remark = f"The memory plan counts {gib(copy)} for a second copy of their weights."
        else:
            experts = min(_DENSE, _GATHERED, key=lambda form: _token_seconds(facts, spec, form))
            remark = f"A second form could take {gib(copy)} more, and there is no room for it."
    logger.info("%s", f"Experts: {experts.summary}. {remark}".strip())
    return dataclasses.replace(spec, experts=experts), memory


def _token_seconds(facts: Facts, spec: ProgramSpec, experts: ExpertSpec) -> float:
    """The estimated time for one new token and its share of the prompt, over the batch sizes."""
    cost = dataclasses.replace(ShapeCost.of(facts.size, facts.config), experts=experts)

    def each_token(length: int) -> float:
        return statistics.fmean(
            cost.seconds(shape, spec.ctx_len) / (shape.batch_size * length)
            for shape in spec.shapes
            if shape.seq_len == length
        )

    return each_token(1) + _PREFILL_RATIO * each_token(spec.chunk)
