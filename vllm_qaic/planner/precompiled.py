"""Check a precompiled program, which qpc_path names, against the engine's settings."""

from collections.abc import Iterator
from dataclasses import replace

from vllm_qaic.config import QaicConfig
from vllm_qaic.cost.device import DeviceInfo
from vllm_qaic.cost.memory import MemoryPlan
from vllm_qaic.errors import ConfigError
from vllm_qaic.features.refine.graph import Refine
from vllm_qaic.graph import names
from vllm_qaic.graph.passes.adapters import Adapters
from vllm_qaic.graph.passes.hidden_states import HiddenStates
from vllm_qaic.graph.passes.kv_heads import KVCopies
from vllm_qaic.graph.passes.pages import Pages
from vllm_qaic.graph.passes.rings import Rings
from vllm_qaic.graph.passes.sampler import DeviceSampler
from vllm_qaic.graph.spec import ProgramSpec
from vllm_qaic.models.info import ModelInfo
from vllm_qaic.planner.records import Facts, ProgramPlan
from vllm_qaic.planner.settings import Precompiled
from vllm_qaic.planner.shapes import missing_shapes

# Whether something is wrong, what the engine asks for, and what the program has.
_Check = tuple[object, str, str]


def plan_precompiled_decoder(facts: Facts, memory: MemoryPlan, context: int) -> ProgramPlan:
    """Raise a ConfigError if the engine asks for more than the program has. It may use less."""
    program = facts.precompiled
    assert program is not None
    if not isinstance(spec := program.spec, ProgramSpec) or spec.task != "generate":
        raise mismatch(program, "generation", f"the task {spec.task}")
    require_fit(program, facts.config, facts.model, facts.device)
    checks = [*_checks(facts, spec, context)]
    if not facts.is_draft:
        checks += _feature_checks(facts, spec)
    for is_wrong, asked, compiled in checks:
        if is_wrong:
            raise mismatch(program, asked, compiled)
    if copies := spec.find(KVCopies):
        memory = memory.with_kv_times(copies.copies)
    if pages := spec.find(Pages):
        size = facts.settings.cache.kv_cache_memory_bytes
        if (
            size
            and not facts.is_draft
            and size // memory.kv(pages.block_size, 1) != pages.blocks - 1
        ):
            raise mismatch(program, f"kv_cache_memory_bytes={size}", "a pool of another size")
        memory = replace(memory, is_paged=True, pool_bytes=memory.kv(pages.length, 1))
    return ProgramPlan(facts.config, facts.model, spec, memory, program)


def _checks(facts: Facts, spec: ProgramSpec, context: int) -> Iterator[_Check]:
    config = facts.config
    slots = facts.settings.slots
    chunk = config.shapes.prefill_seq_len or facts.settings.threshold
    sampler = spec.find(DeviceSampler)
    # A program from the vendor's tools does not say what format its weights have.
    lacks_mxfp6 = not spec.formats.mxfp6 and facts.precompiled and facts.precompiled.chips
    yield context > spec.ctx_len, f"max_model_len={context}", f"a context of {spec.ctx_len}"
    yield slots > spec.slots, f"max_num_seqs={slots}", f"{spec.slots} slot(s)"
    is_other_chunk = chunk and min(chunk, context) != min(spec.chunk, context)
    yield is_other_chunk, f"a prefill chunk of {chunk}", f"one of {spec.chunk}"
    yield config.formats.mxfp6 and lacks_mxfp6, "mxfp6", "unquantised weights"
    yield config.passes.mxfp6_refine and not spec.find(Refine), "mxfp6_refine", "weights without it"
    yield config.formats.mxint8_kv > spec.formats.mxint8_kv, "mxint8", "an unquantised KV cache"
    yield config.sampler.include_sampler and not sampler, "aic_include_sampler", "no sampler"
    lacks_nucleus = config.sampler.sample_without_top_k and not (sampler and sampler.without_top_k)
    yield lacks_nucleus, "sample_without_top_k", "no such sampler"
    yield config.passes.paged_kv and not spec.find(Pages), "paged_kv", "slots"
    yield from ((True, asked, "no shape for them") for asked in missing_shapes(config, spec))


def _feature_checks(facts: Facts, spec: ProgramSpec) -> Iterator[_Check]:
    settings = facts.settings
    lacks_embeds = settings.takes_prompt_embeds and not spec.input(names.IMAGE_EMBEDS)
    yield lacks_embeds, "enable_prompt_embeds", "no input for them"
    if lora := settings.lora:
        adapters = spec.find(Adapters)
        yield not adapters, "enable_lora", "no adapters"
        rank = adapters.rank if adapters else 0
        yield 0 < rank < lora.max_lora_rank, f"max_lora_rank={lora.max_lora_rank}", f"{rank}"
    if not (speculation := settings.speculation):
        return
    is_hybrid = facts.model.recurrent_layers
    commits = facts.drafts and is_hybrid and not spec.input(names.IS_DRAFT)
    yield commits, "speculative_config", "a recurrent state that would take in drafts"
    asked = f"num_speculative_tokens={facts.drafts}"
    longest = facts.drafts * (2 if is_hybrid else 1)
    verifies = any(shape.num_logits > longest and not shape.context for shape in spec.shapes)
    yield facts.drafts and not verifies, asked, "no shape to verify them"
    rings = spec.find(Rings)
    yield rings and 2 * facts.drafts > rings.longest_row, asked, "rings with no room for them"
    if head := speculation.model and speculation.model.head:
        is_other = spec.find(HiddenStates) != head.reads
        yield is_other, "this draft head", "other hidden states, or none"


def require_fit(
    program: Precompiled, config: QaicConfig, model: ModelInfo, device: DeviceInfo
) -> None:
    """Raise a ConfigError if the program is for another model or another number of chips."""
    if program.chips not in (None, chips := device.chips(config.chips)):
        raise ConfigError(
            f"The program in {program.folder} is for {program.chips} chip(s), and the engine has "
            f"{chips}. Set num_devices={program.chips}, or a device_group of that size. "
            "QAIC_VISIBLE_DEVICES, if it is set, replaces both."
        )
    size = model.size.numbers()
    # This counts an image encoder, which is a program of its own.
    del size["other_weights"]
    differences: list[tuple[str, object, object]] = [
        (name, ours, size[name])
        for name, ours in program.size.items()
        if size.get(name, ours) != ours
    ]
    if program.model and model.record:
        differences += program.model.differences(model.record, program.spec.task)
    if differences:
        name, ours, theirs = differences[0]
        others = ", ".join(name for name, *_ in differences[1:4])
        raise ConfigError(
            f"The program in {program.folder} is for another model: it has {name}={ours!r}, and "
            f"config.json with any hf_overrides gives {theirs!r}."
            f"{f' These differ too: {others}.' if others else ''} "
            "Give the model and the hf_overrides that it was compiled with, or compile again."
        )


def mismatch(program: Precompiled, asked: str, compiled: str) -> ConfigError:
    """The error for a setting that a precompiled program cannot meet."""
    return ConfigError(
        f"The engine asks for {asked}, but the program in {program.folder} has "
        f"{compiled}. Leave that setting out, or compile again."
    )
