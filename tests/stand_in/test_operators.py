"""Each limit on an operator: a graph that breaks it, and its neighbour that compiles."""

import pytest

from tests.stand_in.harness import build
from tests.stand_in.operator_table import PUBLISHED


def graph(inputs, body, result="float"):
    return f"g ({inputs}) => ({result}[] y) {{ {body} }}"


def ints(name, *values):
    return f"{name} = Constant<value_ints = {list(values)}>() "


def scalar(name, value):
    return f"{name} = Constant<value = int64 {{{value}}}>() "


def cum_sum(shape, axis, mode=""):
    return graph(f"float[{shape}] x", scalar("a", axis) + f"y = CumSum{mode}(x, a)")


def convolution(shape, attributes=""):
    kernel = ",".join("1" * (shape.count(",") + 1))
    return graph(f"float[{shape}] x, float[{kernel}] w", f"y = Conv{attributes}(x, w)")


def einsum(equation, operands="x, x"):
    return graph("float[2,2] x", f'y = Einsum<equation = "{equation}">({operands})')


def scatter(op, data, indices, updates):
    return graph(f"float[{data}] x, {indices} i, float[{updates}] u", f"y = {op}(x, i, u)")


def pad(before, mode="constant"):
    return graph("float[4] x", ints("p", before, 1) + f'y = Pad<mode = "{mode}">(x, p)')


def strided(*steps):
    count = len(steps)
    bounds = ints("s", *[0] * count) + ints("e", *[4] * count) + ints("a", *range(count))
    return graph("float[4,4] x", bounds + ints("t", *steps) + "y = Slice(x, s, e, a, t)")


def pool(op, axes=2, more=""):
    body = f"y = {op}<kernel_shape = {[2] * axes}{more}>(x)"
    return graph(f"float{[1, 1] + [4] * axes} x", body)


def resize(attributes):
    scales = "s = Constant<value = float[4] {1.0, 1.0, 2.0, 2.0}>() "
    return graph("float[1,1,2,2] x", scales + f'y = Resize<{attributes}>(x, "", s)')


def one_hot(off=0.0, axis=-1):
    values = f"v = Constant<value = float[2] {{{off}, 1.0}}>() "
    return graph("int64[2] x", scalar("d", 3) + values + f"y = OneHot<axis = {axis}>(x, d, v)")


def recurrent(more="", lengths=""):
    inputs = "float[2,1,1] x, float[1,1,1] w, int32[1] n"
    return graph(inputs, f"y = RNN<hidden_size = 1{more}>(x, w, w{lengths})")


def top_k(axis):
    return graph("float[2,2] x", ints("k", 1) + f"y, i = TopK<axis = {axis}>(x, k)")


def log_softmax(axis):
    return graph("float[2,2] x", f"y = LogSoftmax<axis = {axis}>(x)")


def cast(source, target):
    return graph("int32[2] x", f"c = Cast<to = {source}>(x) y = Cast<to = {target}>(c)")


FLOOR = 'nearest_mode = "floor"'
CORNERS = 'coordinate_transformation_mode = "align_corners"'
# What the error says, the graph that earns it, and the nearest graph that does not.
LIMITS = [
    ("CumSum: axis 1 of 4", cum_sum("2,2,2,2", 1), cum_sum("2,2,2", 1)),
    ("CumSum: axis 2 of 4", cum_sum("2,2,2,2", 2), cum_sum("2,2,2", 2)),
    ("CumSum: axis 3 of 4", cum_sum("2,2,2,2", -1), cum_sum("2,2,2,2", -4)),
    *(
        ("CumSum: exclusive and reverse", cum_sum("2,2", 1, mode), cum_sum("2,2", 0, mode))
        for mode in ("<exclusive = 1>", "<reverse = 1>")
    ),
    ("TopK: the axis", top_k(0), top_k(1)),
    ("LogSoftmax: the axis", log_softmax(-2), log_softmax(-1)),
    *(
        ("ScatterElements: needs", scatter("ScatterElements", *wrong), right)
        for right in [scatter("ScatterElements", "2,2", "int64[1,2]", "1,2")]
        for wrong in [("2,2", "int32[1,2]", "1,2"), ("2,2,2", "int64[1,1,2]", "1,1,2")]
    ),
    (
        "ScatterND: indices of 4",
        scatter("ScatterND", "4", "int64[1,1,1,1]", "1,1,1"),
        scatter("ScatterND", "4", "int64[1,1,1]", "1,1"),
    ),
    ("Pad: negative", pad(-1), pad(0)),
    ("Pad: mode", pad(1, "reflect"), pad(1)),
    ("Slice: on several axes", strided(2, 1), strided(2)),
    ("Einsum: more than two", einsum("ab,bc,cd->ad", "x, x, x"), einsum("ab,bc->ac")),
    ("Einsum: an ellipsis", einsum("...b,bc->...c"), einsum("ab,bc->ac")),
    ("Einsum: a diagonal", einsum("aa->a", "x"), einsum("ab->a", "x")),
    *(
        ("Conv: no dilation", convolution("1,1,4,4,4", "<dilations = [1,1,2]>"), right)
        for right in (convolution("1,1,4,4,4"), convolution("1,1,4,4", "<dilations = [1,2]>"))
    ),
    ("Conv: more than three", convolution("1,1,2,2,2,2"), convolution("1,1,2,2,2")),
    ("Cast: a cast to uint8", cast(2, 1), cast(7, 1)),
    ("Cast: a cast to float64", cast(11, 1), cast(10, 1)),
    ("MaxPool: 3 spatial", pool("MaxPool", 3), pool("MaxPool")),
    ("AveragePool: ceil_mode", pool("AveragePool", more=", ceil_mode = 1"), pool("AveragePool")),
    ("Resize: mode", resize('mode = "cubic"'), resize('mode = "linear"')),
    ("Resize: nearest_mode", resize('mode = "nearest"'), resize(FLOOR)),
    ("Resize: these", resize(f"{FLOOR}, {CORNERS}"), resize(f'mode = "linear", {CORNERS}')),
    ("OneHot: the values", one_hot(off=-1.0), one_hot()),
    ("OneHot: axis", one_hot(axis=0), one_hot()),
    ("RNN: clip", recurrent(", clip = 1.0"), recurrent()),
    ("RNN: sequence_lens", recurrent(lengths=', "", n'), recurrent()),
]


