"""The worker that gives a prompt's images as vectors, for a decoder in another engine."""

import time
from typing import TYPE_CHECKING

from vllm.v1.outputs import ModelRunnerOutput

from vllm_qaic.features.multimodal.encoder_runner import EncoderRunner
from vllm_qaic.features.pooling.runner import pooled_output
from vllm_qaic.graph.spec import EncoderSpec
from vllm_qaic.planner.settings import MAIN
from vllm_qaic.runtime.workload import Workload
from vllm_qaic.worker.base import StatelessWorker

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import SchedulerOutput


class VisionWorker(StatelessWorker):
    """Holds only the vision encoder of a vision-language model."""

    def _load(self) -> None:
        started = time.monotonic()
        spec = self._plan.spec
        assert isinstance(spec, EncoderSpec)
        backend = self._backends[MAIN]
        program = self._programs.obtain()
        encoder = self._hold_measured(lambda: backend.load_encoder(program.folder, spec))
        self._encoder_runner = EncoderRunner(self.vllm_config.qaic_media, encoder, self._timeline)
        self._report(program, started)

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
        return pooled_output(finite, Workload(0, 0, 0), self._timeline)
