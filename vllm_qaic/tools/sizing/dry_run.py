"""Plan an engine for a card that need not be there, with no weights and no SDK."""

import contextlib
import copy
import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from vllm.usage.usage_lib import UsageContext

from vllm_qaic.config import QaicConfig
from vllm_qaic.config.schema import Purpose
from vllm_qaic.cost.device import DeviceInfo
from vllm_qaic.cost.memory import DoesNotFitError, MemoryPlan
from vllm_qaic.cost.products import PRODUCTS, Product
from vllm_qaic.cost.timing import Placement
from vllm_qaic.errors import ConfigError
from vllm_qaic.frontend.arguments import settings_of
from vllm_qaic.frontend.settings import read_engine
from vllm_qaic.frontend.shipped import fill_shipped
from vllm_qaic.frontend.start import check_plan, log_context
from vllm_qaic.models.info import ModelInfo
from vllm_qaic.planner.plan import plan
from vllm_qaic.planner.records import Plan
from vllm_qaic.planner.settings import ContextRule, Settings
from vllm_qaic.program.tuning import tuned_plan

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig
    from vllm.engine.arg_utils import EngineArgs

# Bytes of a chip, to plan a model that would not fit, and of the host that will serve.
_AMPLE_MEMORY = 2**50


class DryRun(NamedTuple):
    """The plan that an engine would make for a card, or the sizes that it would refuse."""

    # As the user gave them.
    arguments: "EngineArgs"
    vllm_config: "VllmConfig"
    card: str
    model: ModelInfo
    # If the settings do not fit, this is for chips with memory enough, and `problem` says why.
    plan: Plan
    # With the draft's, if that is on the same chips. If the draft does not fit, these are its own.
    config: QaicConfig
    memory: MemoryPlan
    problem: str | None = None

    @property
    def product(self) -> Product:
        """The card's published figures."""
        return PRODUCTS[self.card]

    @property
    def placement(self) -> Placement:
        """The main program's chips and number formats."""
        return Placement.of(self.product, self.config, self.plan.main.cores)

    @property
    def pools(self) -> bool:
        """Whether it is a pooling engine."""
        return self.plan.settings.task != "generate"


def card_device(card: str) -> DeviceInfo:
    """The published chips of a card. The host that plans need not be the one that serves."""
    return PRODUCTS[card].device(_AMPLE_MEMORY)


def with_room(device: DeviceInfo) -> DeviceInfo:
    """The device, with memory that is no limit."""
    return dataclasses.replace(
        device, chip_memory=_AMPLE_MEMORY, host_memory=_AMPLE_MEMORY, host_chips=(), chip_ids=()
    )


def plan_with_room(settings: Settings, model: ModelInfo, device: DeviceInfo) -> Plan:
    """The plan for chips whose memory is no limit."""
    return plan(settings, model, dataclasses.replace(device, chip_memory=_AMPLE_MEMORY))


def dry_run(
    given: "EngineArgs",
    card: str,
    context: int | Callable[[Settings, ModelInfo, "ModelConfig"], int] = 0,
    device: DeviceInfo | None = None,
) -> DryRun:
    """Settings that do not fit give a result with a `problem`. Any other bad setting raises.

    With a tensor_parallel_size of None it takes all the card's chips, unless the model pools and
    fits one. `context` stands in for a max_model_len that is not set, in a search. `device`
    replaces the card's published chips, for `tune`. Both start from settings that are not tuned.
    """
    engine = copy.deepcopy(given)
    engine.qaic_purpose = Purpose.SIZING
    is_compiled = fill_shipped(engine)
    keys = settings_of(engine)
    cores = (device or card_device(card)).cores
    if is_compiled and (keys.chips.max_cores or 0) > cores:
        raise ConfigError(
            f"{given.model} is compiled for {keys.chips.max_cores} cores a chip, and these chips "
            f"have {cores}. Name another --card, or the model that it was compiled from."
        )
    has_chips = engine.tensor_parallel_size or keys.chips.num_devices
    if engine.tensor_parallel_size is None:
        chips = keys.chips.num_devices or PRODUCTS[card].chips
        engine.tensor_parallel_size = max(1, chips // max(1, engine.pipeline_parallel_size))
    vllm_config = engine.create_engine_config(UsageContext.OPENAI_API_SERVER)
    settings, model = read_engine(vllm_config, backend=None)
    context = context(settings, model, vllm_config.model_config) if callable(context) else context
    if context and settings.context_rule is not ContextRule.GIVEN:
        listed = (*keys.shapes.prefill_contexts, *keys.shapes.decode_contexts)
        longest = min(settings.context, max((context, *listed, *keys.pooling.embed_seq_len)))
        settings = dataclasses.replace(settings, context=longest, context_rule=ContextRule.GIVEN)
    make_plan = plan if context or device else tuned_plan
    device = (device or card_device(card)).within(keys.chips.max_cores)
    if settings.task != "generate" and not has_chips:
        with contextlib.suppress(ConfigError):
            settings = make_plan(settings.with_keys(num_devices=1), model, device).settings
    try:
        planned = make_plan(settings, model, device)
    except DoesNotFitError as error:
        refused = dataclasses.replace(
            settings, context=error.ctx_len, context_rule=ContextRule.GIVEN
        )
        planned = plan_with_room(refused, model, device)
        check_plan(vllm_config, planned)
        config = (planned.draft if error.is_draft and planned.draft else planned.main).config
        return DryRun(given, vllm_config, card, model, planned, config, error.memory, str(error))
    check_plan(vllm_config, planned)
    log_context(planned, vllm_config.model_config.max_model_len)
    memory = planned.main.memory
    if (draft := planned.draft) and draft.is_sharing:
        kv_per_token = memory.kv_per_token + draft.memory.kv_per_token
        memory = dataclasses.replace(memory, kv_per_token=kv_per_token)
        memory = memory.with_weights(draft.memory.weights)
    return DryRun(given, vllm_config, card, model, planned, planned.main.config, memory)
