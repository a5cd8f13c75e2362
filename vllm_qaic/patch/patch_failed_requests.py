"""End a request that the worker cannot serve, and let the others go on."""

import functools
from types import ModuleType
from typing import TYPE_CHECKING

from vllm_qaic.compat import finish_with_error, require_error_list
from vllm_qaic.patch.base import Patch

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.engine import EngineCoreOutputs
    from vllm.v1.outputs import ModelRunnerOutput


def _build(scheduler: ModuleType) -> dict[str, object]:
    from vllm.v1.engine import FinishReason

    require_error_list(scheduler)
    stock = scheduler.Scheduler.update_from_output

    @functools.wraps(stock)
    def update_from_output(
        self: "Scheduler",
        scheduler_output: "SchedulerOutput",
        model_runner_output: "ModelRunnerOutput",
    ) -> dict[int, "EngineCoreOutputs"]:
        errors = getattr(model_runner_output, "errors", None)
        if not errors:
            return stock(self, scheduler_output, model_runner_output)
        failed = errors.keys() & self.requests.keys()
        for request_id in failed:
            # vLLM counts a block as cached once it is scheduled, and these were not computed.
            for block_ids in self.kv_cache_manager.get_block_ids(request_id):
                self.kv_cache_manager.evict_blocks(set(block_ids))
        finish_with_error(self, failed)
        by_client = stock(self, scheduler_output, model_runner_output)
        for batch in by_client.values():
            for output in batch.outputs:
                if output.request_id in failed and output.finish_reason == FinishReason.ERROR:
                    output.stop_reason = errors[output.request_id]
        return by_client

    return {"Scheduler.update_from_output": update_from_output}


PATCH = Patch(
    name="patch_failed_requests",
    module="vllm.v1.core.sched.scheduler",
    targets={
        "Scheduler.update_from_output": "self scheduler_output model_runner_output",
        "KVCacheManager.get_block_ids": "self request_id",
        "KVCacheManager.evict_blocks": "self block_ids",
    },
    why="a worker that cannot serve one request can only raise, which stops the engine",
    remove_when="ModelRunnerOutput can name the requests that have failed",
    build=_build,
    required=True,
)
