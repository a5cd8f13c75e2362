"""Check an adapter as the server loads it, and answer a bad one with a 400."""

import asyncio
import functools
from types import ModuleType
from typing import TYPE_CHECKING

from vllm_qaic.errors import AdapterError
from vllm_qaic.patch.base import Patch
from vllm_qaic.patch.engines import LORA

if TYPE_CHECKING:
    from vllm.entrypoints.openai.engine.protocol import ErrorResponse
    from vllm.entrypoints.openai.models.serving import OpenAIServingModels
    from vllm.entrypoints.serve.lora.protocol import LoadLoRAAdapterRequest


def _build(serving: ModuleType) -> dict[str, object]:
    stock = serving.OpenAIServingModels.load_lora_adapter

    @functools.wraps(stock)
    async def load_lora_adapter(
        self: "OpenAIServingModels",
        request: "LoadLoRAAdapterRequest",
        base_model_name: str | None = None,
    ) -> "ErrorResponse | str":
        validator = self.engine_client.vllm_config.qaic_adapters
        try:
            if validator is None:
                raise AdapterError("LoRA is not enabled. Start the server with --enable-lora.")
            if request.lora_name and request.lora_path:
                # In a thread, since it may download.
                names = (request.lora_name, request.lora_path, base_model_name)
                await asyncio.to_thread(validator.validate, *names)
        except AdapterError as error:
            return serving.create_error_response(str(error))
        reply = await stock(self, request, base_model_name)
        # Asked only now, since an engine that is merely paused says the same and still loads.
        failed = not isinstance(reply, str) and reply.error.code == 500
        if failed and await self.engine_client.is_sleeping():
            message = "The engine is asleep, so it cannot load lora_path. Call /wake_up first."
            return serving.create_error_response(message, param="lora_path")
        return reply

    return {"OpenAIServingModels.load_lora_adapter": load_lora_adapter}


PATCH = Patch(
    name="patch_lora_routes",
    module="vllm.entrypoints.openai.models.serving",
    targets={
        "OpenAIServingModels.load_lora_adapter": "self request base_model_name",
        "create_error_response": None,
    },
    why="vLLM reports any adapter that it cannot load as a fault of the server",
    remove_when="a platform can check an adapter before the engine is asked to load it",
    build=_build,
    used_by=LORA.served(),
)
