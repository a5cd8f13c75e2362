"""The part of qaicrt that runs a program: buffers, ExecObj and Queue."""

import math
import threading
import time
import weakref
from queue import SimpleQueue

import numpy as np

from .slices import Slice
from .status import QStatus, Refused, gives_status, gives_status_and_value, require


class QBuffer(bytes):
    """A copy of the host's bytes."""

    size = property(len)

    def __new__(cls, data):
        if not isinstance(data, bytes):
            raise TypeError("QBuffer takes bytes")
        return super().__new__(cls, data)


class BufferDimensionsVecRef(list):
    """For each binding, the size of an element and the shape."""


class QAicQueueProperties:
    """A misspelt property raises, as it does on a C++ object."""

    __slots__ = ("numThreadsPerQueue",)

    def __init__(self):
        self.numThreadsPerQueue = 4


class _Run:
    """It has no reference to its ExecObj, whose life is the caller's business."""

    def __init__(self, program, arrays, slices):
        self._machine, self._chips = program._machine, program._chips
        self._executor, self._timeout = program._executor, program._timeout
        self._arrays, self._slices = arrays, slices
        self._loses_state = program._qpc._loses_state
        self._seconds = program._qpc._manifest.get("seconds")
        self._queued = time.monotonic()
        self._done = threading.Event()
        self._fault = None
        self.end = self.status = None

    def execute(self, idle_since):
        # Timed as a device would be, which does not wait for the host to wake a thread.
        self._start = self.end = max(self._queued, idle_since)
        self.status = self._execute()
        self._done.set()

    @gives_status
    def _execute(self):
        machine, settings, arrays = self._machine, self._machine.state, self._arrays
        if faults := settings["faults"]:
            require(not machine.lost(self._chips), "The device is lost", QStatus.QS_DEV_ERROR)
            if "device_lost" in faults:
                machine.count_run()
            self._fault = next((name for name in ("hang", "timeout") if name in faults), None)
            if self._fault:
                return
        specialization = self._executor.match(arrays)
        if specialization is None:
            shapes = {binding.name: array.shape for binding, array in arrays.items()}
            raise Refused(f"No matching specialization found for {shapes}", QStatus(300))
        try:
            if settings["compute"]:
                self._executor.compute(specialization, arrays, self._slices)
                if settings["retains"] == "all but layer 1":
                    self._executor.lose_state(".1")
                elif self._loses_state or not self._retains(settings["retains"]):
                    self._executor.lose_state()
            else:
                self._executor.pretend(arrays, self._slices)
        except Exception as error:
            raise Refused(f"The run failed: {error!r}", QStatus.QS_ERROR) from None
        if settings["break_logit"]:
            for binding, array in arrays.items():
                if binding.name == "logits":
                    array[..., ::7] += 10
        if settings["slot_noise"]:
            _add_slot_noise(arrays, settings["slot_noise"])
        seconds = self._seconds[specialization] if self._seconds else settings["run_ms"] / 1000
        self.end = max(self._start + seconds * settings["sleeps"], time.monotonic())
        if settings["log_runs"]:
            event = {
                "event": "run",
                "chips": self._chips,
                "shapes": {b.name: array.shape for b, array in arrays.items() if b.is_input},
                "slices": bool(self._slices),
                "ctx_starts": sorted({piece.ctx_start for piece in self._slices}),
                "start": self._start,
                "end": self.end,
                "seconds": seconds,
            }
            machine.log("events", event)

    def _retains(self, setting):
        return setting == "always" or (setting == "one chip" and len(self._chips) == 1)

    def wait(self):
        called = time.monotonic()
        self._done.wait()
        # A hang ends with its fault, so that a test leaves no thread behind.
        while self._fault == "hang" and "hang" in self._machine.state["faults"]:
            time.sleep(0.05)
        if self._fault == "hang":
            return QStatus.QS_DEV_ERROR
        if self._fault == "timeout":
            _sleep_until(called + self._timeout)
            return QStatus.QS_TIMEDOUT
        _sleep_until(self.end)
        return self.status


def _add_slot_noise(arrays, most):
    named = {binding.name: array for binding, array in arrays.items()}
    if (logits := named.get("logits")) is not None:
        slots = named["batch_index"].ravel() if "batch_index" in named else range(len(logits))
        for row, slot in zip(logits, slots, strict=False):
            row += np.random.default_rng(abs(int(slot))).uniform(-most, most, row.shape[-1:])


def _sleep_until(moment):
    if (left := moment - time.monotonic()) > 0:
        time.sleep(left)


def _serve(runs):
    idle_since = 0
    while run := runs.get():
        run.execute(idle_since)
        idle_since = run.end
        del run
        _sleep_until(idle_since)


