import re

import numpy as np
import psutil
import pytest
from vllm import SamplingParams

from tests.adapters import adapted_oracle, make_adapter
from tests.engines import ONE_PROCESS, assert_logprobs_match, engine, generate
from tests.families import load_oracle, random_tokens
from vllm_qaic.backends.pages import mapped_zeros


@pytest.fixture(scope="module", autouse=True)
def quick_collections():
    """Leave the garbage collector as it is: sleep must also free what vLLM has frozen."""


def test_sleep_gives_the_chip_back_and_waking_compiles_nothing(tiny, backend, exact_sdk, tmp_path):
    model, lora = tiny("llama"), make_adapter(tmp_path, tiny("llama"))
    on_card = backend["VLLM_QAIC_BACKEND"] == "card"
    speculation = dict(model=model, num_speculative_tokens=2)
    with engine(
        model, backend, enable_sleep_mode=True, enable_lora=True, speculative_config=speculation
    ) as llm:
        compiles = len(exact_sdk.compiles())
        for level in (1, 2, None):
            results = generate(
                llm, [random_tokens(40)] * 2, loras=[lora, None], max_tokens=4, logprobs=5
            )
            for result, used in zip(results, (lora, None), strict=True):
                assert result.num_cached_tokens == 0
                assert_logprobs_match(result, adapted_oracle(model, used))
            assert bool(exact_sdk.held()) == on_card
            if level:
                llm.sleep(level)
                assert not exact_sdk.held()
                with pytest.raises(Exception, match="asleep"):
                    llm.llm_engine.add_lora(lora)
                llm.wake_up(["weights"])
                llm.collective_rpc("reload_weights")
                llm.wake_up(["kv_cache"])
        assert len(exact_sdk.compiles()) == compiles


def test_sleep_leaves_requests_and_random_numbers_to_go_on(tiny):
    with engine(tiny("llama"), ONE_PROCESS, enable_sleep_mode=True) as llm:
        drawn, core = set(), llm.llm_engine
        for _ in range(3):
            (result,) = generate(llm, [[5]], temperature=2, max_tokens=8)
            drawn.add(tuple(result.outputs[0].token_ids))
            llm.sleep()
            llm.wake_up()
        assert len(drawn) == 3

        params = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True, logprobs=5)
        core.add_request("kept", {"prompt_token_ids": random_tokens(9)}, params)
        for _ in range(4):
            core.step()
        llm.sleep(mode="keep")
        # This is what /resume does. It does not wake the worker.
        core.engine_core.engine_core.resume_scheduler()
        results = []
        while core.has_unfinished_requests():
            results += core.step()
        assert len(results[-1].outputs[0].token_ids) == 12
        assert_logprobs_match(results[-1], load_oracle(tiny("llama")))


def test_loading_and_sleep_report_the_bytes_that_the_chip_shows(tiny, exact_sdk, logged):
    with engine(tiny("llama"), exact_sdk.environ, enable_sleep_mode=True) as llm:
        backend = llm.llm_engine.vllm_config.qaic_backends["main"]
        awake = backend.memory().free
        llm.sleep()
        assert llm.collective_rpc("loaded_bytes") == [backend.memory().free - awake] != [0]
    assert re.search(r"of KV planned, [\d.]+ GiB measured.*Sleep freed", "".join(logged()), re.S)


def test_an_array_of_state_gives_its_memory_back():
    process, megabytes = psutil.Process(), 2**20
    # After one such array malloc would serve the next from its heap, and could keep that.
    for _ in range(2):
        arrays = [mapped_zeros((16, megabytes), np.uint8) for _ in range(8)]
        assert not any(array.any() for array in arrays)
        for index in range(8):
            arrays[index].fill(1)
        held = process.memory_info().rss
        arrays.clear()
        assert held - process.memory_info().rss > 100 * megabytes
