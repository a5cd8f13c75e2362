"""The cost model against counts by hand, published traffic, and the command."""

import json
import shlex

import pytest
from transformers import Qwen3Config
from vllm import EngineArgs

from tests.devices import config_of
from tests.families import tiny_config
from tests.plans import on_host, planned
from vllm_qaic.cli import main
from vllm_qaic.config import QaicConfig
from vllm_qaic.cost.calibration import calibration_file, save_constants
from vllm_qaic.cost.formula import ShapeCost
from vllm_qaic.cost.graph_work import GraphWork
from vllm_qaic.cost.products import Product
from vllm_qaic.cost.timing import Constants, Placement, RunTime, fitted_constants, run_time
from vllm_qaic.graph.shape import Shape
from vllm_qaic.models.measure import measure
from vllm_qaic.tools.sizing.dry_run import dry_run
from vllm_qaic.tools.sizing.estimator import Estimator
from vllm_qaic.tools.sizing.program_cost import ProgramCost
from vllm_qaic.tools.sizing.traffic import Traffic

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
    size, work = measure(config).size, ProgramCost(config).work(Shape(2, 1), 32)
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
    assert run_time(work, Placement(chip, chips=4), constants, filled=0.2).kv == 1 + 0.5


@pytest.mark.parametrize(
    "family", ["llama", "gemma3", "deepseek-v3", "mixtral", "qwen3.5", "mamba", "nemotron-h"]
)
def test_the_quick_formula_follows_the_graph_for_each_kind_of_layer(family):
    config = tiny_config(family)
    model, graph = measure(config), ProgramCost(config)
    spec = planned(model, on_host("reference"), context=256, prefill_seq_len=16).spec
    for shape in (Shape(1, 1), Shape(4, 1), Shape(1, 16)):
        formula = ShapeCost.of(model, QaicConfig()).with_forms_of(spec).work(shape, 256)
        counted = graph.work(shape, 256, spec)
        assert formula.matmul_weights == pytest.approx(counted.matmul_weights, rel=0.01)
        assert formula.other_state == counted.other_state
        # The graph also counts what a run writes.
        written = shape.batch_size * shape.seq_len * model.size.kv_per_token
        assert formula.kv + formula.rings + written == counted.kv + counted.rings
        # The formula leaves out a recurrence's own products, which are large only in a tiny model.
        error = 0.2 if model.recurrent_layers else 0.07
        assert formula.multiply_adds == pytest.approx(counted.multiply_adds, rel=error)


@pytest.mark.parametrize("shape", [Shape(1, 1), Shape(16, 1), Shape(1, 128), Shape(1, 128, 128)])
def test_the_planners_cost_of_a_shape_is_near_the_graphs(cost, shape):
    rough = ShapeCost.of(measure(QWEN3_8B), config_of(num_devices=4, mxfp6=True))
    counted = run_time(cost.work(shape, 4096), rough.placement, fitted_constants(), filled=0)
    assert rough.seconds(shape, 4096) == pytest.approx(sum(counted), rel=0.05)


def means(estimate):
    return estimate.ttft_ms, estimate.tpot_ms, estimate.output_tokens_per_s


class TestTheEnginesLoop:
    """Every chunk takes 3 s and every decode run 1 s. A prompt is two chunks."""

    @pytest.fixture
    def run(self, cost, tmp_path, monkeypatch):
        def seconds(work, *_):
            return RunTime(3 if work.multiply_adds > 100 * BODY else 1)

        def run(clients, **changes):
            sizes = dict(max_model_len=512, max_num_seqs=2, performance_mode="throughput")
            sizes |= dict(long_prefill_token_threshold=128, enable_prefix_caching=False)
            dry = dry_run(
                EngineArgs(str(tmp_path), skip_tokenizer_init=True, **sizes, **changes), "pro"
            )
            return Estimator(dry, Traffic(input_len=200, output_len=11)).estimate(dry.plan, clients)

        QWEN3_8B.save_pretrained(tmp_path)
        monkeypatch.setattr("vllm_qaic.tools.sizing.estimator.ProgramCost", lambda *_: cost)
        monkeypatch.setattr("vllm_qaic.tools.sizing.timed_program.run_time", seconds)
        return run

    def test_a_lone_client(self, run):
        assert means(run(1)) == pytest.approx((6000, 1000, 11 / 16))

    def test_a_client_that_comes_second_holds_up_the_first(self, run, monkeypatch):
        monkeypatch.setattr("vllm_qaic.tools.sizing.estimator._REQUESTS_A_CLIENT", 1)
        # The first has its token at 6 s and ends at 22. The second has its at 14, and ends at 24.
        assert means(run(2)) == pytest.approx((10_000, 1300, 22 / 24))
        # With no step ahead, the second starts a chunk sooner: 9 and 22 s, then 13 and 23.
        assert means(run(2, async_scheduling=False)) == pytest.approx((11_000, 1150, 22 / 23))

    def test_clients_beyond_the_slots_only_wait(self, run):
        two, four = run(2), run(4)
        assert four.output_tokens_per_s == pytest.approx(two.output_tokens_per_s, rel=0.1)
        assert four.ttft_ms > 2 * two.ttft_ms


