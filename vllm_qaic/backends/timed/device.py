"""A device that only keeps time."""

import time
from collections import deque
from collections.abc import Mapping, Sequence

import numpy as np

from vllm_qaic.backends.protocol import Device, Result, Run, Work
from vllm_qaic.backends.rules import check_work
from vllm_qaic.cost.graph_work import GraphWork
from vllm_qaic.cost.timing import Constants, Pipeline, Placement, run_time
from vllm_qaic.errors import DeviceError
from vllm_qaic.graph import names
from vllm_qaic.graph.passes.adapters import Adapters
from vllm_qaic.graph.passes.hidden_states import HiddenStates
from vllm_qaic.graph.shape import Shape
from vllm_qaic.graph.signature import Signature, Tensor
from vllm_qaic.graph.spec import ProgramSpec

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
        rows = int((run.last_positions[:, : run.shape.num_logits] >= 0).sum()) * run.wants_logits
        token = min(_TOKEN, self._vocab_size // 2)
        logits = np.zeros((rows, 1 if run.shape.sampled else self._vocab_size), np.float32)
        logits[:, token : token + 1] = _LEAD
        given = self.spec.find(HiddenStates)
        hidden = np.zeros((run.lengths.sum(), given.width), np.float32) if given else None
        return Result(logits, np.full(rows, token), hidden)

    def _work_of(self, run: Run) -> GraphWork:
        """Its shape's work, less the reads that a card skips: those of adapters that no row has."""
        work = self._work[run.shape]
        adapters = self.spec.find(Adapters)
        if not (adapters and work.adapters):
            return work
        gathered = min(run.shape.batch_size, adapters.max_loras)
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
