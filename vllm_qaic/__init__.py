"""vLLM plugin for Qualcomm Cloud AI 100 cards.

vLLM calls these entry points while it is itself half imported, so this imports no library.
"""

from vllm_qaic.version import __version__

__all__ = ["__version__", "register", "register_patches"]


def register() -> str:
    """Name the platform class to vLLM."""
    from vllm_qaic.redaction import hide_secrets_in_output

    # vLLM can log its arguments before it loads the patches.
    hide_secrets_in_output()
    return "vllm_qaic.platform.QaicPlatform"


def register_patches() -> None:
    """Apply the patch layer, and name the connector. vLLM calls this in each of its processes."""
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
    from vllm.platforms import current_platform

    import vllm_qaic.patch  # noqa: F401
    from vllm_qaic.features.kv_transfer.settings import CONNECTORS
    from vllm_qaic.frontend.vllm_log import correct_vllms_log

    if current_platform.device_name == "qaic":
        correct_vllms_log()
    for name in CONNECTORS:
        if name not in KVConnectorFactory._registry:
            KVConnectorFactory.register_connector(
                name, "vllm_qaic.features.kv_transfer.connector", "QaicConnector"
            )
