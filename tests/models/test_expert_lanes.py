"""Lanes and groups of heads against transformers, and when the planner chooses them."""

import contextlib
import dataclasses

import numpy as np
import pytest
import yaml
from transformers import AutoConfig

from benchmarks.published import QWEN3_30B_A3B
from tests.checkpoints.edits import edit_tensors
from tests.devices import build_of, card, checkpoint_of, decode_logprobs, open_device, spec_of
from tests.families import load_oracle, make_checkpoint, oracle_logprobs, random_tokens, tiny_config
from tests.models.test_experts import BOTH, assert_matches, rounded_oracle, spec_with
from tests.plans import ULTRA, planned
from vllm_qaic.config import CompilerOptions
from vllm_qaic.errors import ConfigError, DeviceError
from vllm_qaic.graph import names
from vllm_qaic.graph.finalise import finalise
from vllm_qaic.graph.passes.blocked_attention import BlockedAttention
from vllm_qaic.graph.passes.expert_lanes import ExpertLanes
from vllm_qaic.graph.passes.experts import ExpertForms
from vllm_qaic.graph.passes.grouped_attention import GroupedAttention
from vllm_qaic.graph.passes.kv_heads import KVCopies
from vllm_qaic.graph.passes.subfunctions import Subfunctions
from vllm_qaic.graph.precision import float32_outputs
from vllm_qaic.graph.shape import Shape
from vllm_qaic.models.measure import measure

ALWAYS = ExpertForms(0)


def prefill_spec(*passes, chunk=16, **formats):
    return spec_of(64, 2, [Shape(1, chunk)], [ALWAYS, *passes], **formats)


def assert_prefills(device, oracle, tokens=None):
    """Full chunks, a padded one, and then single tokens in that shape."""
    tokens = tokens or random_tokens(45)
    with contextlib.closing(device):
        found = decode_logprobs(device, 1, tokens, len(tokens) - 3)
    np.testing.assert_allclose(found, oracle_logprobs(oracle, tokens)[-4:], atol=2e-3)


@pytest.mark.parametrize(
    ("family", "lanes"),
    [
        # One round; several; and more lanes than experts, on chips that do not divide them.
        ("mixtral", ExpertLanes(2, 16, 16, 3)),
        ("mixtral", ExpertLanes(1, 1, 16)),
        ("mixtral", ExpertLanes(3, 1, 16, 2)),
        ("mixtral", ExpertLanes(8, 16, 16)),
        # Biases, a shared expert, and shares that scale the input.
        ("gpt-oss", ExpertLanes(3, 1, 16, 3)),
        ("qwen2-moe", ExpertLanes(2, 1, 16, 3)),
        ("llama4", ExpertLanes(2, 1, 16, 3)),
    ],
)
def test_lanes_beside_gathering_match_transformers(family, lanes, tiny, store):
    device = open_device(tiny(family), store, spec_with(BOTH).with_passes(lanes), "reference")
    assert_matches(device, load_oracle(tiny(family)))


@pytest.mark.parametrize("chunk", [16, 21])
def test_no_token_is_dropped_if_all_choose_the_same_experts(chunk, tmp_path, store):
    def favour_two(tensors):
        for name in (name for name in tensors if name.endswith("router.bias")):
            tensors[name][-2:] += 20

    model = make_checkpoint(tmp_path, "gpt-oss")
    edit_tensors(model, favour_two)
    spec = prefill_spec(ExpertLanes(2, 1, chunk, 16), chunk=chunk)
    assert_prefills(open_device(model, store, spec, "reference"), load_oracle(model))


@pytest.mark.parametrize(
    ("family", "passes"),
    [
        ("gpt-oss", [GroupedAttention(2)]),
        ("gpt-oss", [GroupedAttention(2), BlockedAttention(2, 64)]),
        ("glm4_moe", [GroupedAttention(4), KVCopies(2)]),
    ],
)
def test_groups_of_heads_match_transformers(family, passes, tiny, store):
    device = open_device(tiny(family), store, prefill_spec(*passes), "reference")
    assert_prefills(device, load_oracle(tiny(family)))


@pytest.mark.parametrize(
    ("chips", "more", "mxfp6"), [(2, Subfunctions(), True), (4, KVCopies(2), False)]
)
def test_under_the_flag_the_stand_in_keeps_the_state(
    chips, more, mxfp6, tiny, store, sdk, quick_compiler
):
    """On four chips, a group's part of this tiny output projection is no whole MXFP6 block."""
    spec = prefill_spec(ExpertLanes(chips, 16, 16, 16), GroupedAttention(chips), more, mxfp6=mxfp6)
    device = open_device(tiny("mixtral"), store, spec, card(sdk, num_devices=chips, mdts_mos=1))
    assert_prefills(device, (rounded_oracle if mxfp6 else load_oracle)(tiny("mixtral")))


def test_both_phases_under_the_flag(tiny, store, sdk, quick_compiler):
    spec = spec_with(BOTH).with_passes(ExpertLanes(2, 1, 16, 3), GroupedAttention(2, False))
    device = open_device(tiny("mixtral"), store, spec, card(sdk, num_devices=2, mdts_mos=1))
    with contextlib.closing(device):
        assert_matches(device, load_oracle(tiny("mixtral")))


