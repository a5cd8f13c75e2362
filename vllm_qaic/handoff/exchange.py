"""Store and fetch entries in threads, so that decoding goes on meanwhile."""

import logging
import threading
import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from vllm_qaic.handoff import entries
from vllm_qaic.handoff.settings import HandoffSettings
from vllm_qaic.handoff.stores import open_store

logger = logging.getLogger(f"vllm.{__name__}")

Arrays = Mapping[str, np.ndarray]
# Each holds a prompt's state in the host's memory.
MAX_PENDING = 32
_FIRST_PAUSE, _LONGEST_PAUSE = 0.002, 0.1


class Exchange:
    def __init__(self, settings: HandoffSettings) -> None:
        self.settings, self._store = settings, open_store(settings)
        # A thread for each fetch, so that one whose entry is late holds up no other.
        self._writer, self._readers = ThreadPoolExecutor(1), ThreadPoolExecutor(MAX_PENDING)
        self._room = threading.Semaphore(MAX_PENDING)

    def store(self, key: str, arrays: Arrays) -> None:
        if self._room.acquire(blocking=False):
            self._writer.submit(self._put, key, arrays)
        else:
            logger.warning("The store is too slow, so a prompt's entry is dropped.")

    def fetch(self, key: str, until: float) -> Future[Arrays | None]:
        """If the entry is not there yet, this asks again until that moment."""
        return self._readers.submit(self._get, key, until)

    def close(self) -> None:
        self._readers.shutdown(cancel_futures=True)
        self._writer.shutdown()
        self._store.close()

    def _put(self, key: str, arrays: Arrays) -> None:
        try:
            self._store.put(key, entries.encode(key, arrays, self.settings.ttl_seconds))
        except Exception as error:  # Each store's library has errors of its own.
            logger.warning("A prompt's entry could not be stored: %s", error)
        finally:
            self._room.release()

    def _get(self, key: str, until: float) -> Arrays | None:
        pause = _FIRST_PAUSE
        try:
            while True:
                entry = self._store.get(key)
                arrays = None if entry is None else entries.decode(key, entry)
                if arrays is not None or time.monotonic() > until:
                    return arrays
                time.sleep(pause)
                pause = min(2 * pause, _LONGEST_PAUSE)
        except Exception as error:
            logger.warning("A prompt's entry cannot be used, so it is computed here: %s", error)
            return None
