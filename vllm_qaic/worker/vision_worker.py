"""The worker that gives a prompt's images as vectors, for a decoder in another engine."""

import logging
import time
from typing import TYPE_CHECKING

from vllm.v1.outputs import ModelRunnerOutput

from vllm_qaic.cost.padding import Workload
from vllm_qaic.features.multimodal.encoder_runner import EncoderRunner
from vllm_qaic.features.pooling.runner import pooled_output
from vllm_qaic.planner.plan import PoolingEnginePlan
from vllm_qaic.worker.base import StatelessWorker
from vllm_qaic.worker.report import pooling_report

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import SchedulerOutput

logger = logging.getLogger(f"vllm.{__name__}")


class VisionWorker(StatelessWorker):
    """Holds only the vision encoder of a vision-language model."""

    _plan: PoolingEnginePlan

    def _load(self) -> None:
        started = time.monotonic()
        plan = self._plan
        assert plan.multimodal is not None and plan.multimodal.encoder is not None
        spec = plan.multimodal.encoder.spec
        program = self._programs.obtain()
        encoder = self._hold_measured(lambda: plan.backend.load_encoder(program.folder, spec))
        self._encoder_runner = EncoderRunner(plan.multimodal, encoder, self._timeline)
        self._load_seconds = time.monotonic() - started
        logger.info("%s", pooling_report(plan, program, self._load_seconds, self._loaded_bytes))

    def get_supported_tasks(self) -> tuple[str, ...]:
        """Only `embed`, whose output is the embeddings of a prompt's images."""
        return ("embed",)

    def execute_model(self, scheduler_output: "SchedulerOutput") -> ModelRunnerOutput:
        """Encode the images of the step's requests."""
        self._wake_for(scheduler_output)
        assert self._encoder_runner is not None
        features = {new.req_id: new.mm_features for new in scheduler_output.scheduled_new_reqs}
        self._encoder_runner.update(scheduler_output, features)
        vectors = {key: self._encoder_runner.embeddings(images) for key, images in features.items()}
        finite = {key: own if own.isfinite().all() else None for key, own in vectors.items()}
        return pooled_output(finite, Workload(0, 0, 0))
