"""A device that only keeps time."""

import time
from collections import deque
from collections.abc import Mapping, Sequence

import numpy as np

from vllm_qaic.backends.card.timing import Placement, fitted_constants, run_time
from vllm_qaic.backends.protocol import Device, ProgramSpec, Result, Run, Shape, Transfer, Work
from vllm_qaic.backends.rules import check_work
from vllm_qaic.errors import DeviceError
from vllm_qaic.graph.signature import Signature, Tensor
from vllm_qaic.graph.work import GraphWork

# Far enough above the others that sampling all but always draws it, and so no end token.
_LEAD = 50
# Past the special tokens at the start of most vocabularies.
_TOKEN = 1000


class TimedDevice(Device):
    """Works out when a card would finish each item of its queue, and waits until then."""

    def __init__(
        self,
        spec: ProgramSpec,
        retained: Mapping[str, Tensor],
        work: Mapping[Shape, GraphWork],
        placement: Placement,
        vocab_size: int,
    ) -> None:
        self.spec = spec
        self.signature = Signature.read(spec.inputs, retained)
        self._seconds = {
            shape: sum(run_time(counts, placement, fitted_constants()))
            for shape, counts in work.items()
        }
        self._stages = placement.stages
        self._vocab_size = vocab_size
        self._is_closed = False
        # When the first stage can take more work, and when the last will have finished all.
        self._free_at = 0.0
        self._done_at = 0.0
        self._queue: deque[tuple[Run, float]] = deque()

    def submit(self, work: Sequence[Work]) -> None:
        """Queue the work. A run enters a pipeline once the one before has left its first stage."""
        self.check_health()
        check_work(work, self, self._vocab_size)
        for item in work:
            seconds = self._seconds[item.shape] if isinstance(item, Run) else _copy_seconds(item)
            start = max(time.monotonic(), self._free_at)
            self._free_at = start + seconds / self._stages
            self._done_at = max(start + seconds, self._done_at + seconds / self._stages)
            if isinstance(item, Run):
                self._queue.append((item, self._done_at))

    def collect(self, runs: int) -> list[Result]:
        """Sleep until the oldest `runs` Runs would be done, and give arbitrary logits."""
        self.check_health()
        done = [self._queue.popleft() for _ in range(runs)]
        results = [self._result(run) for run, _ in done]
        if done:
            time.sleep(max(0, done[-1][1] - time.monotonic()))
        return results

    def check_health(self) -> None:
        """Raise once it is closed."""
        if self._is_closed:
            raise DeviceError("The timed device has been closed.")

    def close(self) -> None:
        """Refuse all further work."""
        self._is_closed = True

    def _result(self, run: Run) -> Result:
        rows = int(np.minimum(run.lengths, run.num_logits).sum()) if run.wants_logits else 0
        token = min(_TOKEN, self._vocab_size // 2)
        logits = np.zeros((rows, 1 if run.sampled else self._vocab_size), np.float32)
        logits[:, token : token + 1] = _LEAD
        return Result(logits, np.full(rows, token))


def _copy_seconds(transfer: Transfer) -> float:
    size = sum(
        len(array) * transfer.length(name) * array.shape[2] * array.itemsize
        for name, array in transfer.arrays.items()
    )
    return size / fitted_constants().host_bytes_per_s
