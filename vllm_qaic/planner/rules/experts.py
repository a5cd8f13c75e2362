"""The rule for experts: both forms if the memory allows, or else the cheaper one."""

import math
import statistics
from dataclasses import replace

from vllm_qaic.cost.formula import ShapeCost, both_forms
from vllm_qaic.cost.memory import gib
from vllm_qaic.features.spec_decode.methods import Draft
from vllm_qaic.graph.passes.experts import ExpertForms
from vllm_qaic.graph.passes.four_bit import FourBitWeights
from vllm_qaic.graph.spec import ProgramSpec
from vllm_qaic.planner.records import Facts, ProgramPlan

_DENSE = ExpertForms(0)
_GATHERED = ExpertForms(None)
# Prompt tokens for each new token, in the traffic that one form is chosen for.
_PREFILL_RATIO = 4


def choose(facts: Facts, program: ProgramPlan) -> ProgramPlan:
    """The program with its experts' forms, and with room for any second copy of their weights."""
    # A kernel that takes the graph's place reads only the chosen experts, in a run of any size.
    if not facts.device.pads:
        return program
    if not facts.model.size.experts:
        is_idle = facts.config.passes.expert_form and facts.config is facts.settings.config
        note = "expert_form has no effect, as the model has no experts"
        return replace(program, notes=(*program.notes, note)) if is_idle else program
    spec = program.decoder
    memory = program.memory
    experts, remark = _fixed_form(facts, spec)
    experts = experts or both_forms(facts.model.size) or _DENSE
    if len({experts.gathers(shape.batch_size * shape.seq_len) for shape in spec.shapes}) > 1:
        options = facts.config.compiler
        copy = math.ceil(facts.model.size.expert_weights * facts.footprint.matmul_weight)
        copy = 0 if facts.device.shares_weights else copy
        # A draft's program is planned next, in the memory that its target leaves.
        leaves_room = facts.drafts and facts.settings.draft is not Draft.NONE
        faster = min(_DENSE, _GATHERED, key=lambda form: _token_seconds(facts, spec, form))
        if options.stages > 1 or options.mdp_load_partition_config:
            experts = faster
            remark = ". A partition cannot place a choice of two forms"
        elif copy and memory.with_weights(copy).fits(spec.ctx_len, spec.slots) and not leaves_room:
            memory = replace(memory.with_weights(copy), expert_copy=copy)
            remark = f". The memory plan counts {gib(copy)} for a second copy of their weights"
        elif copy:
            experts = faster
            remark = f". A second form could take {gib(copy)} more, and there is no room for it"
    notes = (*program.notes, f"experts: {experts.summary}{remark}")
    return replace(program.with_passes(experts), memory=memory, notes=notes)


def _fixed_form(facts: Facts, spec: ProgramSpec) -> tuple[ExpertForms | None, str]:
    """The one form that the settings or the weights leave, if so, and a remark on that."""
    asked = facts.config.passes.expert_form
    packed = spec.find(FourBitWeights)
    if packed and packed.banks and any(layout.experts for layout in facts.model.stored.four_bit):
        return _DENSE, '. They stay 4-bit. With quantization="mxfp6", a decode step reads fewer'
    if asked == "gathered" or not (asked or facts.allows(_DENSE)):
        return _GATHERED, ""
    return _DENSE if asked or facts.config.shapes.prefill_only else None, ""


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
