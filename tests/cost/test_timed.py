"""Engines that need no weights: the timed back end, and random weights."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest
from prometheus_client import REGISTRY
from vllm import EngineArgs

from tests.engines import ALWAYS_DRAFT, ONE_PROCESS, TINY_ENGINE, counter, engine, generate
from tests.families import random_tokens, tiny_config
from tests.heads.heads import eagle3_for
from vllm_qaic.tools.sizing.dry_run import dry_run
from vllm_qaic.tools.sizing.estimator import Estimator
from vllm_qaic.tools.sizing.traffic import Traffic
from vllm_qaic.worker.metrics import PaddingMetrics

TIMED = {"VLLM_QAIC_BACKEND": "timed", "VLLM_QAIC_CARD": "ultra"}


@pytest.fixture(scope="module")
def config_only(tmp_path_factory):
    folder, config = tmp_path_factory.mktemp("config"), tiny_config("llama")
    config.architectures = ["LlamaForCausalLM"]
    config.save_pretrained(folder)
    return str(folder)


def test_an_engine_takes_the_time_that_plan_estimates(config_only, monkeypatch, logged):
    """The device's clock moves only as it sleeps, so the host's time does not count."""
    slept = []
    clock = SimpleNamespace(monotonic=lambda: sum(slept), sleep=slept.append)
    monkeypatch.setattr("vllm_qaic.backends.timed.device.time", clock)
    seeds = itertools.count()
    settings = dict(tensor_parallel_size=2, quantization="mxfp6", enable_prefix_caching=False)
    with engine(config_only, TIMED | ONE_PROCESS, **settings) as llm:
        config = llm.llm_engine.vllm_config
        results = [generate(llm, [random_tokens(40, next(seeds))], max_tokens=9)[0] for _ in "abc"]
    assert all(len(result.outputs[0].token_ids) == 9 for result in results)
    dry = dry_run(EngineArgs(config_only, **TINY_ENGINE | settings), "ultra")
    expected = Estimator(dry, Traffic(input_len=40, output_len=9)).estimate(dry.plan, 1)
    assert 27 / sum(slept) == pytest.approx(expected.output_tokens_per_s, rel=0.01)
    assert any("meaningless" in line for line in logged())
    PaddingMetrics(config)
    labels = dict(engine="0", model_name=config.model_config.served_model_name)
    assert REGISTRY.get_sample_value("qaic:text_is_meaningless", labels) == 1


def test_drafts_are_accepted_at_the_given_rate(config_only, tmp_path):
    head = dict(method="eagle3", model=eagle3_for(config_only, tmp_path), num_speculative_tokens=1)
    environ = TIMED | {"VLLM_QAIC_ACCEPTANCE_RATE": "0.7"}
    settings = ALWAYS_DRAFT | dict(speculative_config=head, disable_log_stats=False)
    with engine(config_only, environ, **settings) as llm:
        generate(llm, [[5, 6]] * 12, max_tokens=50)
        accepted = counter(llm, "spec_decode_num_accepted_tokens")
        rate = accepted / counter(llm, "spec_decode_num_draft_tokens")
    assert rate == pytest.approx(0.7, abs=0.08)


def test_random_weights_need_no_files(config_only):
    with engine(config_only, load_format="dummy") as llm:
        first, second = generate(llm, [[5, 6], [7, 8]], max_tokens=1, logprobs=-1)
    rows = [
        [r.outputs[0].logprobs[0][token].logprob for token in range(9)] for r in (first, second)
    ]
    assert np.isfinite(rows).all() and rows[0] != rows[1]
