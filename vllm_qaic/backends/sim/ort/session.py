"""A simulator program, loaded on onnxruntime."""

import ctypes
import functools
import math
import os
import threading
import weakref
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import onnx
from onnx.helper import np_dtype_to_tensor_dtype, tensor_dtype_to_np_dtype

from vllm_qaic.backends.sim.names import DOMAIN
from vllm_qaic.backends.sim.ort import api
from vllm_qaic.backends.sim.ort.api import Api
from vllm_qaic.errors import DeviceError

if TYPE_CHECKING:
    from vllm_qaic.backends.sim.ort.operators import Operators

# A failure is raised, and need not be logged too.
_FATAL_ONLY = 4
_ARENA_ALLOCATOR = 1
_DEFAULT_MEMORY = 0


@functools.cache
def _environment() -> int | None:
    return api.create(Api.CreateEnv, _FATAL_ONLY, b"vllm-qaic")


@functools.cache
def _host_memory() -> int | None:
    return api.create(Api.CreateCpuMemoryInfo, _ARENA_ALLOCATOR, _DEFAULT_MEMORY)


class Session:
    """Runs a graph with the simulator's operators. Its threads do not survive a fork."""

    def __init__(self, file: Path, threads: int) -> None:
        model = onnx.load(file, load_external_data=False)
        self.inputs = [value.name for value in model.graph.input]
        self.outputs = [value.name for value in model.graph.output]
        self.metadata = {entry.key: entry.value for entry in model.metadata_props}
        operators = _operators(model, threads)
        options = api.create(Api.CreateSessionOptions)
        try:
            api.call(Api.SetIntraOpNumThreads, options, threads)
            if operators:
                api.call(Api.AddCustomOpDomain, options, operators.domain)
            # Threads spin between a run's nodes, and leave the cores to the engine between runs.
            api.call(Api.AddSessionConfigEntry, options, b"session.force_spinning_stop", b"1")
            # Its fused node is slower than the Add and the LayerNormalization.
            slow = b"optimization.disable_specified_optimizers", b"SkipLayerNormFusion"
            api.call(Api.AddSessionConfigEntry, options, *slow)
            self._handle = api.create(Api.CreateSession, _environment(), os.fsencode(file), options)
        finally:
            api.invoke(Api.ReleaseSessionOptions, options)
        self._input_names = _strings(self.inputs)
        self._output_names = _strings(self.outputs)
        self._values = (ctypes.c_void_p * len(self.inputs))()
        self._places = {name: index for index, name in enumerate(self.inputs)}
        self._arrays: dict[str, np.ndarray] = {}
        # The kernels share their working memory.
        self._lock = threading.Lock()
        release = weakref.finalize(self, _release, self._handle, self._values, operators)
        # A forked process has none of the threads that this would wait for.
        release.atexit = False

    def bind(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Make arrays the inputs of the runs to come. A kernel may write to a contiguous one."""
        for name, given in arrays.items():
            array = np.ascontiguousarray(given)
            shape = (ctypes.c_int64 * array.ndim)(*array.shape)
            facts = array.ctypes.data, array.nbytes, shape, array.ndim
            kind = np_dtype_to_tensor_dtype(array.dtype)
            value = api.create(Api.CreateTensorWithDataAsOrtValue, _host_memory(), *facts, kind)
            api.invoke(Api.ReleaseValue, self._values[self._places[name]])
            self._values[self._places[name]] = value
            self._arrays[name] = array

    def run(self, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Bind the other inputs, and run. Raises a DeviceError if a node fails."""
        with self._lock:
            for name, array in arrays.items():
                held = self._arrays.get(name)
                # To fill an input again is faster than to bind another.
                if held is not None and (held.shape, held.dtype) == (array.shape, array.dtype):
                    held[...] = array
                else:
                    self.bind({name: array.copy()})
            if len(self._arrays) < len(self.inputs):
                raise DeviceError(f"The program lacks {sorted({*self.inputs} - {*self._arrays})}.")
            results = (ctypes.c_void_p * len(self.outputs))()
            inputs = self._input_names, self._values, len(self.inputs)
            api.call(
                Api.Run, self._handle, None, *inputs, self._output_names, len(results), results
            )
        return dict(zip(self.outputs, map(_as_array, results), strict=True))


def _operators(model: onnx.ModelProto, threads: int) -> "Operators | None":
    """The graph's custom operators. With none, as in a float32 encoder, Numba need not load."""
    names = {node.op_type for node in model.graph.node if node.domain == DOMAIN}
    if not names:
        return None
    from vllm_qaic.backends.sim.ort.operators import Operators

    return Operators(names, threads)


def _strings(names: list[str]) -> ctypes.Array:
    return (ctypes.c_char_p * len(names))(*(name.encode() for name in names))


def _as_array(value: int) -> np.ndarray:
    """An output's own memory, which is released with the array."""
    kind = ctypes.c_int()
    dims = ctypes.POINTER(ctypes.c_int64)()
    rank = ctypes.c_size_t()
    facts = map(ctypes.byref, (kind, dims, rank))
    api.call(Api.GetTensorElementTypeAndShapeDataReference, value, *facts)
    shape = dims[: rank.value]
    dtype = tensor_dtype_to_np_dtype(kind.value)
    address = api.create(Api.GetTensorMutableData, value) or 0
    memory = (ctypes.c_byte * (math.prod(shape) * dtype.itemsize)).from_address(address)
    weakref.finalize(memory, api.invoke, Api.ReleaseValue, value).atexit = False
    return np.ctypeslib.as_array(memory).view(dtype).reshape(shape)


def _release(session: int | None, values: Iterable[int], operators: "Operators | None") -> None:
    api.invoke(Api.ReleaseSession, session)
    for value in values:
        api.invoke(Api.ReleaseValue, value)
    if operators:
        operators.close()
