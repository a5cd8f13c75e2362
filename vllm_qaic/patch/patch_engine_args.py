"""Check the engine arguments, and fill in defaults that suit a compiled program."""

import functools
from contextvars import ContextVar
from types import ModuleType
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from vllm_qaic.config import QaicConfig
from vllm_qaic.config.schema import Purpose
from vllm_qaic.errors import QaicError
from vllm_qaic.patch.base import Patch, require_patches

if TYPE_CHECKING:
    from vllm import EngineArgs
    from vllm.config import ModelConfig, VllmConfig

# The parsed settings, while `create_engine_config` runs. It calls `create_model_config`.
_settings: ContextVar[QaicConfig | None] = ContextVar("settings", default=None)


def _build(arg_utils: ModuleType) -> dict[str, object]:
    stock = arg_utils.EngineArgs.create_engine_config

    @functools.wraps(stock)
    def create_engine_config(self: "EngineArgs", *args: Any, **kwargs: Any) -> "VllmConfig":
        from vllm_qaic.frontend import arguments, problems, refusals, shipped

        def make_config(engine: "EngineArgs") -> "VllmConfig":
            parsed = _settings.set(arguments.fill_defaults(engine))
            try:
                return stock(engine, *args, **kwargs)
            except ValidationError as wrapped:
                # Pydantic turns what the platform raises into a long report of its own.
                cause = wrapped.errors()[0].get("ctx", {}).get("error")
                if isinstance(cause, QaicError):
                    raise cause from None
                raise
            finally:
                _settings.reset(parsed)

        shipped.fill_shipped(self)
        config = problems.configure(self, refusals.find_problems, make_config)
        if arguments.purpose_of(self) is not Purpose.SIZING:
            # A server and AsyncLLM say what the config is for. `vllm-qaic eval` does not.
            has_context = bool(args or kwargs.get("usage_context"))
            require_patches(config, has_context and isinstance(self, arg_utils.AsyncEngineArgs))
        return config

    stock_model = arg_utils.EngineArgs.create_model_config

    @functools.wraps(stock_model)
    def create_model_config(self: "EngineArgs") -> "ModelConfig":
        from vllm_qaic.frontend import arguments, unknown_models

        try:
            model = stock_model(self)
        except ValueError as error:
            if cause := unknown_models.cause_of(error, self):
                raise cause from None
            raise
        arguments.fill_model_defaults(self, model, _settings.get() or arguments.settings_of(self))
        return model

    return {
        "EngineArgs.create_engine_config": create_engine_config,
        "EngineArgs.create_model_config": create_model_config,
    }


PATCH = Patch(
    name="patch_engine_args",
    module="vllm.engine.arg_utils",
    # The arguments pass through untouched, so any signature serves.
    targets={"EngineArgs.create_engine_config": None, "EngineArgs.create_model_config": "self"},
    why="a platform sees the config only after vLLM has filled in defaults meant for GPUs",
    remove_when="vLLM asks the platform for its default engine arguments",
    build=_build,
    required=True,
)
