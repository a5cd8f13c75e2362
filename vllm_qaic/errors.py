"""The errors that the plugin raises. Each message names the cause and, where known, the fix."""

from pathlib import Path

from vllm_qaic.redaction import hide_secrets


class QaicError(Exception):
    """Base of every error below. A message may quote a user's value, so secrets are hidden."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(hide_secrets(arg) if isinstance(arg, str) else arg for arg in args))


class ConfigError(QaicError, ValueError):
    """A setting is wrong, or cannot be met."""


class UnsupportedError(ConfigError):
    """A feature or model that the plugin does not implement was asked for."""


class EncoderError(UnsupportedError):
    """The engine cannot take images or speech with these settings, though it could take text."""


class SlicesError(UnsupportedError):
    """A feature needs to copy slices of a card's retained state, and that fails on this card."""

    def __init__(self, feature: str, fault: str) -> None:
        super().__init__(feature, fault)

    def __str__(self) -> str:
        feature, fault = self.args
        return (
            f"{feature} needs slices of the card's retained state, and they fail here: {fault}. "
            "`vllm-qaic doctor --self-test` says more."
        )


class CheckpointError(QaicError):
    """A checkpoint is missing, damaged or does not match its config."""


class AdapterError(ConfigError):
    """A LoRA adapter is missing, damaged, unsupported or not made for the model."""


class CacheError(QaicError):
    """The on-disk cache could not be written."""


class CompileError(QaicError):
    """A graph could not be turned into a program."""


class CompileTimeoutError(CompileError):
    """The card's compiler has run for longer than `compile_timeout_s`."""


class DeviceError(QaicError, RuntimeError):
    """A device refused a run, or failed during one."""


class ChipsTakenError(DeviceError):
    """Another program holds the cores or the memory that this one needs."""


class RequestError(QaicError):
    """One request cannot be served. It ends with this message, and the others go on."""


class QaicCompilationComplete(QaicError):
    """Not a failure: `compile_only` has built its program, and so the engine stops."""

    def __init__(self, folder: Path, others: dict[str, Path], config: object = None) -> None:
        super().__init__(folder, others)
        self.folder = folder
        # The folders of the engine's "draft" and "encoder", if it has them.
        self.others = others
        # vLLM's config of the engine, with its plan.
        self.config = config

    def __str__(self) -> str:
        return f"compile_only is set, and the program is ready in {self.folder}."


class RequestTooLargeError(QaicError):
    """An HTTP request is above one of the limits on its size."""


class PatchError(QaicError, RuntimeError):
    """vLLM has changed under one of the patches."""


def explain(error: BaseException) -> str:
    """The text to show a user for any error, with no traceback."""
    if isinstance(error, QaicError):
        return str(error)
    if callable(details := getattr(error, "errors", None)):
        # Pydantic's own text repeats every argument.
        return hide_secrets("; ".join(" ".join([*map(str, d["loc"]), d["msg"]]) for d in details()))
    return hide_secrets(f"{type(error).__name__}: {error}")
