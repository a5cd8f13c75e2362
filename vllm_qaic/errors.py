"""The errors that the plugin raises. Each message names the cause and, where known, the fix."""


class QaicError(Exception):
    """Base of every error below."""


class ConfigError(QaicError, ValueError):
    """A setting is wrong, or cannot be met."""


class UnsupportedError(ConfigError):
    """A feature or model that the plugin does not implement was asked for."""


class CheckpointError(QaicError):
    """A checkpoint is missing, damaged or does not match its config."""


class CacheError(QaicError):
    """The on-disk cache could not be written."""


class CompileError(QaicError):
    """A graph could not be turned into a program."""


class DeviceError(QaicError, RuntimeError):
    """A device refused a run, or failed during one."""


class PatchError(QaicError, RuntimeError):
    """vLLM has changed under one of the patches."""
