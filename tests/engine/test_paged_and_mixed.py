"""The switches `paged_kv` and `mixed_batches`, alone, together and beside each feature."""

from unittest import mock

import pytest
from vllm import EngineArgs, SamplingParams

from tests.adapters import adapted_oracle, make_adapter
from tests.engine.test_disaggregation import consume, keys, role, was_transferred
from tests.engines import ONE_PROCESS, TINY_ENGINE, assert_logprobs_match, counter, engine, generate
from tests.families import load_oracle, random_tokens
from tests.models.vision import make_vision_model
from tests.services import free_port
from vllm_qaic.backends.protocol import Run, Transfer
from vllm_qaic.backends.rules import check_work
from vllm_qaic.errors import ConfigError

PAGED = dict(paged_kv=True)
MIXED = dict(mixed_batches=True)
# They share one or two blocks, and end on each side of a block's edge.
PROMPTS = [random_tokens(33)[:shared] + random_tokens(n, n) for shared, n in
           ((0, 1), (0, 15), (16, 1), (16, 17), (32, 2), (32, 16), (0, 40))]  # fmt: skip


@pytest.fixture
def work():
    """All that the simulator is given in this process."""
    given = []

    def note(items, *rest):
        given.extend(items)
        check_work(items, *rest)

    with mock.patch("vllm_qaic.backends.sim.device.check_work", note):
        yield given


def check(llm, model, prompts=PROMPTS, **options):
    results = generate(llm, prompts, max_tokens=14, logprobs=5, **options)
    oracle = load_oracle(model)
    for result in results:
        assert_logprobs_match(result, oracle)
    return results


def test_a_small_pool_shares_prefixes_with_no_copy(tiny, work):
    """Six blocks hold less than two of the four slots would, so requests are preempted too."""
    model = tiny("llama")
    settings = dict(num_gpu_blocks_override=7, disable_log_stats=False, enable_sleep_mode=True)
    with engine(model, ONE_PROCESS, **keys(**PAGED), **settings) as llm:
        assert any(result.num_cached_tokens for result in check(llm, model))
        assert counter(llm, "num_preemptions")
        llm.sleep()
        llm.wake_up()
        check(llm, model, PROMPTS[3:5])
    assert work and not any(isinstance(item, Transfer) for item in work)


@pytest.mark.parametrize(("family", "switches"), [("gpt-oss", MIXED), ("gemma2", PAGED | MIXED)])
@pytest.mark.parametrize("backend", ["sim", "reference"])
def test_chunks_run_beside_decode_rows(family, switches, backend, tiny, work):
    with engine(
        tiny(family), ONE_PROCESS | {"VLLM_QAIC_BACKEND": backend}, **keys(**switches)
    ) as llm:
        check(llm, tiny(family))
    mixed = [item for item in work if isinstance(item, Run) and item.shape.chunk_rows > 1]
    assert len(mixed) > 4 or backend != "sim"


def test_both_take_adapters_and_drafts(tiny, tmp_path):
    model = tiny("llama")
    adapter = make_adapter(tmp_path, model)
    drafts = dict(model=model, num_speculative_tokens=3)
    settings = dict(enable_lora=True, speculative_config=drafts, disable_log_stats=False)
    loras = [adapter if number % 2 else None for number in range(len(PROMPTS))]
    with engine(model, **keys(**PAGED, **MIXED, adaptive_speculation=False), **settings) as llm:
        results = generate(llm, PROMPTS, loras=loras, max_tokens=14, logprobs=5)
        assert counter(llm, "spec_decode_num_accepted_tokens")
    oracles = {None: load_oracle(model), adapter: adapted_oracle(model, adapter)}
    for result, lora in zip(results, loras, strict=True):
        assert_logprobs_match(result, oracles[lora])


def test_both_give_the_logprobs_of_slots_in_mxint8(tiny):
    params = SamplingParams(temperature=0, max_tokens=8, logprobs=0, prompt_logprobs=0)
    sums = []
    for switches in ({}, PAGED | MIXED):
        with engine(tiny("llama"), kv_cache_dtype="mxint8", **keys(**switches)) as llm:
            results = generate(llm, PROMPTS, logprobs=0) + generate(llm, PROMPTS[-2:], params)
        sums.append([result.outputs[0].cumulative_logprob for result in results])
    assert sums[1] == pytest.approx(sums[0], abs=0.02)


@pytest.mark.parametrize("paged", ["kv_producer", "kv_consumer"])
def test_pages_hand_off_to_slots_and_back(paged, tiny):
    model, port = tiny("llama"), free_port()
    producer, consumer = (
        role(name, port) | keys(paged_kv=name == paged, mixed_batches=name == paged)
        for name in ("kv_producer", "kv_consumer")
    )
    with engine(model, **producer) as first, engine(model, **consumer) as second:
        generate(first, PROMPTS[1:], max_tokens=1)
        results = consume(second, PROMPTS[1:])
    for result in results:
        assert was_transferred(result)
        assert_logprobs_match(result, load_oracle(model))


def test_pages_refuse_an_image_that_runs_past_its_blocks(tmp_path, byte_tokenizer):
    model = make_vision_model(tmp_path, "gemma3", byte_tokenizer)
    with pytest.raises(ConfigError, match="paged_kv does not work with Gemma's images"):
        EngineArgs(model, max_model_len=64, **keys(**PAGED)).create_engine_config()


@pytest.mark.parametrize(
    ("family", "settings", "named"),
    [
        ("qwen3.5", keys(**PAGED), "paged_kv"),
        ("qwen3.5", keys(**MIXED), "mixed_batches"),
        ("llama", keys(**PAGED) | dict(block_size=8), "block_size"),
        ("llama", keys(**PAGED) | dict(kv_cache_memory_bytes=9), "kv_cache_memory_bytes"),
        ("llama", keys(**PAGED) | dict(num_gpu_blocks_override=99), "num_gpu_blocks_override"),
        ("llama", keys(**MIXED, aic_include_sampler=True), "aic_include_sampler"),
    ],
)
def test_what_a_switch_cannot_do_is_named(family, settings, named, tiny):
    with pytest.raises(ConfigError, match=named):
        EngineArgs(tiny(family), **TINY_ENGINE | settings).create_engine_config()
