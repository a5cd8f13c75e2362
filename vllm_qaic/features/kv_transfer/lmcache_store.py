"""Entries in LMCache's own storage: memory, disk or a remote server, as its config says."""

import itertools
import os

import torch

from vllm_qaic.errors import ConfigError
from vllm_qaic.features.kv_transfer.settings import KVTransferSettings
from vllm_qaic.features.kv_transfer.stores import EntryStore

# LMCache moves chunks of one shape, so an entry is cut into pieces. Its length comes first.
_PIECE_BYTES = 2**20
_LENGTH_BYTES = 8
# The back ends whose entries only this process finds.
_PRIVATE = ("LocalCPUBackend", "LocalDiskBackend")


class LMCacheStore(EntryStore):
    """Stores each entry in LMCache, as pieces of a fixed size."""

    def __init__(self, settings: KVTransferSettings) -> None:
        os.environ.setdefault("LMCACHE_TRACK_USAGE", "false")
        from lmcache.inprocess.integration.vllm.utils import lmcache_get_or_create_config
        from lmcache.inprocess.v1.event_manager import EventManager
        from lmcache.inprocess.v1.metadata import LMCacheMetadata
        from lmcache.inprocess.v1.storage_backend.storage_manager import StorageManager

        config = lmcache_get_or_create_config()
        shape = (1, 2, config.chunk_size, 1, _PIECE_BYTES // 4 // config.chunk_size)
        self._metadata = LMCacheMetadata(
            model_name="vllm-qaic",
            world_size=1,
            local_world_size=1,
            worker_id=0,
            local_worker_id=0,
            kv_dtype=torch.float16,
            kv_shape=shape,
            role="worker",
            chunk_size=config.chunk_size,
        )
        self._manager = StorageManager(config, self._metadata, EventManager())
        self._is_shared = not set(self._manager.storage_backends) <= set(_PRIVATE)
        if not (self._is_shared or (settings.produces and settings.consumes)):
            self.close()
            raise ConfigError(
                "LMCache's memory and disk are private to one engine, so no entry would reach the "
                "other. Set LMCACHE_REMOTE_URL, or remote_url in LMCACHE_CONFIG_FILE."
            )

    def put(self, key: str, entry: bytes) -> None:
        """Replace the key's pieces. Raises MemoryError if LMCache has no room."""
        # LMCache keeps the first value of a key, and the new entry has a later expiry.
        for index in itertools.count():
            if not self._manager.remove(self._name(key, index)):
                break
        left = memoryview(len(entry).to_bytes(_LENGTH_BYTES) + entry)
        shapes = self._metadata.get_shapes()
        dtypes = self._metadata.get_dtypes()
        for index in itertools.count():
            if not left:
                return
            piece = self._manager.allocate(shapes, dtypes, busy_loop=False)
            if piece is None:
                raise MemoryError("LMCache has no room")
            room = piece.tensor.view(torch.uint8).numpy().reshape(-1).data
            size = min(len(left), len(room))
            room[:size] = left[:size]
            left = left[size:]
            self._manager.batched_put([self._name(key, index)], [piece])

    def get(self, key: str) -> bytes | None:
        """Join the key's pieces. None if any is missing."""
        data = bytearray()
        for index in itertools.count():
            name = self._name(key, index)
            if self._is_shared:
                # LMCache would answer with its own copy, though another engine has put a newer one.
                self._manager.remove(name, list(_PRIVATE))
            if (piece := self._manager.get(name)) is None:
                break
            data += piece.tensor.view(torch.uint8).numpy().tobytes()
            piece.ref_count_down()
            if len(data) >= (end := _LENGTH_BYTES + int.from_bytes(data[:_LENGTH_BYTES])):
                return bytes(data[_LENGTH_BYTES:end])
        return None

    def close(self) -> None:
        """Close LMCache's storage manager."""
        self._manager.close()

    def _name(self, key: str, index: int) -> object:
        from lmcache.utils import CacheEngineKey

        return CacheEngineKey(f"vllm-qaic-{key}", 1, 0, index, torch.float16)
