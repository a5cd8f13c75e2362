"""The rules about a whole program: for each, a case that breaks it and one that keeps it."""

import json

import numpy as np
import onnx
import pytest

from tests.stand_in import install
from tests.stand_in.harness import CACHE, SPLIT, Client, build, parse

FP16 = "-convert-to-fp16"
RELU = "g (float[n] x) => (float[n] y) { y = Relu(x) }"
NOT_UNIQUE = "No input that uniquely identifies specialization"
# Each pair of sizes is new, but neither size alone is.
GRID = [{"n": n, "m": m, "tags": at} for at, (n, m) in enumerate([(1, 1), (1, 2), (2, 1)], 1)]


def compute(sdk, size, **inputs):
    y = np.zeros(size, np.float32)
    assert Client(sdk).run(y=y, **inputs) == "QS_SUCCESS"
    return y


def tagged(use, dtype="int32"):
    return f"""g (float[n] a, float[m] b, {dtype}[tags] tag) => (float[] y) {{
        joined = Concat<axis = 0>(a, b)
        {use}
    }}"""


BY_VALUE = "f = Cast<to = 1>(tag) offset = ReduceMax(f) y = Add(joined, offset)"
BY_SHAPE = "s = Shape(tag) offset = Cast<to = 1>(s) y = Add(joined, offset)"


@pytest.mark.parametrize("use", ["y = Relu(joined)", "dead = Shape(tag) y = Relu(joined)"])
def test_a_pruned_input_tells_no_specialisations_apart(sdk, use):
    assert NOT_UNIQUE in build(sdk, tagged(use), symbols=GRID)
    assert build(sdk, tagged(use), symbols=GRID[:2]) == ""
    assert list(Client(sdk).index) == ["a", "b", "y"]


@pytest.mark.parametrize(("use", "offset"), [(BY_VALUE, 0), (BY_SHAPE, 3)])
def test_a_tag_tells_specialisations_apart(sdk, use, offset):
    repeated = [*GRID[:2], GRID[2] | {"tags": 1}]
    assert NOT_UNIQUE in build(sdk, tagged(use), symbols=repeated)
    assert build(sdk, tagged(use), symbols=GRID) == ""
    inputs = dict(a=np.float32([1, 2]), b=np.float32([3]), tag=np.zeros(3, np.int32))
    assert (compute(sdk, 3, **inputs) - offset).tolist() == [1, 2, 3]


def test_a_uint8_tag_fails_at_its_cast(sdk):
    error = build(sdk, tagged(BY_VALUE, "uint8"), symbols=GRID)
    assert "Unsupported cast from quantized type" in error


@pytest.mark.parametrize(("settings", "most"), [({}, 10), ({"max_specializations": 12}, 12)])
def test_the_number_of_specialisations(sdk, settings, most):
    sdk.configure(**settings)
    symbols = [{"n": n + 1} for n in range(most + 1)]
    assert "Too many specializations" in build(sdk, RELU, symbols=symbols)
    assert build(sdk, RELU, symbols=symbols[:most]) == ""


@pytest.mark.parametrize(
    ("version", "wrong", "right", "reason"),
    [
        ("1.22.0", (18, 8), (17, 8), "opset 18"),
        ("1.22.0", (12, 8), (13, 8), "opset 12"),
        ("1.22.0", (17, 9), (17, 8), "IR version 9"),
        ("1.22.8", (19, 10), (18, 10), "opset 19"),
    ],
)
def test_the_opset_and_the_ir_version(tmp_path, version, wrong, right, reason):
    sdk = install(tmp_path, version)
    assert f"Unsupported {reason}" in build(sdk, parse(RELU, *wrong), symbols=[{"n": 1}])
    assert build(sdk, parse(RELU, *right), symbols=[{"n": 1}]) == ""


def choice(size="size = Shape(x)", then="t = Neg(x)", outputs=1):
    """Negates a vector of several elements, and doubles a vector of one."""
    results, kept, other = "y", "t", "e"
    if outputs == 2:
        results, kept, other = "y, z", "t, float[n] t2", "e, float[n] e2"
    return f"""g (float[n] x, int64[1] given) => (float[n] y) {{
        {size}
        one = Constant<value_ints = [1]>()
        several = Greater(size, one)
        {results} = If(several) <
            then_branch = yes () => (float[n] {kept}) {{ {then} t2 = Relu(x) }},
            else_branch = no () => (float[n] {other}) {{ e = Add(x, x) e2 = Relu(x) }}
        >
    }}"""


def test_an_if_follows_a_shape_and_has_one_output(sdk):
    symbols = [{"n": 1}, {"n": 2}]
    on_data = choice(size="size = Identity(given)")
    assert "Non-constant condition tensor" in build(sdk, on_data, symbols=symbols)
    assert "Only single output" in build(sdk, choice(outputs=2), symbols=symbols)
    assert build(sdk, choice(), symbols=symbols) == ""
    client = Client(sdk)
    for x, expected in [([3], [6]), ([3, 4], [-3, -4])]:
        y = np.zeros(len(x), np.float32)
        assert client.run(x=np.float32(x), y=y) == "QS_SUCCESS"
        assert y.tolist() == expected


