"""The rule for experts: a form for small runs and one for large, or else the cheaper of the two."""

import math
import statistics
from dataclasses import replace

from vllm_qaic.config.tables import Scope
from vllm_qaic.cost.formula import ShapeCost, both_forms
from vllm_qaic.cost.memory import gib
from vllm_qaic.cost.timing import GRANULARITY, SHOWN_GRANULARITY
from vllm_qaic.errors import ConfigError
from vllm_qaic.features.spec_decode.methods import Draft
from vllm_qaic.graph.passes.expert_lanes import MAX_TILES, ExpertLanes
from vllm_qaic.graph.passes.experts import ExpertForms
from vllm_qaic.graph.passes.four_bit import FourBitWeights
from vllm_qaic.graph.passes.grouped_attention import GroupedAttention
from vllm_qaic.graph.spec import ProgramSpec
from vllm_qaic.planner.records import Facts, ProgramPlan
from vllm_qaic.planner.shapes import DEFAULT_CHUNK

# With the pass ExpertLanes, the runs that do not gather have lanes. Otherwise they are dense.
_NEVER_GATHERED = ExpertForms(0)
_GATHERED = ExpertForms(None)
# Prompt tokens for each new token, in the traffic that one form is chosen for.
_PREFILL_RATIO = 4


def choose(facts: Facts, program: ProgramPlan) -> ProgramPlan:
    """The program with its experts' forms, and with room for any second copy of their weights."""
    # A kernel that takes the graph's place reads only the chosen experts, in a run of any size.
    if not facts.device.pads:
        return program
    if not facts.model.size.experts:
        is_idle = facts.config.passes.expert_form and not facts.is_draft
        note = "expert_form has no effect, as the model has no experts"
        return replace(program, notes=(*program.notes, note)) if is_idle else program
    spec = program.decoder
    memory = program.memory
    lanes = _lanes(facts, spec)
    experts, remark = _fixed_form(facts, spec, lanes)
    experts = experts or both_forms(facts.model.size) or _NEVER_GATHERED
    sizes = [shape.batch_size * shape.seq_len for shape in spec.shapes]
    bank = math.ceil(facts.model.size.expert_weights * facts.footprint.matmul_weight)
    bank = 0 if facts.device.shares_weights else bank
    # Under -mdts-mos=1, every chip holds all of a bank that it gathers from.
    spread = bank * (facts.chips_a_stage - 1) if spec.find(GroupedAttention) else 0

    def fits(more: int) -> bool:
        return memory.with_weights(more).fits(spec.ctx_len, spec.slots)

    if len(set(map(experts.gathers, sizes))) > 1:
        options = facts.config.compiler
        # A draft's program is planned next, in the memory that its target leaves.
        leaves_room = facts.drafts and facts.settings.draft is not Draft.NONE
        forms = (_NEVER_GATHERED, _GATHERED) if fits(spread) else (_NEVER_GATHERED,)
        faster = min(forms, key=lambda form: _token_seconds(facts, spec, form, lanes))
        if options.stages > 1 or options.mdp_load_partition_config:
            experts = faster
            remark = ". A partition cannot place a choice of two forms"
        elif bank and fits(bank + spread) and not leaves_room:
            memory = replace(memory.with_weights(bank), expert_copy=bank)
            remark = (
                f". The memory plan counts {gib(bank + spread)} for a second copy of their weights"
            )
        elif bank:
            experts = faster
            remark = (
                f". A second form could take {gib(bank + spread)} more, and there is no room for it"
            )
    if spread and any(map(experts.gathers, sizes)):
        if not fits(spread):
            raise ConfigError(
                "With mdts_mos=1, every chip holds all the experts that it gathers from, and "
                f'{gib(bank)} do not fit. Remove mdts_mos, or set expert_form to "lanes".'
            )
        memory = memory.with_weights(spread)
    program = replace(program.with_passes(experts), memory=memory)
    if lanes and (large := [size for size in sizes if not experts.gathers(size)]):
        program = _with_lanes(
            program, replace(lanes, longest=max(large), tiles=min(MAX_TILES, *large))
        )
    summary = experts.summary(in_lanes=bool(program.spec.find(ExpertLanes)))
    if Scope.REFERENCE_FP16 in facts.device.scope:
        program = replace(program, spec=for_overflow_search(program.decoder))
    return replace(program, notes=(*program.notes, f"experts: {summary}{remark}"))


