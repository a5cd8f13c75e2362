"""The bodies of the graph's functions."""

import hashlib
import subprocess
import sys

import onnx_ir as ir
import pytest

from tests.devices import tiny_spec
from tests.families import tiny_config
from tests.releases import needs_the_pinned_release
from vllm_qaic.export.exporter import trace_without_weights
from vllm_qaic.graph import names
from vllm_qaic.graph.finalise import finalise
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


def test_the_names_that_users_float32_lists_may_have_are_those_of_the_last_release():
    """A variable's name in a body is a value's name in the graph, and so is public."""
    needs_the_pinned_release("the tracer's names follow torch and transformers")
    model, spec = trace_without_weights(tiny_config("gemma3")), tiny_spec()
    spec.apply(model)
    finalise(model, spec.specialisations())
    floats = (
        v for node in model.graph for v in node.outputs if v.dtype in (ir.DataType.FLOAT, None)
    )
    listed = sorted(value.name for value in floats)
    assert hashlib.sha256(repr(listed).encode()).hexdigest()[:16] == "b24812b89bb88bcc"


def test_a_warm_start_does_not_import_onnxscript():
    modules = ("program.build", "planner.plan", "backends.card", "backends.sim.device")
    imports = "".join(f"import vllm_qaic.{module}; " for module in modules)
    code = f"{imports}import sys; assert 'onnxscript' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
