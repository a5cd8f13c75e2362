"""Plan an engine that only encodes images, for a decoder in a second engine."""

import dataclasses
from typing import TYPE_CHECKING

from vllm_qaic.config import QaicConfig
from vllm_qaic.cost.memory import MemoryPlan
from vllm_qaic.errors import ConfigError, UnsupportedError
from vllm_qaic.features.multimodal.plan import MultimodalPlan
from vllm_qaic.features.pooling.modules import Modules, SavedModel
from vllm_qaic.features.pooling.plan import PoolingPlan
from vllm_qaic.models.size import measure
from vllm_qaic.planner.shapes import DEFAULT_CONTEXT

if TYPE_CHECKING:
    from vllm.config import ModelConfig


def plan_encoder_engine(
    model: "ModelConfig", given: QaicConfig, multimodal: MultimodalPlan
) -> PoolingPlan:
    """Plan an engine whose one program is the image encoder. To vLLM it is a pooling engine."""
    _refuse_to_pool_images(model, given)
    if multimodal.encoder is None:
        raise ConfigError("An engine that encodes images needs an image limit above 0.")
    config = multimodal.encoder.config
    backend = multimodal.encoder.backend
    spec = multimodal.encoder.spec
    size = dataclasses.replace(measure(model.hf_config), matmul_weights=0)
    memory = MemoryPlan.of(size, backend.footprint(), backend.memory().total)
    length = model.max_model_len
    if not model.original_max_model_len:
        length = min(length, DEFAULT_CONTEXT)
    return PoolingPlan(config, backend, memory, spec, length, "", Modules(), ())


def _refuse_to_pool_images(model: "ModelConfig", config: QaicConfig) -> None:
    sources = model._pooler_config_sources
    given = config.given("pooling_method normalize softmax add_prompt embed_seq_len")
    given += (f"pooler_config.{n}" for n in sources if sources[n] == "user" and n != "task")
    if SavedModel(model.model, model.revision, model.hf_token).listed:
        given.append("the model's modules.json")
    if model.convert_type == "classify":
        given.append("classification")
    if given:
        raise UnsupportedError(
            f"With runner='pooling', {model.hf_config.model_type} gives its images' vectors to a "
            f"second engine and pools nothing, so {given[0]} is not supported."
        )
