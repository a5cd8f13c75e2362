"""Check each request against the engine that it is for."""

import functools
from types import ModuleType
from typing import TYPE_CHECKING, Any

from vllm_qaic.compat import decodable_request
from vllm_qaic.patch.base import Patch

if TYPE_CHECKING:
    from vllm import PoolingParams, SamplingParams
    from vllm.v1.engine import EngineCoreRequest
    from vllm.v1.engine.input_processor import InputProcessor


def _build(input_processor: ModuleType) -> dict[str, object]:
    stock = input_processor.InputProcessor.process_inputs

    @functools.wraps(stock)
    def process_inputs(
        self: "InputProcessor",
        request_id: str,
        prompt: object,
        params: "SamplingParams | PoolingParams",
        *args: Any,
        **kwargs: Any,
    ) -> "EngineCoreRequest":
        from vllm import PoolingParams

        from vllm_qaic.features.lora.requests import validate_adapter
        from vllm_qaic.features.multimodal.requests import check_multimodal_inputs
        from vllm_qaic.features.pooling.requests import check_step_params, settle_task
        from vllm_qaic.frontend.prompt_embeds import prepare_prompt_embeds
        from vllm_qaic.frontend.requests import check_params, check_request, has_processors
        from vllm_qaic.patch.request_scope import current_budget

        has_connector = self.vllm_config.kv_transfer_config is not None
        check_params(params, has_connector, has_processors(self.model_config))
        if isinstance(params, PoolingParams) and self.model_config.runner_type == "pooling":
            settle_task(params, self.vllm_config.qaic_pooling)
        request = stock(self, request_id, prompt, params, *args, **kwargs)
        prepare_prompt_embeds(request, self.model_config)
        vocab_size = self.model_config.get_vocab_size()
        check_request(decodable_request(request), vocab_size, current_budget())
        if request.pooling_params is not None:
            check_step_params(request.pooling_params, self.model_config)
        check_multimodal_inputs(request, self.vllm_config.qaic_media)
        validate_adapter(request, self.vllm_config.qaic_adapters)
        if self.model_config.is_encoder_decoder:
            from vllm_qaic.features.multimodal.speech import decode_as_transformers

            decode_as_transformers(request, self.model_config.qaic_speech, self.tokenizer)
        return request

    return {"InputProcessor.process_inputs": process_inputs}


PATCH = Patch(
    name="patch_input_processor",
    module="vllm.v1.engine.input_processor",
    # Releases differ in the later arguments, which pass through untouched.
    targets={"InputProcessor.process_inputs": None},
    why="Platform.validate_request is not told which engine, and so which vocabulary, is meant",
    remove_when="Platform.validate_request receives the engine's config",
    build=_build,
    required=True,
)
