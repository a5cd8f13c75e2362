"""Disaggregated serving's share of an engine's plan."""

from typing import TYPE_CHECKING

from vllm_qaic.compat import older_transfer_fields
from vllm_qaic.config import QaicConfig
from vllm_qaic.errors import ConfigError, UnsupportedError
from vllm_qaic.features.kv_transfer.settings import KVTransferSettings, read_settings

if TYPE_CHECKING:
    from vllm.config import VllmConfig


def plan_kv_transfer(
    vllm_config: "VllmConfig", config: QaicConfig, can_transfer: bool
) -> KVTransferSettings | None:
    """The checked settings of the engine's connector, or None if it has none."""
    given = vllm_config.kv_transfer_config
    prefill_only = config.prefill_only
    if given is None or given.kv_connector is None:
        return None
    settings = read_settings(given, older_transfer_fields(given))
    if prefill_only is not None and (settings.consumes if prefill_only else not settings.consumes):
        raise ConfigError(f"prefill_only={prefill_only} does not suit kv_role={given.kv_role!r}.")
    if not can_transfer or vllm_config.model_config.is_encoder_decoder:
        raise UnsupportedError(
            "kv_transfer_config needs SDK 1.22 or newer, a program with none of the vendor's ring "
            "caches, and a model other than Whisper."
        )
    return settings
