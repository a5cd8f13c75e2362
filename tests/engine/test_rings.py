"""Engines with rings, together with each other feature, against transformers."""

import shutil
from unittest import mock

import pytest

from tests.adapters import adapted_oracle, make_adapter
from tests.engine.test_disaggregation import consume, keys, role, was_transferred
from tests.engine.test_vision import SETTINGS, TALL, WIDE, run
from tests.engines import (
    ALWAYS_DRAFT,
    ONE_PROCESS,
    assert_logprobs_match,
    counter,
    engine,
    generate,
)
from tests.families import TOLERANCE, load_oracle, random_tokens
from tests.models.vision import Oracle, make_vision_model, prompt
from tests.services import free_port
from vllm_qaic.backends.protocol import Run
from vllm_qaic.features.kv_transfer.stores import SHARED_MEMORY
from vllm_qaic.graph.passes.rings import Rings
from vllm_qaic.program.programs import Programs

# The window is 20, so the rings have 32 places and none to spare.
RINGS = dict(max_model_len=112, long_prefill_token_threshold=13, block_size=8, max_num_seqs=2)
TEXT = random_tokens(100)


def plan_of(llm):
    return llm.llm_engine.vllm_config.qaic_plan


def check(llm, oracle, prompts, tokens=4, **more):
    results = generate(llm, prompts, max_tokens=tokens, logprobs=5, **more)
    for result in results:
        assert_logprobs_match(result, oracle)
    return results


@pytest.fixture
def port():
    number = free_port()
    yield number
    for folder in SHARED_MEMORY.glob(f"vllm-qaic-*-{number}"):
        shutil.rmtree(folder)


@pytest.mark.parametrize(
    ("family", "name"), [("gemma3", "reference"), ("gemma3", "card"), ("mistral", "sim")]
)
def test_prefix_hits_of_any_length(family, name, tiny, exact_sdk):
    oracle = load_oracle(tiny(family))
    with engine(tiny(family), exact_sdk.environ | {"VLLM_QAIC_BACKEND": name}, **RINGS) as llm:
        assert plan_of(llm).spec.find(Rings).length == 32
        check(llm, oracle, [TEXT])
        for lengths in ([96], [88, 72], [40, 24], [16, 8], [64, 96]):
            results = check(llm, oracle, [[*TEXT[:length], 3] for length in lengths])
            assert [result.num_cached_tokens for result in results] == lengths


def test_a_chunk_in_a_mixed_batch_sees_its_first_window(tiny):
    model = tiny("gemma3")
    with engine(
        model, ONE_PROCESS | {"VLLM_QAIC_BACKEND": "reference"}, **keys(mixed_batches=True), **RINGS
    ) as llm:
        runner = llm.collective_rpc(lambda worker: worker.model_runner)[0]
        device = runner._device
        # With no estimates, every chunk that can joins the decode rows.
        runner._shapes = None
        with mock.patch.object(device, "submit", wraps=device.submit) as submit:
            check(llm, load_oracle(model), [random_tokens(5), TEXT[:90]], tokens=12)
        work = [item for call in submit.call_args_list for item in call.args[0]]
        assert sum(item.shape.chunk_rows > 1 for item in work if isinstance(item, Run)) > 3


def test_images_that_wrap_around_the_ring(tmp_path, byte_tokenizer):
    model = make_vision_model(tmp_path, "gemma3", byte_tokenizer)
    start = ("These words come before it: ", WIDE, " and then ", TALL)
    with engine(model, {"VLLM_QAIC_BACKEND": "reference"}, **SETTINGS, block_size=8) as llm:
        assert plan_of(llm).spec.find(Rings).length == 48
        run(llm, Oracle(model), [prompt("gemma3", *start, " and a good many words after them.")])
        (hit,) = run(llm, Oracle(model), [prompt("gemma3", *start, "?")])
        assert hit.num_cached_tokens > 48


def test_a_precompiled_program_keeps_its_rings(tiny):
    with engine(tiny("mistral"), **RINGS) as llm:
        memory = plan_of(llm).main.memory
        folder = Programs(llm.llm_engine.vllm_config).obtain().folder
    with engine(tiny("mistral"), **keys(qpc_path=str(folder)), **RINGS) as llm:
        assert plan_of(llm).main.memory == memory
        check(llm, load_oracle(tiny("mistral")), [TEXT, TEXT[:50], TEXT[:70]])