def test_only_the_chosen_branch_runs(sdk):
    """The other would read past the end of its input."""
    model = choice(then="t = Gather(x, one)")
    assert build(sdk, model, symbols=[{"n": 1}]) == ""
    assert compute(sdk, 1, x=np.float32([3])).tolist() == [6]


def calling(name, body, opset=17, inputs="float[2] x", arguments="x"):
    return f"""g ({inputs}) => (float[2] y) {{ [call] y = com.qualcomm.cloud.{name}({arguments}) }}
        <domain: "com.qualcomm.cloud", opset_import: ["" : {opset}]>
        {name} ({arguments}) => (y) {{ {body} }}"""


def chain(length):
    names = ["x", *(f"v{at}" for at in range(length - 1)), "y"]
    return " ".join(f"{names[at + 1]} = Relu({names[at]})" for at in range(length))


@pytest.mark.parametrize("known", ["CustomRMSNorm", "CastToUInt4"])
def test_a_function_is_inlined_and_checked_unless_it_is_known_by_name(sdk, known):
    body = "y = Reciprocal(x)"
    assert "Unsupported operators: Reciprocal" in build(sdk, calling("CtxOther", body))
    assert build(sdk, calling(known, body)) == ""


def test_a_call_needs_its_function_at_a_supported_opset(tmp_path):
    sdk = install(tmp_path, "1.22.0")
    undefined = "g (float[2] x) => (float[2] y) { y = com.qualcomm.cloud.CtxGather(x) }"
    assert "Unsupported operators: com.qualcomm.cloud::CtxGather" in build(sdk, undefined)
    assert "Unsupported opset 18" in build(sdk, calling("CtxGather", chain(1), opset=18))
    assert build(sdk, calling("CtxGather", chain(1))) == ""


@pytest.mark.parametrize(("length", "flags"), [(99, []), (100, ["-sub-functions"])])
def test_a_function_of_100_nodes_is_not_inlined(sdk, length, flags):
    assert "is not inlined" in build(sdk, calling("Layer", chain(100)))
    assert build(sdk, calling("Layer", chain(length)), *flags) == ""


def test_only_a_cache_function_scatters_with_four_axes(sdk):
    signature = dict(inputs="float[2] x, int64[1,1,1,1] i, float[1,1,1] u", arguments="x, i, u")
    body = "y = ScatterND(x, i, u)"
    assert "indices of 4 dimensions" in build(sdk, calling("Write", body, **signature))
    assert build(sdk, calling("CtxScatter", body, **signature)) == ""


PIPELINE = """
g (float[2] x) => (float[2] y) {
    [two] two = Constant<value = float[1] {2.0}>()
    [folded] minus = Neg(two)
    [first] a = Mul(x, minus)
    [call] b = com.qualcomm.cloud.CtxPair(a)
    [norm] y = com.qualcomm.cloud.CustomRMSNorm(b)
}
<domain: "com.qualcomm.cloud", opset_import: ["" : 17]>
CtxPair (x) => (y) { [n0] t = Relu(x) [n1] y = Neg(t) }
<domain: "com.qualcomm.cloud", opset_import: ["" : 17]>
CustomRMSNorm (x) => (y) { [n0] y = Relu(x) }"""
NAMES = ["first", "call/n0", "call/n1", "norm"]


@pytest.mark.parametrize(
    ("first", "second", "reason"),
    [
        (["first", "call"], ["norm"], "have none: ['call/n0', 'call/n1']"),
        (NAMES[:3], ["norm/n0"], "have none: ['norm']"),
        (NAMES[:2], NAMES[1:], "listed twice"),
        (NAMES[2:], NAMES[:2], '"call/n1" appears in partition before producer node "call/n0"'),
        (["call/n0", "first"], NAMES[2:], 'before producer node "first"'),
    ],
)
def test_partitions_list_inlined_nodes_in_order(sdk, first, second, reason):
    assert reason in build(sdk, PIPELINE, stages=[first, second])
    assert build(sdk, PIPELINE, stages=[NAMES[:2], NAMES[2:]]) == ""


def test_folded_nodes_are_ignored_in_a_partition_and_absent_from_a_dump(sdk):
    dump = sdk.root / "dump.json"
    stages = [NAMES[:2], [*NAMES[2:], "folded", "two"]]
    assert build(sdk, PIPELINE, f"-mdp-dump-partition-config={dump}", stages=stages) == ""
    assert json.loads(dump.read_text())["partitions"][0]["nodeList"] == NAMES


def with_weight(body, weight, x="1", y="1"):
    model = parse(f"g (float[{x}] x) => (float[{y}] y) {{ {body} }}")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(weight), "w"))
    return model


@pytest.mark.parametrize(
    ("wrong", "right"), [(65505, 65504), (-65505, -65504), (np.finfo(np.float32).min, -np.inf)]
)
def test_a_finite_weight_fits_fp16(sdk, wrong, right):
    assert "w is beyond float16" in build(sdk, with_weight("y = Add(x, w)", [wrong]), FP16)
    assert build(sdk, with_weight("y = Add(x, w)", [right]), FP16) == ""


