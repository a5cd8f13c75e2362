"""The contents of qaicrt: devices and programs, and the interface of each SDK version."""

import enum
import json
import os
import re
import time
import weakref
import zipfile
from pathlib import Path
from types import SimpleNamespace

from . import runs
from .bindings import Binding, describe
from .executor import Executor
from .machine import Machine, visible_chips
from .status import QStatus, Refused, gives_status, gives_status_and_value, require

QLogLevel = enum.Enum("QLogLevel", "QL_DEBUG QL_INFO QL_WARN QL_ERROR", start=0)


def api(root):
    machine = Machine(root)
    recent = machine.version >= (1, 22)
    program = SlicingProgram if recent else Program

    def on_machine(base):
        return type(base.__name__, (base,), {"_machine": machine})

    class QAicProgramProperties:
        """The timeout has only the name that this version gives it."""

        __slots__ = ("devMapping", program._timeout_property)

        def __init__(self):
            self.devMapping = ""
            setattr(self, program._timeout_property, 5000)

    shared = [QStatus, QLogLevel, QIDList, QAicProgramProperties, runs.Queue, runs.QBuffer]
    shared += [runs.QAicQueueProperties, runs.BufferDimensionsVecRef]
    shared += map(on_machine, [Context, Qpc, Util])
    return {kind.__name__: kind for kind in shared} | {
        "Program": program,
        "ExecObj": runs.InPlaceExecObj if recent else runs.ExecObj,
    }


class QIDList(list):
    """The numbers of some chips."""

    def __init__(self, ids=(), /):
        super().__init__(ids)
        if not all(isinstance(chip, int) for chip in self):
            raise TypeError("QIDList takes integers")


def _physical(machine, numbers):
    visible = visible_chips(machine.state["chips"])
    for number in numbers:
        require(0 <= number < len(visible), f"No device {number}", QStatus.QS_NODEV)
    return [visible[number] for number in numbers]


class Util:
    """Reports on the chips, and holds none."""

    @gives_status_and_value
    def getDeviceIds(self):
        return QIDList(range(len(visible_chips(self._machine.state["chips"]))))

    @gives_status_and_value
    def getResourceInfo(self, chip):
        state = self._machine.state
        (chip,) = _physical(self._machine, [chip])
        require(self._machine.ready([chip]), f"Device {chip} has failed", QStatus.QS_DEV_ERROR)
        cores, megabytes = self._machine.free(chip)
        return SimpleNamespace(
            nspTotal=state["cores"], nspFree=cores, dramTotal=state["dram_mb"], dramFree=megabytes
        )


class Context:
    """The chips that a client may use: those given, or all that are ready."""

    def __init__(self, chips=None, /):
        self._visible = visible_chips(self._machine.state["chips"])
        if chips is None:
            chips = [at for at, chip in enumerate(self._visible) if self._machine.ready([chip])]
        elif not isinstance(chips, QIDList):
            raise TypeError("Context takes a QIDList")
        is_there = chips and all(0 <= chip < len(self._visible) for chip in chips)
        is_ready = is_there and self._machine.ready([self._visible[chip] for chip in chips])
        require(is_ready, f"Devices {chips} are not available")
        self._chips = list(chips)

    @gives_status
    def setLogLevel(self, level):
        if not isinstance(level, QLogLevel):
            raise TypeError("setLogLevel takes a QLogLevel")


class Qpc:
    """A compiled program, read from its folder."""

    def __init__(self, folder, /):
        if not isinstance(folder, str):
            raise TypeError("Qpc takes a str")
        path = Path(folder) / "programqpc.bin"
        try:
            self._archive = zipfile.ZipFile(path)
            self._manifest = json.loads(self._archive.read("manifest.json"))
        except (OSError, KeyError, zipfile.BadZipFile) as error:
            raise Refused(f"Invalid QPC {path}: {error}") from None
        require(self._manifest["format"] == 1, f"Invalid QPC {path}: unknown format")
        exact = self._machine.state["exact_state"]
        self._bindings = [Binding(tensor, exact) for tensor in self._manifest["tensors"]]
        self._size = path.stat().st_size + sum(b.size for b in self._bindings if b.is_input)
        # Programs from before these two were recorded run as they did then.
        self._split_state = self._manifest.get("split_state", True)
        self._loses_state = self._manifest.get("loses_state", False)
        if self._manifest["chips"] > 1 and not self._split_state:
            self._bindings = [binding for binding in self._bindings if not binding.retained]

    @gives_status_and_value
    def getIoDescriptor(self):
        # Not bytes, so that the caller has to convert it.
        return list(describe(self._bindings))


