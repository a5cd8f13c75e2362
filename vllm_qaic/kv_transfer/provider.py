"""The runner's half of disaggregated serving: entries become transfers, and transfers entries."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np

from vllm_qaic.backends.protocol import Tensor, Transfer
from vllm_qaic.batching.request import Request
from vllm_qaic.graph import names
from vllm_qaic.kv_transfer.exchange import Arrays, Exchange
from vllm_qaic.planner.plan import EnginePlan

logger = logging.getLogger(f"vllm.{__name__}")

# The scheduler and the worker of an engine are one process, and share a store.
_EXCHANGES: dict[int, Exchange] = {}


def shared_exchange(plan: EnginePlan) -> Exchange:
    assert plan.handoff is not None
    if id(plan) not in _EXCHANGES:
        _EXCHANGES[id(plan)] = Exchange(plan.handoff)
    return _EXCHANGES[id(plan)]


def close_exchange(plan: EnginePlan) -> None:
    if exchange := _EXCHANGES.pop(id(plan), None):
        exchange.close()


class Handoff:
    def __init__(self, exchange: Exchange, retained: Mapping[str, Tensor]) -> None:
        self._exchange = exchange
        self._state = {
            n: t for n, t in retained.items() if names.is_cache(n) or names.is_recurrent(n)
        }
        self._is_hybrid = any(map(names.is_recurrent, retained))
        self._loads: Mapping[str, Arrays] = {}

    def take_orders(self, orders: Any, requests: Any) -> None:
        self._loads = orders.loads
        for request_id, key in orders.save_keys.items():
            if request_id in requests:
                requests[request_id].save_key = key

    def state_of(self, request: Request) -> Arrays | None:
        """The prompt's state before its last token, if another engine has computed that."""
        if (arrays := self._loads.get(request.id)) is None:
            return None
        found = {name: (array.shape, array.dtype) for name, array in arrays.items()}
        if found != self._layout(request):
            logger.warning("A prompt's entry does not fit this program, so it is computed here.")
            return None
        return arrays

    def download(
        self, request: Request, slot: int, start: int, stop: int
    ) -> tuple[int, Transfer] | None:
        """If it is due in these tokens: after how many to copy the prompt's state out, and how."""
        # A recurrent state must be caught before the last token. KV can wait until after it.
        due = len(request.prompt) - 1 if self._is_hybrid else stop
        if request.save_key is None or stop < len(request.prompt) - self._is_hybrid or due < start:
            return None
        arrays = {name: np.empty(*tensor) for name, tensor in self._layout(request).items()}
        return due, Transfer(slot, 0, arrays, upload=False)

    def store(self, exports: Mapping[str, Arrays]) -> None:
        for key, arrays in exports.items():
            self._exchange.store(key, arrays)

    def _layout(self, request: Request) -> dict[str, Tensor]:
        tokens = len(request.prompt) - 1
        return {
            name: Tensor((heads, tokens if names.is_cache(name) else depth, width), dtype)
            for name, ((_, heads, depth, width), dtype) in self._state.items()
        }
