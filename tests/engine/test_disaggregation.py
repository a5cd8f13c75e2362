"""A producer and a consumer, against transformers."""

import contextlib
import json
import random
import shutil
import time
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import pytest
import torch
from vllm import EngineArgs, SamplingParams
from vllm.config import KVTransferConfig
from vllm.distributed import kv_transfer, parallel_state

from tests.adapters import adapted_oracle, make_adapter
from tests.devices import CHUNK, CONTEXT
from tests.engines import ONE_PROCESS, TINY_ENGINE, assert_logprobs_match, engine, generate
from tests.families import TOLERANCE, load_oracle, oracle_logprobs, random_tokens
from tests.models import vision
from tests.services import free_port, redis_server
from vllm_qaic.errors import ConfigError
from vllm_qaic.features.kv_transfer.stores import SHARED_MEMORY
from vllm_qaic.features.kv_transfer.worker_connector import start_worker_connector
from vllm_qaic.program.programs import Programs

LENGTHS = (2, CHUNK - 1, CHUNK, CHUNK + 1, CHUNK + 2, CONTEXT - 4)
PROMPTS = [random_tokens(length, seed) for seed in range(17) for length in LENGTHS][:100]


def role(name, port=1, **extra):
    config = dict(kv_connector="QaicConnector", kv_role=name, kv_port=port)
    return dict(kv_transfer_config=KVTransferConfig(**config, kv_connector_extra_config=extra))


def keys(**overrides):
    return dict(additional_config={"override_qaic_config": overrides})


@contextlib.contextmanager
def pair(model, environ=None, store="shm", **settings):
    port = free_port()
    producing = role("kv_producer", port, store=store) | keys(prefill_only=True)
    # On a busy host, an entry can take longer than the default allows.
    consuming = role("kv_consumer", port, store=store, wait_seconds=20)
    with (
        engine(model, environ, **producing, **settings) as producer,
        engine(model, environ, **consuming, **settings) as consumer,
    ):
        yield producer, consumer, lambda: [*SHARED_MEMORY.glob(f"vllm-qaic-*-{port}/[!.]*")]
    assert not list(SHARED_MEMORY.glob(f"vllm-qaic-*-{port}"))


def consume(llm, prompts, tokens=3, loras=None, promised=True):
    extra = {"kv_transfer_params": {"do_remote_prefill": promised}}
    params = SamplingParams(
        temperature=0, max_tokens=tokens, ignore_eos=True, logprobs=5, extra_args=extra
    )
    return generate(llm, prompts, params, loras)


def was_transferred(result):
    return result.num_cached_tokens == len(result.prompt_token_ids) - 1


@pytest.mark.parametrize(
    ("family", "name"), [("llama", "sim"), ("llama", "card"), ("granite-4-h", "reference")]
)
def test_shuffled_parallel_requests(family, name, tiny, exact_sdk):
    oracle, prompts = load_oracle(tiny(family)), PROMPTS if name == "sim" else PROMPTS[:12]
    environ = exact_sdk.environ | {"VLLM_QAIC_BACKEND": name}
    with pair(tiny(family), environ, enable_prefix_caching=True) as (producer, consumer, _):
        generate(producer, prompts, max_tokens=1)
        shuffled = random.Random(0).sample(prompts, len(prompts))
        for result in consume(consumer, shuffled[:4], tokens=1) + consume(consumer, shuffled[4:]):
            assert was_transferred(result)
            assert_logprobs_match(result, oracle)
        # What came from the producer serves as a prefix too.
        assert_logprobs_match(consume(consumer, [[*prompts[5][:40], 7]], promised=False)[0], oracle)


def test_a_loaded_entry_costs_the_consumer_no_run(tiny, sdk):
    sdk.configure(exact_state=True, log_runs=True)
    oracle, prompts = load_oracle(tiny("llama")), [random_tokens(40, seed) for seed in range(12)]
    with pair(tiny("llama"), sdk.environ | ONE_PROCESS) as (producer, consumer, files):
        generate(producer, prompts, max_tokens=1)
        while len(files()) < len(prompts):
            time.sleep(0.01)
        runner = consumer.collective_rpc(lambda worker: worker.model_runner)[0]
        before = len(sdk.events())
        with mock.patch.object(runner, "sample", wraps=runner.sample) as step:
            results = consume(consumer, prompts, tokens=6)
        assert sum("shapes" in event for event in sdk.events()[before:]) == step.call_count
    for result in results:
        assert was_transferred(result)
        assert_logprobs_match(result, oracle)


