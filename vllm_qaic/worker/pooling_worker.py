"""The worker that pools. Every request is done in the step in which it arrives."""

import time
from typing import TYPE_CHECKING

from vllm.v1.outputs import ModelRunnerOutput

from vllm_qaic.features.pooling.head import Head
from vllm_qaic.features.pooling.runner import ChunkedRunner, PoolingRunner, WholeTextRunner
from vllm_qaic.features.pooling.tasks import offered_tasks
from vllm_qaic.graph.spec import ProgramSpec
from vllm_qaic.planner.settings import MAIN
from vllm_qaic.worker.base import StatelessWorker

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import SchedulerOutput


class PoolingWorker(StatelessWorker):
    """Holds a program, and the head that finishes its outputs on the host."""

    model_runner: PoolingRunner

    def _load(self) -> None:
        started = time.monotonic()
        plan = self._plan
        program = self._programs.obtain()
        backend = self._backends[MAIN]
        head = Head(self.model_config, self.vllm_config.qaic_pooling)
        spec = plan.spec
        work = plan.main.model.work
        folder = program.folder
        if isinstance(spec, ProgramSpec):
            device = self._hold_measured(lambda: backend.load(folder, spec, transfers=False))
            self.model_runner = ChunkedRunner(device, head, work, self._timeline)
        else:
            encoder = self._hold_measured(lambda: backend.load_encoder(folder, spec))
            self.model_runner = WholeTextRunner(encoder, head, work, self._timeline)
        self._report(program, started)

    def get_supported_tasks(self) -> tuple[str, ...]:
        """The plan's task, and the one that the same head has under another setting."""
        pooling = self.vllm_config.qaic_pooling
        return offered_tasks(pooling.task, pooling.tasks)

    def execute_model(self, scheduler_output: "SchedulerOutput") -> ModelRunnerOutput:
        """Run the step's requests, and return their pooled outputs."""
        self._wake_for(scheduler_output)
        return self.model_runner.execute(scheduler_output)
