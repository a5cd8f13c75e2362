"""A prompt's state goes from one chip to another."""

import os

import pytest

from tests.e2e.shared import FACTS, PROMPTS, complete, params, start_engine
from tests.services import free_port

pytestmark = pytest.mark.devices(2)


def test_the_consumer_goes_on_from_the_producer(monkeypatch):
    chips = os.environ.get("QAIC_VISIBLE_DEVICES", "0,1").split(",")
    port = free_port()
    engines = []
    for chip, role in zip(chips, ("kv_producer", "kv_consumer"), strict=True):
        monkeypatch.setenv("QAIC_VISIBLE_DEVICES", chip)
        transfer = dict(kv_connector="QaicConnector", kv_role=role, kv_port=port)
        engines.append(start_engine(kv_transfer_config=transfer))
    complete(engines[0], PROMPTS, max_tokens=1)
    promised = params(extra_args={"kv_transfer_params": {"do_remote_prefill": True}})
    for result, word in zip(engines[1].generate(PROMPTS, promised), FACTS.values(), strict=True):
        assert result.num_cached_tokens == len(result.prompt_token_ids) - 1
        assert word in result.outputs[0].text
    for llm in engines:
        llm.llm_engine.engine_core.shutdown()
