"""The back ends. Each turns the exported graph into a program, and runs it."""

from vllm_qaic.backends.protocol import Backend
from vllm_qaic.config import QaicConfig
from vllm_qaic.errors import UnsupportedError


def select_backend(config: QaicConfig) -> Backend:
    from vllm_qaic.backends.sim import SimBackend

    name = config.backend
    if name == "auto":
        name = "card" if config.sdk_dir.is_dir() else "sim"
    if name != "sim":
        raise UnsupportedError(f"The {name} back end is not built. Set VLLM_QAIC_BACKEND=sim.")
    return SimBackend(config)
