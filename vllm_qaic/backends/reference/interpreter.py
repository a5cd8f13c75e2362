"""Run a graph with retained state, by the names of its tensors."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from onnxruntime.capi import onnxruntime_pybind11_state as ort_errors

from vllm_qaic.backends.reference.half_precision import OVERFLOW_PREFIX
from vllm_qaic.backends.session import open_session
from vllm_qaic.errors import DeviceError
from vllm_qaic.graph import names
from vllm_qaic.graph.signature import retained_output, retained_states

_DTYPES = {"tensor(float)": np.float32, "tensor(bool)": np.bool_}


class Interpreter:
    """Runs what `write_executable` wrote. `symbols` fixes the sizes of the retained tensors."""

    def __init__(
        self, folder: Path, symbols: Mapping[str, int], threads: int | None = None
    ) -> None:
        self._session = open_session(folder / names.GRAPH_FILE, threads)
        self.input_names = {tensor.name for tensor in self._session.get_inputs()}
        self.output_shapes = {output.name: output.shape for output in self._session.get_outputs()}
        self._next_state = {retained_output(n): n for n in retained_states(self.output_shapes)}
        # The card does not say what fresh state holds, so any use of it must show.
        self.state: dict[str, np.ndarray] = {
            tensor.name: np.full(
                [symbols.get(size, size) for size in tensor.shape], np.nan, _DTYPES[tensor.type]
            )
            for tensor in self._session.get_inputs()
            if retained_output(tensor.name) in self._next_state
        }
        # The values that have left the range of fp16, in the order in which they did.
        self.overflows: list[str] = []

    def run(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Run the graph once, update `state`, and give the other outputs."""
        try:
            arrays = self._session.run(None, {**inputs, **self.state})
        except (ort_errors.Fail, ort_errors.InvalidArgument) as error:
            raise DeviceError(f"The graph could not be run: {error}") from None
        outputs = {}
        for name, array in zip(self.output_shapes, arrays, strict=True):
            if name.startswith(OVERFLOW_PREFIX):
                value = name.removeprefix(OVERFLOW_PREFIX)
                if array and value not in self.overflows:
                    self.overflows.append(value)
            elif name in self._next_state:
                self.state[self._next_state[name]] = array
            else:
                outputs[name] = array
        return outputs
