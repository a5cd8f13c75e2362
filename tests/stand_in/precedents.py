"""What an ONNX graph spells: each operator with its attributes, element types and ranks.

`precedents.json` holds that for graphs of the vendor's exporter. To add the spellings of more:
python -m tests.stand_in.precedents GRAPH.onnx...
"""

import json
import sys
from collections import defaultdict
from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes import common as passes

from .operator_table import TYPES

FILE = Path(__file__).with_name("precedents.json")
# The compiler does not read their bodies.
_KNOWN_BY_NAME = ("CustomRMSNorm", "CastToUInt4")
# The default value, and that of CtxGather3D in QEfficient/customop/ctx_scatter_gather.py.
_ELSEWHERE = ("batch_dims=0", "batch_dims=1")
# That of CtxScatter3DInt, in the same file.
_RANKS_ELSEWHERE = {"ScatterND": ("3 3 3",)}
_STRICT_ABOUT_RANKS = ("MatMul", "Einsum", "ScatterND")
# For these, the value is part of the spelling.
_SWITCHES = ("allowzero", "batch_dims", "exclusive", "reverse", "largest", "reduction", "fmod")


def spellings(model):
    """By operator: its attributes, the types of its data, and the ranks of its inputs."""
    passes.InlinePass(criteria=lambda function: function.name not in _KNOWN_BY_NAME)(model)
    passes.NameFixPass()(model)
    passes.ShapeInferencePass(check_type=False, strict_mode=False, data_prop=True)(model)
    found = defaultdict(lambda: {"attributes": set(), "types": set(), "ranks": set()})
    for node in model.graph.all_nodes():
        entry = found[node.op_type]
        for name, attribute in node.attributes.items():
            entry["attributes"].add(f"{name}={attribute.value}" if name in _SWITCHES else name)
        data = [*node.inputs[node.op_type == "Where" :], *node.outputs][0]
        if data.dtype is not None:
            entry["types"].add(data.dtype.numpy().name)
        inputs = [value for value in node.inputs if value is not None]
        if inputs and all(value.shape is not None for value in inputs):
            entry["ranks"].add(" ".join(str(len(value.shape)) for value in inputs))
    return found


def unprecedented(model):
    """What a graph spells that neither the vendor's graphs nor the SDK's table has.

    The table gives only operators and types, so it is no precedent for an attribute of an operator
    that the vendor's graphs have too, nor for the ranks of one that compilers are strict about.
    """
    shown = json.loads(FILE.read_bytes())["operators"]
    found = set()
    for operator, entry in spellings(model).items():
        known = shown.get(operator, {})
        types = TYPES.get(operator, set()).union(known.get("types", ()))
        if not types:
            found.add(operator)
            continue
        new = {"types": entry["types"] - types}
        if known:
            new["attributes"] = entry["attributes"] - {*known["attributes"], *_ELSEWHERE}
        if operator in _STRICT_ABOUT_RANKS:
            new["ranks"] = entry["ranks"] - {*known["ranks"], *_RANKS_ELSEWHERE.get(operator, ())}
        found.update(f"{operator} {key} {value}" for key in new for value in new[key])
    return found


def main(paths):
    data = json.loads(FILE.read_bytes())
    for path in paths:
        for operator, entry in spellings(ir.load(path)).items():
            known = data["operators"].setdefault(operator, {})
            known.update({key: sorted({*known.get(key, ()), *entry[key]}) for key in entry})
    lines = [f"  {json.dumps(op)}: {json.dumps(e)}" for op, e in sorted(data["operators"].items())]
    source = json.dumps(data["source"])
    FILE.write_text(
        f'{{\n "source": {source},\n "operators": {{\n' + ",\n".join(lines) + "\n }\n}\n"
    )


if __name__ == "__main__":
    main(sys.argv[1:])
