"""The step of a pooling engine: group the texts, run them, and finish each vector."""

from typing import TYPE_CHECKING

import torch
from vllm.v1.outputs import ModelRunnerOutput

from vllm_qaic.backends.protocol import Encoder
from vllm_qaic.batching.timeline import Timeline
from vllm_qaic.compat import runner_output, second_text
from vllm_qaic.cost import stats
from vllm_qaic.cost.padding import pooling_workload
from vllm_qaic.cost.work import ModelWork
from vllm_qaic.pooling.batches import Text, group
from vllm_qaic.pooling.head import Head

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import SchedulerOutput


class PoolingRunner:
    """The model runner of a pooling engine. Each request is done within one step."""

    def __init__(self, encoder: Encoder, head: Head, work: ModelWork, timeline: Timeline) -> None:
        self._encoder = encoder
        self._head = head
        self._work = work
        self._timeline = timeline

    def execute(self, scheduled: "SchedulerOutput") -> ModelRunnerOutput:
        """Give each new request its vector, or its scores."""
        requests = scheduled.scheduled_new_reqs
        with self._timeline.span("host", "prepare"):
            texts = [Text(r.prompt_token_ids, second_text(r.pooling_params)) for r in requests]
            groups = list(group(texts, self._encoder.spec))
            batches = [batch for _, batch in groups]
        with self._timeline.span("device", "run", runs=len(batches)):
            outputs = self._encoder.run(batches)
        with self._timeline.span("host", "report"):
            vectors: dict[int, torch.Tensor] = {}
            for (indices, _), output in zip(groups, outputs, strict=True):
                for index, row in zip(indices, output, strict=False):
                    params = requests[index].pooling_params
                    vectors[index] = self._head.finish(row, len(texts[index].tokens), params)
        return runner_output(
            [request.req_id for request in requests],
            sampled_token_ids=[],
            pooler_output=[vectors[index] for index in range(len(requests))],
            cudagraph_stats=stats.pack(pooling_workload(batches, self._work)),
        )