class Queue:
    """Runs what it is given in order, on a thread of its own."""

    def __init__(self, context, chip, /):
        require(chip in context._chips, f"Device {chip} is not in the context")
        self._context, self._runs = context, SimpleQueue()
        threading.Thread(target=_serve, args=[self._runs], name="qaicrt", daemon=True).start()
        weakref.finalize(self, self._runs.put, None)

    @gives_status
    def initProperties(self, properties):
        require(properties.numThreadsPerQueue >= 1, "A queue needs a thread")

    @gives_status
    def enqueue(self, execution):
        require(execution._program._context is self._context, "The ExecObj has another context")
        self._runs.put(execution._begin())


class ExecObj:
    """Form A alone: every buffer is copied."""

    def __init__(self, context, program, /):
        require(program._context is context, "The program has another context")
        require(program._release, "The program is not active")
        self._program, self._bindings = program, program._bindings
        self._arrays = self._run = None
        self._slices = []
        self._copies = self._finished = False
        self._activation = program._release

    def _require_idle(self):
        require(self._run is None, "The ExecObj is in flight", QStatus.QS_BUSY)

    def _bind(self, arrays, copies):
        missing = [b.name for b in self._bindings if not b.may_be_empty and b not in arrays]
        require(not missing, f"No buffer for {missing}, and a partial buffer is not allowed")
        self._arrays, self._copies = arrays, copies

    def _begin(self):
        self._require_idle()
        require(self._activation is self._program._release, "The program has been deactivated")
        require(self._arrays is not None, "The ExecObj has no data")
        self._run = _Run(self._program, self._arrays, self._slices)
        self._slices, self._finished = [], False
        return self._run

    @gives_status
    def setData(self, buffers, dims):
        if not isinstance(dims, BufferDimensionsVecRef):
            raise TypeError("setData takes a BufferDimensionsVecRef")
        if not all(isinstance(buffer, QBuffer) for buffer in buffers):
            raise TypeError("setData takes QBuffers")
        self._require_idle()
        self._arrays, self._finished, arrays = None, False, {}
        require(len(buffers) == len(dims) == len(self._bindings), "Every binding needs a buffer")
        for binding, buffer, (item, shape) in zip(self._bindings, buffers, dims, strict=True):
            require(len(buffer) == item * math.prod(shape), f"{binding.name}: wrong buffer size")
            if buffer:
                require(item == binding.dtype.itemsize, f"{binding.name} must be {binding.dtype}")
                arrays[binding] = np.frombuffer(buffer, binding.dtype).reshape(tuple(shape)).copy()
            else:
                require(tuple(shape) == (0,), f"{binding.name}: a skipped buffer has shape (0,)")
        self._bind(arrays, copies=True)

    def waitForCompletion(self):
        if self._run is None:
            return QStatus.QS_INVAL
        status = self._run.wait()
        self._run, self._finished = None, status is QStatus.QS_SUCCESS
        return status

    @gives_status_and_value
    def getData(self):
        self._require_idle()
        require(self._finished and self._copies, "No run on QBuffers has finished")
        return [
            QBuffer(self._arrays[binding].tobytes() if binding in self._arrays else b"")
            for binding in self._bindings
        ]


class InPlaceExecObj(ExecObj):
    """Form B and slices as well."""

    def setData(self, *args):
        return self._set_in_place(*args) if len(args) == 1 else super().setData(*args)

    def _check(self, pairs):
        checked = []
        for index, array in pairs:
            if not isinstance(array, np.ndarray):
                raise TypeError("A buffer must be a numpy array")
            require(0 <= index < len(self._bindings), f"No binding {index}")
            binding = self._bindings[index]
            require(binding.accepts(array.dtype), f"{binding.name} has the wrong dtype")
            require(array.flags.c_contiguous, f"{binding.name} is not contiguous")
            require(binding.is_input or array.flags.writeable, f"{binding.name} is read-only")
            checked.append((binding, array))
        require(len(dict(checked)) == len(checked), "A binding is given twice")
        return dict(checked)

    @gives_status
    def _set_in_place(self, pairs):
        self._require_idle()
        self._arrays = None
        arrays = {binding: array for binding, array in self._check(pairs).items() if array.size}
        self._bind(arrays, copies=False)

    @gives_status_and_value
    def setDataWithSlices(self, pairs, handle, parameters):
        self._require_idle()
        require(not self._slices, "The ExecObj already has slices for its next run")
        reason = "Slices need -split-retained-state-io or -split-model-io"
        require(self._program._qpc._split_state, reason, QStatus.QS_UNSUPPORTED)
        require(handle in self._program._slicings, "Not a slicing handle of this program")
        specs, values = self._program._slicings[handle], dict(parameters)
        behaviour = self._program._machine.state["slices"]
        self._slices = [
            Slice(binding, array, specs, values, behaviour)
            for binding, array in self._check(pairs).items()
        ]
        return object()
