"""Run a reference program."""

from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from vllm_qaic.backends.feeds import graph_inputs, live_rows, result_of
from vllm_qaic.backends.protocol import Batch, Device, Encoder, Result, Run, Work
from vllm_qaic.backends.reference.interpreter import Interpreter
from vllm_qaic.backends.rules import check_batches, check_work
from vllm_qaic.errors import DeviceError
from vllm_qaic.graph import names
from vllm_qaic.graph.passes.sampler import DeviceSampler
from vllm_qaic.graph.signature import Signature, Tensor
from vllm_qaic.graph.spec import EncoderSpec, ProgramSpec, Spec

# Told all the values that have overflowed fp16, whenever there are new ones.
Report = Callable[[list[str]], None]


class _Interpreted:
    """Holds the interpreter of a loaded program, and reports the values that overflow fp16."""

    def __init__(self, folder: Path, spec: Spec, threads: int | None, report: Report) -> None:
        interpreter = Interpreter(folder, spec.symbols(spec.shapes[0]), threads)
        self._interpreter: Interpreter | None = interpreter
        self._report = report
        self.overflows = interpreter.overflows

    def check_health(self) -> None:
        self._open()

    def close(self) -> None:
        self._interpreter = None

    def _open(self) -> Interpreter:
        if self._interpreter is None:
            raise DeviceError("The reference device has been closed.")
        return self._interpreter

    def _compute(self, inputs: Batch) -> dict[str, np.ndarray]:
        interpreter = self._open()
        known_overflows = len(self.overflows)
        given = {**inputs, names.TAG: np.zeros(1, np.int32)}
        outputs = interpreter.run({n: a for n, a in given.items() if n in interpreter.input_names})
        if len(self.overflows) > known_overflows:
            self._report(self.overflows)
        return outputs


class ReferenceDevice(_Interpreted, Device):
    """A decoder's program on the reference back end."""

    def __init__(
        self, folder: Path, spec: ProgramSpec, threads: int | None, report: Report
    ) -> None:
        super().__init__(folder, spec, threads, report)
        self.spec = spec
        width = self._open().output_shapes[names.LOGITS][2]
        sampler = spec.find(DeviceSampler)
        self._vocab_size = sampler.vocab_size if sampler else width
        self._results: deque[Result] = deque()
        retained = {n: Tensor(array.shape, array.dtype) for n, array in self._open().state.items()}
        self.signature = Signature.read(spec.inputs, retained)

    def submit(self, work: Sequence[Work]) -> None:
        """Do the work at once, and hold its results for `collect`."""
        state = self._open().state
        check_work(work, self, self._vocab_size)
        for item in work:
            if isinstance(item, Run):
                outputs = self._compute(graph_inputs(item) | item.shape.length_inputs())
                self._results.append(result_of(outputs, item, live_rows(item)))
            else:
                item.apply(state)

    def collect(self, runs: int) -> list[Result]:
        """The results of the oldest `runs` runs."""
        return [self._results.popleft() for _ in range(runs)]


class ReferenceEncoder(_Interpreted, Encoder):
    """A program with no state on the reference back end."""

    def __init__(
        self, folder: Path, spec: EncoderSpec, threads: int | None, report: Report
    ) -> None:
        super().__init__(folder, spec, threads, report)
        self.spec = spec

    def run(self, batches: Sequence[Batch]) -> list[np.ndarray]:
        """Run each batch, and give its output."""
        check_batches(batches, self.spec)
        return [output for batch in batches for output in self._compute(batch).values()]