def test_mxint8_gives_one_engines_logprobs(tiny):
    with pair(tiny("llama"), kv_cache_dtype="mxint8") as (producer, consumer, _):
        alone = consume(producer, PROMPTS[:6])
        for one, two in zip(alone, consume(consumer, PROMPTS[:6]), strict=True):
            assert was_transferred(two) and one.outputs[0].token_ids == two.outputs[0].token_ids
            sums = (result.outputs[0].cumulative_logprob for result in (one, two))
            np.testing.assert_allclose(*sums, atol=TOLERANCE)


def test_an_entry_that_is_missing_damaged_or_anothers_is_computed(tiny, tmp_path):
    model, lora = tiny("llama"), make_adapter(tmp_path, tiny("llama"))
    oracle, prompts = load_oracle(model), [random_tokens(12, seed) for seed in range(5)]
    with pair(model, enable_lora=True) as (producer, consumer, files):
        generate(producer, prompts[:3], max_tokens=1)
        while len(files()) < 3:
            time.sleep(0.01)
        first, second, third = files()
        first.write_bytes(second.read_bytes())
        second.write_bytes(second.read_bytes()[:-1])
        third.unlink()
        generate(producer, prompts[3:], loras=lora, max_tokens=1)
        (adapted,) = consume(consumer, prompts[4:], loras=lora)
        assert was_transferred(adapted)
        assert_logprobs_match(adapted, adapted_oracle(model, lora))
        for result in consume(consumer, prompts[:4], promised=False):
            assert result.num_cached_tokens == 0
            assert_logprobs_match(result, oracle)


def test_a_request_that_has_lost_its_adapter_sends_nothing(tiny, tmp_path):
    model, lora = tiny("llama"), make_adapter(tmp_path, tiny("llama"))
    with pair(model, enable_lora=True) as (producer, _, files):
        core = producer.llm_engine
        core.add_request("a", {"prompt_token_ids": PROMPTS[1]}, SamplingParams(), None, lora)
        validator = core.vllm_config.qaic_adapters
        Path(validator.validate(lora.lora_name, lora.lora_path), "manifest.json").write_text("[")
        shutil.rmtree(tmp_path)
        results = []
        while core.has_unfinished_requests():
            results += core.step()
        assert [result.outputs[0].finish_reason for result in results] == ["error"]
        generate(producer, PROMPTS[1:2], max_tokens=1)
        core.engine_core.shutdown()
        assert len(files()) == 1


def test_the_process_groups_stay_on_loopback_and_end_with_the_engine(tiny, monkeypatch):
    def addresses():
        return {socket.laddr for socket in psutil.Process().net_connections()}

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "no-such-device")
    before = addresses()
    with pair(tiny("llama"), ONE_PROCESS):
        assert {address.ip for address in addresses() - before} in ({"127.0.0.1"}, {"::1"})
    assert not torch.distributed.is_initialized()


def test_a_replica_makes_groups_of_its_own(tiny):
    config = EngineArgs(tiny("llama"), **role("kv_both"), **TINY_ENGINE).create_engine_config()
    config.parallel_config.data_parallel_size = 2
    config.parallel_config.data_parallel_rank = 1
    assert start_worker_connector(config, None).role.name == "WORKER"
    assert parallel_state.get_dp_group().world_size == 1
    kv_transfer.ensure_kv_transfer_shutdown()
    parallel_state.cleanup_dist_env_and_memory()


def test_a_prompt_that_is_scored_is_computed(tiny):
    prompt = random_tokens(20)
    with pair(tiny("llama")) as (producer, consumer, files):
        generate(producer, [prompt], max_tokens=1)
        while not files():
            time.sleep(0.01)
        (result,) = generate(consumer, [prompt], prompt_logprobs=0, skip_reading_prefix_cache=False)
    scores = [
        entry[t].logprob for entry, t in zip(result.prompt_logprobs[1:], prompt[1:], strict=True)
    ]
    expected = oracle_logprobs(load_oracle(tiny("llama")), prompt)[range(19), prompt[1:]]
    np.testing.assert_allclose(scores, expected, atol=TOLERANCE)


