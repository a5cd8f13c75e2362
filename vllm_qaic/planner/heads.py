"""Plan the program of a draft head."""

import dataclasses
from typing import TYPE_CHECKING

from transformers import PreTrainedConfig

from vllm_qaic.backends import select_backend
from vllm_qaic.backends.protocol import ProgramSpec, SamplerSpec
from vllm_qaic.errors import UnsupportedError
from vllm_qaic.models.architectures import check_positions
from vllm_qaic.models.draft_heads import head_inputs, head_of
from vllm_qaic.models.head_config import HeadConfig
from vllm_qaic.models.size import measure
from vllm_qaic.planner.decoders import DecoderPlan, draft_config, memory_beside
from vllm_qaic.planner.rules import choose_passes
from vllm_qaic.planner.rules.facts import Facts
from vllm_qaic.planner.shapes import choose_head_shapes
from vllm_qaic.program.description import describe
from vllm_qaic.program.precompiled import mismatch

if TYPE_CHECKING:
    from vllm.config import VllmConfig

# By default a head gets one in so many of the cores of a chip that it shares with its target.
_CORE_PARTS = 4


@dataclasses.dataclass(frozen=True)
class HeadPlan(DecoderPlan):
    """A draft head's program. vLLM's own config of a head is not one that transformers builds."""

    model: PreTrainedConfig
    logits_width: int


def plan_head(vllm_config: "VllmConfig", target: DecoderPlan, given: HeadConfig) -> HeadPlan:
    """Plan a head with the target's context and slots, or check the one in its qpc_path."""
    settings = vllm_config.speculative_config
    # The head could not get the KV of a prompt that the target has not computed, or copied.
    for feature, asked in {
        "paged_kv": target.spec.pages,
        "kv_transfer_config": vllm_config.kv_transfer_config,
    }.items():
        if asked:
            raise UnsupportedError(f"{feature} does not support {settings.method}. Use ngram.")
    config = draft_config(vllm_config, target)
    whole = dataclasses.replace(config.compiler, stages=1, mdp_load_partition_config=None)
    if config.mxfp6_refine and not target.config.mxfp6_refine:
        raise UnsupportedError("mxfp6_refine does not support a draft head. Remove it.")
    config = dataclasses.replace(config, compiler=whole, mxfp6_refine=False)
    backend = select_backend(config)
    model = given.config
    head = head_of(model)
    assert head is not None
    size = measure(model)
    slots = target.spec.slots
    context = target.max_model_len
    facts = Facts(model, size, config, backend.name, backend.footprint(), slots, target.spec.chunk)
    memory = memory_beside(target, facts, backend, _CORE_PARTS)
    memory.require(context, slots)
    check_positions(model, "generate", context)

    width = head.vocab_size or size.vocab_size
    # A greedy draft is chosen on the device, so that no logits cross the bus.
    greedy = settings.draft_sample_method != "probabilistic"
    spec = ProgramSpec(
        context,
        slots,
        choose_head_shapes(target.spec.shapes, settings.num_speculative_tokens, greedy),
        config.mxfp6,
        config.mxint8_kv,
        SamplerSpec(width, max_top_k=1) if greedy else None,
        token_inputs=tuple(head_inputs(model).items()),
        hidden=given.own_states,
        input_vocab=size.vocab_size,
    )
    spec, memory = choose_passes(facts, spec, memory)
    spec = dataclasses.replace(spec, subfunctions=False)
    if config.qpc_path:
        description = describe(config.qpc_path, backend)
        description.require_fit(config.qpc_path, backend, model)
        if description.spec != spec:
            raise mismatch(config, "this engine's head", "other shapes or formats")
    sizes = (size, memory, spec, context)
    return HeadPlan(config, backend, *sizes, backend.can_transfer, facts, model, width)
