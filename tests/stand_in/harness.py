"""For the stand-in's own tests: compile a tiny graph, and run it as a client of qaicrt would."""

import contextlib
import io
import json
from types import SimpleNamespace

import numpy as np
import onnx

from . import compiler, runtime
from .messages import API

SPLIT = "-split-retained-state-io"
# Adds x to every element of a cache of 3 slots and 4 positions, and gives those slots as logits.
CACHE = """
g (float[1] x, int64[3, 1] batch_index, float[3, 4] cache)
    => (float[3, 4] logits, float[3, 4] cache_RetainedState) {
    cache_RetainedState = Add(cache, x)
    rows = Squeeze(batch_index)
    logits = Gather(cache_RetainedState, rows)
}"""


def parse(text, opset=17, ir_version=8):
    header = f'<ir_version: {ir_version}, opset_import: ["" : {opset}, "com.qualcomm.cloud" : 1]>'
    return onnx.parser.parse_model(header + text)


def build(sdk, model, *flags, symbols=({},), chips=1, stages=(), float32=()):
    """Compile into `sdk.root / "qpc"`, in this process. Give the error, or "" if there is none."""

    def file(flag, content):
        (sdk.root / flag).write_text(json.dumps(content))
        return f"-{flag}={sdk.root / flag}"

    onnx.save(parse(model) if isinstance(model, str) else model, sdk.root / "model.onnx")
    entries = [
        {"name": f"S{at}", "symbols": {name: str(size) for name, size in sizes.items()}}
        for at, sizes in enumerate(symbols)
    ]
    command = ["qaic-compile", "-aic-hw", f"-m={sdk.root}/model.onnx", "-retained-state", *flags]
    command += [f"-aic-binary-dir={sdk.root}/qpc"]
    command += [file("network-specialization-config", {"specializations": entries})]
    devices = [{"deviceId": at, "numCores": 16} for at in range(len(stages) or chips)]
    if len(devices) > 1:
        parts = [
            {"name": f"P{at}", "devices": [devices[at]], "nodeList": nodes}
            for at, nodes in enumerate(stages)
        ] or [{"name": "P", "devices": devices}]
        command += [file("mdp-load-partition-config", {"partitions": parts})]
    if float32:
        command += [file("node-precision-info", {"FP32NodeInstanceNames": float32})]
    with contextlib.redirect_stderr(io.StringIO()) as errors:
        code = compiler.main(sdk.root, command)
    assert bool(code) == bool(errors.getvalue())
    return errors.getvalue()


class Client:
    """The program that `build` left, active on the first chips."""

    def __init__(self, sdk, chips=1):
        rt = SimpleNamespace(**runtime.api(sdk.root))
        context, qpc = rt.Context(), rt.Qpc(str(sdk.root / "qpc"))
        properties = rt.QAicProgramProperties()
        properties.devMapping = ":".join(map(str, range(chips)))
        self.program = rt.Program(context, None, qpc, properties)
        assert self.program.load().name == self.program.activate().name == "QS_SUCCESS"
        self.execution, self._queue = rt.ExecObj(context, self.program), rt.Queue(context, 0)
        self.descriptor = API["IoDesc"].FromString(bytes(qpc.getIoDescriptor()[1]))
        self.index = {b.name: b.index for b in self.descriptor.selected_set.bindings}

    def run(self, **arrays):
        """Fill the outputs among `arrays`, and give the name of the run's status."""
        pairs = [(self.index[name], array) for name, array in arrays.items()]
        assert self.execution.setData(pairs).name == "QS_SUCCESS"
        assert self._queue.enqueue(self.execution).name == "QS_SUCCESS"
        return self.execution.waitForCompletion().name

    def slice(self, name, array, slot=0, start=0):
        """Give the next run of CACHE a slice, and give the name of the first status that fails."""
        axes = [{"start": "batch_index"}, {"start": "ctx_start"}]
        spec = {"BufferSpecs": [{"Name": "cache.*", "ElemSize": 4, "DimSpecs": axes}]}
        status, handle = self.program.createSlicingSpecHandle(json.dumps(spec))
        if handle:
            place = [("batch_index", slot), ("ctx_start", start)]
            status, _ = self.execution.setDataWithSlices([(self.index[name], array)], handle, place)
        return status.name

    def add(self, x, slots=(0, 1, 2), **state):
        """One run of CACHE. Gives its logits."""
        logits, slots = np.zeros((3, 4), np.float32), np.array(slots)[:, None]
        assert (
            self.run(x=np.float32([x]), batch_index=slots, logits=logits, **state) == "QS_SUCCESS"
        )
        return logits
