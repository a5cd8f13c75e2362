"""The back ends. Each turns the exported graph into a program, and runs it."""

from collections.abc import Callable
from contextvars import ContextVar

from vllm_qaic.backends.protocol import Backend
from vllm_qaic.config import QaicConfig

# `vllm-qaic plan` sets this, to plan for a card that need not be there.
DRY_RUN_CARD: ContextVar[Callable[[QaicConfig], Backend] | None] = ContextVar("card", default=None)


def select_backend(config: QaicConfig) -> Backend:
    """Make the back end that the config asks for.

    With an SDK installed, `auto` means the card or an error, and never the CPU.
    """
    if config.frontend_only and (dry_run_card := DRY_RUN_CARD.get()):
        return dry_run_card(config)
    name = config.backend
    if name == "auto":
        name = "card" if config.sdk_dir.is_dir() else "sim"
    if name == "card":
        from vllm_qaic.backends.card import CardBackend

        return CardBackend(config)
    if name == "reference":
        from vllm_qaic.backends.reference import ReferenceBackend

        return ReferenceBackend(config)
    if name == "timed":
        from vllm_qaic.backends.timed import TimedBackend

        return TimedBackend(config)
    from vllm_qaic.backends.sim import SimBackend

    return SimBackend(config)
