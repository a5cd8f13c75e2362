"""tune on a stand-in whose true costs are not our estimates. Its clock is the stand-in's own."""

import itertools
import json
import os
from pathlib import Path
from unittest import mock

import pytest
from vllm import EngineArgs

from tests import stand_in
from tests.families import make_checkpoint
from tests.stand_in.compiler import in_process
from vllm_qaic.backends.card import compiler
from vllm_qaic.cost.timing import fitted_constants
from vllm_qaic.errors import ConfigError
from vllm_qaic.planner.plan import plan
from vllm_qaic.program.tuning import with_tuned
from vllm_qaic.tools.conformance import timing
from vllm_qaic.tools.conformance.tune import bench
from vllm_qaic.tools.sizing.dry_run import dry_run
from vllm_qaic.tools.sizing.estimator import Estimator
from vllm_qaic.tools.sizing.traffic import Traffic

SIZES = dict(max_model_len=256, max_num_seqs=2, tensor_parallel_size=2)
FLAGS = [*(f"--{name.replace('_', '-')}={n}" for name, n in SIZES.items()), "--skip-tokenizer-init"]
TRAFFIC = ["--input-len=200", "--output-len=4", "--concurrency=2"]
# Links are far slower than we estimate, and the other operators too.
TRUTH = fitted_constants()._replace(exchange_s=1e-3, vector_elements_per_s=2e7, run_s=4e-4)
# The first two are fast, and give wrong logits.
FLAG_COSTS = {"mdts-mos=1": 0.3, "user-tiled": 0.4, "mos=2": 0.8, "mos=4": 1.2}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    sizes = dict(num_hidden_layers=12, max_position_embeddings=256)
    return make_checkpoint(folder, **sizes)


@pytest.fixture(scope="module")
def sdk(tmp_path_factory):
    sdk = stand_in.install(tmp_path_factory.mktemp("sdk"))
    sdk.configure(timing=["ultra", TRUTH], flag_costs=FLAG_COSTS, sleeps=False, log_runs=True)
    sdk.configure(flaws={"^-user-tiled|^-mdts-mos": "miscomputes"})
    log = sdk.root / "stand_in/events.jsonl"
    clock = {"read": 0, "now": 0.0}

    def now():
        lines = log.read_bytes()[clock["read"] :]
        clock["read"] += len(lines)
        clock["now"] += sum(json.loads(line).get("seconds", 0) for line in lines.splitlines())
        return clock["now"]

    with (
        sdk.activate(),
        mock.patch.dict(os.environ, sdk.environ, VLLM_CONFIG_ROOT=str(sdk.root / "config")),
        mock.patch.object(compiler, "run_compiler", in_process(sdk.root)),
        mock.patch.object(timing, "perf_counter", now),
        mock.patch.object(timing, "_REPEATS", 1),
    ):
        yield sdk


def true_rate(estimator, keys):
    run = estimator.run
    planned = plan(with_tuned(run.plan.settings, keys), run.plan.main.model, run.plan.device)
    factor = FLAG_COSTS.get(f"mos={keys.get('mos')}", 1)
    return estimator.estimate(planned, 2).output_tokens_per_s / factor


