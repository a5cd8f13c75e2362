"""Where entries wait. A store may lose any of them, and may raise: the consumer then computes."""

import contextlib
import os
import time
import uuid
from pathlib import Path
from typing import Protocol

from vllm_qaic.errors import ConfigError
from vllm_qaic.kv_transfer.settings import KVTransferSettings

SHARED_MEMORY = Path("/dev/shm")


class EntryStore(Protocol):
    """A map from keys to entries that several engines share."""

    def put(self, key: str, entry: bytes) -> None:
        """Store an entry, in place of any that has this key."""

    def get(self, key: str) -> bytes | None:
        """The key's entry, or None if there is none."""

    def close(self) -> None:
        """Release what the process holds. The entries stay."""


def open_store(settings: KVTransferSettings) -> EntryStore:
    """Connect to the store that the settings name."""
    store: EntryStore
    if settings.store == "lmcache":
        from vllm_qaic.kv_transfer.lmcache_store import LMCacheStore

        store = LMCacheStore()
    else:
        store = SharedMemoryStore(settings) if settings.store == "shm" else RedisStore(settings)
    if settings.transport == "nixl":
        from vllm_qaic.kv_transfer.nixl_store import NixlStore

        return NixlStore(store, settings)
    return store


class SharedMemoryStore(EntryStore):
    """Stores each entry as a file in /dev/shm, whose mtime is the moment of its expiry."""

    def __init__(self, settings: KVTransferSettings) -> None:
        self._settings = settings
        self.folder = SHARED_MEMORY / f"vllm-qaic-{os.getuid()}-{settings.port}"
        self.folder.mkdir(mode=0o700, exist_ok=True)
        status = self.folder.lstat()
        if status.st_uid != os.getuid() or status.st_mode & 0o077:
            raise ConfigError(
                f"Others can use {self.folder}. Remove it, or choose another kv_port."
            )

    def put(self, key: str, entry: bytes) -> None:
        """Write the entry's file, after deleting the oldest ones to make room."""
        if len(entry) > self._settings.capacity:
            raise ValueError(f"its {len(entry)} bytes are more than kv_buffer_size")
        self._sweep(self._settings.capacity - len(entry))
        partial = self.folder / f".{uuid.uuid4().hex}"
        expiry = time.time() + self._settings.ttl_seconds
        try:
            partial.write_bytes(entry)
            os.utime(partial, (expiry, expiry))
            partial.replace(self.folder / key)
        finally:
            partial.unlink(missing_ok=True)

    def get(self, key: str) -> bytes | None:
        """Read the entry's file, if there is one."""
        with contextlib.suppress(FileNotFoundError):
            return (self.folder / key).read_bytes()
        return None

    def close(self) -> None:
        """Delete the files that have expired."""
        self._sweep(self._settings.capacity)

    def _sweep(self, room: int) -> None:
        files = []
        for file in self.folder.iterdir():
            with contextlib.suppress(FileNotFoundError):
                status = file.stat()
                # Another engine may be writing this one.
                grace = self._settings.ttl_seconds if file.name.startswith(".") else 0
                files.append((status.st_mtime + grace, status.st_size, file))
        for expiry, size, file in sorted(files, reverse=True):
            room -= size
            if room < 0 or expiry < time.time():
                file.unlink(missing_ok=True)


class RedisStore(EntryStore):
    """Stores entries in Redis or Valkey."""

    def __init__(self, settings: KVTransferSettings) -> None:
        import redis
        from redis.backoff import NoBackoff
        from redis.retry import Retry

        self._ttl_ms = max(1, int(settings.ttl_seconds * 1000))
        waits = dict.fromkeys(("socket_timeout", "socket_connect_timeout"), settings.wait_seconds)
        self._client = redis.Redis.from_url(settings.store, retry=Retry(NoBackoff(), 1), **waits)

    def put(self, key: str, entry: bytes) -> None:
        """Set the key, to expire after `ttl_seconds`."""
        self._client.set(f"vllm-qaic:{key}", entry, px=self._ttl_ms)

    def get(self, key: str) -> bytes | None:
        """The key's value, if it has one."""
        entry = self._client.get(f"vllm-qaic:{key}")
        return entry if isinstance(entry, bytes) else None

    def close(self) -> None:
        """Close the connections."""
        self._client.close()
