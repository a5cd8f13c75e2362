"""Name the task to set when `LLM` is asked for a pooling task that its engine does not have."""

import functools
from types import ModuleType
from typing import TYPE_CHECKING

from vllm_qaic.patch.base import Patch
from vllm_qaic.patch.engines import POOLING

if TYPE_CHECKING:
    from vllm import LLM

_VERIFY = "PoolingOfflineMixin._verify_pooling_task"


def _build(offline: ModuleType) -> dict[str, object]:
    stock = offline.PoolingOfflineMixin._verify_pooling_task

    @functools.wraps(stock)
    def verify(self: "LLM", pooling_task: str | None) -> None:
        from vllm_qaic.features.pooling.tasks import advice_for_task

        try:
            stock(self, pooling_task)
        except ValueError as error:
            refusal, converts, _ = str(error).partition("Try converting")
            if not (converts and pooling_task):
                raise
            pooling = self.llm_engine.vllm_config.qaic_pooling
            advice = advice_for_task(pooling_task, pooling.task, pooling.tasks)
            raise ValueError(refusal + advice) from None

    return {_VERIFY: verify}


PATCH = Patch(
    name="patch_pooling_tasks",
    module="vllm.entrypoints.pooling.offline",
    targets={_VERIFY: "self pooling_task"},
    why="vLLM advises converting a model that needs only another task, or has no head for it",
    remove_when="vLLM names the tasks that the model has",
    build=_build,
    used_by=POOLING,
)
