"""Plan the program that drafts: a small model, or a head."""

from dataclasses import replace

from vllm_qaic.config import QaicConfig
from vllm_qaic.config.schema import SamplerSettings
from vllm_qaic.config.tables import Scope, given, without
from vllm_qaic.cost.memory import DoesNotFitError, MemoryPlan
from vllm_qaic.errors import ConfigError
from vllm_qaic.graph.passes.hidden_states import HiddenStates
from vllm_qaic.graph.passes.pages import Pages
from vllm_qaic.graph.passes.sampler import DeviceSampler
from vllm_qaic.graph.spec import ProgramSpec, Spec
from vllm_qaic.models.info import HeadInfo
from vllm_qaic.planner.decoders import decoder_facts, plan_decoder
from vllm_qaic.planner.precompiled import mismatch, plan_precompiled_decoder, require_fit
from vllm_qaic.planner.records import Facts, Plan, ProgramPlan
from vllm_qaic.planner.rules import choose_passes, plan_memory
from vllm_qaic.planner.settings import DRAFT
from vllm_qaic.planner.shapes import choose_head_shapes, decoder_spec
from vllm_qaic.planner.sharing import share_chips

# By default a draft gets one in so many of the cores of a chip that it shares with its target.
_MODEL_PARTS = 2
_HEAD_PARTS = 4


def add_draft(plan: Plan) -> Plan:
    """Plan the draft, with the target's context. On shared chips it gets what the target leaves."""
    speculation = plan.settings.speculation
    assert speculation and speculation.config and speculation.model
    model = speculation.model
    target = plan.main
    if model.size.vocab_size != target.model.size.vocab_size:
        raise ConfigError(
            f"The draft model has a vocabulary of {model.size.vocab_size} tokens, and the target "
            f"one of {target.model.size.vocab_size}. Choose a draft from the target's family."
        )
    config = _draft_config(speculation.config, target.config, is_head=bool(model.head))
    precompiled = plan.settings.precompiled.get(DRAFT)
    facts = decoder_facts(plan.settings, config, model, plan.device, precompiled)
    facts = facts._replace(is_draft=True)
    memory = plan_memory(facts)
    main, cores = share_chips(plan, config, _HEAD_PARTS if model.head else _MODEL_PARTS)
    if cores is not None:
        taken = target.memory.device_kv(target.spec.ctx_len, target.spec.slots)
        memory = replace(memory, capacity=memory.capacity - target.memory.weights - taken)
    try:
        if model.head:
            draft = _plan_head(plan, facts, model.head, memory)
        elif precompiled:
            draft = plan_precompiled_decoder(facts, memory, plan.max_model_len)
            if draft.spec.find(Pages):
                raise mismatch(precompiled, "a draft model", "paged KV")
        else:
            draft = plan_decoder(facts, memory, plan.max_model_len)
    except DoesNotFitError as error:
        error.is_draft = True
        raise
    draft = replace(draft, is_sharing=cores is not None, cores=cores or 0)
    return replace(plan, main=main, draft=draft)


def _draft_config(config: QaicConfig, target: QaicConfig, is_head: bool) -> QaicConfig:
    """A draft's settings, less those that it has inherited and cannot have."""
    if own := sorted(given(config, Scope.TARGET).keys() - given(target, Scope.TARGET).keys()):
        raise ConfigError(f"{own[0]} is for the target model. A draft model cannot have it.")
    config = without(config, Scope.TARGET).updated(
        sampler=SamplerSettings(),
        purpose=target.program.purpose,
        prefill_only=None,
        # What a card cannot take in one program, it cannot take in the other.
        skip_passes=tuple(sorted({*config.passes.skip_passes, *target.passes.skip_passes})),
        expert_form=config.passes.expert_form or target.passes.expert_form,
        compiler=config.compiler.for_role(DRAFT, target.compiler),
    )
    whole = dict(stages=1, mdp_load_partition_config=None, subfunctions=False, mxfp6_refine=False)
    return config.updated(**whole) if is_head else config


def _plan_head(plan: Plan, facts: Facts, head: HeadInfo, memory: MemoryPlan) -> ProgramPlan:
    """Plan a head with the target's context and slots, or check the precompiled one."""
    target = plan.main.decoder
    assert plan.settings.speculation
    # A greedy draft is chosen on the device, so that no logits cross the bus.
    is_greedy = plan.settings.speculation.is_greedy
    # With paged KV, its pool has the target's blocks.
    pages = target.find(Pages)
    memory = replace(memory, is_paged=bool(pages))
    memory.require(plan.max_model_len, target.slots)
    drafts = 0 if plan.main.config.shapes.prefill_only else plan.settings.drafts
    shapes = choose_head_shapes(
        target.shapes, drafts, is_greedy, head.block.width if head.block else 0
    )
    spec = decoder_spec(plan.max_model_len, target.slots, shapes, facts.config.formats)
    spec = replace(spec, input_vocab=facts.model.size.vocab_size).with_passes(
        pages, head.gives, DeviceSampler(head.logits_width, max_top_k=1) if is_greedy else None
    )
    program = choose_passes(facts, ProgramPlan(facts.config, facts.model, spec, memory))
    if pages:
        memory = replace(program.memory, pool_bytes=program.memory.kv(pages.length, 1))
        memory.require(plan.max_model_len, target.slots)
        program = replace(program, memory=memory)
    if (precompiled := facts.precompiled) is None:
        return program
    require_fit(precompiled, facts.config, facts.model, facts.device)
    if _interface(precompiled.spec) != _interface(program.spec):
        raise mismatch(precompiled, "this engine's head", "other shapes or formats")
    return replace(program, spec=precompiled.spec, precompiled=precompiled)


def _interface(spec: Spec) -> object:
    """All that the proposer sees of a head's program."""
    inputs = set(spec.inputs) if isinstance(spec, ProgramSpec) else None
    passes = spec.find(HiddenStates), spec.find(Pages)
    return spec.ctx_len, spec.slots, spec.shapes, spec.formats, inputs, passes
