"""An engine's settings for KV transfer."""

from dataclasses import dataclass, field

# Each name of the connector, with the store that it stands for.
CONNECTORS = {"QaicConnector": "shm", "QaicLMCacheConnectorV1": "lmcache"}


@dataclass(frozen=True)
class KVTransferSettings:
    """An engine's role in KV transfer, and the store that it uses. `capacity` is in bytes."""

    produces: bool
    consumes: bool
    host: str
    # Engines on one host share entries if they have the same.
    port: int
    capacity: int
    # A URL may hold a password.
    store: str = field(default="shm", repr=False)
    transport: str = "store"
    ttl_seconds: float = 120
    # How long a request is held back for its entry.
    wait_seconds: float = 2
