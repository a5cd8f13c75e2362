"""Call the planner with no engine around it."""

import dataclasses

from tests.devices import config_of
from vllm_qaic.backends import select_backend
from vllm_qaic.cost.products import PRODUCTS
from vllm_qaic.planner.plan import plan
from vllm_qaic.planner.settings import Settings

ULTRA = PRODUCTS["ultra"].device(host_memory=2**40)
ROOMY = dataclasses.replace(ULTRA, chip_memory=2**50)


def on_host(backend, memory=2**50):
    info = select_backend(config_of(backend=backend)).info()
    return dataclasses.replace(info, host_memory=memory)


def planned(model, device=ROOMY, context=4096, slots=4, **keys):
    """The main program for a ModelInfo. `keys` go by the names of their fields."""
    return plan(Settings(config_of(**keys), context=context, slots=slots), model, device).main
