"""Mend the processors in vLLM's model modules as they are loaded, which is only on demand."""

import functools
import sys
from types import ModuleType
from typing import Any

from vllm_qaic.patch.base import Patch

# Only vLLM's own Pixtral model would use them, and the plugin never builds that.
_REMOVED = ("PixtralRotaryEmbedding", "position_ids_in_meshgrid")


def _build(registry: ModuleType) -> dict[str, object]:
    stock = registry._LazyRegisteredModel.load_model_cls

    @functools.wraps(stock)
    def load_model_cls(self: Any) -> Any:
        try:
            model_class = stock(self)
        except ImportError as error:
            if not str(error.name).endswith(".modeling_pixtral"):
                raise
            for name in _REMOVED:
                vars(sys.modules[str(error.name)]).setdefault(name, None)
            model_class = stock(self)
        if self.module_name.endswith(".idefics3"):
            _count_the_whole_image(sys.modules[self.module_name].Idefics3ProcessingInfo)
        return model_class

    return {"_LazyRegisteredModel.load_model_cls": load_model_cls}


@functools.cache
def _count_the_whole_image(info: Any) -> None:
    stock = info.get_num_patches
    info.get_num_patches = lambda *args, **kwargs: max(1, stock(*args, **kwargs))


PATCH = Patch(
    name="patch_model_modules",
    module="vllm.model_executor.models.registry",
    targets={"_LazyRegisteredModel.load_model_cls": "self"},
    why="vLLM 0.28 cannot import Pixtral beside new transformers, and drops unsplit SmolVLM images",
    remove_when="no supported vLLM has these faults",
    build=_build,
)
