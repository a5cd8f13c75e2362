"""Where entries wait. A store may lose any of them, and may raise: the consumer then computes."""

import contextlib
import fcntl
import logging
import os
import shutil
import threading
import time
import uuid
import weakref
from pathlib import Path
from typing import Protocol

from vllm_qaic.errors import ConfigError
from vllm_qaic.features.kv_transfer.settings import KVTransferSettings

logger = logging.getLogger(f"vllm.{__name__}")

SHARED_MEMORY = Path("/dev/shm")


class EntryStore(Protocol):
    """A map from keys to entries that several engines share."""

    def put(self, key: str, entry: bytes) -> None:
        """Store an entry, in place of any that has this key."""

    def get(self, key: str) -> bytes | None:
        """The key's entry, or None if there is none."""

    def close(self) -> None:
        """Release what the process holds. The entries stay for the other engines."""


class SharedMemoryStore(EntryStore):
    """Stores each entry as a file in /dev/shm, whose mtime is the moment of its expiry.

    Each engine holds a shared lock on the folder, which the system drops if the engine is killed.
    """

    def __init__(self, settings: KVTransferSettings) -> None:
        self._settings = settings
        self.folder = SHARED_MEMORY / f"vllm-qaic-{os.getuid()}-{settings.port}"
        # This also runs at exit, for a script that never shuts its engine down.
        self._leave = weakref.finalize(self, _leave, self.folder, _join(self.folder), os.getpid())
        self._closed = threading.Event()
        self._sweeper = threading.Thread(target=self._sweep_until_closed, daemon=True)
        self._sweeper.start()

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
        """Delete the files that have expired, or the whole folder if no other engine has it."""
        self._closed.set()
        self._sweeper.join()
        self._leave()

    def _sweep_until_closed(self) -> None:
        """An idle engine writes nothing, and prompts must not outlast their time for that."""
        while not self._closed.is_set():
            self._closed.wait(max(1, self._settings.ttl_seconds))
            with contextlib.suppress(FileNotFoundError):  # Somebody has removed the folder.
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


def _join(folder: Path) -> int:
    """Make the folder if need be, and lock it. Returns the descriptor that holds the lock."""
    while True:
        folder.mkdir(mode=0o700, exist_ok=True)
        # The last engine may be removing it meanwhile.
        with contextlib.suppress(FileNotFoundError):
            status = folder.lstat()
            if status.st_uid != os.getuid() or status.st_mode & 0o077:
                raise ConfigError(f"Others can use {folder}. Remove it, or choose another kv_port.")
            descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
            fcntl.flock(descriptor, fcntl.LOCK_SH)
            if os.fstat(descriptor).st_nlink:
                return descriptor
            os.close(descriptor)


def _leave(folder: Path, descriptor: int, owner: int) -> None:
    """Give up the lock, and remove the folder if nobody else has one."""
    # A forked process shares its parent's lock.
    if os.getpid() == owner:
        # Unlocking first lets one of two engines that stop together find the folder free.
        fcntl.flock(descriptor, fcntl.LOCK_UN)
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.fstat(descriptor).st_nlink:
                shutil.rmtree(folder)
            fcntl.flock(descriptor, fcntl.LOCK_UN)
    os.close(descriptor)


class RedisStore(EntryStore):
    """Stores entries in Redis or Valkey."""

    def __init__(self, settings: KVTransferSettings) -> None:
        import redis
        from redis.backoff import NoBackoff
        from redis.retry import Retry

        def client(seconds: float) -> redis.Redis:
            # One more try, for a connection that the server has closed as idle.
            retry = Retry(NoBackoff(), 1, (redis.ConnectionError,))
            waits = dict.fromkeys(("socket_timeout", "socket_connect_timeout"), seconds)
            return redis.Redis.from_url(settings.store, retry=retry, **waits)

        self._ttl_ms = max(1, int(settings.ttl_seconds * 1000))
        self._reader = client(settings.wait_seconds)
        # No request waits for a write, so it is of use until its entry expires.
        self._writer = client(settings.ttl_seconds)
        try:
            with contextlib.suppress(redis.exceptions.NoPermissionError):  # It may only GET or SET.
                self._reader.ping()
        except (redis.AuthenticationError, redis.ResponseError, redis.InvalidResponse) as error:
            self.close()
            raise ConfigError(
                f"The store refuses this engine: {str(error).rstrip('.')}. Check the user, the "
                "password and the database in the URL of kv_connector_extra_config's store."
            ) from None
        except redis.RedisError as error:
            logger.warning("Until the store answers, the consumer computes each prompt: %s", error)

    def put(self, key: str, entry: bytes) -> None:
        """Set the key, to expire after `ttl_seconds`."""
        self._writer.set(_redis_key(key), entry, px=self._ttl_ms)

    def get(self, key: str) -> bytes | None:
        """The key's value, if it has one."""
        entry = self._reader.get(_redis_key(key))
        return entry if isinstance(entry, bytes) else None

    def close(self) -> None:
        """Close the connections."""
        self._reader.close()
        self._writer.close()


def _redis_key(key: str) -> str:
    return f"vllm-qaic:{key}"
