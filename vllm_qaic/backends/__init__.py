"""The back ends. Each turns the exported graph into a program, and runs it."""

import os
from pathlib import Path

from vllm_qaic.backends.protocol import Backend
from vllm_qaic.config import QaicConfig
from vllm_qaic.errors import ConfigError

# onnxruntime would report its use to its makers. It reads this when it first starts.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# Linux lists compute accelerators of every make here.
ACCELERATORS = Path("/dev/accel")
ACCELERATOR_CLASS = Path("/sys/class/accel")
_QUALCOMM = "0x17cb"


def select_backend(config: QaicConfig) -> Backend:
    """Make the back end that the config asks for.

    With an SDK or a card, `auto` means the card or an error, and never the CPU.
    """
    device = config.device
    name = _automatic_choice(device.sdk_dir) if device.backend == "auto" else device.backend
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


def _automatic_choice(sdk_dir: Path) -> str:
    if sdk_dir.is_dir():
        return "card"
    if sdk_dir != QaicConfig.device.sdk_dir:
        hint = "VLLM_QAIC_SDK_DIR is set"
    elif _may_have_a_card():
        hint = f"This host has {ACCELERATORS}"
    else:
        return "sim"
    raise ConfigError(
        f"{hint}, and there is no SDK in {sdk_dir}. Install or mount the SDK there, or give its "
        "folder in VLLM_QAIC_SDK_DIR. To serve on the CPU instead, set VLLM_QAIC_BACKEND=sim."
    )


def _may_have_a_card() -> bool:
    """Whether the host has accelerators, unless all are known to be others', as a laptop's NPU."""
    files = [ACCELERATOR_CLASS / node.name / "device/vendor" for node in ACCELERATORS.glob("*")]
    vendors = {file.read_text().strip() if file.is_file() else _QUALCOMM for file in files}
    return ACCELERATORS.exists() and (_QUALCOMM in vendors or not vendors)
