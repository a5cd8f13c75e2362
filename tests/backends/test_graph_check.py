import onnx.parser
import onnx_ir as ir
import pytest

from vllm_qaic.errors import CompileError
from vllm_qaic.graph.check import check_graph

SYMBOLS = [{"batch_size": 1, "full_batch_size": 2}, {"batch_size": 2, "full_batch_size": 2}]
FUNCTION = """<domain: "own", opset_import: ["": 18]>
Widen (x, size) => (y) { y = Expand(x, size) }"""


def check(body, inputs="", outputs="", opset=18):
    text = f"""<ir_version: 10, opset_import: ["": {opset}, "own": 1]>
    g (int64[batch_size] x {inputs}) => (int64[batch_size] y {outputs}) {{ {body} }} {FUNCTION}"""
    check_graph(ir.serde.deserialize_model(onnx.parser.parse_model(text)), SYMBOLS)


STATE = dict(inputs=", float[full_batch_size] s")
COPY = "y = Neg(x) s_RetainedState = Neg(s)"


@pytest.mark.parametrize(
    ("body", "more", "message"),
    [
        ("y = NonZero(x)", {}, "NonZero .* is not an operator"),
        ("y = Neg(x)", dict(opset=20), "opset 20"),
        ("size = Neg(x) y = Reshape(x, size)", {}, "Reshape .* from the data"),
        ("size = Shape(x) z = own.Widen(x, size) y = own.Widen(z, x)", {}, "Expand .* the data"),
        ("y = Neg(x)", dict(inputs=", float[width] z"), "do not fix the dimension width of z"),
        ("y = Neg(x)", STATE, "no output s_RetainedState"),
        (COPY, STATE | dict(outputs=", float[batch_size] s_RetainedState"), "differs from s"),
        (
            "y = Neg(x) t_RetainedState = Neg(x)",
            dict(outputs=", int64[1] t_RetainedState"),
            "no input t",
        ),
    ],
)
def test_a_breach_is_named(body, more, message):
    with pytest.raises(CompileError, match=f"in 1 way.*\n.*{message}"):
        check(body, **more)