@pytest.fixture
def plan(cost, tmp_path, capfd, monkeypatch):
    QWEN3_8B.save_pretrained(tmp_path)
    monkeypatch.setattr("vllm_qaic.tools.sizing.estimator.ProgramCost", lambda *_: cost)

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


def test_drafts_shorten_a_token_by_their_acceptance(plan):
    flags = (
        "--max-num-seqs=1",
        '--speculative-config={"method":"ngram","num_speculative_tokens":3}',
    )
    half, whole = (plan(*flags, f"--acceptance-rate={rate}")[1]["estimate"] for rate in (0.5, 1))
    assert half["tpot_ms"] / whole["tpot_ms"] == pytest.approx(4 / (1 + 0.5 + 0.25 + 0.125), 0.02)


def test_plan_prefers_a_calibration(plan, tmp_path, monkeypatch):
    before = plan("--concurrency=1")[1]["estimate"]
    monkeypatch.setenv("VLLM_CONFIG_ROOT", str(tmp_path))
    (tmp_path / "qaic").mkdir()
    slower = fitted_constants()._replace(run_s=fitted_constants().run_s + 0.01)
    save_constants("ultra", slower, "1.22")
    after = plan("--concurrency=1")[1]["estimate"]
    assert after["tpot_ms"] == pytest.approx(before["tpot_ms"] + 10)
    assert (before["calibration"], after["calibration"]) == (None, str(calibration_file("ultra")))


@pytest.mark.parametrize(("stages", "published"), [(1, 11e9), (4, 7.25e9)])
def test_a_programs_size_is_near_what_a_card_has_shown(plan, stages, published):
    """From chihaoy/AI_100_server, for this model in MXFP6 on four chips."""
    overrides = json.dumps({"override_qaic_config": {"stages": stages}})
    _, report = plan("--quantization=mxfp6", f"--additional-config={overrides}")
    assert report["estimated_build_bytes"]["program"] == pytest.approx(published, rel=0.05)


def test_a_small_pool_limits_the_requests_as_few_slots_do(plan):
    traffic = ["--input-len=256", "--output-len=16", "--concurrency=4", "--max-model-len=272"]
    pool, slots = (
        plan(*traffic, flag)[1]["estimate"]["output_tokens_per_s"]
        for flag in ("--num-gpu-blocks-override=20", "--max-num-seqs=1")
    )
    assert pool == pytest.approx(slots, rel=0.01)


@pytest.mark.parametrize(
    "flags",
    [
        ["--max-num-batched-tokens=16", "--input-len=20", "--concurrency=64", "--card=standard"],
        ['--additional-config={"device_group": [0, 1]}', "--requests-per-s=500"],
        ['--additional-config={"override_qaic_config": {"decode_batch_sizes": [8, 16]}}'],
        ["--input-len=8000", "--output-len=20000", "--max-num-seqs=1", "-tp=4"],
    ],
)
def test_the_engine_takes_the_command_that_a_search_gives(plan, flags):
    _, report = plan("--max-tpot-ms=1000", "--concurrency=1", "--input-len=9", *flags)
    command = shlex.split(report["search"]["settings"][0]["command"])
    assert plan(*command[3:])[1]["fits"]


def test_a_target_out_of_reach_gives_the_nearest_of_the_settings_left_open(plan):
    code, report = plan("--max-tpot-ms=0.1", "--tensor-parallel-size=2", "--max-num-seqs=1")
    nearest = report["search"]["settings"][0]
    assert (code, report["search"]["meets_targets"]) == (1, False)
    assert (nearest["chips"], nearest["stages"], nearest["mxfp6"]) == (2, 1, True)
