"""Keep out of the log what vLLM says of a GPU engine, which is false of this one."""

import logging
import re
import threading
from typing import Any, cast

# The loggers that write those lines. A filter sees only what its own logger is given.
_LOGGERS = (
    "vllm.config.compilation",
    "vllm.config.kernel",
    "vllm.config.model",
    "vllm.config.scheduler",
    "vllm.config.vllm",
    "vllm.model_executor.models.config",
    "vllm.v1.core.kv_cache_utils",
    "vllm.v1.engine.core",
    "vllm.v1.engine.core_client",
    "vllm.v1.metrics.loggers",
)
# The plugin logs the real context, number formats and memory itself.
_FALSE = re.compile(
    r"Inductor compilation was disabled|Cudagraph mode|Enabled custom fusions|Final IR op priority"
    r"|Model Runner V2|Using max model len|(GPU|CPU|%s) KV cache size|Mamba cache mode"
    r"|(Downcasting|Upcasting|Casting) |Warning: Prefix caching in Mamba|Enforce eager set"
)
_DEVICE = re.compile(r"[CG]PU (?=KV cache usage)")
_CONFIG_DUMP = "Initializing a V1 LLM engine (v%s) with config: %s"


def _correct(record: logging.LogRecord) -> bool:
    text = str(record.msg)
    if text == _CONFIG_DUMP and isinstance(record.args, tuple):
        # The rest has one worker's parallel sizes, a dtype and torch.compile's settings.
        version, config = cast(tuple[str, Any], record.args)
        record.msg = "Initializing a V1 LLM engine (v%s) for %s"
        record.args = version, config.model_config.model
    elif " KV cache usage" in text:
        record.msg = _DEVICE.sub("", record.getMessage())
        record.args = ()
    elif text.startswith("Using custom scheduler class"):
        return "vllm_qaic." not in record.getMessage()
    elif "engine core exited unexpectedly" in text:
        # A script that ends stops its engine itself.
        return threading.main_thread().is_alive()
    return not _FALSE.match(text)


def correct_vllms_log() -> None:
    """Filter vLLM's loggers in this process, unless they are set to log everything."""
    for logger in map(logging.getLogger, _LOGGERS):
        if not logger.isEnabledFor(logging.DEBUG):
            logger.addFilter(_correct)
