"""The back ends. Each turns the exported graph into a program, and runs it."""

from vllm_qaic.backends.protocol import Backend
from vllm_qaic.config import QaicConfig


def select_backend(config: QaicConfig) -> Backend:
    """With an SDK installed, `auto` means the card or an error, and never the CPU."""
    name = config.backend
    if name == "auto":
        name = "card" if config.sdk_dir.is_dir() else "sim"
    if name == "card":
        from vllm_qaic.backends.card import CardBackend

        return CardBackend(config)
    if name == "reference":
        from vllm_qaic.backends.reference import ReferenceBackend

        return ReferenceBackend(config)
    from vllm_qaic.backends.sim import SimBackend

    return SimBackend(config)
