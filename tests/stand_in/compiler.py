"""qaic-compile. Its program is a zip of a manifest and what the reference back end runs."""

import contextlib
import io
import json
import math
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from . import compiler_inputs as files
from . import operator_table
from .compiler_inputs import Rejected, require
from .machine import Machine


def main(root, argv):
    machine = Machine(root)
    machine.log("compiles", argv)
    try:
        flags = files.read_flags(argv[1:], machine.version)
        if "operators-supported" in flags:
            names = sorted(operator_table.PUBLISHED.keys() - operator_table.UNLISTED)
            Path("OnnxSupportedOperators.txt").write_text("".join(f"{name}\n" for name in names))
        else:
            _compile(machine, flags)
    except Exception as error:
        reason = error if isinstance(error, Rejected) else f"{type(error).__name__}: {error}"
        print(f"Error: {reason}", file=sys.stderr)
        return 255
    return machine.state["exit_code"]


def _compile(machine, flags):
    output = Path(flags["aic-binary-dir"])
    require(not output.exists(), f"The output directory {output} already exists")
    require(output.parent.is_dir(), f"The directory {output.parent} does not exist")
    available = machine.state["cores"]
    cores = int(flags.get("aic-num-cores", available))
    require(cores <= available, f"-aic-num-cores={cores} is above the chip's {available} cores")
    chips, stages = files.read_partition(flags.get("mdp-load-partition-config"), cores)
    symbols = files.read_specializations(
        flags.get("network-specialization-config"), machine.version
    )
    most = machine.state["max_specializations"]
    require(
        most is None or len(symbols) <= most,
        f"Too many specializations: {len(symbols)}, and the limit is {most}",
    )
    if "compile_hangs" in machine.state["faults"]:
        print("Scheduling the network", flush=True)
        # A compiler has processes of its own.
        subprocess.run(["sleep", "600"], check=True)
    if "compile_fails" in machine.state["faults"]:
        output.mkdir()
        (output / "programqpc.bin").write_bytes(b"partial")
        raise Rejected("Compilation failed: unable to fit the network in on-chip memory")

    # This is slow to import, and a bad command line does not need it.
    from .translation import translate

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        tensors, groups = translate(machine, flags, symbols, folder)
        manifest = {
            "format": 1,
            "hardware": "ai200" if flags.get("aic-hw-version") == "ai200" else "ai100",
            "cores": cores,
            "chips": chips,
            "symbols": symbols[0],
            "tensors": tensors,
            "split_state": "split-retained-state-io" in flags or "split-model-io" in flags,
            "loses_state": _loses_state(flags, chips // stages, groups),
        }
        if timing := machine.state["timing"]:
            given = (f"{flag}={value}".rstrip("=") for flag, value in flags.items())
            factor = math.prod(machine.state["flag_costs"].get(flag, 1) for flag in given)
            seconds = _run_times(flags, symbols, (chips, stages), *timing)
            manifest["seconds"] = [factor * each for each in seconds]
        output.mkdir()
        with zipfile.ZipFile(output / "programqpc.bin", "w") as archive:
            archive.writestr("manifest.json", json.dumps(manifest))
            for path in folder.rglob("*"):
                archive.write(path, path.relative_to(folder))


def _loses_state(flags, chips, groups):
    """On a card, the flag alone and a group for each chip alone both did, with no error."""
    return chips > 1 and groups != ({chips} if flags.get("mdts-mos") == "1" else {1})


def _run_times(flags, specializations, layout, card, constants):
    """Each specialisation's seconds, counted in the graph that the compiler was given."""
    import onnx_ir as ir

    from vllm_qaic.cost.graph_work import WorkCounter
    from vllm_qaic.cost.products import PRODUCTS
    from vllm_qaic.cost.timing import Constants, Placement, run_time

    model = ir.load(flags["m"])
    norms = (function for function in model.functions.values() if function.name == "CustomRMSNorm")
    for node in (node for function in norms for node in function if node.op_type == "Add"):
        # Its epsilon is float32 in an fp16 graph too. This is as much work, in one type.
        node.replace_input_with(1, node.inputs[0])
    counter = WorkCounter(model)
    placement = Placement(PRODUCTS[card], *layout, mxfp6="mxfp6-matmul" in flags)
    placement = placement._replace(
        keeps_lanes=flags.get("mdts-mos") == "1",
        granularity=int(flags.get("size-split-granularity", placement.granularity)),
    )
    works = map(counter.count, specializations)
    return [sum(run_time(work, placement, Constants(*constants))) for work in works]


def in_process(root):
    """A replacement for the plugin's `run_compiler`, which starts no process."""
    from vllm_qaic.errors import CompileError

    from . import translation  # noqa: F401  (once, and not in each process that is forked)

    def run_compiler(command, *_):
        with contextlib.redirect_stderr(io.StringIO()) as errors:
            if main(root, command):
                raise CompileError(errors.getvalue())

    return run_compiler