class Program:
    """A Qpc on its chips, as SDKs before 1.22 offer it."""

    _timeout_property = "SubmitRetryTimeoutMs"
    _takes_device = False

    def __init__(self, context, chip, qpc, properties, /):
        if chip is not None and not self._takes_device:
            raise TypeError("The device must be None: use devMapping")
        mapping = properties.devMapping
        require(re.fullmatch(r"(\d+(:\d+)*)?", mapping), f"Invalid devMapping {mapping!r}")
        require(chip is None or not mapping, "Give a device or devMapping, not both")
        if mapping:
            chips = [int(part) for part in mapping.split(":")]
        else:
            chips = context._chips[:1] if chip is None else [chip]
        compiled = qpc._manifest["chips"]
        require(
            len(chips) == len(set(chips)) == compiled,
            f"The program is compiled for {compiled} device(s), but is mapped to {chips}",
        )
        require(set(chips) <= set(context._chips), f"Devices {chips} are not all in the context")
        self._context, self._machine, self._chips = (
            context,
            context._machine,
            [context._visible[chip] for chip in chips],
        )
        self._qpc, self._bindings = qpc, qpc._bindings
        self._megabytes = qpc._size // len(chips) // 2**20 + 1
        self._timeout = getattr(properties, self._timeout_property) / 1000
        self._executor = self._release = None
        self._loaded = False
        self._slicings = {}

    def _log(self, event):
        entry = {"event": event, "chips": self._chips, "pid": os.getpid(), "time": time.monotonic()}
        self._machine.log("events", entry)

    def _require_ready(self):
        require(self._machine.ready(self._chips), "A device has failed", QStatus.QS_DEV_ERROR)

    @gives_status
    def load(self):
        machine = self._machine
        require(not self._loaded, "The program is already loaded")
        self._require_ready()
        require(
            self._qpc._manifest["hardware"] == machine.state["hardware"],
            "The program is for other hardware",
        )
        fits = all(machine.free(chip)[1] >= self._megabytes for chip in self._chips)
        fits &= "no_memory" not in machine.state["faults"]
        require(fits, "Not enough device memory", QStatus.QS_NOMEM)
        self._loaded = True
        self._log("load")

    @gives_status
    def activate(self):
        require(self._loaded, "The program is not loaded")
        require(not self._release, "The program is already active")
        self._require_ready()
        manifest = self._qpc._manifest
        # Retained state starts afresh with each activation.
        executor = Executor(self._qpc._archive, manifest["symbols"], self._bindings)
        release = self._machine.claim(self._chips, manifest["cores"], self._megabytes)
        require(release, f"Too few free cores on {self._chips}", QStatus.QS_BUSY)
        self._executor, self._release = executor, weakref.finalize(self, release)
        self._log("activate")

    @gives_status
    def deactivate(self):
        require(self._release, "The program is not active")
        self._release()
        self._executor = self._release = None
        self._log("deactivate")


class SlicingProgram(Program):
    """From SDK 1.22, which can copy a part of the retained state."""

    _timeout_property = "dataPathTimeoutMs"
    _takes_device = True

    @gives_status_and_value
    def createSlicingSpecHandle(self, text):
        try:
            specs = json.loads(text)["BufferSpecs"]
            for spec in specs:
                require(set(spec) == {"Name", "ElemSize", "DimSpecs"}, f"Invalid spec {spec}")
                require(all(set(a) == {"start"} for a in spec["DimSpecs"]), f"Invalid spec {spec}")
                matched = any(re.fullmatch(spec["Name"], b.name) for b in self._bindings)
                require(matched, f"No binding matches {spec['Name']}")
        except (ValueError, KeyError, re.error) as error:
            raise Refused(f"Invalid slicing spec: {error!r}") from None
        handle = object()
        self._slicings[handle] = specs
        return handle
