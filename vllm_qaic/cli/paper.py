"""Run the engine's own planning for a card that need not be there."""

import argparse
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple, cast

import torch
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from vllm import ModelRegistry
from vllm.config import CacheConfig, LoRAConfig, ParallelConfig

from vllm_qaic.backends.card.products import PRODUCTS, Product, card_footprint
from vllm_qaic.backends.memory import DeviceMemory
from vllm_qaic.backends.protocol import Backend, Footprint
from vllm_qaic.cli.engine_flags import engine_arguments
from vllm_qaic.config import QaicConfig
from vllm_qaic.engine.arguments import fill_defaults, refuse_unsupported, settings_of
from vllm_qaic.engine.plan import MAX_SLOTS, plan_engine
from vllm_qaic.errors import ConfigError
from vllm_qaic.export.architectures import DECODER_TYPES
from vllm_qaic.program.memory import DoesNotFitError, MemoryPlan


@dataclass(frozen=True)
class PaperCard:
    """As much of a back end as planning asks for."""

    product: Product
    chips: int
    config: QaicConfig
    can_transfer = True
    max_slots = MAX_SLOTS

    def footprint(self) -> Footprint:
        return card_footprint(self.config.mxfp6, self.config.mxint8_kv)

    def memory(self) -> DeviceMemory:
        return DeviceMemory(*[self.product.memory * self.chips] * 2)


class PaperPlan(NamedTuple):
    card: PaperCard
    memory: MemoryPlan
    context: int
    batch: int
    # The model's own limit.
    longest_context: int


def plan_on_paper(args: argparse.Namespace) -> PaperPlan:
    """Settings that do not fit still give a plan. Any other bad setting raises."""
    product = PRODUCTS[args.card]
    engine = engine_arguments(args, tensor_parallel_size=None)
    if engine.tensor_parallel_size is None:
        engine.tensor_parallel_size = settings_of(engine).num_devices or product.chips
    refuse_unsupported(engine)
    if engine.speculative_config or engine.spec_method or engine.spec_model:
        raise ConfigError("This plans one program: plan a target and its draft one at a time.")
    fill_defaults(engine)
    config = settings_of(engine)
    if (cores := config.compiler.num_cores or 0) > product.cores:
        raise ConfigError(f"num_cores is {cores}, but a {args.card} chip has {product.cores}.")
    card, model = PaperCard(product, config.num_devices or 1, config), _model_config(engine)
    if model.runner_type != "generate":
        raise ConfigError("This plans the KV cache of a model that generates text.")
    longest = max(model.get_and_verify_max_len(None), model.max_model_len)
    # A real VllmConfig would plan for this host. The arguments have the fields that are read.
    vllm_config = SimpleNamespace(
        model_config=model,
        scheduler_config=engine,
        cache_config=CacheConfig(
            block_size=engine.block_size,
            cache_dtype=engine.kv_cache_dtype,
            enable_prefix_caching=engine.enable_prefix_caching is not False,
            kv_cache_memory_bytes=engine.kv_cache_memory_bytes,
        ),
        performance_mode=engine.performance_mode,
        parallel_config=ParallelConfig(),
        speculative_config=None,
        lora_config=(engine.enable_lora and _lora_config(engine)) or None,
        additional_config=engine.additional_config,
    )
    if engine.max_num_seqs < 1:
        raise ConfigError(f"max_num_seqs is {engine.max_num_seqs}, but must be at least 1.")
    try:
        plan = plan_engine(vllm_config, on_paper=cast(Backend, card))
    except DoesNotFitError as error:
        return PaperPlan(card, error.memory, error.ctx_len, error.slots, longest)
    return PaperPlan(card, plan.memory, plan.spec.ctx_len, plan.spec.slots, longest)


def _lora_config(engine: Any) -> Any:
    sizes = dict(max_loras=engine.max_loras, max_lora_rank=engine.max_lora_rank)
    return LoRAConfig(**sizes, target_modules=engine.lora_target_modules)


class _TextGenerator(torch.nn.Module):
    """The signatures by which vLLM knows a model that generates text. It is never built."""

    def __init__(self, vllm_config: Any, prefix: str = "") -> None: ...
    def embed_input_ids(self, input_ids: Any) -> None: ...
    def forward(self, input_ids: Any, positions: Any) -> None: ...
    def compute_logits(self, hidden_states: Any) -> None: ...


def _model_config(engine: Any) -> Any:
    """vLLM would start a process to inspect its own model class, which the plugin never uses."""
    stock = dict(ModelRegistry.models)
    try:
        for model_type in DECODER_TYPES:
            architecture = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type]
            ModelRegistry.models.pop(architecture, None)
            ModelRegistry.register_model(architecture, _TextGenerator)
        return engine.create_model_config()
    finally:
        ModelRegistry.models.update(stock)
