"""Entries stay in the producer's memory, and the consumer reads them from there with NIXL."""

import os
import struct
import threading
import time
import uuid

import numpy as np

from vllm_qaic.features.kv_transfer.settings import KVTransferSettings
from vllm_qaic.features.kv_transfer.stores import EntryStore

# An entry's address and length. The producer's own description follows.
_LOCATION = struct.Struct("<QQ")


class NixlStore(EntryStore):
    """Holds entries in a ring buffer that other engines read with NIXL.

    `directory` holds only each entry's address. An entry that is overwritten fails its checksum.
    """

    def __init__(self, directory: EntryStore, settings: KVTransferSettings) -> None:
        if settings.host in ("localhost", "::1") or settings.host.startswith("127."):
            os.environ.setdefault("UCX_NET_DEVICES", "lo")
        from nixl._api import nixl_agent, nixl_agent_config

        self._directory = directory
        self._settings = settings
        self._lock = threading.Lock()
        self._agent = nixl_agent(uuid.uuid4().hex, nixl_agent_config(backends=["UCX"]))
        # The producer's entries, in a ring, and then room for one that the consumer reads.
        self._memory = np.zeros(
            (settings.produces + settings.consumes, settings.capacity), np.uint8
        )
        self._agent.register_memory(
            [(self._memory.ctypes.data, self._memory.nbytes, 0, "")], "DRAM"
        )
        self._description = self._agent.get_agent_metadata()
        self._next = 0
        self._peers: dict[bytes, str] = {}

    def put(self, key: str, entry: bytes) -> None:
        """Write the entry into the ring, and its address into the directory."""
        if len(entry) > self._settings.capacity:
            raise ValueError(f"its {len(entry)} bytes are more than kv_buffer_size")
        start = self._next if self._next + len(entry) <= self._settings.capacity else 0
        self._next = start + len(entry)
        self._memory[0, start : self._next] = np.frombuffer(entry, np.uint8)
        location = _LOCATION.pack(self._memory.ctypes.data + start, len(entry))
        self._directory.put(key, location + self._description)

    def get(self, key: str) -> bytes | None:
        """Look the entry up in the directory, and read it from its producer's memory."""
        if (listed := self._directory.get(key)) is None:
            return None
        address, length = _LOCATION.unpack_from(listed)
        description = listed[_LOCATION.size :]
        if length > self._settings.capacity:
            raise ValueError(f"its {length} bytes are more than kv_buffer_size")
        with self._lock:
            if description == self._description:
                start = address - self._memory.ctypes.data
                return self._memory[0, start : start + length].tobytes()
            self._read(description, address, length)
            return self._memory[-1, :length].tobytes()

    def close(self) -> None:
        """Close the directory."""
        self._directory.close()

    def _read(self, description: bytes, address: int, length: int) -> None:
        agent = self._agent
        deadline = time.monotonic() + self._settings.wait_seconds
        if description not in self._peers:
            self._peers[description] = agent.add_remote_agent(description)
        ends = (self._memory[-1].ctypes.data, address)
        local, remote = (agent.get_xfer_descs([(at, length, 0)], "DRAM") for at in ends)
        handle = agent.initialize_xfer("READ", local, remote, self._peers[description])
        try:
            state = agent.transfer(handle)
            while state == "PROC" and time.monotonic() < deadline:
                time.sleep(0.001)
                state = agent.check_xfer_state(handle)
        finally:
            agent.release_xfer_handle(handle)
        if state != "DONE":
            raise ConnectionError(f"NIXL's read ended as {state}")
