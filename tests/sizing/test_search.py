"""The search, its commands and its page."""

import html.parser
import shlex
import shutil

import pytest
from vllm import AsyncEngineArgs
from vllm.entrypoints.openai.cli_args import make_arg_parser
from vllm.utils.argparse_utils import FlexibleArgumentParser

from vllm_qaic.tools.sizing.search import search

SHORT = ("--input-len=200", "--output-len=30")


@pytest.fixture(autouse=True)
def short_replays(monkeypatch):
    monkeypatch.setattr("vllm_qaic.tools.sizing.estimator._STEPS", 0)


def engines_of(setting, monkeypatch):
    """The plan of each server, by `vllm serve`'s own parser and the engine's own start-up."""
    monkeypatch.setenv("VLLM_QAIC_BACKEND", "timed")
    monkeypatch.setenv("VLLM_QAIC_CARD", "ultra")
    for command in setting["commands"][:2]:
        _, _, model, *flags = shlex.split(command)
        args = make_arg_parser(FlexibleArgumentParser()).parse_args(["--model", model, *flags])
        yield AsyncEngineArgs.from_cli_args(args).create_engine_config().qaic_plan


def test_every_command_starts_and_fits_its_host(plan, qwen, monkeypatch):
    monkeypatch.setattr(search, "SHOWN", 99)
    monkeypatch.setattr(search, "_REPLAYS", 60)
    targets = ("--requests-per-s=900", "--max-ttft-ms=2000", "--max-tpot-ms=90")
    flags = (
        "--cards-per-host=3",
        "--acceptance-rate=0.6",
        "-tp=4",
        "--max-model-len=16384",
        "--skip-tokenizer-init",
    )
    settings = plan(qwen, *SHORT, *targets, *flags)["search"]["settings"]
    assert [s["cards"] for s in settings] == sorted(s["cards"] for s in settings)
    for kind in ("producers", "paged_kv", "mixed_batches", "num_speculative_tokens"):
        assert any(setting[kind] for setting in settings), kind
    for setting in settings:
        tiers = [*filter(None, (setting["producers"], setting))]
        assert sum(tier["replicas_per_host"] * tier["chips"] for tier in tiers) <= 12
        assert setting["estimate"]["p90_tpot_ms"] <= 90 and setting["estimate"]["load"] <= 0.9
        with monkeypatch.context() as patch:
            for tier, engine in zip(tiers, engines_of(setting, patch), strict=True):
                config = engine.main.config
                assert (config.chips.count, config.chips.replicas, config.compiler.stages) == (
                    tier["chips"],
                    tier["replicas_per_host"],
                    tier["stages"],
                )
                assert (engine.spec.slots, engine.spec.chunk, engine.settings.drafts) == (
                    tier["max_num_seqs"],
                    tier["prefill_chunk"],
                    tier["num_speculative_tokens"],
                )


def test_a_command_has_the_estimate_that_the_search_gave_it(plan, qwen):
    traffic = (*SHORT, "--requests-per-s=30", "--max-ttft-ms=400", "--percentile=95")
    best = plan(qwen, *traffic, "--no-enable-prefix-caching")["search"]["settings"][0]
    again = plan(qwen, *traffic, *shlex.split(best["command"])[3:])
    assert best["hosts"] == 1 and again["estimate"].items() >= best["estimate"].items()
    assert best["estimate"]["requests_per_s"] * best["replicas"] == pytest.approx(30)
    assert best["total"]["watts"] >= best["replicas"] * best["estimate"]["watts"]


def test_a_long_prompt_is_prefilled_to_its_end_and_few_requests_get_few_slots(plan, qwen):
    traffic = ("--input-len=1600", "--output-len=4", "--requests-per-s=0.1", "-tp=4")
    best = plan(qwen, *traffic)["search"]["settings"][0]
    roomy = plan(qwen, *traffic, *shlex.split(best["command"])[3:], "--max-model-len=1700")
    assert best["estimate"]["ttft_ms"] < 1.05 * roomy["estimate"]["ttft_ms"]
    assert best["max_num_seqs"] <= 8


def test_a_small_embedder_gets_replicas(plan, bge):
    report = plan(bge["bge-base"], "--requests-per-s=600", "--max-ttft-ms=100")
    best = report["search"]["settings"][0]
    assert (report["chips"], best["cards"], best["chips"]) == (1, 1, 1) and best["replicas"] > 1


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]

    def handle_data(self, data):
        self.text += data


def test_the_answer_comes_first_and_a_name_stays_text(command, qwen, tmp_path):
    model = shutil.copytree(qwen, tmp_path / "<script>$\\x$ {{7*7}}&amp;")
    files = ("--report", tmp_path / "page.html", "--plot", tmp_path / "plot.svg")
    targets = ("--requests-per-s=2", "--max-tpot-ms=200", "--usd-per-card-hour=0.8")
    # With no flags, the model does not fit this card.
    result = command("plan", model, "--card=standard", "--max-num-seqs=8", *SHORT, *targets, *files)
    assert result.code == 0 and result.out.startswith("Use ") and "fit" not in result.out
    assert "Replaying" in result.err
    page, plot = (Page(file.read_text()) for file in files[1::2])
    for own in (page, plot):
        assert str(model) in own.text and "script" not in own.tags
        assert "recommended: " in own.text and "p90 time per token" in own.text
    assert page.tags.count("svg") == 3 and all(link.startswith("#") for link in page.links)
    assert result.out.splitlines()[0] in page.text and "A million output tokens" in page.text
