"""A device that only keeps time."""

import time
from collections import deque
from collections.abc import Mapping, Sequence

import numpy as np

from vllm_qaic.backends.protocol import Device, ProgramSpec, Result, Run, Shape, Work
from vllm_qaic.backends.rules import check_work
from vllm_qaic.cost.graph_work import GraphWork
from vllm_qaic.cost.timing import Constants, Pipeline, Placement, run_time
from vllm_qaic.errors import DeviceError
from vllm_qaic.graph import names
from vllm_qaic.graph.signature import Signature, Tensor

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
        constants: Constants,
        vocab_size: int,
    ) -> None:
        self.spec = spec
        self.signature = Signature.read(spec.inputs, retained)
        self._work = work
        self._placement = placement
        self._constants = constants
        self._pipeline = Pipeline(placement.stages)
        self._vocab_size = vocab_size
        self._is_closed = False
        self._queue: deque[tuple[Run, float]] = deque()

    def submit(self, work: Sequence[Work]) -> None:
        """Queue the work, and note when each run will be done."""
        self.check_health()
        check_work(work, self, self._vocab_size)
        for item in work:
            self._pipeline.enqueue(time.monotonic(), self._seconds(item))
            if isinstance(item, Run):
                self._queue.append((item, self._pipeline.done_at))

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
        rows = (
            int(np.minimum(run.lengths[run.chunk_rows - 1 :], run.num_logits).sum())
            if run.wants_logits
            else 0
        )
        token = min(_TOKEN, self._vocab_size // 2)
        logits = np.zeros((rows, 1 if run.sampled else self._vocab_size), np.float32)
        logits[:, token : token + 1] = _LEAD
        hidden = self.spec.hidden and np.zeros(
            (run.lengths.sum(), self.spec.hidden.width), np.float32
        )
        return Result(logits, np.full(rows, token), hidden)

    def _work_of(self, run: Run) -> GraphWork:
        """Its shape's work, less the reads that a card skips: those of adapters that no row has."""
        work = self._work[run.shape]
        if not self.spec.adapters or not work.adapters:
            return work
        gathered = min(run.shape.batch_size, self.spec.adapters.max_loras)
        used = int(np.count_nonzero(np.unique(run.extras[names.LORA_IDS])))
        return work._replace(adapters=work.adapters * used // gathered)

    def _seconds(self, item: Work) -> float:
        if isinstance(item, Run):
            filled = item.filled(self.spec.context_len(item.shape))
            return sum(run_time(self._work_of(item), self._placement, self._constants, filled))
        size = sum(
            len(array) * item.length(name) * array.shape[2] * array.itemsize
            for name, array in item.arrays.items()
        )
        return size / self._constants.host_bytes_per_s