@pytest.mark.parametrize(("reason", "wrong", "right"), LIMITS, ids=[row[0] for row in LIMITS])
def test_a_limit(sdk, reason, wrong, right):
    assert reason in build(sdk, wrong)
    assert build(sdk, right) == ""


def test_a_quantising_scale_is_a_scalar(sdk):
    def model(shape):
        zero = "z = Constant<value = int8 {0}>() "
        return graph(f"float[2,2] x, float{shape} s", zero + "y = QuantizeLinear(x, s, z)", "int8")

    assert "the scale must be a scalar" in build(sdk, model("[2]"))
    assert build(sdk, model("")) == ""


ONE = ints("k", 1)
NO_INTEGERS = {
    "Abs": "y = Abs(x)",
    "Clip": "y = Clip(x)",
    "LessOrEqual": "b = LessOrEqual(x, x) y = Where(b, x, x)",
    "Neg": "y = Neg(x)",
    "ReduceSum": "y = ReduceSum(x)",
    "TopK": ONE + "y, i = TopK(x, k)",
}
NO_BOOLS = {
    "Gather": ONE + "y = Gather(x, k)",
    "Slice": ints("z", 0) + ONE + "y = Slice(x, z, k, z)",
}


@pytest.mark.parametrize(
    ("op", "wrong", "right"),
    [(op, whole, "float") for op in NO_INTEGERS for whole in ("int32", "int64")]
    + [(op, "bool", "int32") for op in NO_BOOLS],
)
def test_an_element_type(sdk, op, wrong, right):
    body = (NO_INTEGERS | NO_BOOLS)[op]
    assert f"{op}: the element type {wrong}" in build(sdk, graph(f"{wrong}[2] x", body, wrong))
    assert build(sdk, graph(f"{right}[2] x", body, right)) == ""


@pytest.mark.parametrize("dtype", ["int32", "int64"])
@pytest.mark.parametrize(
    ("op", "call"),
    [("Sub", "(x, x)"), ("Mul", "(x, x)"), ("Where", "(b, x, x)"), ("Cast", "<to = 7>(x)")],
)
def test_integers_that_the_table_omits_and_the_vendor_uses(sdk, op, call, dtype):
    assert dtype not in PUBLISHED[op]
    result = "int64" if op == "Cast" else dtype
    assert build(sdk, graph(f"{dtype}[2] x, bool[2] b", f"y = {op}{call}", result)) == ""


@pytest.mark.parametrize(
    ("op", "position", "body"),
    [
        ("ConstantOfShape", 0, "y = ConstantOfShape(p)"),
        ("CumSum", 1, "z = Sub(p, p) a = Squeeze(z) y = CumSum(x, a)"),
        ("NonZero", 0, "n = NonZero(p) y = Cast<to = 1>(n)"),
        ("Pad", 1, "both = Concat<axis = 0>(p, p) y = Pad(x, both)"),
        ("Reshape", 1, "y = Reshape(x, p)"),
        ("Slice", 2, ints("z", 0) + ONE + "y = Slice(x, k, p, z)"),
        ("Tile", 1, "y = Tile(x, p)"),
        ("TopK", 1, "y, i = TopK(x, p)"),
    ],
)
def test_a_parameter_may_follow_from_a_shape_but_not_from_data(sdk, op, position, body):
    from_data = graph("float[4] x, int64[1] p", body)
    assert f"{op}: input {position} must be constant" in build(sdk, from_data)
    assert build(sdk, graph("float[4] x", "p = Shape(x) " + body)) == ""


def test_the_length_of_a_range_does_not_follow_from_data(sdk):
    body = scalar("one", 1) + "y = Range(one, n, one)"
    assert "is not fixed" in build(sdk, graph("int64 n", body, "int64"))
    assert build(sdk, graph("float[4] x", "s = Shape(x) n = Squeeze(s) " + body, "int64")) == ""


@pytest.mark.parametrize("op", ["Gelu", "Reciprocal", "HardSwish", "Scan", "Mish", "BitwiseNot"])
def test_an_unlisted_operator_is_refused_unless_no_output_needs_it(sdk, op):
    assert f"Unsupported operators: {op}" in build(sdk, graph("float[2] x", f"y = {op}(x)"))
    assert build(sdk, graph("float[2] x", f"unused = {op}(x) y = Relu(x)")) == ""


def test_the_table_has_every_published_row():
    assert len(PUBLISHED) == 117
