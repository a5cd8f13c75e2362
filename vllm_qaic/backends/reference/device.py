"""Run a reference program."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import yaml

from vllm_qaic.backends.feeds import graph_inputs, live_logits
from vllm_qaic.backends.protocol import ProgramSpec, Run, Tensor, Work
from vllm_qaic.backends.reference.interpreter import Interpreter
from vllm_qaic.backends.rules import check_work
from vllm_qaic.errors import DeviceError
from vllm_qaic.graph import names

logger = logging.getLogger(f"vllm.{__name__}")


class ReferenceDevice:
    def __init__(self, folder: Path, spec: ProgramSpec, threads: int | None) -> None:
        self.spec = spec
        interpreter = Interpreter(folder, spec.symbols(spec.shapes[0]), threads)
        self._interpreter: Interpreter | None = interpreter
        self._vocab_size = interpreter.output_shapes[names.LOGITS][2]
        self.retained = {
            name: Tensor(array.shape, array.dtype) for name, array in interpreter.state.items()
        }
        self.overflows = interpreter.overflows

    def run(self, work: Sequence[Work]) -> list[np.ndarray]:
        interpreter, known_overflows = self._open(), len(self.overflows)
        check_work(work, self, self._vocab_size)
        logits = []
        for item in work:
            if isinstance(item, Run):
                inputs = graph_inputs(item).items()
                outputs = interpreter.run({n: a for n, a in inputs if n in interpreter.input_names})
                logits.append(live_logits(item, outputs[names.LOGITS]))
            else:
                item.apply(interpreter.state)
        if len(self.overflows) > known_overflows:
            logger.error(
                "These values overflow fp16, so a card would give wrong answers. They were kept "
                "in float32 here. Save this list to a file and name it in node_precision_info:\n%s",
                yaml.safe_dump({names.FLOAT32_NODES: self.overflows}),
            )
        return logits

    def check_health(self) -> None:
        self._open()

    def close(self) -> None:
        self._interpreter = None

    def _open(self) -> Interpreter:
        if self._interpreter is None:
            raise DeviceError("The reference device has been closed.")
        return self._interpreter
