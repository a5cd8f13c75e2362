"""The experts of a 4-bit checkpoint stay 4-bit, in both forms and on every back end."""

import functools
from dataclasses import replace

import numpy as np
import onnx_ir as ir
import pytest

from tests.devices import build, card, checkpoint_of, decode_logprobs, open_device, tiny_spec
from tests.families import FP16_TOLERANCE, TOLERANCE, oracle_logprobs, random_tokens
from tests.models.quantisers import GROUP, awq, by_projection, gptq, gptq_asymmetric, group, w4a16
from tests.plans import ROOMY, planned
from tests.stand_in import compiler as stand_in_compiler
from vllm_qaic.backends import select_backend
from vllm_qaic.backends.card import compiler
from vllm_qaic.checkpoints.four_bit import pack_bank
from vllm_qaic.checkpoints.random_checkpoint import RandomCheckpoint
from vllm_qaic.cost.memory import four_bit_saving
from vllm_qaic.cost.products import card_footprint
from vllm_qaic.graph.passes.experts import ExpertForms
from vllm_qaic.graph.passes.four_bit import FourBitWeights
from vllm_qaic.graph.passes.subfunctions import Subfunctions
from vllm_qaic.models.four_bit import four_bit_layouts
from vllm_qaic.models.measure import measure
from vllm_qaic.program.build import Build
from vllm_qaic.tools.sizing.program_cost import ProgramCost

# Decode steps gather, and chunks do not.
BOTH = ExpertForms(tiny_spec().slots)
DENSE = ExpertForms(0)
_AWQ = dict(quant_method="awq", group_size=GROUP, bits=4)
_GPTQ = _AWQ | dict(quant_method="gptq")
KINDS = {
    "awq": by_projection(awq, "mixtral", modules_to_not_convert=["gate"], **_AWQ),
    # Three groups, so that the blocks are halved.
    "odd-groups": by_projection(
        gptq_asymmetric(False), "qwen3-moe", dict(moe_intermediate_size=96), **_GPTQ
    ),
    "w4a16": by_projection(
        w4a16,
        "mixtral",
        quant_method="compressed-tensors",
        format="pack-quantized",
        ignore=["lm_head", "re:.*block_sparse_moe.gate"],
        config_groups={"all": group("W4A16", group_size=GROUP).model_dump(mode="json")},
    ),
    "act-order": by_projection(gptq(4), "mixtral", desc_act=True, **_GPTQ),
}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    return functools.cache(lambda kind: KINDS[kind](tmp_path_factory.mktemp(kind)))


@pytest.fixture
def given(sdk, monkeypatch):
    """The graphs that the compiler gets."""
    graphs = []

    def record(command, *_):
        graphs.append(ir.load(command[-1].removeprefix("-m=")).graph)
        assert stand_in_compiler.main(sdk.root, command) == 0

    monkeypatch.setattr(compiler, "run_compiler", record)
    for name, value in sdk.environ.items():
        monkeypatch.setenv(name, value)
    return graphs


def logprobs(model, store, spec, backend):
    device = open_device(model, store, spec, backend)
    actual = decode_logprobs(device, 0, random_tokens(20), 18)
    device.close()
    return actual


def assert_matches(model, oracle, store, spec, backend):
    expected = oracle_logprobs(oracle, random_tokens(20))[17:]
    tolerance = TOLERANCE if isinstance(backend, str) else FP16_TOLERANCE
    np.testing.assert_allclose(logprobs(model, store, spec, backend), expected, atol=tolerance)


def bank_types(graph):
    weights = graph.initializers.items()
    return {w.dtype for name, w in weights if ".experts." in name and "scales" not in name}


def banks_of(model):
    weights = model.named_parameters()
    packed = {name: pack_bank(w.four_bit_bank) for name, w in weights if w.four_bit_bank}
    return {name: found[0] for name, found in packed.items() if found}


def planned_banks(config):
    return {name: layout for name, layout in four_bit_layouts(config).items() if layout.experts}


@pytest.mark.parametrize("kind", KINDS)
def test_the_config_tells_which_banks_stay_4_bit(kind, made, tmp_path):
    checkpoint = checkpoint_of(made(kind)[0])
    planned = planned_banks(checkpoint.config)
    assert bool(planned) == (kind != "act-order")
    assert banks_of(checkpoint.load()) == planned
    assert banks_of(RandomCheckpoint(tmp_path, (), checkpoint.config).load()) == planned


