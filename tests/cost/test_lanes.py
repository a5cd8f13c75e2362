"""The rules for where tensors lie, against the lab's figures and the planner's formula."""

import copy
import itertools

import pytest

from benchmarks import lanes
from benchmarks.lab import VARIANTS
from benchmarks.published import QWEN3_30B_A3B
from tests.devices import config_of
from vllm_qaic.cost.formula import ShapeCost
from vllm_qaic.cost.timing import fitted_constants, run_time
from vllm_qaic.graph.passes.expert_lanes import ExpertLanes
from vllm_qaic.graph.passes.experts import ExpertForms
from vllm_qaic.graph.passes.grouped_attention import GroupedAttention
from vllm_qaic.graph.shape import Shape
from vllm_qaic.graph.spec import ProgramSpec
from vllm_qaic.models.measure import measure
from vllm_qaic.tools.sizing.program_cost import ProgramCost


@pytest.fixture(scope="module")
def one_layer():
    """With a head as small beside it as the whole model's is beside its 48 layers."""
    config = copy.deepcopy(QWEN3_30B_A3B)
    config.num_hidden_layers, config.vocab_size = 1, config.vocab_size // 48
    return config, ProgramCost(config)


def test_the_labs_graphs_get_its_figures_and_its_order(one_layer):
    runs = lanes.count_work(one_layer[1])
    fixed = fitted_constants().run_s
    ours = {key: fixed + 48 * (lanes.estimate(run) - fixed) for key, run in runs.items()}
    assert len(ours) == 3 * len(VARIANTS)
    assert ours == pytest.approx({key: run[2] for key, run in runs.items()}, rel=0.25)
    for fast, slow in itertools.permutations(runs, 2):
        assert runs[slow][2] <= 1.25 * runs[fast][2] or ours[fast] < ours[slow]


@pytest.mark.parametrize("tokens", [32, 128, 512])
@pytest.mark.parametrize(
    ("keys", "passes"),
    [
        (dict(num_devices=4, mdts_mos=1), [ExpertLanes(4, 16, 512, 16), GroupedAttention(4)]),
        (dict(num_devices=4), [ExpertLanes(4, 16, 512, 16)]),
        (dict(num_devices=1), [ExpertLanes(1, 16, 512)]),
        (dict(num_devices=4), []),
    ],
)
def test_the_quick_formula_follows_each_form(keys, passes, tokens, one_layer):
    config, cost = one_layer
    spec = ProgramSpec(1024, 1, ()).with_passes(ExpertForms(0), *passes)
    rough = ShapeCost.of(measure(config), config_of(mxfp6=True, **keys)).with_forms_of(spec)
    work = cost.work(Shape(1, tokens), 1024, spec)
    counted = sum(run_time(work, rough.placement, fitted_constants(), filled=0))
    assert rough.seconds(Shape(1, tokens), 1024) == pytest.approx(counted, rel=0.1)
