"""Make /health look at the device, and give each AsyncLLM a watchdog."""

import asyncio
import functools
import logging
from types import ModuleType
from typing import TYPE_CHECKING, Any

from vllm_qaic.patch.base import Patch
from vllm_qaic.patch.engines import SERVERS

if TYPE_CHECKING:
    from vllm.v1.engine.async_llm import AsyncLLM

logger = logging.getLogger(f"vllm.{__name__}")

# An engine that is waking answers only when it has loaded, which is no fault.
_ASLEEP_SECONDS = 2


def _build(async_llm: ModuleType) -> dict[str, object]:
    stock_start = async_llm.AsyncLLM._run_output_handler
    stock_sleep = async_llm.AsyncLLM.sleep
    stock_check = async_llm.AsyncLLM.check_health

    @functools.wraps(stock_start)
    def start(self: "AsyncLLM") -> None:
        stock_start(self)
        if not hasattr(self, "qaic_watchdog"):
            from vllm_qaic.frontend.watchdog import Watchdog

            run_seconds = self.vllm_config.qaic_plan.main.config.device.run_timeout_s
            self.qaic_watchdog = Watchdog(self.engine_core, self.output_handler, run_seconds)

    @functools.wraps(stock_sleep)
    async def sleep(self: "AsyncLLM", *args: Any, **kwargs: Any) -> object:
        start(self)
        result = await stock_sleep(self, *args, **kwargs)
        # The wake-up may come before the watchdog's next question.
        self.qaic_watchdog.is_asleep = True
        return result

    @functools.wraps(stock_check)
    async def check_health(self: "AsyncLLM", *args: Any, **kwargs: Any) -> None:
        await stock_check(self, *args, **kwargs)
        start(self)
        try:
            async with asyncio.timeout(_ASLEEP_SECONDS if self.qaic_watchdog.is_asleep else None):
                await self.collective_rpc("check_health")
        except TimeoutError:
            pass
        except Exception as error:  # The worker's errors arrive with no type of their own.
            # vLLM reports a dead engine itself, and one that is stopping has no fault.
            if not (self.errored or getattr(self.engine_core, "qaic_is_stopping", False)):
                logger.error("The health check failed: %s", error)
            raise async_llm.EngineDeadError from error

    return {
        "AsyncLLM._run_output_handler": start,
        "AsyncLLM.sleep": sleep,
        "AsyncLLM.check_health": check_health,
    }


PATCH = Patch(
    name="patch_health",
    module="vllm.v1.engine.async_llm",
    targets={
        "AsyncLLM._run_output_handler": "self",
        "AsyncLLM.sleep": None,
        "AsyncLLM.check_health": None,
        "EngineDeadError": None,
    },
    why="/health asks only whether the engine's process lives, which hides a lost chip or a freeze",
    remove_when="AsyncLLM.check_health asks the worker, and vLLM ends a frozen engine",
    build=_build,
    required=True,
    used_by=SERVERS,
)