def test_one_expert_that_is_left_out_takes_its_bank_with_it(made):
    config = checkpoint_of(made("awq")[0]).config
    before = planned_banks(config).keys()
    left_out = ["layers.1.block_sparse_moe.experts.3.w3"]
    config.quantization_config["modules_to_not_convert"] = left_out
    assert before - planned_banks(config).keys() == {"model.layers.1.mlp.experts.gate_up_proj"}


@pytest.mark.parametrize("kind", ["awq", "odd-groups"])
def test_4_bit_experts_reach_every_back_end(kind, made, store, sdk, given):
    model, oracle = made(kind)
    spec = tiny_spec(passes=[DENSE])
    for backend in ("sim", "reference", card(sdk)):
        assert_matches(model, oracle, store, spec, backend)
    programs = (build(model, store, spec, backend).folder for backend in ("sim", "reference"))
    simulated, *others = (ir.load(folder / "model.onnx").graph for folder in programs)
    # The simulator holds eight codes in an int32.
    assert bank_types(simulated) == {ir.DataType.INT32}
    for graph in (*given, *others):
        assert bank_types(graph) == {ir.DataType.UINT8}
    unpackings = sum(node.op_type == "DequantizeLinear" for node in given[0].all_nodes())
    # Gate, up and down.
    assert unpackings == 3 * sum(
        "down" in name for name in planned_banks(checkpoint_of(model).config)
    )


@pytest.mark.parametrize(("kind", "dtype"), [("w4a16", "INT32"), ("act-order", "UINT16")])
def test_other_kinds_are_kept_or_unpacked(kind, dtype, made, store):
    model, oracle = made(kind)
    if dtype == "UINT16":
        # An unpacked bank is stored in fp16.
        for bank in (weight for weight in oracle.parameters() if weight.ndim == 3):
            bank.data = bank.data.half().float()
    assert_matches(model, oracle, store, tiny_spec(), "sim")
    graph = ir.load(build(model, store).folder / "model.onnx").graph
    assert bank_types(graph) == {ir.DataType[dtype]}


@pytest.mark.parametrize("passes", [[DENSE], [DENSE, Subfunctions()]])
def test_4_bit_experts_run_in_stages(passes, made, store, sdk, given):
    backend = card(sdk, num_devices=2, stages=2)
    assert_matches(*made("awq"), store, tiny_spec(passes=passes), backend)


def test_mxfp6_still_rounds_4_bit_experts(made, store, sdk, given):
    model, _ = made("awq")
    spec = tiny_spec(passes=[BOTH], mxfp6=True)
    meant = model.removesuffix("stored") + "meant"
    expected = logprobs(meant, store, spec, "reference")
    np.testing.assert_allclose(logprobs(model, store, spec, "reference"), expected, atol=TOLERANCE)
    expected = logprobs(meant, store, spec, "sim")
    np.testing.assert_allclose(logprobs(model, store, spec, "sim"), expected, atol=TOLERANCE)
    build(model, store, spec, card(sdk))
    assert bank_types(given[0]) == {ir.DataType.FLOAT16}


def test_the_plan_counts_4_bit_experts_from_the_config(made):
    config = checkpoint_of(made("awq")[0]).config
    model = measure(config)
    size = model.size
    spec = tiny_spec(passes=[DENSE, FourBitWeights()])
    work = ProgramCost(config).work(spec.shapes[0], spec.ctx_len, spec)
    footprint = card_footprint(False, False)
    saving = four_bit_saving(model, footprint, FourBitWeights())
    assert saving == 2 * work.packed_weights - work.packed_bytes
    saving -= four_bit_saving(model, footprint, FourBitWeights(banks=False))
    # Each group of 32 has an fp16 scale and a 4-bit zero point.
    assert 8 * saving / size.expert_weights == 12 - 20 / 32


@pytest.mark.parametrize(("unpacks", "dtype"), [(True, "UINT8"), (False, "FLOAT16")])
def test_an_older_sdk_gets_its_banks_unpacked(unpacks, dtype, made, store, sdk, given):
    model, _ = made("awq")
    checkpoint = checkpoint_of(model)
    program = planned(measure(checkpoint.config), replace(ROOMY, unpacks_banks=unpacks), context=64)
    assert (program.spec.find(ExpertForms) == DENSE) == unpacks
    Build(checkpoint, program.model, program.spec, store, "test").program(select_backend(card(sdk)))
    assert bank_types(given[0]) == {ir.DataType[dtype]}
