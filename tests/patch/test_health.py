import asyncio
from types import SimpleNamespace

import pytest
from vllm.v1.engine import async_llm

import vllm_qaic.patch  # noqa: F401
from tests.devices import card, open_device


def test_health_sees_a_chip_that_was_lost_while_idle(sdk, tiny, store):
    device = open_device(tiny("llama"), store, backend=card(sdk))

    async def collective_rpc(method):
        return getattr(device, method)()

    engine = SimpleNamespace(errored=False, collective_rpc=collective_rpc)
    asyncio.run(async_llm.AsyncLLM.check_health(engine))
    with sdk.fault("device_lost", after_runs=0):
        assert asyncio.run(async_llm._qaic_stock["AsyncLLM.check_health"](engine)) is None
        with pytest.raises(async_llm.EngineDeadError):
            asyncio.run(async_llm.AsyncLLM.check_health(engine))
    device.close()
