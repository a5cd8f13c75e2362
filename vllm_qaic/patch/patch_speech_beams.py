"""Keep Whisper's suppressed tokens out of the beams of `LLM.beam_search`."""

import functools
from types import ModuleType
from typing import TYPE_CHECKING, Any

from vllm_qaic.patch.base import Overlay, Patch
from vllm_qaic.patch.engines import SPEECH

if TYPE_CHECKING:
    from vllm import LLM, RequestOutput

_STEP = "BeamSearchOfflineMixin._beam_search_step"


def _build(offline: ModuleType) -> dict[str, object]:
    stock = offline.BeamSearchOfflineMixin._beam_search_step

    @functools.wraps(stock)
    def step(self: "LLM", *args: Any, **kwargs: Any) -> bool:
        if not self.model_config.is_encoder_decoder:
            return stock(self, *args, **kwargs)
        from vllm_qaic.features.multimodal.speech import drop_masked_candidates

        def run(*args: Any, **kwargs: Any) -> list["RequestOutput"]:
            results = self._render_and_run_requests(*args, **kwargs)
            for result in results:
                drop_masked_candidates(result, self.model_config, self.get_tokenizer())
            return results

        return stock(Overlay(self, _render_and_run_requests=run), *args, **kwargs)

    return {_STEP: step}


PATCH = Patch(
    name="patch_speech_beams",
    module="vllm.entrypoints.generate.beam_search.offline",
    targets={_STEP: None, "BeamSearchOfflineMixin._render_and_run_requests": None},
    why="beam search chooses by raw logprobs, and so takes tokens that Whisper suppresses",
    remove_when="vLLM's beam search applies a request's rules",
    build=_build,
    required=True,
    used_by=SPEECH,
)
