"""The cost model against counts by hand, published traffic, and the command."""

import json
import shlex

import pytest
from transformers import Qwen3Config

from tests.families import tiny_config
from vllm_qaic.backends.card.products import PRODUCTS, Product
from vllm_qaic.backends.card.timing import Constants, Placement, fitted_constants, run_time
from vllm_qaic.backends.protocol import ProgramSpec, Shape
from vllm_qaic.cli import main
from vllm_qaic.graph.work import GraphWork
from vllm_qaic.models.architectures import measure
from vllm_qaic.planner.estimate import ProgramCost, Traffic, estimate

LAYERS, HIDDEN, INNER, KV_WIDTH, VOCABULARY = 36, 4096, 12288, 1024, 151936
BODY = LAYERS * HIDDEN * (2 * HIDDEN + 2 * KV_WIDTH + 3 * INNER)
QWEN3_8B = Qwen3Config(
    architectures=["Qwen3ForCausalLM"],
    num_hidden_layers=LAYERS,
    intermediate_size=INNER,
    num_key_value_heads=8,
)


@pytest.fixture(scope="module")
def cost():
    return ProgramCost(QWEN3_8B)


@pytest.mark.parametrize(("rows", "tokens", "context"), [(1, 1, 256), (16, 1, 4096), (1, 128, 512)])
def test_the_work_of_a_dense_model(cost, rows, tokens, context):
    work = cost.work(Shape(rows, tokens, context=context), 8192)
    assert work.matmul_weights == BODY + HIDDEN * VOCABULARY
    assert work.kv == rows * LAYERS * 2 * KV_WIDTH * (context + tokens)
    attention = LAYERS * 2 * HIDDEN * context
    assert work.multiply_adds == rows * (tokens * (BODY + attention) + HIDDEN * VOCABULARY)
    assert work.host_bytes == pytest.approx(rows * VOCABULARY * 4, rel=0.02)
    assert work.kv_heads == 8


def test_traffic_between_chips_is_near_what_a_card_has_shown(cost):
    """chihaoy/AI_100_server saw 736 MB between four chips, and no constant is fitted to that."""
    elements = cost.work(Shape(1, 128), 256).exchanged_elements
    assert 3 * 2 * elements == pytest.approx(736e6, rel=0.1)


@pytest.mark.parametrize("family", ["mixtral", "qwen3.5"])
def test_experts_and_recurrent_state_need_no_formula(family):
    config = tiny_config(family)
    size, work = measure(config), ProgramCost(config).work(Shape(2, 1), 32)
    # A router that is no linear module is not among the size's matmul weights.
    assert work.matmul_weights == pytest.approx(size.matmul_weights, rel=0.01)
    # Each of the two rows reads its state and writes it.
    assert work.other_state == 4 * size.state_per_slot


def test_a_runs_time_by_hand():
    chip = Product("", 1, 1, memory=1, bandwidth=200, flops=40)
    constants = Constants(0.5, 1000, 0.5, 10, 0.25, 3, 0.125, 8, 7)
    work = GraphWork(3200, 50, 500, 100, 60, 4, 20, 8, 6, 16, kv_heads=2)
    time = run_time(work, Placement(chip, chips=4, mxfp6=True), constants)
    # 3200 weights take 2500 bytes, and only two chips hold a KV head.
    assert time == pytest.approx(((26 + 3.2) / 4, 5 + 0.5, (6 + 2) / 4 + 1, 3 + 1, 7 + 2))
    assert time.bound == "host"


def test_clients_wait_for_chunks_and_for_slots(cost):
    prefill, decode = Shape(1, 128), Shape(2, 1)
    spec, card = ProgramSpec(512, 2, (prefill, decode)), Placement(PRODUCTS["pro"], 1)
    chunk, step = (
        1000 * sum(run_time(cost.work(shape, 512), card, fitted_constants()))
        for shape in (prefill, decode)
    )
    two, four = (estimate(cost, spec, card, Traffic(200, 11, n), 2048) for n in (2, 4))
    turn = 4 * chunk + 10 * step
    assert (two.ttft_ms, two.tpot_ms) == pytest.approx((4 * chunk, step))
    assert two.output_tokens_per_s == pytest.approx(1000 * 22 / turn) == four.output_tokens_per_s
    # All but the first two of the 12 requests wait for one turn.
    assert four.ttft_ms == pytest.approx(4 * chunk + turn * 10 / 12)


@pytest.fixture
def plan(cost, tmp_path, capfd, monkeypatch):
    QWEN3_8B.save_pretrained(tmp_path)
    monkeypatch.setattr("vllm_qaic.cli.estimate.ProgramCost", lambda config, spec: cost)

    def run(*flags):
        capfd.readouterr()
        code = main(["plan", str(tmp_path), "--json", "--card=ultra", *flags])
        return code, json.loads(capfd.readouterr().out)

    return run


def test_a_search_gives_a_command_that_has_its_estimate(plan, tmp_path):
    traffic = ["--input-len=500", "--output-len=20"]
    targets = ["--concurrency=6", "--max-tpot-ms=20", f"--plot={tmp_path}/plot.png"]
    code, report = plan(*traffic, *targets)
    settings = report["search"]["settings"]
    assert code == 0 and all(setting["estimate"]["tpot_ms"] <= 20 for setting in settings)
    assert [s["cards"] for s in settings] == sorted(s["cards"] for s in settings)
    best = settings[0]
    assert best["replicas"] * best["max_num_seqs"] >= 6
    flags = shlex.split(best["command"])[3:]
    _, again = plan(*traffic, f"--concurrency={best['max_num_seqs']}", *flags)
    assert again["estimate"].items() >= best["estimate"].items()
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_a_target_out_of_reach_gives_the_nearest_of_the_settings_left_open(plan):
    code, report = plan("--max-tpot-ms=0.1", "--tensor-parallel-size=2", "--max-num-seqs=1")
    nearest = report["search"]["settings"][0]
    assert (code, report["search"]["meets_targets"]) == (1, False)
    assert (nearest["chips"], nearest["stages"], nearest["mxfp6"]) == (2, 1, True)


@pytest.mark.parametrize(
    ("flags", "named"),
    [(["--input-len=5000"], "max_model_len"), (["--input-len=9", "--runner=pooling"], "pooling")],
)
def test_what_cannot_be_estimated_is_named(flags, named, tmp_path, capfd):
    QWEN3_8B.save_pretrained(tmp_path)
    assert main(["plan", str(tmp_path), *flags]) == 2
    assert named in capfd.readouterr().err
