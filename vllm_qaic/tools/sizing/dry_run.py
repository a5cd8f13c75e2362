"""Run the engine's own planning for a card that need not be there."""

import argparse
import contextlib
import copy
import dataclasses
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from vllm import ModelRegistry
from vllm.usage.usage_lib import UsageContext

from vllm_qaic.backends import DRY_RUN_CARD
from vllm_qaic.backends.card import CardBackend
from vllm_qaic.backends.card.chips import Chip
from vllm_qaic.backends.memory import DeviceMemory
from vllm_qaic.backends.protocol import Backend
from vllm_qaic.cli.engine_flags import engine_arguments
from vllm_qaic.config import QaicConfig
from vllm_qaic.cost.memory import DoesNotFitError, MemoryPlan
from vllm_qaic.cost.products import PRODUCTS, Product
from vllm_qaic.cost.timing import Placement
from vllm_qaic.frontend.arguments import settings_of
from vllm_qaic.models.architectures import DECODER_TYPES

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig
    from vllm.engine.arg_utils import AsyncEngineArgs

# Bytes of a chip, to plan a model that would not fit.
AMPLE_MEMORY = 2**50


class DryRunCard(CardBackend):
    """The card back end with a product's published chips, and no SDK. It can only plan."""

    def __init__(self, product: Product, config: QaicConfig) -> None:
        self.product = product
        self.config = config
        self._config = config
        self.can_transfer = True
        self.chips = config.num_devices or 1
        # Whether an engine's second program takes its memory from these chips too.
        self.is_shared = False
        self._host = None
        cores = product.cores
        memory = product.memory
        self._chosen = [
            Chip(qid, "Ready", cores, cores, memory, memory, "", True, "ai100")
            for qid in (config.device_group or range(self.chips))[: self.chips]
        ]
        self._check_flags()
        self.target = self._target()

    @property
    def placement(self) -> Placement:
        """Its chips and number formats, for the cost model."""
        config = self.config
        stages = config.compiler.stages
        share = self.target.cores / self.product.cores if self.is_shared else 1
        return Placement(self.product, self.chips, stages, config.mxfp6, config.mxint8_kv, share)

    def memory(self) -> DeviceMemory:
        """The published memory of its chips, all of it free."""
        return self.product.free_memory(self.chips)

    def share_with(self, guest: Backend, parts: int = 2) -> bool:
        """Make room for a second program, and note whether that uses these chips."""
        assert isinstance(guest, DryRunCard)
        guest.is_shared = super().share_with(guest, parts)
        self.is_shared |= guest.is_shared
        return guest.is_shared


@dataclasses.dataclass(frozen=True)
class DryRun:
    """The plan that an engine would make for a DryRunCard, or the sizes that it would refuse."""

    # As the user gave them.
    arguments: "AsyncEngineArgs"
    card: DryRunCard
    model: "ModelConfig"
    # With the draft model's, if that is on the same chips.
    memory: MemoryPlan
    context: int
    batch: int
    # The engine's VllmConfig, or else None and why the settings do not fit.
    vllm_config: Any = None
    problem: str | None = None

    @property
    def pools(self) -> bool:
        """Whether it is a pooling engine."""
        return self.model.runner_type == "pooling"


def dry_run(args: argparse.Namespace, context: int = 0, memory: int = 0) -> DryRun:
    """Plan the command line's model for its card, with no weights and no SDK.

    Settings that do not fit give a result with a `problem`. Any other bad setting raises.
    `context` stands in for a max_model_len that is not set, and `memory` for that of a chip.
    """
    product = PRODUCTS[args.card]._replace(memory=memory or PRODUCTS[args.card].memory)
    given = engine_arguments(args, tensor_parallel_size=None)
    engine = copy.deepcopy(given)
    config = settings_of(given)
    if engine.tensor_parallel_size is None:
        chips = config.num_devices or product.chips
        engine.tensor_parallel_size = max(1, chips // max(1, engine.pipeline_parallel_size))
    if context and engine.max_model_len in (None, -1):
        engine.max_model_len = max((context, *config.prefill_contexts, *config.decode_contexts))
    with _dry_run_cards(product) as cards, _no_inspection():
        try:
            vllm_config = engine.create_engine_config(UsageContext.OPENAI_API_SERVER)
        except DoesNotFitError as error:
            # The draft model is planned second, in the memory that the target leaves.
            problem = f"For the draft model, {error}" if cards[1:] else str(error)
            sizes = (error.memory, error.ctx_len, engine.max_num_seqs)
            return DryRun(given, cards[-1], engine.create_model_config(), *sizes, problem=problem)
    plan = vllm_config.qaic_plan
    batch = vllm_config.scheduler_config.max_num_seqs
    needed = plan.memory
    if (draft := getattr(plan, "draft", None)) and draft.backend.is_shared:
        needed = dataclasses.replace(
            needed.with_weights(draft.memory.weights),
            kv_per_token=needed.kv_per_token + draft.memory.kv_per_token,
        )
    model = vllm_config.model_config
    return DryRun(given, plan.backend, model, needed, plan.max_model_len, batch, vllm_config)


@contextlib.contextmanager
def _dry_run_cards(product: Product) -> Iterator[list[DryRunCard]]:
    """Have the planner use DryRunCards. Yields the list of those that it asks for, in order."""
    cards: list[DryRunCard] = []

    def make(config: QaicConfig) -> Backend:
        cards.append(DryRunCard(product, config))
        return cards[-1]

    token = DRY_RUN_CARD.set(make)
    try:
        yield cards
    finally:
        DRY_RUN_CARD.reset(token)


class _TextGenerator(torch.nn.Module):
    """A stub with the methods by which vLLM knows a model that generates text.

    It is never built.
    """

    def __init__(self, vllm_config: "VllmConfig", prefix: str = "") -> None: ...
    def embed_input_ids(self, input_ids: torch.Tensor) -> None: ...
    def forward(self, input_ids: torch.Tensor, positions: torch.Tensor) -> None: ...
    def compute_logits(self, hidden_states: torch.Tensor) -> None: ...


@contextlib.contextmanager
def _no_inspection() -> Iterator[None]:
    """Register the stub for each decoder, so that vLLM starts no process to inspect its own."""
    stock = dict(ModelRegistry.models)
    try:
        for model_type in DECODER_TYPES:
            architecture = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type]
            ModelRegistry.models.pop(architecture, None)
            ModelRegistry.register_model(architecture, _TextGenerator)
        yield
    finally:
        ModelRegistry.models.update(stock)
