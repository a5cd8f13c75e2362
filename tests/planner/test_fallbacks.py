"""The baseline, and the search for the fullest plan that a card passes, with no card at all."""

import functools
from dataclasses import replace

import pytest

from benchmarks.padding import LLAMA_3_8B
from tests.devices import config_of
from tests.plans import ROOMY
from vllm_qaic.errors import CompileError, UnsupportedError
from vllm_qaic.models.info import AttentionLayerInfo
from vllm_qaic.planner.fallbacks import fall_back
from vllm_qaic.planner.plan import plan
from vllm_qaic.planner.settings import CacheSettings, Settings

LAYERS = (AttentionLayerInfo(1024, 2048), AttentionLayerInfo(0, 2048)) * 16
MODEL = replace(LLAMA_3_8B, attention_layers=LAYERS)
replan = functools.partial(plan, model=MODEL, device=ROOMY)
UNSHOWN = {"BlockedAttention", "KVCopies", "Rings"}


def settings(**keys):
    config = config_of(num_devices=16, **keys)
    return Settings(config, context=2**17, slots=64, cache=CacheSettings(prefix_caching=True))


def passes(planned):
    return {type(own).__name__ for own in planned.spec.passes}


def failing(*groups):
    """A card that fails any program which has all the passes of one group."""
    return lambda planned: next(("It failed." for g in groups if g <= passes(planned)), None)


def test_the_baseline_is_what_the_vendor_would_build():
    assert passes(replan(settings())) > UNSHOWN
    planned = replan(settings(preset="baseline"))
    assert [shape.grid for shape in planned.spec.shapes] == [(1, 128), (64, 1)]
    assert not planned.spec.passes and not planned.settings.cache.prefix_caching
    assert planned.main.config.compiler.split_retained_state_io is False


@pytest.mark.parametrize("name", [*sorted(UNSHOWN), "ContextLengths", "SeveralLogits"])
def test_only_the_pass_that_fails_is_left_out(name):
    planned, (line,) = fall_back(settings(), replan, failing({name}))
    assert passes(planned) == passes(replan(settings())) - {name} and name in line


def test_one_of_two_passes_that_fail_together_is_left_out():
    planned, lines = fall_back(settings(), replan, failing({"Rings", "KVCopies"}))
    assert len(UNSHOWN - passes(planned)) == len(lines) == 1


def test_each_of_several_faults_gets_a_line():
    planned, lines = fall_back(settings(), replan, failing({"Rings"}, {"BlockedAttention"}))
    assert passes(planned) & UNSHOWN == {"KVCopies"} and len(lines) == 2


@pytest.mark.parametrize(
    ("key", "name"),
    [
        ("paged_kv", "Pages"),
        ("mixed_batches", "MixedBatches"),
        ("include_sampler", "DeviceSampler"),
    ],
)
def test_what_the_user_asked_for_is_refused_by_its_name(key, name):
    with pytest.raises(UnsupportedError, match=f"with (aic_)?{key}, and passes it without"):
        fall_back(settings(**{key: True}), replan, failing({name}))
    planned, _ = fall_back(settings(**{key: True}), replan, failing({"KVCopies"}))
    assert name in passes(planned)


def test_a_card_that_fails_every_plan_is_an_error():
    with pytest.raises(CompileError, match="even in its plainest form"):
        fall_back(settings(), replan, failing(set()))
