"""Run a program that keeps no state, with the next batch queued while one is under way."""

from collections.abc import Sequence

import numpy as np

from vllm_qaic.backends.card.active import ActiveProgram
from vllm_qaic.backends.card.session import Session
from vllm_qaic.backends.protocol import Batch, Encoder
from vllm_qaic.backends.rules import check_batches
from vllm_qaic.graph import names
from vllm_qaic.graph.spec import EncoderSpec


class CardEncoder(ActiveProgram, Encoder):
    """A program with no state on its chips."""

    def __init__(self, session: Session, spec: EncoderSpec) -> None:
        super().__init__(session, spec)
        self.spec = spec

    def run(self, batches: Sequence[Batch]) -> list[np.ndarray]:
        """Run each batch, and give its output in float32."""
        self._require_open()
        check_batches(batches, self.spec)
        outputs: list[np.ndarray] = []
        self._guarded(lambda: self._pipeline(batches, outputs))
        return outputs

    def _pipeline(self, batches: Sequence[Batch], outputs: list[np.ndarray]) -> None:
        for batch in batches:
            if len(self._under_way) == len(self._executions):
                outputs.append(self._finish_oldest())
            execution = next(self._turns)
            execution.start(self._session.layout.shape_taking(batch), batch)
            self._under_way.append((execution, None))
        while self._under_way:
            outputs.append(self._finish_oldest())

    def _finish_oldest(self) -> np.ndarray:
        buffers = self._under_way.popleft()[0].finish()
        (name,) = buffers.keys() & names.RESULTS
        return buffers[name].astype(np.float32)
