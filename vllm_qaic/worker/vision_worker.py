"""The worker that gives a prompt's images as vectors, for a decoder in another engine."""

import logging
import time
from typing import TYPE_CHECKING

import numpy as np
import torch
from vllm.v1.outputs import ModelRunnerOutput

from vllm_qaic.compat import runner_output
from vllm_qaic.worker.base import StatelessWorker
from vllm_qaic.worker.report import pooling_report

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import SchedulerOutput

logger = logging.getLogger(f"vllm.{__name__}")


class VisionWorker(StatelessWorker):
    def _load(self) -> None:
        started = time.monotonic()
        program = self._load_media(self._plan.media)
        assert program is not None
        self._load_seconds = time.monotonic() - started
        logger.info("%s", pooling_report(self._plan, program, self._load_seconds))

    def get_supported_tasks(self) -> tuple[str, ...]:
        return ("embed",)

    def execute_model(self, scheduler_output: "SchedulerOutput") -> ModelRunnerOutput:
        self._wake_for(scheduler_output)
        assert self._media is not None
        features = {new.req_id: new.mm_features for new in scheduler_output.scheduled_new_reqs}
        self._media.update(scheduler_output, features)
        outputs = []
        for images in features.values():
            joined = np.concatenate([self._media.vectors(image) for image in images])
            # vLLM takes tiles as [tiles, tokens, width], and other images as one run of tokens.
            tokens = getattr(self._plan.media.tower, "tokens_per_piece", None)
            vectors = joined.reshape(-1, tokens, joined.shape[1]) if tokens else joined
            outputs.append(torch.from_numpy(vectors))
        return runner_output(list(features), sampled_token_ids=[], pooler_output=outputs)