LARGE = "c = Constant<value = float {1e5}>() "


@pytest.mark.parametrize(
    "model",
    [
        f"g (float[2] x) => (float[2] y) {{ {LARGE} y = Add(x, c) }}",
        """g (float[2] x) => (float[2] y) {
            s = Shape(x) c = ConstantOfShape<value = float[1] {1e5}>(s) y = Add(x, c)
        }""",
        calling("CtxAdd", LARGE + "y = Add(x, c)"),
    ],
    ids=["Constant", "ConstantOfShape", "in a function"],
)
@pytest.mark.parametrize(("flags", "float32"), [([], []), ([FP16], ["y"])])
def test_a_large_constant_needs_float32(sdk, model, flags, float32):
    assert "beyond float16" in build(sdk, model, FP16)
    assert build(sdk, model, *flags, float32=float32) == ""


def test_a_float32_list_names_outputs_and_covers_every_reader(sdk):
    model = with_weight("[add] a = Add(x, w) y = Sub(a, w)", [1e5])
    assert "unknown outputs: ['add']" in build(sdk, model, FP16, float32=["add", "y"])
    assert "beyond float16" in build(sdk, model, FP16, float32=["a"])
    assert build(sdk, model, FP16, float32=["a", "y"]) == ""


@pytest.mark.parametrize("source", ["input", "weight"])
@pytest.mark.parametrize(
    ("flags", "float32", "kept"), [([FP16], [], 0), ([FP16], ["y"], 1), ([], [], 1)]
)
def test_subnormals_are_flushed_in_fp16(sdk, source, flags, float32, kept):
    small, ones = np.float32([6e-5, -6e-5, 2**-14]), np.ones(3, np.float32)
    x, weight = (small, ones) if source == "input" else (ones, small)
    assert build(sdk, with_weight("y = Mul(x, w)", weight, 3, 3), *flags, float32=float32) == ""
    assert compute(sdk, 3, x=x).tolist() == (small * [kept, kept, 1]).tolist()


@pytest.mark.parametrize(
    ("rule", "flags", "expected"),
    [
        # The largest is 7.9, so small elements go in steps of 1/4 on a card and 1/8 by OCP's rule.
        ("card", ["-mxfp6-matmul"], [8, 0, 0.5, 0.25]),
        ("ocp", ["-mxfp6-matmul"], [7.5, 0.125, 0.375, 0.25]),
        ("card", [], [7.9, 0.125, 0.375, 0.3125]),
    ],
)
def test_mxfp6_rounds_blocks_of_32_inputs_with_ties_to_even(sdk, rule, flags, expected):
    sdk.configure(mxfp6_rule=rule)
    weight = np.zeros((33, 2), np.float32)
    weight[[0, 1, 2, 31], 0] = 7.9, 0.125, 0.375, 0.3125
    # In the next block and in the next column, nothing larger shares its exponent.
    weight[32, 0] = weight[0, 1] = 0.3125
    assert build(sdk, with_weight("y = MatMul(x, w)", weight, "33,33", "33,2"), FP16, *flags) == ""
    weight[[0, 1, 2, 31], 0] = expected
    assert compute(sdk, (33, 2), x=np.eye(33, dtype=np.float32)).tolist() == weight.tolist()


ROW, ZEROS = np.ones((1, 4), np.float32), np.zeros((3, 4), np.float32)


@pytest.mark.parametrize(
    ("flags", "status"),
    [([], "QS_UNSUPPORTED"), ([SPLIT], "QS_SUCCESS"), (["-split-model-io"], "QS_SUCCESS")],
)
def test_a_slice_needs_a_split_flag(sdk, flags, status):
    assert build(sdk, CACHE, *flags) == ""
    client = Client(sdk)
    client.add(0, cache=ZEROS)
    assert client.slice("cache", ROW) == status
    assert client.add(0).sum() == (4 if flags else 0)


@pytest.mark.parametrize(
    ("chips", "flags", "shown"),
    [(2, [], False), (1, [], True), (2, [SPLIT], True), (2, ["-split-model-io"], True)],
)
def test_several_chips_hide_state_that_is_not_split(sdk, chips, flags, shown):
    assert build(sdk, CACHE, *flags, chips=chips) == ""
    client = Client(sdk, chips)
    state = {"cache", "cache_RetainedState"} if shown else set()
    assert set(client.index) == {"x", "batch_index", "logits"} | state
    assert len(client.descriptor.allowed_shapes[0].shapes) == len(client.index)


@pytest.mark.parametrize(
    ("chips", "flags", "total"),
    [(2, ["-mdts-mos=1"], 2), (2, ["-mdts-mos=2"], 3), (2, [], 3), (1, ["-mdts-mos=1"], 3)],
)
def test_one_setting_compiles_and_then_retains_nothing(sdk, chips, flags, total):
    assert build(sdk, CACHE, SPLIT, *flags, chips=chips) == ""
    client = Client(sdk, chips)
    client.add(1, cache=ZEROS)
    assert (client.add(2) == total).all()