def test_it_resumes_and_finds_the_best_setting_that_is_right(command, model, sdk):
    def interrupting(*arguments, stock=bench.attempt):
        if len(sdk.compiles()) == 4:
            raise KeyboardInterrupt
        return stock(*arguments)

    with mock.patch.object(bench, "attempt", interrupting):
        result = command("tune", model, *FLAGS, *TRAFFIC)
    assert result.code == 130, result.err
    result = command("tune", model, *FLAGS, *TRAFFIC, "--json")
    report = result.json
    assert report["complete"] and "Candidate 5" in result.err
    # One for each candidate, and a deeper one for each graph. None is made twice.
    names = ("prefill_seq_len", "stages", "mixed_batches")
    graphs = {tuple(map(c["settings"].get, names)) for c in report["candidates"]}
    assert (
        len(report["candidates"]) < len(sdk.compiles()) <= len(report["candidates"]) + len(graphs)
    )
    failed = [json.dumps(c["settings"]) for c in report["candidates"] if c["failure"]]
    assert len(failed) == 2
    assert all(word in "".join(failed) for word in ("mdts_mos", "user-tiled"))
    assert "mdts_mos" not in report["settings"] and "user-tiled" not in str(report["settings"])

    given = EngineArgs(model, skip_tokenizer_init=True, **SIZES)
    estimator = Estimator(
        dry_run(given, "ultra", context=256), Traffic(input_len=200, output_len=4)
    )
    estimator.constants = TRUTH
    every = itertools.product((32, 64, 128, 256), (1, 2), (False, True))
    best = max(true_rate(estimator, dict(zip(names, c, strict=True), mos=2)) for c in every)
    found = true_rate(estimator, report["settings"])
    assert found >= 0.95 * best, result.err
    assert report["gain"] == pytest.approx(found / true_rate(estimator, {}), rel=0.05)
    assert report["gain"] > 1.5

    config = given.create_engine_config().qaic_plan.main.config
    assert (config.compiler.mos, config.compiler.stages) == (2, 2)
    hurried = command("tune", model, *FLAGS, *TRAFFIC, "--minutes=1e-9", "--json").json
    assert hurried["settings"] == report["settings"]
    assert command("plan", model, *FLAGS, "--card=ultra", "--json").json["stages"] == 2


@pytest.fixture
def saved(command, model, sdk, monkeypatch, tmp_path):
    """The file that a search with no time has written."""
    monkeypatch.setenv("VLLM_CONFIG_ROOT", str(tmp_path))
    with mock.patch.object(
        bench,
        "attempt",
        lambda copy, *_: bench.Outcome(None, (1,) * 3 * len(copy.program.spec.shapes)),
    ):
        report = command("tune", model, *FLAGS, *TRAFFIC, "--minutes=1e-9", "--json").json
    assert not report["complete"] and len(report["candidates"]) == 1
    return Path(report["file"])


def test_the_file_gives_way_to_the_user_and_to_another_sdk(saved, model):
    def start(text, **keys):
        saved.write_text(text if isinstance(text, str) else json.dumps(text), encoding="utf-8-sig")
        given = dict(skip_tokenizer_init=True, additional_config={"override_qaic_config": keys})
        return EngineArgs(model, **SIZES, **given).create_engine_config().qaic_plan

    settings = dict(mos=2, prefill_seq_len=32, mixed_batches=True, compiler_args="-user-tiled")
    file = {"format_version": 1, "sdk": "1.22.0", "settings": settings}
    assert start(file).spec.chunk == 32
    own = start(file, prefill_seq_len=128, compiler_args="user-tiled=false")
    assert own.spec.chunk == 128 and own.main.config.compiler.extra_args == ()
    assert own.main.config.compiler.mos == 2
    skipping = file | {"settings": {"skip_passes": "SeveralLogits"}}
    assert start(skipping).spec != start(skipping, skip_passes=[]).spec
    for keys in (dict(use_tuning=False), dict(preset="baseline"), dict(aic_include_sampler=True)):
        assert start(file, **keys).spec.chunk == (128 if "preset" in keys else 256)
    other = start(file | {"sdk": "1.21.0"})
    assert other.spec.chunk == 256 and "Run `vllm-qaic tune` again" in other.notes[-1]
    wrong = ({"format_version": 2}, {"settings": {"mxfp6": True}}, {"settings": {"mos": "x"}})
    for text in ("{", *(file | change for change in wrong)):
        with pytest.raises(ConfigError, match=r"Cannot read .* Remove it"):
            start(text)


def test_it_needs_a_card(command, model, monkeypatch):
    monkeypatch.setenv("VLLM_QAIC_BACKEND", "sim")
    result = command("tune", model)
    assert result.code == 2 and "tune times a card" in result.err
