"""vLLM plugin for Qualcomm Cloud AI 100 cards.

vLLM calls these entry points while it is itself half imported, so this module imports nothing.
"""


def register() -> str:
    """Name the platform class to vLLM."""
    return "vllm_qaic.platform.QaicPlatform"


def register_patches() -> None:
    """Apply the patch layer. vLLM calls this in every process that it starts."""
    import vllm_qaic.patch  # noqa: F401
