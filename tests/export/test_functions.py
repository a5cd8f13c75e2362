"""The bodies of the graph's functions."""

import hashlib
import subprocess
import sys

import onnx_ir as ir
import pytest

from vllm_qaic.graph import names
from vllm_qaic.graph.operators import DATA_TYPES
from vllm_qaic.graph.ops.functions import add_functions


@pytest.fixture(scope="module")
def functions():
    model = ir.Model(ir.Graph([], [], nodes=[]), ir_version=names.IR_VERSION)
    add_functions(model)
    return model.functions


def test_the_bodies_use_only_the_cards_operators(functions):
    for function in functions.values():
        assert function.opset_imports[""] == names.OPSET
        for node in function:
            assert node.op_type in DATA_TYPES or node.op_identifier() in functions


def test_the_names_that_users_files_may_list_are_unchanged(functions):
    """A variable's name in a body is a value's name in the graph, and so is public."""
    listed = [
        (*identifier, node.op_type, [value.name for value in node.outputs])
        for identifier, function in sorted(functions.items())
        for node in function
        # These two came after the release.
        if not {names.SELECTIVE_SCAN, names.DELTA_BY_KEY} & {*identifier}
    ]
    assert hashlib.sha256(repr(sorted(listed)).encode()).hexdigest()[:16] == "914d37ec9579ad94"


def test_a_warm_start_does_not_import_onnxscript():
    modules = ("planner.build", "planner.plan", "backends.card", "backends.sim.device")
    imports = "".join(f"import vllm_qaic.{module}; " for module in modules)
    code = f"{imports}import sys; assert 'onnxscript' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
