"""The one function that the engine, `vllm-qaic plan` and its search all call."""

from dataclasses import replace

from vllm_qaic.config.corrections import with_correction
from vllm_qaic.config.tables import LONG_CHUNKS
from vllm_qaic.cost.device import DeviceInfo
from vllm_qaic.cost.memory import DoesNotFitError
from vllm_qaic.errors import ConfigError, EncoderError
from vllm_qaic.features.spec_decode.methods import Draft
from vllm_qaic.graph.passes.grouped_attention import GroupedAttention
from vllm_qaic.graph.passes.pages import Pages
from vllm_qaic.models.info import ModelInfo
from vllm_qaic.planner.combinations import resolve_conflicts
from vllm_qaic.planner.decoders import plan_main_decoder
from vllm_qaic.planner.drafts import add_draft
from vllm_qaic.planner.encoders import add_encoder, plan_lone_encoder
from vllm_qaic.planner.kv_blocks import count_blocks
from vllm_qaic.planner.pooling import plan_pooling
from vllm_qaic.planner.records import Plan, ProgramPlan
from vllm_qaic.planner.scopes import idle_settings, refuse_misplaced
from vllm_qaic.planner.settings import MAIN, Settings

MAX_SLOTS = 4096
_MOST_SHOWN_CHIPS = 16
# The target does without these if its draft would not fit otherwise.
_TAKE_MEMORY = frozenset({LONG_CHUNKS, GroupedAttention.__name__})


def plan(settings: Settings, model: ModelInfo, device: DeviceInfo) -> Plan:
    """Decide an engine's programs. Raises a ConfigError for any setting that could not work.

    This reads nothing but its arguments, and changes nothing.
    """
    if settings.slots > MAX_SLOTS:
        raise ConfigError(f"max_num_seqs={settings.slots} is above {MAX_SLOTS}, the limit.")
    refuse_misplaced(settings, device)
    settings, given_way = resolve_conflicts(settings, model, device)
    if settings.task == "pool":
        result = plan_pooling(settings, model, device)
    elif settings.task == "encode":
        result = plan_lone_encoder(settings, model, device)
    else:
        result = _plan_generation(settings, model, device)
    _check_repeated(settings, result.max_model_len)
    result = _split_only_copied_state(result) if device.cores else result
    for program in result.programs.values() if device.cores else ():
        program.config.compiler.check(program.config.chips.count, device.cores)
    if device.cores and (chips := result.main.config.chips.count) > _MOST_SHOWN_CHIPS:
        warning = f"The program has {chips} chips. The SDK is known to take {_MOST_SHOWN_CHIPS}."
        result = replace(result, main=result.main.with_warning(warning))
    notes = (*settings.config.notes, *given_way, *result.notes, *idle_settings(result))
    return replace(result, notes=notes)


def _plan_generation(settings: Settings, model: ModelInfo, device: DeviceInfo) -> Plan:
    _check_stages(settings, model)
    prefill_only = settings.config.shapes.prefill_only
    if settings.transfer and prefill_only == settings.transfer.consumes:
        role = "consumes" if prefill_only else "only produces"
        raise ConfigError(f"prefill_only={prefill_only} does not suit a kv_role that {role}.")
    result = plan_main_decoder(settings, model, device)
    if settings.media:
        try:
            result = add_encoder(result)
        except ConfigError as error:
            raise EncoderError(*error.args) from None
    if settings.draft is not Draft.NONE:
        try:
            result = add_draft(result)
        except DoesNotFitError:
            skipped = {*settings.config.passes.skip_passes}
            if skipped >= _TAKE_MEMORY:
                raise
            plainer = settings.with_keys(skip_passes=tuple(sorted(skipped | _TAKE_MEMORY)))
            return _plan_generation(plainer, model, device)
    return replace(result, kv_blocks=count_blocks(result))


def _split_only_copied_state(plan: Plan) -> Plan:
    """The vendor compiles with -split-retained-state-io only where it copies slices of state."""
    settings = plan.settings
    caches = settings.cache.prefix_caching and not plan.spec.find(Pages)
    is_copied = caches or settings.lora or settings.transfer or plan.main.model.takes_speech

    def decided(program: ProgramPlan, splits: object) -> ProgramPlan:
        if splits or program.config.compiler.split_retained_state_io is not None:
            return program
        return replace(program, config=program.config.updated(split_retained_state_io=False))

    draft = plan.draft and decided(
        plan.draft, (caches or settings.transfer) and plan.draft.model.head
    )
    return replace(plan, main=decided(plan.main, is_copied), draft=draft)


def _check_stages(settings: Settings, model: ModelInfo) -> None:
    """Raise unless the model has the layers for its stages, and any experts that were asked for."""
    options = settings.config.compiler
    setting = "pipeline_parallel_size (or stages)"
    if settings.config.chips.expert_parallel:
        setting = "enable_expert_parallel"
        if not model.size.experts:
            error = ConfigError(f"{setting} is set, but the model has no experts. Remove it.")
            raise with_correction(error, enable_expert_parallel=None)
    layers = model.size.layers or model.recurrent_layers
    is_cut_here = not (options.mdp_load_partition_config or MAIN in settings.precompiled)
    if is_cut_here and options.stages > layers:
        raise ConfigError(
            f"{setting} gives {options.stages} stages, and the model has {layers} layer(s) "
            f"with {'attention' if model.size.layers else 'a recurrence'}. Use fewer."
        )


def _check_repeated(settings: Settings, ctx_len: int) -> None:
    """Some of the vendor's keys repeat an engine argument, and must agree with it."""
    keys = settings.config.repeated
    for key, given, argument, values in (
        ("ctx_len", keys.ctx_len, "max_model_len", (ctx_len,)),
        ("full_batch_size", keys.full_batch_size, "max_num_seqs", (settings.slots,)),
        # In the vendor's tools this is the batch of a prefill run, which is 1.
        ("batch_size", keys.batch_size, "max_num_seqs", (settings.slots, 1)),
        ("num_speculative_tokens", keys.draft_count, "speculative_config", (settings.drafts,)),
    ):
        if given is not None and given not in values:
            raise ConfigError(
                f"{key}={given} disagrees with {argument}={values[0]}. Set only {argument}."
            )