@pytest.mark.parametrize(("flag", "groups"), [(1, None), (None, GroupedAttention(2))])
def test_the_probe_refuses_either_alone(flag, groups, tiny, store, sdk, quick_compiler):
    with pytest.raises(DeviceError, match="does not retain"):
        open_device(
            tiny("mixtral"), store, prefill_spec(groups), card(sdk, num_devices=2, mdts_mos=flag)
        )


@pytest.mark.parametrize("forms", [BOTH, ALWAYS])
def test_a_float32_list_for_the_plain_graph_covers_its_lanes(forms, tiny, store, tmp_path):
    def finalised(spec):
        model = build_of(checkpoint_of(tiny("mixtral")), spec, store).graph()
        finalise(model, spec.specialisations())
        return model

    gate = next(node for node in finalised(spec_with(BOTH)).graph if node.op_type == "Sigmoid")
    file = tmp_path / "list.yaml"
    file.write_text(yaml.safe_dump({names.FLOAT32_NODES: [gate.outputs[0].name]}))
    model = finalised(spec_with(forms).with_passes(ExpertLanes(1, 2, 16)))
    wide = float32_outputs(model, CompilerOptions(node_precision_info=file))
    gates = [n.outputs[0].name in wide for n in model.graph.all_nodes() if n.op_type == "Sigmoid"]
    # Both rounds of the first layer, with any gathered form, and no other layer.
    each = 2 + (forms is BOTH)
    assert gates == [True] * each + [False] * (len(gates) - each)


def producer(config=QWEN3_30B_A3B, chips=4, **settings):
    settings = dict(num_devices=chips, mxfp6=True, prefill_only=True) | settings
    return planned(measure(config), ULTRA, **settings)


@pytest.mark.parametrize(("chips", "copies"), [(2, None), (4, None), (8, KVCopies(2))])
def test_a_producer_takes_the_flag_and_the_groups(chips, copies):
    program = producer(chips=chips)
    assert (program.config.compiler.mdts_mos, program.config.compiler.stages) == (1, 1)
    assert program.spec.find(GroupedAttention) == GroupedAttention(chips)
    assert program.spec.find(KVCopies) == copies
    assert program.spec.find(ExpertLanes).layout(128).lanes_a_chip == 16
    assert min(shape.seq_len for shape in program.spec.shapes) > 1


@pytest.mark.parametrize(
    "settings",
    [
        dict(prefill_only=None),
        dict(chips=1),
        dict(chips=3),
        dict(stages=4),
        dict(preset="baseline"),
        dict(mxfp6_refine=True),
        dict(skip_passes=("GroupedAttention",)),
        dict(skip_passes=("ExpertLanes",)),
        dict(explicit=frozenset({"mdts_mos"})),
        dict(config=tiny_config("llama")),
        dict(config=AutoConfig.for_model("olmoe")),
    ],
)
def test_other_programs_take_neither(settings):
    program = producer(**settings)
    assert (program.config.compiler.mdts_mos, program.spec.find(GroupedAttention)) == (None, None)


def test_a_user_who_sets_the_flag_gets_the_groups():
    program = planned(measure(tiny_config("mixtral")), num_devices=2, mdts_mos=1)
    assert program.spec.find(GroupedAttention) == GroupedAttention(2, has_one_row=False)


def test_long_lanes_get_small_tiles_unless_the_user_has_chosen():
    def granularity(**settings):
        return dict(producer(**settings).config.compiler.extra_args).get("size-split-granularity")

    assert (granularity(prefill_seq_len=128), granularity(prefill_seq_len=512)) == (None, "512")
    assert (
        granularity(prefill_seq_len=512, extra_args=(("size-split-granularity", "1024"),)) == "1024"
    )


def test_a_chip_has_no_more_lanes_than_cores():
    device = dataclasses.replace(ULTRA, cores=14)
    lanes = planned(measure(QWEN3_30B_A3B), device, num_devices=4, mxfp6=True).spec.find(
        ExpertLanes
    )
    assert lanes.layout(128) == (3, 4, 11)


@pytest.mark.parametrize(
    "settings", [dict(num_devices=4), dict(mxfp6=True), dict(num_devices=4, mxfp6=True, stages=4)]
)
def test_with_one_form_a_lone_request_still_gathers(settings):
    program = planned(measure(QWEN3_30B_A3B), ULTRA, slots=8, **settings)
    assert (program.spec.find(ExpertForms), program.spec.chunk) == (ExpertForms(None), 128)


def test_under_the_flag_banks_that_no_chip_can_hold_are_not_gathered():
    model = measure(AutoConfig.for_model("mixtral"))
    settings = dict(num_devices=4, mxfp6=True, mdts_mos=1)
    program = planned(model, ULTRA, **settings)
    assert program.spec.find(ExpertForms) == ALWAYS
    assert program.memory == planned(model, ULTRA, expert_form="lanes", **settings).memory
    with pytest.raises(ConfigError, match="Remove mdts_mos"):
        planned(model, ULTRA, expert_form="gathered", **settings)
