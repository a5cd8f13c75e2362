"""The rule for experts: both forms if the memory allows, or else the cheaper one."""

import math
import statistics
from dataclasses import replace

from vllm_qaic.cost.formula import ShapeCost, both_forms
from vllm_qaic.cost.memory import four_bit_saving, gib
from vllm_qaic.features.spec_decode.methods import Draft
from vllm_qaic.graph.passes.experts import ExpertForms
from vllm_qaic.graph.spec import ProgramSpec
from vllm_qaic.planner.records import Facts, ProgramPlan

_DENSE = ExpertForms(0)
_GATHERED = ExpertForms(None)
# Prompt tokens for each new token, in the traffic that one form is chosen for.
_PREFILL_RATIO = 4


def choose(facts: Facts, program: ProgramPlan) -> ProgramPlan:
    """The program with its experts' forms, and with room for any second copy of their weights."""
    experts = both_forms(facts.model.size)
    # A kernel that takes the graph's place reads only the chosen experts, in a run of any size.
    if experts is None or not facts.device.pads:
        return program
    spec = program.decoder
    memory = program.memory
    if facts.config.shapes.prefill_only:
        experts = _DENSE
    remark = ""
    forms = {experts.gathers(shape.batch_size * shape.seq_len) for shape in spec.shapes}
    if len(forms) > 1 and not facts.device.shares_weights:
        copy = math.ceil(facts.model.size.expert_weights * facts.footprint.matmul_weight)
        if not facts.config.formats.mxfp6:
            copy -= four_bit_saving(facts.model, facts.footprint, only_experts=True)
        # A draft's program is planned next, in the memory that its target leaves.
        leaves_room = facts.drafts and facts.settings.draft is not Draft.NONE
        if memory.with_weights(copy).fits(spec.ctx_len, spec.slots) and not leaves_room:
            memory = replace(memory.with_weights(copy), expert_copy=copy)
            remark = f". The memory plan counts {gib(copy)} for a second copy of their weights"
        else:
            experts = min(_DENSE, _GATHERED, key=lambda form: _token_seconds(facts, spec, form))
            remark = f". A second form could take {gib(copy)} more, and there is no room for it"
    notes = (*program.notes, f"experts: {experts.summary}{remark}")
    return replace(program.with_passes(experts), memory=memory, notes=notes)


def _token_seconds(facts: Facts, spec: ProgramSpec, experts: ExpertForms) -> float:
    """The estimated time for one new token and its share of the prompt, over the batch sizes."""
    cost = replace(ShapeCost.of(facts.model, facts.config), experts=experts)

    def each_token(length: int) -> float:
        return statistics.fmean(
            cost.seconds(shape, spec.ctx_len) / (shape.batch_size * length)
            for shape in spec.shapes
            if shape.seq_len == length
        )

    return each_token(1) + _PREFILL_RATIO * each_token(spec.chunk)
