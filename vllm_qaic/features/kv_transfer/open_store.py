"""Choose the store for an engine's entries."""

from vllm_qaic.features.kv_transfer.settings import KVTransferSettings
from vllm_qaic.features.kv_transfer.stores import EntryStore, RedisStore, SharedMemoryStore


def open_store(settings: KVTransferSettings) -> EntryStore:
    """Connect to the store that the settings name."""
    store: EntryStore
    if settings.store == "lmcache":
        from vllm_qaic.features.kv_transfer.lmcache_store import LMCacheStore

        store = LMCacheStore(settings)
    else:
        store = SharedMemoryStore(settings) if settings.store == "shm" else RedisStore(settings)
    if settings.transport == "nixl":
        from vllm_qaic.features.kv_transfer.nixl_store import NixlStore

        return NixlStore(store, settings)
    return store
