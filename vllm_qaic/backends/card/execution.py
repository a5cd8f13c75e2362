"""The runtime's execution objects, each of which carries one run at a time."""

import json
from collections.abc import Mapping

import numpy as np

from vllm_qaic.backends.card.session import Session
from vllm_qaic.backends.protocol import Batch, Transfer
from vllm_qaic.graph import names
from vllm_qaic.graph.shape import Shape
from vllm_qaic.graph.signature import kind_of, retained_output

_SLOT = "batch_index"
_START = "ctx_start"


class ExecutionObject:
    """An ExecObj of the runtime, with buffers for each shape that are allocated once."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._execution = session.new_execution()
        self._index = {name: index for index, name in enumerate(session.layout.bindings)}
        self._buffers = {
            shape: {name: np.zeros(*tensor) for name, tensor in tensors.items()}
            for shape, tensors in session.layout.passed.items()
        }
        self._slicing: object = None
        self.downloading: Transfer | None = None
        # The runtime uses these until the run ends.
        self._parts: dict[str, np.ndarray] = {}
        self._slices: object = None

    def start(
        self, shape: Shape, inputs: Batch, transfer: Transfer | None = None, offsets: bool = False
    ) -> None:
        """Bind a run's inputs and the slices of a transfer, and queue the run.

        With no `offsets`, a download also fetches the positions before its own.
        """
        buffers = self._buffers[shape]
        self._current = buffers
        for name, array in inputs.items():
            if name in buffers:
                buffers[name][...] = array
        if transfer:
            self._bind_slices(transfer, transfer.start if offsets or transfer.upload else 0)
        if self._session.sdk.is_modern:
            self._bind_in_place(buffers)
        else:
            self._bind_copies(buffers)
        self._session.enqueue(self._execution)

    def finish(self) -> Mapping[str, np.ndarray]:
        """Wait for the run. Its outputs are in buffers that the next run of its shape reuses."""
        session = self._session
        current = self._current
        session.wait(self._execution)
        if self.downloading:
            for name, part in self._parts.items():
                wanted = part[0, :, -self.downloading.length(name) :]
                self.downloading.arrays[name][self.downloading.index()] = wanted
        self.downloading = None
        self._parts = {}
        self._slices = None
        if not session.sdk.is_modern:
            buffers = session.get("fetch a run's results", self._execution.getData)
            for name in current.keys() & names.RESULTS:
                array = current[name]
                data = bytes(buffers[self._index[name]])
                array.ravel()[:] = np.frombuffer(data, array.dtype, array.size)
        return current

    def close(self) -> None:
        """Drop the runtime's objects, which must be gone before the program is released."""
        self._execution = None
        self._slicing = None
        self._slices = None

    def _bind_in_place(self, buffers: Mapping[str, np.ndarray]) -> None:
        """Bind with no copy. The arrays' shapes, the output's too, choose the specialisation."""
        pairs = [(self._index[name], array) for name, array in buffers.items()]
        self._session.do("take a run's inputs", self._execution.setData, pairs)

    def _bind_copies(self, buffers: Mapping[str, np.ndarray]) -> None:
        """Bind as SDK 1.21 needs: every binding, and an empty one keeps the chip's own copy."""
        runtime = self._session.runtime
        arrays = [
            buffers[name] if name in buffers else np.empty(0, tensor.dtype)
            for name, tensor in self._session.layout.bindings.items()
        ]
        self._copies = [runtime.QBuffer(array.tobytes()) for array in arrays]
        sizes = runtime.BufferDimensionsVecRef([(a.itemsize, a.shape) for a in arrays])
        self._session.do("take a run's inputs", self._execution.setData, self._copies, sizes)

    def _bind_slices(self, transfer: Transfer, start: int) -> None:
        session = self._session
        extra = transfer.start - start
        if self._slicing is None:
            create = session.program.createSlicingSpecHandle
            self._slicing = session.get("slice its state", create, self._slicing_spec())
        self.downloading = None if transfer.upload else transfer
        self._parts = {}
        for name, array in transfer.arrays.items():
            if transfer.upload:
                self._parts[name] = np.ascontiguousarray(array[transfer.index()][None])
            else:
                shape = (1, len(array), extra + transfer.length(name), array.shape[2])
                self._parts[name] = np.empty(shape, array.dtype)
        pairs = [
            (self._index[name if transfer.upload else retained_output(name)], array)
            for name, array in self._parts.items()
        ]
        where = [(_SLOT, int(transfer.slot)), (_START, int(start))]
        bind = self._execution.setDataWithSlices
        self._slices = session.get("take slices of its state", bind, pairs, self._slicing, where)

    def _slicing_spec(self) -> str:
        retained = self._session.layout.retained
        sizes = {kind_of(name).stem: tensor.dtype.itemsize for name, tensor in retained.items()}
        starts = [{"start": start} for start in (_SLOT, 0, _START, 0)]
        specs = [
            {"Name": f"{stem}.*", "ElemSize": size, "DimSpecs": starts}
            for stem, size in sizes.items()
        ]
        return json.dumps({"BufferSpecs": specs})
