"""Run a simulator program that keeps no state, with as little of its padding as can be."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from vllm_qaic.backends.protocol import Batch, Encoder
from vllm_qaic.backends.rules import check_batches
from vllm_qaic.backends.sim.loading import open_program
from vllm_qaic.backends.sim.ort.session import Session
from vllm_qaic.errors import DeviceError
from vllm_qaic.graph import names
from vllm_qaic.graph.spec import EncoderSpec

# Enough to keep the matmuls busy. More would push the activations out of the CPU's cache.
_TOKENS_IN_A_PASS = 384


class SimEncoder(Encoder):
    """A program with no state on the simulator."""

    def __init__(self, folder: Path, spec: EncoderSpec, threads: int) -> None:
        self.spec = spec
        session = open_program(folder, threads)
        self._session: Session | None = session
        self._inputs = session.inputs

    def run(self, batches: Sequence[Batch]) -> list[np.ndarray]:
        """Run each batch, and give its output. Texts of like length run together, trimmed."""
        self.check_health()
        check_batches(batches, self.spec)
        whole = names.ATTENTION_MASK not in self._inputs
        return [self._compute(batch) if whole else self._trimmed(batch) for batch in batches]

    def check_health(self) -> None:
        """Raise a DeviceError if the simulator has been closed."""
        if self._session is None:
            raise DeviceError("The simulator has been closed.")

    def close(self) -> None:
        """Free the session."""
        self._session = None

    def _compute(self, batch: Batch) -> np.ndarray:
        assert self._session
        return self._session.run({name: batch[name] for name in self._inputs})[
            self._session.outputs[0]
        ]

    def _trimmed(self, batch: Batch) -> np.ndarray:
        mask = batch.get(names.TEXT_MASK, batch[names.ATTENTION_MASK])
        output = np.empty(0)
        for rows, length in _alike_rows(mask.sum(axis=1)):
            part = self._compute({name: array[rows, :length] for name, array in batch.items()})
            if not output.size:
                output = np.zeros((*mask.shape[: part.ndim - 1], part.shape[-1]), np.float32)
            output[rows, : part.shape[1]] = part
        return output


def _alike_rows(lengths: np.ndarray) -> Iterator[tuple[np.ndarray, int]]:
    left = np.argsort(-lengths, kind="stable")[: np.count_nonzero(lengths)]
    while len(left):
        longest = int(lengths[left[0]])
        rows, left = np.split(left, [max(1, _TOKENS_IN_A_PASS // longest)])
        yield rows, longest
