"""Estimates under arrivals, against queueing theory and against steps taken one by one."""

import dataclasses
import json

import numpy as np
import pytest
from vllm import EngineArgs

from benchmarks.published import EMBEDDERS
from vllm_qaic.tools.sizing.dry_run import dry_run
from vllm_qaic.tools.sizing.estimator import Estimator
from vllm_qaic.tools.sizing.replay.clock import DecoderClock
from vllm_qaic.tools.sizing.trace.reader import read_log
from vllm_qaic.tools.sizing.traffic import Traffic

SIZES = dict(max_model_len=1024, quantization="mxfp6", tensor_parallel_size=4)


def estimator_of(model, traffic, **settings):
    given = EngineArgs(str(model), skip_tokenizer_init=True, **SIZES | settings)
    return Estimator(dry_run(given, "ultra"), traffic)


def under_arrivals(estimator, effort=1):
    run = estimator.run
    return estimator.with_arrivals(run.vllm_config, estimator.times(run.plan), 1, effort)


def test_one_slot_has_the_wait_of_pollaczek_and_khinchine(qwen):
    traffic = Traffic(input_len=100, output_len=20)
    settings = dict(max_num_seqs=1, enable_prefix_caching=False)
    estimator = estimator_of(qwen, traffic, **settings)
    alone = estimator.estimate(estimator.run.plan, 1)
    busy = dataclasses.replace(traffic, requests_per_s=0.6 * alone.requests_per_s)
    result = under_arrivals(estimator_of(qwen, busy, **settings), effort=4)
    wait = 0.6 / (2 * (1 - 0.6)) / alone.requests_per_s
    assert (result.ttft_ms - alone.ttft_ms) / 1000 == pytest.approx(wait, rel=0.1)
    assert result.load == pytest.approx(0.6, rel=0.02)


@pytest.mark.parametrize(
    "settings",
    [{}, dict(async_scheduling=False), dict(num_gpu_blocks_override=70)],
    ids=str,
)
def test_jumping_over_quiet_steps_changes_no_time(qwen, monkeypatch, settings):
    monkeypatch.setattr("vllm_qaic.tools.sizing.estimator._STEPS", 0)
    traffic = Traffic(input_len=300, output_len=60, requests_per_s=1.2, prefix_len=128)
    estimator = estimator_of(qwen, traffic, **settings)
    jumped = under_arrivals(estimator)
    monkeypatch.setattr(DecoderClock, "tokens_before", lambda *_: 0)
    stepped = under_arrivals(estimator)
    assert jumped.ttfts == pytest.approx(stepped.ttfts)
    assert jumped.tpots == pytest.approx(stepped.tpots)


def test_a_hit_computes_only_the_rest_of_its_prompt(qwen):
    def ttfts(settings=None, **fields):
        traffic = Traffic(output_len=2, requests_per_s=0.001, **fields)
        return under_arrivals(estimator_of(qwen, traffic, **settings or {})).ttfts

    shared = dict(input_len=1000, prefix_len=896, prefix_hit_rate=0.7)
    some = ttfts(**shared)
    short, whole = (np.median(ttfts(input_len=length)) for length in (104, 1000))
    assert (some < 2 * short).mean() == pytest.approx(0.7, abs=0.02)
    assert np.percentile(some, 90) == pytest.approx(whole, rel=0.05)
    assert ttfts(dict(enable_prefix_caching=False), **shared).min() > 0.9 * whole


def logged(tmp_path, rows):
    (tmp_path / "log").write_text("\n".join(map(json.dumps, rows)))
    return read_log(tmp_path / "log").traffic(None)


@pytest.mark.parametrize(("slots", "hits"), [(64, True), (2, False)])
def test_a_sample_of_a_log_finds_what_earlier_requests_have_cached(qwen, tmp_path, slots, hits):
    rows = (dict(time=9 * n, input_len=600, output_len=2, hash_ids=[n % 60]) for n in range(4000))
    traffic = logged(tmp_path, rows)
    cached, whole = (
        under_arrivals(estimator_of(qwen, traffic, max_num_seqs=slots, enable_prefix_caching=on))
        for on in (True, False)
    )
    assert (cached.ttfts < 0.7 * whole.ttfts.min()).mean() == hits


def test_the_quiet_hours_of_a_log_take_idle_power(qwen, tmp_path):
    rows = (dict(time=n + 10**6 * (n // 2000), input_len=500, output_len=8) for n in range(4000))
    estimate = under_arrivals(estimator_of(qwen, logged(tmp_path, rows)))
    assert estimate.watts == pytest.approx(48, rel=0.01)


@pytest.mark.parametrize("name", EMBEDDERS)
def test_embedders_are_near_what_a_card_has_shown(plan, bge, name):
    flags = ("--card=standard", "--input-len=512", "--concurrency=64")
    estimate = plan(bge[name], *flags)["estimate"]
    assert estimate["requests_per_s"] == pytest.approx(EMBEDDERS[name][1], rel=0.3)
    assert estimate["tpot_ms"] is None and estimate["joules_per_token"] is None


def test_a_request_of_several_texts_ends_with_its_last(plan, bge):
    one, many = (plan(bge["bge-base"], f"--texts={n}")["estimate"] for n in (1, 40))
    assert 20 < many["ttft_ms"] / one["ttft_ms"] <= 40
    assert many["requests_per_s"] == pytest.approx(1000 / many["ttft_ms"])


def test_watts_and_dollars(plan, qwen, tmp_path):
    decoding = plan(qwen, "--input-len=8", "--usd-per-card-hour=0.8")["estimate"]
    rate = decoding["output_tokens_per_s"]
    assert 120 < decoding["watts"] < 130
    assert decoding["joules_per_token"] == pytest.approx(decoding["watts"] / rate)
    assert decoding["usd_per_million_tokens"] == pytest.approx(0.8 / 3600 / rate * 1e6)
    assert 145 < plan(qwen, "--input-len=4000", "--output-len=2")["estimate"]["watts"] <= 150
    rows = (json.dumps(dict(time=time, input_len=8, output_len=2)) for time in (0, 1000))
    (tmp_path / "log").write_text("\n".join(rows))
    idle = plan(qwen, "--trace", tmp_path / "log")["estimate"]
    assert idle["watts"] == pytest.approx(48, rel=0.01) and idle["usd_per_million_tokens"] is None


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--input-len=5000"], "--max-model-len 5256"),
        (["--prefix-len=2000"], "a part of --input-len"),
        (["--prefix-hit-rate=80%"], "give --prefix-len"),
        (["--images=1"], "takes no images"),
        (["--texts=2"], "pools texts"),
        (["--trace=absent.csv"], "cannot read absent.csv"),
        (["--trace=absent.csv", "--input-len=5"], "the trace says that"),
        (["--percentile=99", "--requests-per-s=1"], "needs a latency"),
        (["--cards-per-host=2"], "needs a target"),
        (["--prefix-len=64", "--no-enable-prefix-caching"], "caches no prefixes"),
        (["--trace=absent.csv", "--prefix-hit-rate=0.5"], "hash_ids say that"),
        (["--acceptance-rate=0.5"], "--speculative-config"),
        (["--report=page.txt"], ".html"),
        (["--runner=pooling", "--output-len=9"], "writes no text"),
        (["--runner=pooling", "--max-tpot-ms=9"], "no later tokens"),
        (["--requests-per-s=1", "-tp=16", "--cards-per-host=2"], "Raise --cards-per-host"),
    ],
)
def test_a_flag_that_cannot_count_is_named(command, qwen, flags, named):
    result = command("plan", qwen, "--card=ultra", *flags)
    assert result.code == 2 and named in result.err
