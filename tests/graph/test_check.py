"""The product holds a graph to the card's rules before it calls the compiler."""

import onnx.parser
import onnx_ir as ir
import pytest

from vllm_qaic.errors import CompileError
from vllm_qaic.graph.check import check_for_compiler

SYMBOLS = [{"batch_size": 1, "full_batch_size": 2}, {"batch_size": 2, "full_batch_size": 2}]
FUNCTION = """<domain: "own", opset_import: ["": 17]>
Widen (x, size) => (y) { y = Expand(x, size) }"""


def check(body, inputs="", outputs="", opset=17, ir_version=8, symbols=SYMBOLS):
    text = f"""<ir_version: {ir_version}, opset_import: ["": {opset}, "own": 1]>
    g (int64[batch_size] x {inputs}) => (int64[batch_size] y {outputs}) {{ {body} }} {FUNCTION}"""
    check_for_compiler(ir.serde.deserialize_model(onnx.parser.parse_model(text)), symbols)


SAME = "y = Identity(x)"
STATE = dict(inputs=", float[full_batch_size] s")
COPY = f"{SAME} s_RetainedState = Neg(s)"
# Each shape differs in one of the two inputs, but neither input differs in all three.
GRID = [{"batch_size": rows, "width": width} for rows, width in [(1, 1), (1, 2), (2, 2)]]


@pytest.mark.parametrize(
    ("body", "more", "message"),
    [
        ("y = NonZero(x)", {}, "NonZero .* is not an operator"),
        (SAME, dict(opset=18), "opset 18"),
        (SAME, dict(ir_version=10), "IR version 10"),
        (f"{SAME} v = Neg(w)", dict(inputs=", float[width] w", symbols=GRID), "no input has"),
        ("size = Add(x, x) y = Reshape(x, size)", {}, "Reshape .* from the data"),
        ("size = Shape(x) z = own.Widen(x, size) y = own.Widen(z, x)", {}, "Expand .* the data"),
        (SAME, dict(inputs=", float[width] z"), "do not fix the dimension width of z"),
        (SAME, STATE, "no output s_RetainedState"),
        (COPY, STATE | dict(outputs=", float[batch_size] s_RetainedState"), "differs from s"),
        (
            f"{SAME} t_RetainedState = Identity(x)",
            dict(outputs=", int64[1] t_RetainedState"),
            "no input t",
        ),
    ],
)
def test_a_breach_is_named(body, more, message):
    with pytest.raises(CompileError, match=f"in 1 way.*\n.*{message}"):
        check(body, **more)


def test_an_input_tells_shapes_apart_only_if_a_node_reads_it():
    tagged = dict(
        inputs=", int32[tag] t", symbols=[sizes | {"tag": n + 1} for n, sizes in enumerate(GRID)]
    )
    check(f"{SAME} size = Shape(t)", **tagged)
    with pytest.raises(CompileError, match="no input has"):
        check(SAME, **tagged)


@pytest.mark.parametrize(
    ("refused", "taken", "message"),
    [
        ("Neg(x)", "Neg(f1)", "takes no int64"),
        ("LessOrEqual(x, x)", "Less(x, x)", "takes no int64"),
        ("Cast<to = 7>(u)", "Cast<to = 1>(x)", "takes no uint8"),
        ("Gather(b, x)", "Gather(f1, x)", "takes no bool"),
        ("Reciprocal(f1)", "Div(f1, f1)", "not an operator"),
        ("CumSum(f4, axis)", "CumSum(f3, axis)", "at most three dimensions"),
        ("CumSum<reverse = 1>(f3, axis)", "CumSum(f2, axis)", "neither exclusive nor reverse"),
        ("LogSoftmax<axis = 1>(f3)", "LogSoftmax<axis = 2>(f3)", "last axis"),
        ("ScatterElements(f1, x, f1)", "ScatterElements(f2, i2, f2)", "two dimensions only"),
        ('Pad<mode = "edge">(f1, pads)', "Pad(f1, pads)", "constant mode"),
        ("Pad(f1, cuts)", "Pad(f1, pads)", "negative"),
        ('Einsum<equation = "aa->a">(f2)', 'Einsum<equation = "ab->a">(f2)', "no diagonal"),
    ],
)
def test_the_limits_of_operators(refused, taken, message):
    inputs = """, float[2] f1, float[2, 2] f2, float[2, 2, 2] f3, float[2, 2, 2, 2] f4,
        uint8[2] u, bool[2] b, int64[2, 2] i2"""
    constants = """axis = Constant<value_int = 1>() pads = Constant<value_ints = [1, 0]>()
        cuts = Constant<value_ints = [-1, 0]>()"""
    check(f"{SAME} {constants} z = {taken}", inputs)
    with pytest.raises(CompileError, match=f"in 1 way.*\n.*{message}"):
        check(f"{SAME} {constants} z = {refused}", inputs)