def test_a_draft_model_with_rings_lora_and_sleep(tiny, tmp_path):
    model = tiny("mistral")
    lora = make_adapter(tmp_path, model)
    settings = dict(enable_lora=True, enable_sleep_mode=True, disable_log_stats=False)
    drafts = dict(model=model, num_speculative_tokens=12)
    with engine(model, speculative_config=drafts, **ALWAYS_DRAFT, **settings, **RINGS) as llm:
        assert plan_of(llm).draft.spec.find(Rings)
        # The draft is the target, so a draft that is rejected has read a stale window.
        for text in (TEXT[:80], TEXT[:50], TEXT[:45]):
            check(llm, load_oracle(model), [text], tokens=27)
        accepted = counter(llm, "spec_decode_num_accepted_tokens")
        assert accepted == counter(llm, "spec_decode_num_draft_tokens") > 0
        # Blocks that accepted drafts have filled serve as prefixes.
        (first,) = check(llm, load_oracle(model), [TEXT[:10]], tokens=80)
        longer = [*TEXT[:10], *first.outputs[0].token_ids]
        for length in range(24, 88, 8):
            check(llm, load_oracle(model), [[*longer[:length], 3]], tokens=1)
        llm.sleep()
        llm.wake_up()
        # The draft has no adapter, so now most drafts are rejected.
        adapted = adapted_oracle(model, lora)
        (first,) = check(llm, adapted, [TEXT[:15]], tokens=60, loras=lora)
        assert counter(llm, "spec_decode_num_draft_tokens") > accepted + 120
        longer = [*TEXT[:15], *first.outputs[0].token_ids]
        for length in (72, 48):
            (hit,) = check(llm, adapted, [longer[: length + 2]], loras=lora)
            assert hit.num_cached_tokens == length


@pytest.mark.parametrize(("family", "name"), [("gemma3", "reference"), ("mistral", "card")])
def test_a_hand_off_between_rings_of_two_lengths(family, name, tiny, exact_sdk, port, logged):
    oracle = load_oracle(tiny(family))
    environ = exact_sdk.environ | {"VLLM_QAIC_BACKEND": name}
    consuming = role("kv_consumer", port, wait_seconds=20) | dict(enable_prefix_caching=True)
    other = RINGS | dict(max_model_len=104, long_prefill_token_threshold=24)
    prompts = [random_tokens(length) for length in (2, 20, 21, 33, 34, 49, 90)]
    with (
        engine(tiny(family), environ, **role("kv_producer", port), **other) as producer,
        engine(tiny(family), environ, **consuming, **RINGS) as consumer,
    ):
        assert [plan_of(llm).spec.find(Rings).length for llm in (producer, consumer)] == [48, 32]
        generate(producer, prompts, max_tokens=1)
        for result in consume(consumer, prompts, tokens=10):
            assert was_transferred(result)
            assert_logprobs_match(result, oracle)
        assert not any("does not fit" in line for line in logged())
        # The consumer never had the window of the first two of these hits.
        longer = [*prompts[-1], *result.outputs[0].token_ids]
        for length in (88, 40, 96):
            (hit,) = consume(consumer, [[*longer[:length], 3]], promised=False)
            assert_logprobs_match(hit, oracle)


def test_mxint8_rings_take_the_entries_of_a_full_length_cache(tiny, port, logged):
    narrow = RINGS | dict(kv_cache_dtype="mxint8")
    whole = narrow | dict(long_prefill_token_threshold=100)
    consuming = role("kv_both", port, wait_seconds=20)
    with (
        engine(tiny("gemma3"), **role("kv_producer", port), **whole) as producer,
        engine(tiny("gemma3"), **consuming, **narrow) as consumer,
    ):
        assert plan_of(consumer).spec.find(Rings) and not plan_of(producer).spec.find(Rings)
        # The first is handed off, the second computed, and the third is a prefix hit.
        other = random_tokens(90)
        for text, promised in ((TEXT, True), (other, False), (other[:60], False)):
            if promised:
                (expected,) = consume(producer, [text], tokens=6)
            (actual,) = consume(consumer, [text], tokens=6, promised=promised)
            if not promised:
                (expected,) = consume(producer, [text], tokens=6)
            assert was_transferred(actual) == promised
            sums = [result.outputs[0].cumulative_logprob for result in (actual, expected)]
            assert sums[0] == pytest.approx(sums[1], abs=10 * TOLERANCE)
        assert not any("does not fit" in line for line in logged())
