"""The worker that pools. Every request is done in the step in which it arrives."""

import logging
import time
from typing import TYPE_CHECKING

from vllm.v1.outputs import ModelRunnerOutput

from vllm_qaic.backends.protocol import ChunkedSpec
from vllm_qaic.cost.work import ModelWork
from vllm_qaic.features.pooling.head import Head
from vllm_qaic.features.pooling.runner import ChunkedRunner, PoolingRunner, WholeTextRunner
from vllm_qaic.features.pooling.tasks import offered_tasks
from vllm_qaic.models.size import measure
from vllm_qaic.planner.plan import PoolingEnginePlan
from vllm_qaic.worker.base import StatelessWorker
from vllm_qaic.worker.report import pooling_report

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import SchedulerOutput

logger = logging.getLogger(f"vllm.{__name__}")


class PoolingWorker(StatelessWorker):
    """Holds a program, and the head that finishes its outputs on the host."""

    _plan: PoolingEnginePlan
    model_runner: PoolingRunner

    def _load(self) -> None:
        started = time.monotonic()
        plan = self._plan
        program = self._programs.obtain()
        head = Head(self.model_config, plan.task, plan.method, plan.modules)
        config = self.model_config.hf_config
        spec = plan.spec
        work = ModelWork.of(measure(config, spec.task), config, spec.task)
        folder = program.folder
        if isinstance(spec, ChunkedSpec):
            device = self._hold_measured(lambda: plan.backend.load(folder, spec, transfers=False))
            self.model_runner = ChunkedRunner(device, head, work, self._timeline)
        else:
            encoder = self._hold_measured(lambda: plan.backend.load_encoder(folder, spec))
            self.model_runner = WholeTextRunner(encoder, head, work, self._timeline)
        self._load_seconds = time.monotonic() - started
        logger.info("%s", pooling_report(plan, program, self._load_seconds, self._loaded_bytes))

    def get_supported_tasks(self) -> tuple[str, ...]:
        """The plan's task, and the one that the same head has under another setting."""
        return offered_tasks(self._plan.task, self._plan.tasks)

    def execute_model(self, scheduler_output: "SchedulerOutput") -> ModelRunnerOutput:
        """Run the step's requests, and return their pooled outputs."""
        self._wake_for(scheduler_output)
        return self.model_runner.execute(scheduler_output)
