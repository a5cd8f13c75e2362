import pytest

from tests.adapters import adapted_oracle, make_adapter
from tests.engines import assert_logprobs_match, engine, generate
from tests.families import random_tokens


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
