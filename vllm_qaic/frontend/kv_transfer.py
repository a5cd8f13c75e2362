"""Read and check `kv_transfer_config`."""

import importlib.util
from typing import TYPE_CHECKING, Any

from vllm.logger import init_logger

from vllm_qaic.compat import older_transfer_fields
from vllm_qaic.config import values
from vllm_qaic.errors import ConfigError, UnsupportedError
from vllm_qaic.features.kv_transfer.settings import CONNECTORS, KVTransferSettings

if TYPE_CHECKING:
    from vllm.config import KVTransferConfig

logger = init_logger(f"vllm.{__name__}")

_REDIS_SCHEMES = ("redis://", "rediss://", "unix://")
_OPTIONS = {
    "store": values.text,
    "transport": values.choice("store", "nixl"),
    "ttl_seconds": values.seconds,
    "wait_seconds": values.seconds,
    "kv_buffer_size": float,
    "kv_ip": values.text,
}


def read_transfer(given: "KVTransferConfig") -> KVTransferSettings:
    """Check vLLM's config, and give the connector's settings."""
    older = older_transfer_fields(given)
    if given.kv_connector not in CONNECTORS:
        raise UnsupportedError(
            f"kv_connector={given.kv_connector!r} needs KV in a GPU's blocks. Use QaicConnector, "
            "which can keep its entries in Redis or LMCache, and move them by NIXL."
        )
    options: dict[str, Any] = {"store": CONNECTORS[given.kv_connector]}
    for key, value in given.kv_connector_extra_config.items():
        if key not in _OPTIONS:
            raise ConfigError(
                f"kv_connector_extra_config has {key!r}. It takes {', '.join(_OPTIONS)}."
            )
        try:
            options[key] = _OPTIONS[key](value)
        except (TypeError, ValueError) as error:
            raise ConfigError(f"kv_connector_extra_config's {key}: {error}.") from None
    host = options.pop("kv_ip", older["kv_ip"])
    capacity = options.pop("kv_buffer_size", older["kv_buffer_size"])
    if not 2**20 <= capacity <= 2**44:
        raise ConfigError(f"kv_buffer_size is in bytes, and must be from {2**20} to {2**44}.")
    if given.kv_buffer_device != "cpu":
        raise ConfigError("Entries pass through the host, so kv_buffer_device must be 'cpu'.")
    if older["kv_rank"] is not None or older["kv_parallel_size"] != 1:
        logger.info_once("kv_rank and kv_parallel_size have no effect: keys find the entries.")
    roles = given.is_kv_producer, given.is_kv_consumer
    settings = KVTransferSettings(*roles, host, given.kv_port, int(capacity), **options)
    _require_packages(settings)
    if settings.store.startswith(_REDIS_SCHEMES):
        _check_url(settings.store)
    return settings


def _require_packages(settings: KVTransferSettings) -> None:
    kind = "redis" if settings.store.startswith(_REDIS_SCHEMES) else settings.store
    if kind not in ("shm", "redis", "lmcache"):
        raise ConfigError(
            "kv_connector_extra_config's store must be shm, lmcache or a redis:// URL."
        )
    for package in {kind, settings.transport} - {"shm", "store"}:
        if importlib.util.find_spec(package) is None:
            raise ConfigError(
                f"This kv_transfer_config needs {package}. Install the extra of that name."
            )


def _check_url(url: str) -> None:
    from redis.connection import parse_url

    try:
        parse_url(url)
    except ValueError:
        # The library's own message may quote a part of the password.
        raise ConfigError(
            "kv_connector_extra_config's store is not a valid URL of Redis. In a password, write "
            "/, ? and # as %2F, %3F and %23."
        ) from None
