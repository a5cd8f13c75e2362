"""An entry: a header, a checksum, and raw tensors in safetensors. Nothing in it is ever run."""

import hashlib
import struct
import time
from collections.abc import Mapping

import numpy as np
import safetensors.numpy

FORMAT_VERSION = 1
# The format's version, the entry's key, and when it expires.
_HEADER = struct.Struct("<I32sd")
_CHECKSUM_BYTES = 32


def encode(key: str, arrays: Mapping[str, np.ndarray], ttl_seconds: float) -> bytes:
    """The bytes of an entry that holds `arrays`, and expires after `ttl_seconds`."""
    header = _HEADER.pack(FORMAT_VERSION, bytes.fromhex(key), time.time() + ttl_seconds)
    tensors = safetensors.numpy.save(dict(arrays))
    checksum = hashlib.sha256(header)
    checksum.update(tensors)
    return b"".join((checksum.digest(), header, tensors))


def decode(key: str, entry: bytes) -> dict[str, np.ndarray] | None:
    """An entry's arrays, or None if it has expired.

    Raises ValueError if it is damaged, or is not this key's.
    """
    body = memoryview(entry)[_CHECKSUM_BYTES:]
    if hashlib.sha256(body).digest() != entry[:_CHECKSUM_BYTES]:
        raise ValueError("its checksum is wrong")
    if len(body) < _HEADER.size:
        raise ValueError("it has no header")
    version, own_key, expiry = _HEADER.unpack_from(body)
    if (version, own_key.hex()) != (FORMAT_VERSION, key):
        raise ValueError("it has another key or format")
    if not time.time() < expiry:
        return None
    try:
        return safetensors.numpy.load(bytes(body[_HEADER.size :]))
    except (safetensors.SafetensorError, KeyError) as error:  # KeyError: a type that NumPy lacks.
        raise ValueError(f"its tensors cannot be read: {error}") from None
