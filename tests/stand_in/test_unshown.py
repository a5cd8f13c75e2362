"""Each spelling that no card has shown is refused, and its shown form is taken."""

import numpy as np
import onnx_ir as ir
import pytest

from tests.stand_in import install
from tests.stand_in.harness import Client, build, parse
from tests.stand_in.precedents import unprecedented


def graph(body, weights=""):
    weights = "int64[1] zero = {0}, int64[1] one = {1}" + weights
    return f"g (float[2, 2] x) => (float[] y) <{weights}> {{ {body} }}"


HALVES = ", float16[2, 2] a = {0, 0, 0, 0}, float16[2, 2] b = {0, 0, 0, 0}"
BANK = ", float[1, 2, 2] bank = {1, 2, 3, 4}, int64[2] halves = {1, 1}"
WIDER = "s = Constant<value = int64[4] {1, 1, 2, 2}>() w = Reshape(x, s)"
# What the stand-in says, a graph that it refuses, and one that it takes.
RULES = {
    "start and end": (
        graph("s = Shape<start = 0>(x) y = Reshape(x, s)"),
        graph("s = Shape(x) y = Reshape(x, s)"),
    ),
    "only `value`": (
        graph("c = Constant<value_float = 2.0>() y = Mul(x, c)"),
        graph("c = Constant<value = float {2}>() y = Mul(x, c)"),
    ),
    "allowzero": (
        graph("s = Shape(x) y = Reshape<allowzero = 1>(x, s)"),
        graph("s = Shape(x) y = Reshape<allowzero = 0>(x, s)"),
    ),
    "the axes must": (graph("y = Slice(x, zero, one)"), graph("y = Slice(x, zero, one, zero)")),
    "a lower rank": (graph("y = Expand(x, one)"), graph("s = Shape(x) y = Expand(x, s)")),
    "ranks 2 and 4": (graph(f"{WIDER} y = MatMul(x, w)"), graph(f"{WIDER} y = MatMul(w, w)")),
    "two readers": (
        graph(f"{WIDER} p = Softmax(w) q = MatMul(p, w) y = Div(q, p)"),
        graph(f"{WIDER} p = Softmax(w) y = MatMul(p, w)"),
    ),
    "ends in a Cast": (
        graph(
            "h = Cast<to = 10>(x) p = MatMul(h, a) f = Cast<to = 1>(p) "
            "k = Cast<to = 10>(f) q = MatMul(k, b) y = Cast<to = 1>(q)",
            HALVES,
        ),
        graph("h = Cast<to = 10>(x) p = MatMul(h, a) q = MatMul(p, b) y = Cast<to = 1>(q)", HALVES),
    ),
    "two banks": (
        graph(
            "u = Unsqueeze(x, zero) p = MatMul(u, bank) "
            "g, v = Split<axis = 2>(p, halves) y = Mul(g, v)",
            BANK,
        ),
        graph("u = Unsqueeze(x, zero) g = MatMul(u, bank) v = MatMul(u, bank) y = Mul(g, v)", BANK),
    ),
}


@pytest.mark.parametrize("message", RULES)
def test_a_rule(message, sdk):
    unshown, shown = RULES[message]
    assert message in build(sdk, unshown)
    assert build(sdk, shown) == ""


def test_the_check_for_precedents_can_fail():
    found = [unprecedented(ir.from_proto(parse(text))) for text in RULES["start and end"]]
    assert found == [{"Shape attributes start"}, set()]
    assert unprecedented(ir.from_proto(parse(graph("y = HardSwish(x)")))) == {"HardSwish"}


def test_visible_chips_are_numbered_from_zero(tmp_path, monkeypatch):
    sdk = install(tmp_path, chips=8)
    assert build(sdk, graph("y = Relu(x)")) == ""
    monkeypatch.setenv("QAIC_VISIBLE_DEVICES", "6,7")
    client = Client(sdk)
    assert sdk.held() == {6}
    client.program.deactivate()


@pytest.mark.parametrize(("listed", "expected"), [([], np.inf), (["big", "y"], 1000)])
def test_in_fp16_a_value_overflows_unless_its_nodes_are_listed(listed, expected, sdk):
    sdk.configure(fp16=True)
    assert (
        build(sdk, graph("big = Mul(x, x) y = Div(big, x)"), "-convert-to-fp16", float32=listed)
        == ""
    )
    y = np.zeros((2, 2), np.float32)
    assert Client(sdk).run(x=np.full((2, 2), 1000, np.float32), y=y) == "QS_SUCCESS"
    assert (y == expected).all()