def for_overflow_search(spec: ProgramSpec) -> ProgramSpec:
    """The program with no lanes. Its values have the names that a float32 list can give lanes."""
    if not (spec.find(ExpertLanes) and (forms := spec.find(ExpertForms))):
        return spec
    others = tuple(own for own in spec.passes if not isinstance(own, ExpertLanes))
    # An If keeps the values within a projection out of the search.
    return replace(spec, passes=others).with_passes(ExpertForms(forms.gather_up_to or 1))


def may_have_lanes(facts: Facts) -> bool:
    """Whether the settings and the model allow lanes."""
    asked = facts.config.passes.expert_form
    is_allowed = asked == "lanes" or (not asked and facts.allows(ExpertLanes(1, 1, 1)))
    # A 4-bit bank is read whole.
    is_packed = not facts.config.formats.mxfp6 and any(
        layout.experts for layout in facts.model.stored.four_bit
    )
    is_packed = is_packed and not asked and facts.device.unpacks_banks
    return is_allowed and facts.model.fits_lanes and not is_packed


def _lanes(facts: Facts, spec: ProgramSpec) -> ExpertLanes | None:
    if not may_have_lanes(facts):
        if facts.config.passes.expert_form == "lanes":
            raise ConfigError("This model's experts cannot be put into lanes: remove expert_form.")
        return None
    cores = facts.cores
    settings = facts.settings
    if not facts.config.compiler.num_cores and (settings.draft is not Draft.NONE or settings.media):
        # Another program may take half of them, and more lanes than cores are slow.
        cores = max(1, cores // 2)
    return ExpertLanes(facts.chips_a_stage, cores, spec.chunk)


def _with_lanes(program: ProgramPlan, lanes: ExpertLanes) -> ProgramPlan:
    """In a longer run, the card skips a lane's empty rows only if their tiles are small."""
    flags = dict(program.config.compiler.extra_args)
    if lanes.longest > DEFAULT_CHUNK:
        flags.setdefault(GRANULARITY, str(SHOWN_GRANULARITY))
    config = program.config.updated(extra_args=tuple(sorted(flags.items())))
    return replace(program.with_passes(lanes), config=config)


def _fixed_form(
    facts: Facts, spec: ProgramSpec, lanes: ExpertLanes | None
) -> tuple[ExpertForms | None, str]:
    """The one form that the settings or the weights leave, if so, and a remark on that."""
    asked = facts.config.passes.expert_form
    packed = spec.find(FourBitWeights)
    if packed and packed.banks and any(layout.experts for layout in facts.model.stored.four_bit):
        remark = '. They stay 4-bit. With quantization="mxfp6", a decode step reads fewer'
        return _NEVER_GATHERED, remark
    if asked == "gathered" or not (asked or facts.allows(_NEVER_GATHERED)):
        return _GATHERED, ""
    if asked:
        return _NEVER_GATHERED, ""
    if not lanes and facts.model.size.chosen_experts:
        gathered, dense = (
            _mean_seconds(facts, spec, form, None, spec.chunk)
            for form in (_GATHERED, _NEVER_GATHERED)
        )
        if gathered < dense:
            return _GATHERED, ""
    return _NEVER_GATHERED if facts.config.shapes.prefill_only else None, ""


def _token_seconds(
    facts: Facts, spec: ProgramSpec, experts: ExpertForms, lanes: ExpertLanes | None
) -> float:
    """The estimated time for one new token and its share of the prompt, in the smallest batch.

    Lanes cost a lone row nearly as much as a full batch, so a mean would hide how slow that is.
    """
    rows = min(shape.batch_size for shape in spec.shapes if shape.seq_len == 1)
    smallest = replace(spec, shapes=tuple(s for s in spec.shapes if s.batch_size == rows))
    step = _mean_seconds(facts, smallest, experts, lanes, 1)
    return step + _PREFILL_RATIO * _mean_seconds(facts, spec, experts, lanes, spec.chunk)


def _mean_seconds(
    facts: Facts, spec: ProgramSpec, experts: ExpertForms, lanes: ExpertLanes | None, length: int
) -> float:
    """The estimated time for each token, over the shapes whose rows have this length."""
    cost = replace(ShapeCost.of(facts.model, facts.config), experts=experts, lanes=lanes)
    shapes = [shape for shape in spec.shapes if shape.seq_len == length]
    return statistics.fmean(
        cost.seconds(shape, spec.ctx_len) / (shape.batch_size * shape.seq_len) for shape in shapes
    )
