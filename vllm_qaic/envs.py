"""The variables that scripts for the vendor's plugin read, and all of `vllm.envs`.

Each is read when it is asked for. The plugin itself takes its settings from `parse_config`.
"""

import os
from collections.abc import Callable

from vllm_qaic.config import values
from vllm_qaic.errors import ConfigError


def _integer(text: str) -> int:
    try:
        return int(text)
    except ValueError:
        raise ValueError("must be a whole number") from None


_PARSERS: dict[str, Callable[[str], object]] = {
    "VLLM_QAIC_COMPILER_ARGS": str,
    "VLLM_QAIC_DFS_EN": values.switch,
    "VLLM_QAIC_MAX_CPU_THREADS": _integer,
    "VLLM_QAIC_MOS": _integer,
    "VLLM_QAIC_NUM_CORES": _integer,
    "VLLM_QAIC_QPC_PATH": str,
    "VLLM_TORCH_QAIC_PROFILER_DIR": str,
}


def __getattr__(name: str) -> object:
    if name in _PARSERS:
        return _read(name)
    # Python's own questions, such as __path__, are not for vLLM, which is slow to import.
    if not name.startswith("_"):
        import vllm.envs

        if name in vllm.envs.environment_variables or name in vars(vllm.envs):
            return getattr(vllm.envs, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    import vllm.envs

    return sorted({*_PARSERS, *dir(vllm.envs)})


def _read(name: str) -> object:
    """None if the variable is unset or empty."""
    text = os.environ.get(name, "")
    try:
        return _PARSERS[name](text) if text.strip() else None
    except ValueError as error:
        raise ConfigError(f"{name} is {text!r}, but {error}.") from None
