"""Mend the processors in vLLM's model modules as they are loaded, which is only on demand."""

import functools
import sys
from types import ModuleType
from typing import TYPE_CHECKING

from vllm_qaic.patch.base import Patch

if TYPE_CHECKING:
    from vllm.model_executor.models.idefics3 import Idefics3ProcessingInfo
    from vllm.model_executor.models.registry import _LazyRegisteredModel

# Only vLLM's own Pixtral model would use them, and the plugin never builds that.
_REMOVED = ("PixtralRotaryEmbedding", "position_ids_in_meshgrid")


def _build(registry: ModuleType) -> dict[str, object]:
    stock = registry._LazyRegisteredModel.load_model_cls

    @functools.wraps(stock)
    def load_model_cls(self: "_LazyRegisteredModel") -> type:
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
def _count_the_whole_image(info: type["Idefics3ProcessingInfo"]) -> None:
    """Count an image that is not split into tiles as one patch, where vLLM counts none."""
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
