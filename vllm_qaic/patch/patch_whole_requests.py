"""Give the worker all of a new request's images and embeddings, even within a cached prefix."""

import functools
from types import ModuleType
from typing import TYPE_CHECKING, Any

from vllm_qaic.patch.base import Patch
from vllm_qaic.patch.engines import engines_with

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import NewRequestData
    from vllm.v1.request import Request


def _build(output: ModuleType) -> dict[str, object]:
    stock = output.NewRequestData.from_request.__func__

    @functools.wraps(stock)
    def from_request(cls: type, request: "Request", *args: Any, **kwargs: Any) -> "NewRequestData":
        data = stock(cls, request, *args, **kwargs)
        # The worker is in the scheduler's process, so nothing is copied.
        data.mm_features = request.mm_features
        data.prompt_embeds = request.prompt_embeds
        return data

    return {"NewRequestData.from_request": classmethod(from_request)}


PATCH = Patch(
    name="patch_whole_requests",
    module="vllm.v1.core.sched.output",
    # The other arguments pass through untouched, so any signature serves.
    targets={"NewRequestData.from_request": None},
    why="later releases leave out what a cached prefix covers, which the worker may compute again",
    remove_when="a worker can tell the scheduler how much of a prefix it really has",
    build=_build,
    required=True,
    used_by=engines_with(
        "images or prompt embeddings",
        lambda config: config.qaic_media or config.model_config.enable_prompt_embeds,
    ),
)
