"""Each form of the experts against transformers, and the planner's choice among them."""

import functools

import numpy as np
import onnx_ir as ir
import pytest
import torch
from transformers import GptOssConfig, MixtralConfig

from benchmarks.published import QWEN3_30B_A3B
from tests.devices import card, decode_logprobs, feed, open_device, spec_of
from tests.families import load_oracle, oracle_logprobs, random_tokens, tiny_config
from tests.plans import ULTRA, on_host, planned
from vllm_qaic.config import QaicConfig
from vllm_qaic.cost.formula import ShapeCost
from vllm_qaic.cost.memory import MemoryPlan
from vllm_qaic.errors import CompileError
from vllm_qaic.graph.check import check_graph
from vllm_qaic.graph.microscaling import round_mxfp6
from vllm_qaic.graph.passes.experts import ExpertForms
from vllm_qaic.graph.shape import Shape
from vllm_qaic.models.measure import measure
from vllm_qaic.tools.sizing.program_cost import ProgramCost

BOTH, DENSE, GATHERED = ExpertForms(2), ExpertForms(0), ExpertForms(None)
TOKENS = random_tokens(22)


def spec_with(experts, **formats):
    shapes = (Shape(1, 16), Shape(1, 1), Shape(2, 1), Shape(3, 1))
    return spec_of(64, 3, shapes, [experts], **formats)


def assert_matches(device, oracle):
    """Two chunks, then steps of one, two and three rows, which lie on both sides of BOTH."""
    expected = oracle_logprobs(oracle, TOKENS)
    for slot in range(3):
        found = decode_logprobs(device, slot, TOKENS[: 18 + slot], 17)
        np.testing.assert_allclose(found, expected[16 : 18 + slot], atol=2e-3)
    for starts in ([18, 19], [19, 20, 20]):
        pieces = [(slot, at, TOKENS[at : at + 1]) for slot, at in enumerate(starts)]
        np.testing.assert_allclose(feed(device, pieces), expected[starts], atol=2e-3)


def rounded_oracle(folder):
    """Mixtral keeps each matrix with its input axis last, where MXFP6 has its blocks."""
    oracle = load_oracle(folder)
    for name, weight in oracle.named_parameters():
        if weight.ndim > 1 and "embed" not in name:
            rows = weight.data.numpy().reshape(-1, weight.shape[-1])
            weight.data = torch.tensor(round_mxfp6(rows)).reshape(weight.shape)
    return oracle


@pytest.mark.parametrize(
    ("family", "experts", "backend"),
    [
        ("gpt-oss", BOTH, "reference"),
        ("qwen2-moe", BOTH, "reference"),
        ("mixtral", DENSE, "reference"),
        ("mixtral", GATHERED, "reference"),
        ("mixtral", BOTH, "sim"),
    ],
)
def test_each_form_matches_transformers(family, experts, backend, tiny, store):
    device = open_device(tiny(family), store, spec_with(experts), backend)
    assert_matches(device, load_oracle(tiny(family)))


def test_both_forms_are_rounded_to_mxfp6(tiny, store):
    device = open_device(tiny("mixtral"), store, spec_with(BOTH, mxfp6=True), "reference")
    assert_matches(device, rounded_oracle(tiny("mixtral")))


@pytest.mark.parametrize(
    ("forms", "stages"), [(BOTH, 1), (ExpertForms(0), 2), (ExpertForms(None), 2)]
)
def test_mxfp6_experts_on_two_chips_of_the_stand_in(
    forms, stages, tiny, store, sdk, quick_compiler
):
    config = card(sdk, num_devices=2, stages=stages)
    device = open_device(tiny("mixtral"), store, spec_with(forms, mxfp6=True), config)
    try:
        assert_matches(device, rounded_oracle(tiny("mixtral")))
    finally:
        device.close()


def test_the_work_follows_the_shape():
    config = tiny_config("mixtral")
    counted = functools.partial(ProgramCost(config).work, spec=spec_with(BOTH))
    rough = ShapeCost.of(measure(config), QaicConfig())
    expert = 3 * 3 * config.hidden_size * config.intermediate_size
    rest = counted(Shape(1, 16), 64).matmul_weights - 4 * expert
    for rows, read in ((1, 2), (2, 4), (3, 4)):
        work = counted(Shape(rows, 1), 64)
        assert work.matmul_weights == rest + read * expert
        guess = rough.work(Shape(rows, 1), 64)
        assert guess.matmul_weights == pytest.approx(work.matmul_weights, rel=0.02)
        assert guess.multiply_adds == pytest.approx(work.multiply_adds, rel=0.05)
    # The inputs of attention's two, the router and the first projection, and then the head's.
    shared = (3 * 4 + 1) * config.hidden_size
    inner = 3 * config.intermediate_size
    assert counted(Shape(1, 1), 64).exchanged_elements == shared + 2 * inner
    assert counted(Shape(3, 1), 64).exchanged_elements == 3 * (shared + 4 * inner)


def in_mxfp6(config, chips, device=ULTRA, **settings):
    program = planned(measure(config), device, slots=8, num_devices=chips, mxfp6=True, **settings)
    assert program.memory.fits(4096, 8)
    size = program.model.size
    plain = MemoryPlan.of(size, device.footprint(program.config.formats), 0)
    return program, program.memory.weights - plain.weights


def test_a_second_copy_is_counted_and_a_lone_request_keeps_its_shape():
    program, more = in_mxfp6(QWEN3_30B_A3B, 4)
    assert program.spec.find(ExpertForms) == ExpertForms(16)
    assert more == 48 * 128 * 3 * 2048 * 768 * 6.25 / 8
    assert any(shape.grid == (1, 1) and shape.context >= 2048 for shape in program.spec.shapes)


@pytest.mark.parametrize(
    ("model", "chips", "form"), [(GptOssConfig(), 4, GATHERED), (MixtralConfig(), 2, DENSE)]
)
def test_with_no_room_for_a_copy_one_form_is_chosen_and_named(model, chips, form):
    program, more = in_mxfp6(model, chips)
    assert (program.spec.find(ExpertForms), more) == (form, 0)
    assert any(form.summary(in_lanes=True) in line and "no room" in line for line in program.notes)


def test_where_no_copy_is_needed():
    for settings, form in (
        (dict(prefill_only=True), DENSE),
        (dict(device=on_host("reference")), BOTH),
    ):
        program, more = in_mxfp6(tiny_config("mixtral"), 1, **settings)
        assert (program.spec.find(ExpertForms), more) == (form, 0)


@pytest.mark.parametrize(
    ("source", "inner", "message"),
    [("Identity", "Neg", "condition from the data"), ("Shape", "Sin", "Sin .* is not an operator")],
)
def test_the_check_looks_at_an_if_and_into_it(source, inner, message):
    x = ir.val("x", ir.DataType.FLOAT, [1])
    read = ir.node(source, [x])
    condition = ir.node("Equal", [read.outputs[0]] * 2)
    bodies = dict(then_branch=ir.node("Neg", [x]), else_branch=ir.node(inner, [x]))
    branches = {key: ir.Graph([], node.outputs, nodes=[node]) for key, node in bodies.items()}
    choice = ir.node("If", condition.outputs, branches)
    choice.outputs[0].shape = x.shape
    graph = ir.Graph([x], choice.outputs, nodes=[read, condition, choice], opset_imports={"": 17})
    with pytest.raises(CompileError, match=f"(?s)in 1 way.*{message}"):
        check_graph(ir.Model(graph, ir_version=8), [{}])
