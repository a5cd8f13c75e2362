"""The step of a pooling engine: group the texts, run them, and finish each vector."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
import torch
from vllm.v1.outputs import ModelRunnerOutput

from vllm_qaic.backends.protocol import Device, Encoder
from vllm_qaic.compat import runner_output, second_text
from vllm_qaic.features.pooling.batches import Text, group
from vllm_qaic.features.pooling.chunks import chunk_runs, join_chunks
from vllm_qaic.features.pooling.head import Head
from vllm_qaic.features.pooling.layout import layout_of
from vllm_qaic.graph.spec import ChunkedSpec
from vllm_qaic.models.info import ModelWork
from vllm_qaic.runtime import stats
from vllm_qaic.runtime.batching.timeline import Timeline
from vllm_qaic.runtime.sampling.overflow import OVERFLOW
from vllm_qaic.runtime.workload import Workload, pooling_workload, workload

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput


def pooled_output(
    vectors: Mapping[str, torch.Tensor | None], work: Workload, timeline: Timeline
) -> ModelRunnerOutput:
    """A step's output, given each request's result by its id. None says that it has overflowed."""
    errors = {key: OVERFLOW for key, vector in vectors.items() if vector is None}
    result = runner_output(
        list(vectors),
        sampled_token_ids=[],
        pooler_output=list(vectors.values()),
        cudagraph_stats=stats.pack(work, len(errors), timeline.take_device_seconds()),
    )
    result.errors = errors
    return result


class PoolingRunner(ABC):
    """The model runner of a pooling engine. Each request is done within one step."""

    def __init__(self, head: Head, work: ModelWork, timeline: Timeline) -> None:
        self._head = head
        self._work = work
        self._timeline = timeline

    def execute(self, scheduled: "SchedulerOutput") -> ModelRunnerOutput:
        """Give each new request its vector, or its scores. One that has overflowed fails."""
        requests = scheduled.scheduled_new_reqs
        outputs, load = self._run([_text_of(request) for request in requests])
        with self._timeline.span("host", "report"):
            vectors = {
                request.req_id: self._finish(request, output)
                for request, output in zip(requests, outputs, strict=True)
            }
        return pooled_output(vectors, load, self._timeline)

    def _finish(self, request: "NewRequestData", output: np.ndarray) -> torch.Tensor | None:
        """The request's result, or None if it is not made of finite numbers."""
        tokens = request.prompt_token_ids
        # The head's activation would turn an infinity into a plausible score.
        if not np.isfinite(output[: len(tokens)] if output.ndim == 2 else output).all():
            return None
        vector = self._head.finish(output, tokens, request.pooling_params)
        return vector if vector.isfinite().all() else None

    @abstractmethod
    def _run(self, texts: list[Text]) -> tuple[list[np.ndarray], Workload]:
        """The program's output for each text, and the work that they all took."""


def _text_of(request: "NewRequestData") -> Text:
    params = request.pooling_params
    return Text(request.prompt_token_ids, second_text(params), layout_of(params).unattended)


class WholeTextRunner(PoolingRunner):
    """Runs texts of like length together, on a program with no state."""

    def __init__(self, encoder: Encoder, head: Head, work: ModelWork, timeline: Timeline) -> None:
        super().__init__(head, work, timeline)
        self._encoder = encoder

    def _run(self, texts: list[Text]) -> tuple[list[np.ndarray], Workload]:
        with self._timeline.span("host", "prepare"):
            groups = list(group(texts, self._encoder.spec))
            batches = [batch for _, batch in groups]
        with self._timeline.span("device", "run", runs=len(batches)):
            outputs = self._encoder.run(batches)
        rows: dict[int, np.ndarray] = {}
        for (indices, _), output in zip(groups, outputs, strict=True):
            rows.update(zip(indices, output, strict=False))
        return [rows[index] for index in range(len(texts))], pooling_workload(batches, self._work)


class ChunkedRunner(PoolingRunner):
    """Runs one text after another, each in chunks, on a decoder's program."""

    def __init__(self, device: Device, head: Head, work: ModelWork, timeline: Timeline) -> None:
        super().__init__(head, work, timeline)
        self._device = device

    def _run(self, texts: list[Text]) -> tuple[list[np.ndarray], Workload]:
        spec = self._device.spec
        assert isinstance(spec, ChunkedSpec)
        with self._timeline.span("host", "prepare"):
            by_text = [chunk_runs(text, spec) for text in texts]
            runs = [run for own in by_text for run in own]
        with self._timeline.span("device", "run", runs=len(runs)):
            outputs = [join_chunks(self._device.run(own), spec) for own in by_text]
        return outputs, workload(runs, spec, self._work)
