"""mxfp6_refine, beside transformers with the weights that it is meant to give."""

import numpy as np
import pytest
from transformers import AutoConfig
from vllm import EngineArgs

from tests.devices import build, card, checkpoint_of, decode_logprobs, open_device, tiny_spec
from tests.engines import TINY_ENGINE
from tests.families import load_oracle, oracle_logprobs, random_tokens
from tests.outliers import OUTLIERS, kl, outlier_checkpoint, rounded
from vllm_qaic.errors import ConfigError
from vllm_qaic.features.refine.channels import outlier_channels
from vllm_qaic.features.refine.graph import Refine, with_errors
from vllm_qaic.features.refine.rule import added_weights
from vllm_qaic.graph.microscaling import round_mxfp6
from vllm_qaic.graph.passes.adapters import Adapters
from vllm_qaic.graph.passes.subfunctions import Subfunctions
from vllm_qaic.graph.shape import Shape
from vllm_qaic.models.measure import measure
from vllm_qaic.store import Store, hash_files
from vllm_qaic.tools.sizing.program_cost import ProgramCost

REFINED = tiny_spec(mxfp6=True, passes=[Refine()])
REFINE = dict(additional_config={"override_qaic_config": {"mxfp6_refine": True}})


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return outlier_checkpoint(tmp_path_factory.mktemp("refine"))


@pytest.mark.parametrize("rule", ["card", "ocp"])
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_the_channels_lose_their_error_under_either_rule(rule, dtype):
    rng = np.random.default_rng(0)
    weight = rng.standard_normal((80, 500)).astype(dtype)
    channels = np.sort(rng.permutation(80)[:32])
    # It would round up to 8, and so change its block's scale.
    weight[channels[0]] = 7.99
    plain = round_mxfp6(weight.T, rule).T
    errors, held = np.split(round_mxfp6(with_errors(weight, channels).T, rule).T, [32])
    np.testing.assert_array_equal(np.delete(held, channels, 0), np.delete(plain, channels, 0))
    left, before = (abs(w - weight[channels]) for w in (held[channels] + errors, plain[channels]))
    assert left.mean() < 0.3 * before.mean()


@pytest.mark.parametrize("name", ["sim", "card"])
def test_a_program_has_the_refined_weights(model, store, exact_sdk, name):
    channels = outlier_channels(
        checkpoint_of(model), measure(checkpoint_of(model).config), store, "test"
    )
    assert {*OUTLIERS} <= {*channels["lm_head"]} & {*channels["model.layers.1.self_attn.k_proj"]}
    tokens = random_tokens(60)
    exact, plain, wanted = (
        oracle_logprobs(oracle, tokens)[36:]
        for oracle in (load_oracle(model), rounded(model), rounded(model, channels))
    )
    # The card's program also has the passes that come just before and after this one.
    more = [Subfunctions(), Adapters(1, 8, ("q_proj",))]
    spec = REFINED.with_passes(*more) if name == "card" else REFINED
    device = open_device(model, store, spec, card(exact_sdk) if name == "card" else name)
    actual = decode_logprobs(device, 1, tokens, 37)
    assert kl(wanted, actual).mean() < 0.05 * kl(exact, plain).mean()
    assert kl(exact, actual).mean() < 0.4 * kl(exact, plain).mean()


def test_a_new_cache_gives_the_same_program_and_plain_mxfp6_another(model, store, tmp_path):
    builds = [(store, REFINED), (Store(tmp_path), REFINED), (store, tiny_spec(mxfp6=True))]
    first, again, plain = (
        hash_files(sorted(build(model, cache, spec).folder.glob("model*")))
        for cache, spec in builds
    )
    assert first == again != plain


def test_the_plan_counts_the_weights_that_the_graph_has(model):
    config = AutoConfig.from_pretrained(model)
    cost = ProgramCost(config)
    plain, refined = (cost.work(Shape(1, 1), 64, spec) for spec in (tiny_spec(), REFINED))
    # 32 rows for each column of q, k, v, o, gate, up and down in three layers, and of the head.
    more = 32 * (3 * (64 + 32 + 32 + 64 + 112 + 112 + 64) + 320)
    assert refined.matmul_weights - plain.matmul_weights == added_weights(measure(config)) == more
    plans = [
        EngineArgs(model, quantization="mxfp6", **TINY_ENGINE, **keys).create_engine_config()
        for keys in ({}, REFINE)
    ]
    before, after = (plan.qaic_plan.main.memory.weights for plan in plans)
    assert after - before == more * 25 / 32


def test_it_is_refused_where_it_could_do_nothing(model, store):
    with pytest.raises(ConfigError, match="mxfp6_refine needs quantization"):
        EngineArgs(model, **TINY_ENGINE, **REFINE).create_engine_config()
    folder = build(model, store, tiny_spec(mxfp6=True)).folder
    keys = {"override_qaic_config": {"mxfp6_refine": True, "qpc_path": str(folder)}}
    with pytest.raises(ConfigError, match="asks for mxfp6_refine"):
        EngineArgs(model, **TINY_ENGINE, additional_config=keys).create_engine_config()
