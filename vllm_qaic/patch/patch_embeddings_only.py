"""Keep a prompt whose images are all embeddings away from transformers' processor."""

import functools
from types import ModuleType
from typing import Any

from vllm_qaic.patch.base import Patch


def _build(processor: ModuleType) -> dict[str, object]:
    stock = processor.BaseMultiModalProcessor._apply_hf_processor_text_mm

    @functools.wraps(stock)
    def apply(self: Any, prompt_text: str, mm_items: Any, *args: Any, **kwargs: Any) -> Any:
        raw, ready = self._get_hf_mm_data(mm_items)
        if raw or not ready:
            return stock(self, prompt_text, mm_items, *args, **kwargs)
        from transformers import BatchFeature

        return self.info.get_tokenizer().encode(prompt_text), BatchFeature(ready), False

    return {"BaseMultiModalProcessor._apply_hf_processor_text_mm": apply}


PATCH = Patch(
    name="patch_embeddings_only",
    module="vllm.multimodal.processing.processor",
    targets={"BaseMultiModalProcessor._apply_hf_processor_text_mm": None},
    why="a new transformers refuses a prompt that has image tokens and no image",
    remove_when="no supported vLLM has the method",
    build=_build,
)
