"""qaic-compile. Its program is a zip of a manifest and what the reference back end runs."""

import json
import sys
import tempfile
import zipfile
from pathlib import Path

from . import compiler_inputs as files
from .compiler_inputs import RETAINED, Rejected, require
from .machine import Machine

_STANDARD = """Add Sub Mul Div Neg Pow Sqrt Reciprocal Exp Log Erf Tanh Sigmoid Relu Softplus Sign
    Mod Clip Max MatMul Gemm Conv Softmax LayerNormalization ReduceMean ReduceSum ReduceMax ArgMax
    TopK CumSum Equal Less LessOrEqual Greater And Or Not Where Cast Constant ConstantOfShape Shape
    Range Reshape Transpose Squeeze Unsqueeze Expand Tile Concat Split Slice Pad Gather
    GatherElements GatherND ScatterND ScatterElements Einsum DequantizeLinear"""
OPERATORS = {("", name) for name in _STANDARD.split()} | {("com.microsoft", "MatMulNBits")}
VENDOR_DOMAINS = ("com.qualcomm.cloud", "com.qti.aisw.onnx")
IO_DTYPES = ("float32", "float16", "int64", "int32", "int8", "bool")


def main(root, argv):
    machine = Machine(root)
    machine.log("compiles", argv)
    try:
        flags = files.read_flags(argv[1:], machine.version)
        if "operators-supported" in flags:
            listing = "".join(f"{name}\n" for name in sorted(name for _, name in OPERATORS))
            Path("OnnxSupportedOperators.txt").write_text(listing)
        else:
            _compile(machine, flags)
    except Exception as error:
        reason = error if isinstance(error, Rejected) else f"{type(error).__name__}: {error}"
        print(f"Error: {reason}", file=sys.stderr)
        return 255
    return 0


def _compile(machine, flags):
    output = Path(flags["aic-binary-dir"])
    require(not output.exists(), f"The output directory {output} already exists")
    require(output.parent.is_dir(), f"The directory {output.parent} does not exist")
    available = machine.state["cores"]
    cores = int(flags.get("aic-num-cores", available))
    require(cores <= available, f"-aic-num-cores={cores} is above the chip's {available} cores")
    chips = files.read_partition(flags.get("mdp-load-partition-config"), cores)
    symbols = files.read_specializations(
        flags.get("network-specialization-config"), machine.version
    )
    if "compile_fails" in machine.state["faults"]:
        output.mkdir()
        (output / "programqpc.bin").write_bytes(b"partial")
        raise Rejected("Compilation failed: unable to fit the network in on-chip memory")

    # These are slow to import, and a bad command line does not need them.
    import onnx_ir as ir

    from vllm_qaic.backends.reference.semantics import Numerics, write_executable

    model = ir.load(flags["m"])
    _check_operators(model)
    files.check_stages(flags.get("mdp-load-partition-config"), model.graph)
    node_outputs = {value.name for node in model.graph for value in node.outputs}
    files.check_node_precision(flags.get("node-precision-info"), node_outputs)
    if dump := flags.get("mdp-dump-partition-config"):
        partition = {"name": "Partition0", "nodeList": [node.name for node in model.graph]}
        Path(dump).write_text(json.dumps({"partitions": [partition]}))
    tensors = _describe(model.graph, symbols, flags)
    numerics = Numerics(
        mxfp6="mxfp6-matmul" in flags,
        mxint8=frozenset(t["name"] for t in tensors if t["input"] and t["precision"] == "mxint8"),
    )
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_executable(model, numerics, folder)
        _infer_open_shapes(tensors, symbols, folder)
        _check_shapes(tensors)
        manifest = {
            "format": 1,
            "hardware": "ai200" if flags.get("aic-hw-version") == "ai200" else "ai100",
            "cores": cores,
            "chips": chips,
            "symbols": symbols[0],
            "tensors": tensors,
        }
        output.mkdir()
        with zipfile.ZipFile(output / "programqpc.bin", "w") as archive:
            archive.writestr("manifest.json", json.dumps(manifest))
            for path in folder.rglob("*"):
                archive.write(path, path.relative_to(folder))


def _check_operators(model):
    opset = model.opset_imports.get("", 0)
    require(13 <= opset <= 18, f"Unsupported opset {opset}")
    functions = {key[:2]: body for key, body in model.functions.items() if key[0] in VENDOR_DOMAINS}
    used = {(node.domain, node.op_type) for g in (model.graph, *functions.values()) for node in g}
    unsupported = sorted("::".join(filter(None, op)) for op in used - OPERATORS - set(functions))
    require(not unsupported, f"Unsupported operators: {', '.join(unsupported)}")
    for domain, _ in used & set(functions):
        require(model.opset_imports.get(domain) == 1, f"{domain} must be imported at version 1")


def _describe(graph, specializations, flags):
    """Each input and output, with its shape in each specialisation, or None where that is open."""
    inputs = {value.name: value for value in graph.inputs if value.name not in graph.initializers}
    outputs = {value.name: value for value in graph.outputs}
    dtypes = {name: value.dtype.numpy().name for name, value in (inputs | outputs).items()}
    floats = {name for name, dtype in dtypes.items() if dtype.startswith("float")}
    precisions = files.read_custom_io(flags.get("custom-IO-list-file"), floats)
    tensors = []
    for name, value in (inputs | outputs).items():
        require(dtypes[name] in IO_DTYPES, f"{name} has the unsupported type {dtypes[name]}")
        state = name.removesuffix(RETAINED)
        retained = "retained-state" in flags and state + RETAINED in outputs
        if retained:
            require(state in inputs, f"{name} has no input {state}")
            require(dtypes[name] == dtypes[state], f"{name} and {state} differ in type")
        shapes = [_fix(value.shape, symbols) for symbols in specializations]
        require(
            name in outputs or None not in shapes,
            f"A specialization leaves a symbol of {name} {value.shape} undefined",
        )
        tensors.append(
            {
                "name": name,
                "input": name in inputs,
                "retained": retained,
                "dtype": dtypes[name],
                "precision": precisions.get(name),
                "shapes": shapes,
            }
        )
    return tensors


def _fix(shape, symbols):
    if shape is None:
        return None
    sizes = [size if isinstance(size, int) else symbols.get(size.value) for size in shape]
    return None if None in sizes else sizes


def _infer_open_shapes(tensors, specializations, folder):
    """Where the graph does not declare an output's shape, a run on zeros finds it."""
    for index, symbols in enumerate(specializations):
        if unknown := [tensor for tensor in tensors if tensor["shapes"][index] is None]:
            import numpy as np

            from vllm_qaic.backends.reference.interpreter import Interpreter

            interpreter = Interpreter(folder, symbols, 1)
            zeros = {
                t["name"]: np.zeros(t["shapes"][index], t["dtype"]) for t in tensors if t["input"]
            }
            results = interpreter.run(zeros)
            results |= {name + RETAINED: array for name, array in interpreter.state.items()}
            for tensor in unknown:
                tensor["shapes"][index] = list(results[tensor["name"]].shape)


def _check_shapes(tensors):
    shapes = {t["name"]: list(map(tuple, t["shapes"])) for t in tensors}
    for name in (t["name"] for t in tensors if t["retained"] and t["input"]):
        sizes = {*shapes[name], *shapes[name + RETAINED]}
        require(len(sizes) == 1, f"Retained state {name} has several shapes: {sorted(sizes)}")
    passed = list(zip(*shapes.values(), strict=True))
    require(len(set(passed)) == len(passed), "Two specializations have the same shapes")
