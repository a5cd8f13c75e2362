"""The worker that pools. Every request is done in the step in which it arrives."""

import logging
import time
from typing import TYPE_CHECKING, Any

from vllm.v1.outputs import ModelRunnerOutput

from vllm_qaic.compat import runner_output, second_text
from vllm_qaic.cost.padding import pooling_workload
from vllm_qaic.cost.stats import pack
from vllm_qaic.cost.work import ModelWork
from vllm_qaic.models.architectures import measure
from vllm_qaic.planner.programs import obtain_program
from vllm_qaic.pooling.batches import Text, group
from vllm_qaic.pooling.head import Head
from vllm_qaic.pooling.plan import PoolingPlan
from vllm_qaic.worker.base import StatelessWorker
from vllm_qaic.worker.report import pooling_report

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import SchedulerOutput

logger = logging.getLogger(f"vllm.{__name__}")


class PoolingWorker(StatelessWorker):
    """Holds an encoder, and the head that finishes its outputs on the host."""

    _plan: PoolingPlan

    def _load(self) -> None:
        started, plan = time.monotonic(), self._plan
        program = obtain_program(self.vllm_config)
        self._encoder = self._hold(plan.backend.load_encoder(program.folder, plan.spec))
        self._head = Head(self.model_config, plan.spec.task, plan.method, plan.modules)
        config, task = self.model_config.hf_config, plan.spec.task
        self._work = ModelWork.of(measure(config, task), config, task)
        self._load_seconds = time.monotonic() - started
        logger.info("%s", pooling_report(plan, program, self._load_seconds))

    def get_supported_tasks(self) -> tuple[str, ...]:
        spec = self._plan.spec
        by_token = spec.task == "embed" and spec.pooling is None
        return (spec.task, "token_embed") if by_token else (spec.task,)

    def execute_model(self, scheduler_output: "SchedulerOutput") -> ModelRunnerOutput:
        self._wake_for(scheduler_output)
        requests = scheduler_output.scheduled_new_reqs
        with self._timeline.span("host", "prepare"):
            texts = [
                Text(new.prompt_token_ids, second_text(new.pooling_params)) for new in requests
            ]
            groups = list(group(texts, self._plan.spec))
        with self._timeline.span("device", "run", runs=len(groups)):
            outputs = self._encoder.run([batch for _, batch in groups])
        with self._timeline.span("host", "report"):
            vectors: list[Any] = [None] * len(requests)
            for (indices, _), output in zip(groups, outputs, strict=True):
                for index, row in zip(indices, output, strict=False):
                    length, params = len(texts[index].tokens), requests[index].pooling_params
                    vectors[index] = self._head.finish(row, length, params)
        ids = [new.req_id for new in requests]
        work = pack(pooling_workload([batch for _, batch in groups], self._work))
        return runner_output(ids, sampled_token_ids=[], pooler_output=vectors, cudagraph_stats=work)
