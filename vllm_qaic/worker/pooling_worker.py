"""The worker that pools. Every request is done in the step in which it arrives."""

import logging
import time
from typing import TYPE_CHECKING

from vllm.v1.outputs import ModelRunnerOutput

from vllm_qaic.cost.work import ModelWork
from vllm_qaic.models.size import measure
from vllm_qaic.planner.plan import PoolingEnginePlan
from vllm_qaic.planner.programs import obtain_program
from vllm_qaic.pooling.head import Head
from vllm_qaic.pooling.runner import PoolingRunner
from vllm_qaic.worker.base import StatelessWorker
from vllm_qaic.worker.report import pooling_report

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import SchedulerOutput

logger = logging.getLogger(f"vllm.{__name__}")


class PoolingWorker(StatelessWorker):
    """Holds an encoder, and the head that finishes its outputs on the host."""

    _plan: PoolingEnginePlan

    def _load(self) -> None:
        started = time.monotonic()
        plan = self._plan
        program = obtain_program(self.vllm_config)
        encoder = self._hold_measured(lambda: plan.backend.load_encoder(program.folder, plan.spec))
        head = Head(self.model_config, plan.spec.task, plan.method, plan.modules)
        config = self.model_config.hf_config
        task = plan.spec.task
        work = ModelWork.of(measure(config, task), config, task)
        self.model_runner = PoolingRunner(encoder, head, work, self._timeline)
        self._load_seconds = time.monotonic() - started
        logger.info("%s", pooling_report(plan, program, self._load_seconds, self._loaded_bytes))

    def get_supported_tasks(self) -> tuple[str, ...]:
        """The program's task, and `token_embed` too if it returns every token's vector."""
        spec = self._plan.spec
        by_token = spec.task == "embed" and spec.pooling is None
        return (spec.task, "token_embed") if by_token else (spec.task,)

    def execute_model(self, scheduler_output: "SchedulerOutput") -> ModelRunnerOutput:
        """Run the step's requests, and return their pooled outputs."""
        self._wake_for(scheduler_output)
        return self.model_runner.execute(scheduler_output)
