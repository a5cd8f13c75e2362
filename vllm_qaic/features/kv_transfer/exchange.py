"""Store and fetch entries in threads, so that decoding goes on meanwhile."""

import logging
import threading
import time
from collections import deque
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from vllm_qaic.features.kv_transfer import entries
from vllm_qaic.features.kv_transfer.open_store import open_store
from vllm_qaic.features.kv_transfer.settings import KVTransferSettings

logger = logging.getLogger(f"vllm.{__name__}")

Arrays = Mapping[str, np.ndarray]
# Each holds a prompt's state in the host's memory. More writes may wait if they are small.
MAX_PENDING = 32
_FIRST_PAUSE = 0.002
_LONGEST_PAUSE = 0.1


class Exchange:
    """An engine's connection to the store, with the threads that write and read entries."""

    def __init__(self, settings: KVTransferSettings) -> None:
        self.settings = settings
        self._store = open_store(settings)
        # A thread for each fetch, so that one whose entry is late holds up no other.
        self._writer = ThreadPoolExecutor(1)
        self._readers = ThreadPoolExecutor(MAX_PENDING)
        # The writes that are under way, oldest first, with their bytes.
        self._writes: deque[tuple[Future[None], int]] = deque()
        self._closed = threading.Event()

    def store(self, key: str, arrays: Arrays) -> None:
        """Queue an entry to be written. It is dropped if too many are waiting."""
        while self._writes and self._writes[0][0].done():
            self._writes.popleft()
        held = sum(size for _, size in self._writes)
        if len(self._writes) < MAX_PENDING or held < self.settings.capacity:
            size = sum(array.nbytes for array in arrays.values())
            stale = time.monotonic() + self.settings.ttl_seconds
            self._writes.append((self._writer.submit(self._put, key, arrays, stale), size))
        else:
            logger.warning("The store is too slow, so a prompt's entry is dropped.")

    def fetch(self, key: str, until: float) -> Future[Arrays | None]:
        """Start to read an entry. Unless `until` is 0, it is promised, and awaited until then."""
        return self._readers.submit(self._get, key, until)

    def close(self) -> None:
        """Finish the queued writes, end the reads, and close the store."""
        self._closed.set()
        self._readers.shutdown(cancel_futures=True)
        self._writer.shutdown()
        self._store.close()

    def _put(self, key: str, arrays: Arrays, stale: float) -> None:
        try:
            if time.monotonic() > stale:
                raise TimeoutError("it has waited for ttl_seconds")
            self._store.put(key, entries.encode(key, arrays, self.settings.ttl_seconds))
        except Exception as error:  # Each store's library has errors of its own.
            logger.warning("A prompt's entry could not be stored: %s", error)

    def _get(self, key: str, until: float) -> Arrays | None:
        pause = _FIRST_PAUSE
        try:
            while True:
                entry = self._store.get(key)
                arrays = None if entry is None else entries.decode(key, entry)
                if arrays is not None or not until or self._closed.wait(pause):
                    return arrays
                if time.monotonic() > until:
                    raise TimeoutError(
                        "it did not come in wait_seconds. If none does, give the producer the same "
                        "store, kv_port, model, back end and number formats"
                    )
                pause = min(2 * pause, _LONGEST_PAUSE)
        except Exception as error:
            logger.warning("A prompt's entry cannot be used, so it is computed here: %s", error)
            return None


# The scheduler and the worker of an engine are one process, and hold the same settings object.
_SHARED: dict[int, Exchange] = {}


def shared_exchange(settings: KVTransferSettings) -> Exchange:
    """The one exchange of the engine that has these settings."""
    if id(settings) not in _SHARED:
        _SHARED[id(settings)] = Exchange(settings)
    return _SHARED[id(settings)]


def close_exchange(settings: KVTransferSettings | None) -> None:
    """Close the exchange of the engine that has these settings, if it was opened."""
    if exchange := _SHARED.pop(id(settings), None):
        exchange.close()
