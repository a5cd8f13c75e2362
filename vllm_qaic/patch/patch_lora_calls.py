"""Tell the frontend when an adapter is added or removed. vLLM tells only the worker."""

import asyncio
import functools
from types import ModuleType
from typing import TYPE_CHECKING

from vllm_qaic.patch.base import Patch
from vllm_qaic.patch.engines import LORA

if TYPE_CHECKING:
    from vllm import LLMEngine
    from vllm.lora.request import LoRARequest
    from vllm.v1.engine.async_llm import AsyncLLM

_ASYNC = "vllm.v1.engine.async_llm:AsyncLLM"


def _reload(engine: "LLMEngine | AsyncLLM", lora_request: "LoRARequest") -> None:
    if validator := engine.vllm_config.qaic_adapters:
        validator.resolve(lora_request, reload=True)


def _forget(engine: "LLMEngine | AsyncLLM", lora_id: int) -> None:
    if validator := engine.vllm_config.qaic_adapters:
        validator.forget(lora_id)


def _build(llm_engine: ModuleType) -> dict[str, object]:
    from vllm.v1.engine.async_llm import AsyncLLM

    stock_add = llm_engine.LLMEngine.add_lora
    stock_remove = llm_engine.LLMEngine.remove_lora
    stock_add_async = AsyncLLM.add_lora
    stock_remove_async = AsyncLLM.remove_lora

    @functools.wraps(stock_add)
    def add_lora(self: "LLMEngine", lora_request: "LoRARequest") -> bool:
        _reload(self, lora_request)
        return stock_add(self, lora_request)

    @functools.wraps(stock_remove)
    def remove_lora(self: "LLMEngine", lora_id: int) -> bool:
        _forget(self, lora_id)
        return stock_remove(self, lora_id)

    @functools.wraps(stock_add_async)
    async def add_lora_async(self: "AsyncLLM", lora_request: "LoRARequest") -> bool:
        # In a thread, since it may download.
        await asyncio.to_thread(_reload, self, lora_request)
        return await stock_add_async(self, lora_request)

    @functools.wraps(stock_remove_async)
    async def remove_lora_async(self: "AsyncLLM", lora_id: int) -> bool:
        _forget(self, lora_id)
        return await stock_remove_async(self, lora_id)

    return {
        "LLMEngine.add_lora": add_lora,
        "LLMEngine.remove_lora": remove_lora,
        f"{_ASYNC}.add_lora": add_lora_async,
        f"{_ASYNC}.remove_lora": remove_lora_async,
    }


PATCH = Patch(
    name="patch_lora_calls",
    module="vllm.v1.engine.llm_engine",
    targets={
        "LLMEngine.add_lora": "self lora_request",
        "LLMEngine.remove_lora": "self lora_id",
        f"{_ASYNC}.add_lora": "self lora_request",
        f"{_ASYNC}.remove_lora": "self lora_id",
    },
    why="the frontend chooses each request's adapter, and would keep one that has been replaced",
    remove_when="a platform is told in the frontend when an adapter is added or removed",
    build=_build,
    required=True,
    used_by=LORA,
)
