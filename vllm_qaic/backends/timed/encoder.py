"""A program with no state that only keeps time."""

import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from vllm_qaic.backends.protocol import Batch, Encoder
from vllm_qaic.backends.rules import check_batches
from vllm_qaic.errors import DeviceError
from vllm_qaic.graph.spec import EncoderSpec


class TimedRun(NamedTuple):
    """One specialisation: the shapes of its inputs and of its output, and its estimated time."""

    inputs: Mapping[str, list[int]]
    output: list[int]
    seconds: float


class TimedEncoder(Encoder):
    """Waits for as long as a card would take, and gives ones."""

    def __init__(self, spec: EncoderSpec, runs: Sequence[TimedRun]) -> None:
        self.spec = spec
        self._runs = runs
        self._is_closed = False

    def run(self, batches: Sequence[Batch]) -> list[np.ndarray]:
        """Sleep until the last batch would be done."""
        started = time.monotonic()
        self.check_health()
        check_batches(batches, self.spec)
        runs = [*map(self._run_for, batches)]
        outputs = [np.ones(run.output, np.float32) for run in runs]
        time.sleep(max(0, started + sum(run.seconds for run in runs) - time.monotonic()))
        return outputs

    def check_health(self) -> None:
        """Raise once it is closed."""
        if self._is_closed:
            raise DeviceError("The timed device has been closed.")

    def close(self) -> None:
        """Refuse all further work."""
        self._is_closed = True

    def _run_for(self, batch: Batch) -> TimedRun:
        shapes = {name: list(array.shape) for name, array in batch.items()}
        for run in self._runs:
            if all(shapes.get(name, own) == own for name, own in run.inputs.items()):
                return run
        raise DeviceError(f"No compiled shape takes {shapes}.")