def test_one_image_is_never_taken_for_another(tmp_path, byte_tokenizer):
    model = vision.make_vision_model(tmp_path, "llava", byte_tokenizer)
    first, second = (vision.prompt("llava", vision.picture(24, 48, n), "Well?") for n in (0, 1))
    params = SamplingParams(temperature=0, max_tokens=2, logprobs=5, allowed_token_ids=[5, 6])
    settings = dict(skip_tokenizer_init=False, max_model_len=128, enable_prefix_caching=False)
    with pair(model, **settings) as (producer, consumer, files):
        producer.generate(first, params)
        while not files():
            time.sleep(0.01)
        for given in (second, first):
            (result,) = consumer.generate(given, params)
            assert was_transferred(result) == (given is first)
            vision.Oracle(model).check(given, result)


def test_killing_the_store_loses_no_answer(tiny):
    with (
        redis_server() as (url, process),
        pair(tiny("llama"), store=url) as (producer, consumer, _),
    ):
        generate(producer, PROMPTS[:60], max_tokens=1)
        step, steps = consumer.llm_engine.step, iter(range(10**6))

        def step_and_kill():
            outputs = step()
            if outputs and next(steps) == 0:
                process.kill()
            return outputs

        consumer.llm_engine.step = step_and_kill
        results = consume(consumer, PROMPTS[:60])
        generate(producer, PROMPTS[60:64], max_tokens=1)
    assert 0 < sum(map(was_transferred, results)) < 60
    for result in results:
        assert_logprobs_match(result, load_oracle(tiny("llama")))


def test_a_producer_is_a_pipeline_of_stages(tiny, sdk):
    sdk.configure(exact_state=True)
    with engine(
        tiny("llama"), sdk.environ, **keys(prefill_only=True, stages=2, num_devices=4)
    ) as llm:
        config = llm.llm_engine.vllm_config
        assert {shape.batch_size for shape in config.qaic_plan.spec.shapes} == {1}
        assert_logprobs_match(
            generate(llm, PROMPTS[5:6], max_tokens=1, logprobs=5)[0], load_oracle(tiny("llama"))
        )
        partition = json.loads((Programs(config).obtain().folder / "partition.json").read_text())
    assert [[d["deviceId"] for d in p["devices"]] for p in partition["partitions"]] == [
        [0, 1],
        [2, 3],
    ]
    first, second = (len(part["nodeList"]) for part in partition["partitions"])
    assert second / 3 < first < second


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (role("kv_consumer") | keys(prefill_only=True), "kv_role"),
        (role("kv_both", store="memcached://x"), "store"),
        (role("kv_both", store="redis://:s3cret/x@host"), r"^(?!.*s3cret).*%2F"),
        (role("kv_both", ttl=3), "ttl_seconds"),
        (
            dict(
                kv_transfer_config=KVTransferConfig(kv_connector="NixlConnector", kv_role="kv_both")
            ),
            "Use QaicConnector",
        ),
    ],
)
def test_a_bad_setting_is_named(tiny, arguments, named):
    with pytest.raises(ConfigError, match=named):
        EngineArgs(tiny("llama"), **arguments).create_engine_config()


def test_an_ordinary_consumer_reads_a_producer_with_lanes(tiny, sdk):
    sdk.configure(exact_state=True)
    model, port = tiny("mixtral"), free_port()
    producing = role("kv_producer", port) | keys(prefill_only=True, num_devices=2)
    with (
        engine(model, sdk.environ, **producing) as producer,
        engine(model, sdk.environ, **role("kv_consumer", port, wait_seconds=20)) as consumer,
    ):
        generate(producer, PROMPTS[:6], max_tokens=1)
        for result in consume(consumer, PROMPTS[:6]):
            assert was_transferred(result)
            assert_logprobs_match(result, load_oracle(model))
    assert ["-mdts-mos=1" in command for command in sdk.compiles()] == [True, False]
