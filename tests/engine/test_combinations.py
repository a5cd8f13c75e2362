"""Every pair of features, in as few engines as cover them. The docs' table comes from here."""

import itertools
from pathlib import Path

import pytest
from vllm import SamplingParams
from vllm.sampling_params import StructuredOutputsParams

from tests.adapters import make_adapter
from tests.engines import counter, engine, generate
from tests.families import random_tokens

METHODS = {"n-gram": "ngram", "suffix": "suffix", "draft model": "draft_model"}
OTHERS = ["LoRA", "prefix caching", "structured output", "async scheduling", "buckets"]
OTHERS += ["device sampling", "MXFP6 + MXINT8"]
# With any speculation, these give way, and start-up logs the words.
GIVES_WAY = {
    "async scheduling": ("sync", "async_scheduling is off"),
    "buckets": ("batch only", "compute context lengths are off"),
    "device sampling": ("on host", "aic_include_sampler is off"),
}
# test_vision.py and test_whisper.py run these columns.
MEDIA = {
    "images": {"draft model": "refused"},
    "Whisper": {"draft model": "refused", "LoRA": "refused", "prefix caching": "off"},
}
OVERRIDES = dict(comp_ctx_lengths_decode=[24, 48], aic_include_sampler=True)
OVERRIDES |= dict(aic_include_guided_decoding=True)


def outcome(first, second):
    if second in MEDIA:
        return MEDIA[second].get(first, "yes")
    if first == second or {first, second} <= set(METHODS):
        return "-"
    other = second if first in METHODS else first if second in METHODS else None
    return GIVES_WAY[other][0] if other in GIVES_WAY else "yes"


def table():
    features, columns = [*METHODS, *OTHERS], [*OTHERS, *MEDIA]
    rows = [[first, *(outcome(first, second) for second in columns)] for first in features]
    rows = [["", *columns], ["---"] * (1 + len(columns)), *rows]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def test_the_docs_hold_the_table():
    assert table() in (Path(__file__).parents[2] / "docs/combinations.md").read_text()


@pytest.fixture(scope="module")
def traffic(tiny, byte_tokenizer, tmp_path_factory):
    """traffic(**settings) starts an engine, and gives its tokens, its plan and its counters."""
    model, grammar = tiny("llama"), StructuredOutputsParams(regex="(ab){3}[0-9]{3}(ab){3}")
    adapters = [make_adapter(tmp_path_factory.mktemp("lora"), model, n) for n in (1, 2, 3)]
    cases = list(itertools.product((1, 2), [None, *adapters], (None, grammar)))
    params = [SamplingParams(temperature=0, max_tokens=20, structured_outputs=g) for *_, g in cases]
    prompts = [random_tokens(18) + random_tokens(length) for length, *_ in cases]
    base = dict(tokenizer=byte_tokenizer, skip_tokenizer_init=False, disable_log_stats=False)
    base |= dict(enable_lora=True, max_loras=2, quantization="mxfp6", kv_cache_dtype="mxint8")

    def run(**settings):
        with engine(model, **base, **settings) as llm:
            results = generate(llm, prompts, params, loras=[lora for _, lora, _ in cases])
            speculates = "speculative_config" in settings
            accepted = speculates and counter(llm, "spec_decode_num_accepted_tokens")
            return results, llm.llm_engine.vllm_config, accepted

    return run


@pytest.fixture(scope="module")
def plain(traffic):
    """Adapters, grammars and number formats change the tokens, and have oracles of their own."""
    off = dict(async_scheduling=False, enable_prefix_caching=False, performance_mode="throughput")
    return [result.outputs[0].token_ids for result in traffic(**off)[0]]


@pytest.mark.parametrize("method", [None, *METHODS.values()])
def test_everything_at_once_gives_the_plain_tokens(traffic, plain, tiny, method, logged):
    settings = dict(async_scheduling=True, additional_config={"override_qaic_config": OVERRIDES})
    if method:
        more = {"ngram": dict(prompt_lookup_max=2), "draft_model": dict(model=tiny("llama"))}
        given = dict(method=method, num_speculative_tokens=3, **more.get(method, {}))
        settings["speculative_config"] = given
    results, config, accepted = traffic(**settings)
    assert [result.outputs[0].token_ids for result in results] == plain
    assert any(result.num_cached_tokens for result in results) and bool(accepted) == bool(method)

    spec = config.qaic_plan.spec
    in_force = config.scheduler_config.async_scheduling, spec.shapes[0].context, spec.sampler
    assert list(map(bool, in_force)) == [not method] * 3
    assert {shape.batch_size for shape in spec.shapes} == {1, 2, 3, 4}
    for _, words in GIVES_WAY.values():
        assert any(words in line for line in logged()) == bool(method)
